"""The process analysis under differential privacy, from CDM rows to the released sums."""

import shutil
from datetime import date, timedelta

import duckdb
import numpy as np
import pytest
from support.partitions import use_small_partitions
from support.sensitivity import DIFFERENTIAL, assert_neighbours, record_rounds, remove_person
from support.studies import write_site, write_study

from omop_topics.analyses.process.site import contributions
from omop_topics.analyses.process.site.contributions import forecast_precision
from omop_topics.commands.site.context import open_analysis
from omop_topics.simulate import simulate_site

PROCESS = {"labs": ["creatinine", "potassium", "lipase"], "notes": ["anemia"], "max_lag": 12}
CREATININE, LIPASE = 3016723, 3004905


def replace_results(db, person_ids, concept_id, day_count, value_sql):
    """Give each of `person_ids` one result of `concept_id` on each of `day_count` days."""
    db.execute(f"DELETE FROM m WHERE measurement_concept_id = {concept_id} AND person_id IN {tuple(person_ids)}")
    db.execute(f"""
        INSERT INTO m BY NAME
        SELECT (SELECT max(measurement_id) FROM m) + row_number() OVER () AS measurement_id, person_id,
               {concept_id} AS measurement_concept_id, {value_sql} AS value_as_number,
               DATE '{date(2024, 1, 1) - timedelta(day_count)}' + i::INTEGER AS measurement_date
        FROM unnest({list(person_ids)}) AS p(person_id), range({day_count}) AS d(i)""")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A CDM, the ids of its special people, and its transcript. Exactly 20 people have lipase."""
    directory = tmp_path_factory.mktemp("neighbours")
    cdm = simulate_site(directory / "cdm", "west", people=150, analyses=("process",)).folder
    with duckdb.connect() as db:
        db.execute(f"CREATE TABLE m AS FROM '{cdm}/measurement.parquet' WHERE measurement_concept_id <> {LIPASE}")
        rows = db.execute(f"SELECT DISTINCT person_id FROM '{cdm}/visit_occurrence.parquet' ORDER BY ALL").fetchall()
        ordinary, extreme, non_finite, *others = (person_id for (person_id,) in rows)
        replace_results(db, [extreme], CREATININE, 5000, "if(i % 7 = 0, 9e14, i)")
        replace_results(db, [non_finite], CREATININE, 50, "['nan', 'inf', '1', '1e-300', '2'][1 + i % 5]::DOUBLE")
        replace_results(db, others[:20], LIPASE, 30, "i % 4")
        db.execute(f"COPY m TO '{cdm}/measurement.parquet'")
    person_ids = {"ordinary": ordinary, "extreme": extreme, "non-finite": non_finite, "20th with a lab": others[0]}
    return cdm, person_ids, record_site(directory, cdm)


def record_site(directory, cdm, reference=None):
    study = write_study(directory, process=PROCESS, privacy=DIFFERENTIAL)
    return record_rounds(write_site(directory, "west", cdm), [study], reference)


@pytest.mark.parametrize("person", ["ordinary", "extreme", "non-finite", "20th with a lab"])
def test_site_run_one_person_removed_stays_within_sensitivity(tmp_path, reference, person):
    cdm, person_ids, transcript = reference
    neighbour = record_site(tmp_path, remove_person(cdm, tmp_path / "cdm", person_ids[person]), transcript)
    assert assert_neighbours(transcript, neighbour)["process", 1, "curves"] > 0.9


def test_build_release_queries_use_whole_budget_and_emit_every_curve(reference):
    transcript = reference[2]
    assert sum(query.fraction for key, query in transcript.queries.items() if key[0] == "process") == 1
    assert len(transcript.tables[0]["process_noisy_weights"]) == 4 * 5


def test_site_run_no_lab_rows_and_no_note_table_emits_every_curve(tmp_path, reference):
    cdm = shutil.copytree(reference[0], tmp_path / "cdm", ignore=shutil.ignore_patterns("note*"))
    duckdb.sql(f"FROM '{reference[0]}/measurement.parquet' LIMIT 0").write_parquet(str(cdm / "measurement.parquet"))
    tables = record_site(tmp_path, cdm).tables[0]
    assert len(tables["process_noisy_weights"]) == 4 * 5
    assert tables["process_absent_sources"]["variable"].to_pylist() == ["anemia"]


def test_forecast_precision_larger_cohort_removes_warning(tmp_path, reference):
    site, study = (
        write_site(tmp_path, "west", reference[0]),
        write_study(tmp_path, process=PROCESS, privacy=DIFFERENTIAL),
    )
    with open_analysis(site, study, "process") as context:
        levels = [forecast_precision(context, cohort_size, 0.35)[0].level for cohort_size in (20, 100_000)]
    assert levels == ["warning", "ok"]


def test_site_run_small_partitions_and_blocks_give_identical_sums(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(contributions, "PEOPLE_PER_BLOCK", 16)
    with use_small_partitions(50):
        transcript = record_site(tmp_path, reference[0])
    sums, expected = (result.exact_sums["process", 1, "curves"] for result in (transcript, reference[2]))
    assert expected.any()
    np.testing.assert_array_equal(sums, expected)
