import json
import signal
import subprocess
import sys

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.engine_suite import write_suite_cdm

from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.site.cdm.extraction import pipeline, snapshot_upgrade
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS, DataRequirements, SiteTable, TableRequirement
from omop_topics.site.cdm.snapshot import SNAPSHOT_FILE, create_snapshot, open_snapshot, reader, snapshot_exists, writer
from omop_topics.study.settings import SiteSettings, StudySettings
from omop_topics.vocabulary.concept_set import ConceptSet

REQUIREMENTS = DataRequirements(
    (TableRequirement("condition_occurrence"), TableRequirement("measurement")), rollup_tables=("condition_occurrence",)
)
STUDY = StudySettings(name="s", cohort={"visits": "inpatient"})
SUBPROCESS_SCRIPT = """
import os, resource, signal, sys
from pathlib import Path
from omop_topics.site.execution.row_store import RowStore
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.snapshot import create_snapshot
from omop_topics.common.errors import UserError
from omop_topics.study.settings import SiteSettings, StudySettings

cdm, work, failure = sys.argv[1:]
write_file = RowStore._write_file

def write_and_fail(store, rows, key):
    if len(rows) > 1000 and failure == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**10, 2**10))
    file = write_file(store, rows, key)
    if len(rows) > 1000 and failure == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    return file

RowStore._write_file = write_and_fail
tables = (TableRequirement("condition_occurrence"), TableRequirement("measurement"))
requirements = DataRequirements(tables, rollup_tables=("condition_occurrence",))
study = StudySettings(name="s", cohort={"visits": "inpatient"})
try:
    create_snapshot(SiteSettings(name="a", cdm=cdm, work_dir=work), study, requirements, Path(work) / "snapshot")
except UserError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def cdm(tmp_path):
    return write_suite_cdm(tmp_path / "cdm")


@pytest.fixture
def site(cdm, tmp_path):
    return SiteSettings(name="a", cdm=cdm, work_dir=tmp_path / "wörk 'dir'")


@pytest.fixture
def directory(site):
    return site.work_dir / "snapshot"


@pytest.fixture
def fetched_tables(monkeypatch):
    """The names of the tables fetched so far. Setting `.fail_at` interrupts the extraction before that table."""

    class FetchedTables(list):
        fail_at = None

    tables, create_transfer = FetchedTables(), pipeline.Extraction._create_transfer

    def record_and_create(extraction, renderer, table, queries):
        if table == tables.fail_at:
            raise KeyboardInterrupt
        tables.append(table)
        return create_transfer(extraction, renderer, table, queries)

    monkeypatch.setattr(pipeline.Extraction, "_create_transfer", record_and_create)
    return tables


def read_all_tables(directory, site):
    with open_snapshot(directory, site, STUDY) as snapshot:
        tables = [*snapshot.contents["tables"], "cohort", "cohort_visit", "attrition"]
        return {table: snapshot.db.execute(f"FROM {table} ORDER BY ALL").fetchall() for table in tables}


def test_create_snapshot_interrupted_at_each_table_resumes_to_same_rows(site, directory, fetched_tables):
    create_snapshot(site, STUDY, REQUIREMENTS, site.work_dir / "uninterrupted")
    steps = [table for table in fetched_tables if table != "cdm_source"]
    fetched_tables.clear()
    for fetched_tables.fail_at in steps:
        with pytest.raises(KeyboardInterrupt):
            create_snapshot(site, STUDY, REQUIREMENTS, directory)
        assert not snapshot_exists(directory)
    fetched_tables.fail_at = None
    create_snapshot(site, STUDY, REQUIREMENTS, directory)
    assert fetched_tables.count("person") == fetched_tables.count("measurement") == 1
    assert read_all_tables(directory, site) == read_all_tables(site.work_dir / "uninterrupted", site)
    assert sorted(file.name for file in directory.iterdir()) == ["rows", SNAPSHOT_FILE]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize("failure", ["kill", "full disk"])
def test_create_snapshot_after_kill_or_full_disk_resumes(cdm, site, directory, fetched_tables, failure):
    (cdm / "measurement.csv").unlink()
    rows = {"person_id": [1] * 200_000, "measurement_concept_id": list(range(1000)) * 200}
    pq.write_table(pa.table({**rows, "measurement_date": pa.nulls(200_000, pa.date32())}), cdm / "measurement.parquet")
    command = [sys.executable, "-c", SUBPROCESS_SCRIPT, cdm, site.work_dir, failure]
    failed = subprocess.run(command, capture_output=True, text=True)
    if failure == "kill":
        assert failed.returncode == -signal.SIGKILL
    else:
        assert failed.stderr.startswith("The snapshot could not be written")
    assert not snapshot_exists(directory)
    create_snapshot(site, STUDY, REQUIREMENTS, directory)
    assert "person" not in fetched_tables
    assert len(read_all_tables(directory, site)["measurement"]) == 200_000


@pytest.mark.parametrize("change", ["changed files", "expired checkpoint", "a damaged file"])
def test_create_snapshot_stale_partial_file_restarts(cdm, site, directory, fetched_tables, monkeypatch, change):
    fetched_tables.fail_at = "measurement"
    with pytest.raises(KeyboardInterrupt):
        create_snapshot(site, STUDY, REQUIREMENTS, directory)
    if change == "changed files":
        (cdm / "person.csv").write_text("person_id\n1\n")
    elif change == "expired checkpoint":
        monkeypatch.setattr(writer, "RESUME_WITHIN_SECONDS", -1)
    else:
        (directory / f"{SNAPSHOT_FILE}.partial").write_bytes(b"half a header")
    fetched_tables.fail_at = None
    create_snapshot(site, STUDY, REQUIREMENTS, directory)
    assert fetched_tables.count("person") == 2


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        ("visit_occurrence", "visit_occurrence_id,person_id,visit_concept_id,visit_start_date\n1,2,9201,2020-01-01\n"),
        ("person", "person_id,year_of_birth\n1,1901\n"),
    ],
)
def test_create_snapshot_cohort_snapshot_changed_cohort_rows_raises(cdm, site, directory, table, rows):
    create_snapshot(site, STUDY, DataRequirements(), site.work_dir / "earlier")
    (cdm / f"{table}.csv").write_text(rows)
    with pytest.raises(UserError, match=f"{table.upper()} has changed for its cohort"):
        create_snapshot(site, STUDY, REQUIREMENTS, directory, cohort_snapshot=site.work_dir / "earlier")
    assert not list(directory.iterdir())


def test_create_snapshot_file_replaced_during_read_raises(cdm, site, directory, monkeypatch):
    fetch_all_tables = pipeline.Extraction.fetch_all_tables

    def fetch_and_replace(*arguments):
        fetch_all_tables(*arguments)
        (cdm / "person.csv").write_text("person_id\n1\n")

    monkeypatch.setattr(pipeline.Extraction, "fetch_all_tables", fetch_and_replace)
    with pytest.raises(UserError, match="changed while it was being read"):
        create_snapshot(site, STUDY, REQUIREMENTS, directory)
    assert not list(directory.iterdir())


def test_create_snapshot_cohort_snapshot_added_person_keeps_cohort(cdm, site, directory):
    create_snapshot(site, STUDY, DataRequirements(), site.work_dir / "earlier")
    for table, values in {
        "person": {"person_id": "777"},
        "visit_occurrence": {
            "visit_occurrence_id": "777",
            "person_id": "777",
            "visit_concept_id": "9201",
            "visit_start_date": "2020-01-01",
        },
    }.items():
        header, *rows = (cdm / f"{table}.csv").read_text().splitlines()
        rows.append(",".join(values.get(column.strip('"'), "") for column in header.split(",")))
        (cdm / f"{table}.csv").write_text("\n".join([header, *rows, ""]))
    create_snapshot(site, STUDY, REQUIREMENTS, directory, cohort_snapshot=site.work_dir / "earlier")
    earlier, later = read_all_tables(site.work_dir / "earlier", site), read_all_tables(directory, site)
    for table in ("cohort", "cohort_visit", "attrition"):
        assert later[table] == earlier[table]
    assert {row[0] for row in later["condition_occurrence"]} == {-7, 1, 3, 2**53 + 1}


def test_satisfies_requirements_only_fetched_data_is_true(site, directory):
    def build_lab_requirements(*ids, columns=()):
        return DataRequirements(
            (TableRequirement("measurement", columns, (ConceptSet(include=ids),) if ids else None),)
        )

    create_snapshot(
        site,
        STUDY,
        build_lab_requirements(1, 2, columns=("value",)) | DataRequirements((TableRequirement("drug_exposure"),)),
        directory,
    )
    with open_snapshot(directory, site, STUDY) as snapshot:
        assert snapshot.satisfies_requirements(build_lab_requirements(2))
        site_table_requirements = DataRequirements(site_tables=(SiteTable("labels", ("label",)),))
        for unmet_requirements in (
            build_lab_requirements(3),
            build_lab_requirements(),
            build_lab_requirements(1, columns=("time",)),
            DataRequirements(rollup_tables=("drug_exposure",)),
            site_table_requirements,
        ):
            assert not snapshot.satisfies_requirements(unmet_requirements)
        assert snapshot.has_table("measurement", "value") and not snapshot.has_table("measurement", "range_low")
        with pytest.raises(AnalysisSkippedError, match="no DRUG_EXPOSURE table"):
            snapshot.require_table("drug_exposure")
        with pytest.raises(duckdb.Error, match="read-only"):
            snapshot.db.execute("DELETE FROM attrition")


def test_open_snapshot_unknown_format_raises(site, directory, monkeypatch):
    create_snapshot(site, STUDY, DataRequirements(), directory)
    monkeypatch.setattr(reader, "FORMAT_VERSION", 3)
    with pytest.raises(UserError, match="has format 2"):
        read_all_tables(directory, site)


def test_open_snapshot_format_1_presents_later_tables_empty_and_later_columns_null(site, directory, monkeypatch):
    create_snapshot(site, STUDY, REQUIREMENTS, site.work_dir / "current")
    directory.mkdir()
    with (
        open_snapshot(site.work_dir / "current", site, STUDY) as current,
        duckdb.connect(directory / SNAPSHOT_FILE) as db,
    ):
        for table in current.contents["tables"]:
            db.from_arrow(current.db.table(table).to_arrow_table()).create(table)
        db.execute("CREATE TABLE contents AS SELECT ? AS json", [json.dumps(current.contents | {"format": 1})])
    monkeypatch.setattr(
        snapshot_upgrade,
        "DEFAULT_COLUMNS",
        DEFAULT_COLUMNS | {"measurement": (*DEFAULT_COLUMNS["measurement"], "value")},
    )
    monkeypatch.setattr(snapshot_upgrade, "_OPTIONAL_TABLES", snapshot_upgrade._OPTIONAL_TABLES - {"provider"})
    with open_snapshot(directory, site, STUDY) as snapshot:
        assert snapshot.satisfies_requirements(REQUIREMENTS | DataRequirements((TableRequirement("provider"),)))
        assert not snapshot.satisfies_requirements(DataRequirements((TableRequirement("drug_exposure"),)))
        assert not snapshot.satisfies_requirements(
            DataRequirements((TableRequirement("condition_occurrence", ("source_value",)),))
        )
        assert not snapshot.satisfies_requirements(DataRequirements((TableRequirement("measurement", ("value",)),)))
        assert snapshot.has_table("measurement", "day")
        assert not snapshot.has_table("measurement", "value") and not snapshot.has_table("provider")
        assert snapshot.db.execute("SELECT DISTINCT value FROM measurement").fetchall() == [(None,)]
        assert snapshot.db.execute("SELECT provider_id FROM provider").fetchall() == []


@pytest.mark.parametrize(
    ("cdm", "message"),
    [
        ("absent", "no directory or file"),
        ("cdm/person.csv", "give the directory that contains them"),
        ("jdbc:postgresql://127.0.0.1/omop", "JDBC"),
        ("ftp://127.0.0.1/omop", "unknown scheme"),
        ("sqlite:///omop.db", "give its path"),
        ("spark://elsewhere", "Spark"),
    ],
)
def test_create_snapshot_invalid_source_raises(tmp_path, cdm, message):
    write_suite_cdm(tmp_path / "cdm")
    site = SiteSettings(name="a", cdm=cdm if "://" in cdm else tmp_path / cdm, work_dir=tmp_path / "work")
    with pytest.raises(UserError, match=message):
        create_snapshot(site, STUDY, DataRequirements(), tmp_path / "snapshot")
