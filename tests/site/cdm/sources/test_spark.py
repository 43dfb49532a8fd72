"""All tests that require Spark, in one file so that they share one cluster and one driver."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.engine_suite import CONDITIONS, PERSON_IDS, EngineSuite, write_suite_cdm
from support.engines import load_sqlite
from support.partitions import use_small_partitions
from support.postgres import find_free_port
from support.spark_cluster import (
    LOOPBACK_PROPERTIES,
    SHORT_LIVED_JVM_OPTIONS,
    Cluster,
    kill_process_group,
    register_cdm,
    start_cluster,
)
from support.studies import write_site, write_study
from support.tiny_cdm import open_cdm_snapshot

import omop_topics
from omop_topics.common.error_redaction import DEBUG_VARIABLE
from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.simulate import simulate_site
from omop_topics.site.cdm.checks.source import check_source
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.sources import open_source
from omop_topics.site.cdm.sources import spark as spark_source
from omop_topics.site.cdm.sources.spark import SparkSource
from omop_topics.site.disclosure import mechanisms
from omop_topics.site.execution import spark as spark_module
from omop_topics.site.execution.row_store import RowStore
from omop_topics.site.execution.spark import SparkEngine
from omop_topics.site.execution.spark_sessions import get_error_code, get_shared_session
from omop_topics.site.execution.worker import get_worker_state
from omop_topics.study.settings import SiteSettings, StudySettings

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")
REQUIREMENTS = DataRequirements((TableRequirement("drug_exposure", ("time", "source_value")),))


@dataclass
class Spark:
    """The cluster, and a classic session on it in this process, which also serves Spark Connect at `url`."""

    cluster: Cluster
    session: object
    url: str

    def load_cdm(self, directory, schema):
        return {"cdm": self.url, "cdm_schema": register_cdm(self.session, directory, schema, self.cluster.directory)}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("spark"), find_free_port()
    properties = {
        **LOOPBACK_PROPERTIES,
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.sql.warehouse.dir": directory,
        "spark.sql.shuffle.partitions": 1,
        "spark.locality.wait": 0,
        "spark.task.maxFailures": 2,
        # These would split each tiny query into several jobs and tasks.
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.autoBroadcastJoinThreshold": -1,
        "spark.sql.files.minPartitionNum": 1,
        # The tables are tiny, so compiling code for them is slower than interpreting it.
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        # Otherwise each Spark Connect session has its own class loader and Python processes.
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.driver.extraJavaOptions": SHORT_LIVED_JVM_OPTIONS,
        "spark.executor.extraJavaOptions": SHORT_LIVED_JVM_OPTIONS,
        "spark.sql.session.timeZone": "America/New_York",
    }
    with start_cluster(directory) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        session = get_shared_session(cluster.master_url, properties)
        java_process = session.sparkContext._gateway.proc
        try:
            yield Spark(cluster, session, f"sc://127.0.0.1:{port}")
        finally:
            session.stop()
            java_process.kill()
            java_process.wait()


def build_execution(directory, url=None):
    return {"engine": "spark", "snapshot_dir": str(directory / "shared"), **({"url": url} if url else {})}


def build_site(directory, url, cdm="cdm", **settings):
    return SiteSettings(name="a", cdm=cdm, work_dir=directory, execution=build_execution(directory, url), **settings)


@pytest.fixture(scope="module")
def engine(spark, tmp_path_factory):
    return SparkEngine(build_site(tmp_path_factory.mktemp("engine"), spark.cluster.master_url))


@pytest.fixture(scope="module")
def suite_settings(spark, tmp_path_factory):
    return spark.load_cdm(write_suite_cdm(tmp_path_factory.mktemp("suite")), "suite")


class TestSparkConnect(EngineSuite):
    @pytest.fixture
    def cdm(self, spark, suite_settings, monkeypatch):
        # Executors load classes again for each new session.
        monkeypatch.setattr(spark_source, "connect_session", lambda url: get_shared_session(url, {}))
        monkeypatch.setattr(spark_source, "close_session", lambda session: None)
        return suite_settings


@pytest.fixture(params=["Spark Connect", "the active session"])
def read_drugs(request, spark, suite_settings, tmp_path):
    site = suite_settings if request.param == "Spark Connect" else {**suite_settings, "cdm": "spark://active"}

    def read_drugs(time="NULL", source_value="'a'"):
        spark.session.sql(f"""CREATE OR REPLACE VIEW suite.DRUG_EXPOSURE AS
            SELECT 1 AS PERSON_ID, id AS drug_concept_id,
            DATE '2020-01-01' AS drug_exposure_start_date, CAST({time} AS TIMESTAMP) AS drug_exposure_start_datetime,
            {source_value} AS drug_source_value FROM range(0, 4, 1, 2)""")
        with open_cdm_snapshot(site["cdm"], tmp_path, REQUIREMENTS, site=site) as snapshot:
            return snapshot.db.execute("SELECT concept_id, time FROM drug_exposure ORDER BY ALL").fetchall()

    yield read_drugs
    spark.session.sql("DROP VIEW suite.drug_exposure")


def test_create_snapshot_query_failure_quotes_no_row_and_restarts(read_drugs, capfd, caplog):
    with pytest.raises(UserError, match="failed while reading DRUG_EXPOSURE") as raised:
        read_drugs(source_value="CAST(IF(id < 3, '1', concat('CANARY', id)) AS INT)")
    assert "CANARY" not in f"{raised.value} {capfd.readouterr()} {caplog.text}"
    assert read_drugs(time="'2020-01-01 22:30:00'") == [(n, datetime(2020, 1, 1, 22, 30)) for n in range(4)]


def test_get_error_code_java_exception_returns_root_cause_class(spark):
    java = spark.session.sparkContext._jvm.java
    future = java.util.concurrent.CompletableFuture()
    future.completeExceptionally(java.lang.OutOfMemoryError("CANARY"))
    with pytest.raises(Exception, match="ExecutionException") as raised:
        future.get()
    assert get_error_code(raised.value) == "OutOfMemoryError"


def test_open_source_connect_options_reach_spark_connect(suite_settings, tmp_path):
    site = SiteSettings(name="a", work_dir=tmp_path, connect={"user_id": "a;b", "use_ssl": False}, **suite_settings)
    with open_source(site) as source:
        assert source.session.client._user_id == "a;b"


def test_create_snapshot_wrong_address_or_schema_raises(suite_settings, tmp_path):
    for overrides, message in [
        ({"cdm": f"sc://127.0.0.1:{find_free_port()}"}, "Could not connect to Spark"),
        ({"cdm_schema": "absent"}, "no schema 'absent'"),
    ]:
        site = {**suite_settings, **overrides}
        with (
            pytest.raises(UserError, match=message) as raised,
            open_cdm_snapshot(site["cdm"], tmp_path, REQUIREMENTS, site=site),
        ):
            pass
        assert "127.0.0.1" not in str(raised.value)


@pytest.mark.exhaustive
def test_rehearse_four_engines_give_same_tables(spark, postgres, tmp_path):
    directory = simulate_site(
        tmp_path / "cdm", "west", people=500, measurements_per_person=40, notes_per_person=3
    ).folder
    study = write_study(
        tmp_path,
        cohort={"visits": "inpatient", "start": "2015-03-01", "sample": 0.9},
        topics={"k": 4, "seeds": 1},
        process={"labs": ["creatinine", "hemoglobin"], "notes": ["anemia"]},
        orders={"k": [4]},
        cases={},
    )
    engines = {
        "duckdb": {"cdm": directory},
        "sqlite": load_sqlite(directory, tmp_path / "cdm.sqlite", epoch_dates=True),
        "postgresql": postgres.load(directory, "study"),
        "spark": spark.load_cdm(directory, "study"),
    }
    tables = {}
    for engine, settings in engines.items():
        site = write_site(tmp_path / engine, "west", **settings, cases={"labels": directory / "labels.csv"})
        omop_topics.rehearse(study, [site], tmp_path / engine / "out")
        tables[engine] = {file.stem: file.read_text("utf-8") for file in (tmp_path / engine / "out/tables").iterdir()}
    for name in ("topic_terms", "process_curves", "order_metrics", "case_metrics"):
        assert tables["duckdb"][name].count("\n") > 2
    for engine in engines:
        assert tables[engine] == tables["duckdb"]


def test_run_tasks_items_run_as_ordered_single_threaded_tasks_in_bounded_jobs(engine, monkeypatch):
    def describe_task(item):
        from pyspark import TaskContext

        context, directory = TaskContext.get(), get_worker_state().spill_directory
        (directory / "spilled").touch()
        limits = os.environ["PYTHON_CPU_COUNT"], os.environ["OMP_NUM_THREADS"], directory.stat().st_mode & 0o777
        return item, context.stageId(), context.taskAttemptId(), limits, directory, os.urandom(100_000)

    monkeypatch.setattr(spark_module, "FIRST_JOB_ITEM_COUNT", 2)
    monkeypatch.setattr(spark_module, "MAX_JOB_BYTES", 350_000)
    engine.session.conf.set("spark.sql.adaptive.enabled", "true")
    items, stage_ids, task_ids, limits, directories, _ = zip(*engine.run_tasks(describe_task, "abcdef"), strict=True)
    engine.session.conf.set("spark.sql.adaptive.enabled", "false")
    assert items == tuple("abcdef")
    assert len(set(task_ids)) == 6
    assert np.unique_counts(stage_ids).counts.tolist() == [2, 3, 1]
    assert set(limits) == {("1", "1", 0o700)}
    assert not any(map(Path.exists, directories))


def test_run_tasks_many_items_share_tasks_and_keep_their_order(engine):
    def get_task_id(item):
        from pyspark import TaskContext

        return item, TaskContext.get().taskAttemptId()

    items, task_ids = zip(*engine.run_tasks(get_task_id, range(70)), strict=True)
    assert items == tuple(range(70))
    assert 4 <= len(set(task_ids)) <= 14


def test_run_tasks_user_error_arrives_unchanged(engine):
    def skip_analysis(item):
        raise AnalysisSkippedError("No admissions.", "no_admissions")

    with pytest.raises(AnalysisSkippedError, match=r"^No admissions\.$") as raised:
        list(engine.run_tasks(skip_analysis, [0]))
    assert raised.value.reason == "no_admissions"


def test_run_tasks_unexpected_error_is_redacted_everywhere(spark, engine, monkeypatch, capfd, caplog):
    with pytest.raises(RuntimeError, match="TASK_VALUE"):
        list(engine.run_tasks(int, ["TASK_VALUE"]))
    monkeypatch.delenv(DEBUG_VARIABLE)
    with pytest.raises(UserError, match=r"Internal error in omop-topics \(ValueError") as raised:
        list(engine.run_tasks(int, ["TASK_VALUE"]))
    logs = spark.cluster.read_logs()
    assert "Finished task" in logs
    assert "TASK_VALUE" not in f"{raised.value} {raised.value.__context__} {capfd.readouterr()} {caplog.text} {logs}"


def test_check_source_reports_cluster_version_and_storage(spark, tmp_path, monkeypatch):
    def get_problems(url=spark.cluster.master_url, snapshot_directory=tmp_path):
        site = build_site(snapshot_directory, url, str(tmp_path / "cdm")).model_copy(update={"work_dir": tmp_path})
        findings = check_source(site, StudySettings(name="s"), CONDITIONS)
        return " ".join(finding.message for finding in findings if finding.level == "problem")

    write_suite_cdm(tmp_path / "cdm")
    assert get_problems() == ""
    assert not list((tmp_path / "shared").iterdir())
    assert "Set url under [execution]" in get_problems(None)
    assert "another master" in get_problems("local[1]")
    assert "cannot write to snapshot_dir" in get_problems(snapshot_directory=tmp_path / "cdm" / "person.csv")
    # This path names a different directory in each process, like a local disk on each machine.
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("omop_topics.study.settings.resolve_settings_path", lambda path, info: path)
        assert "do not share snapshot_dir" in get_problems(snapshot_directory=Path("/proc/self/cwd"))
    monkeypatch.setattr(spark_module, "__version__", "0.0.1")
    assert f"A Spark worker has omop-topics {omop_topics.__version__}, and this is version 0.0.1" in get_problems()


def test_validate_cluster_without_free_cores_times_out(spark, engine, tmp_path, monkeypatch):
    def occupy_core(index):
        (tmp_path / f"started-{index}").touch()
        while not (tmp_path / "finished").exists():
            time.sleep(0.05)

    engine.validate_cluster()
    monkeypatch.setattr(spark_module, "PROBE_TIMEOUT_SECONDS", 0.5)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(list, engine.run_tasks(occupy_core, range(2)))
        try:
            wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
            for url in ("spark://active", spark.url):
                with pytest.raises(UserError, match="Spark ran no task"):
                    SparkEngine(build_site(tmp_path, url)).validate_cluster()
        finally:
            (tmp_path / "finished").touch()


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_study(study, site, directory):
    """Run two rounds of `study` at `site`, its only site."""
    omop_topics.site_run(site, study, directory / "inbox")
    omop_topics.site_run(site, omop_topics.coordinator_run(study, directory / "inbox", directory), directory / "inbox")


def test_site_run_cdm_in_spark_gives_local_sums_without_rows_on_driver(spark, tmp_path, monkeypatch):
    design = {"shared_topics": 3, "order_items": 60, "measurements_per_person": 20, "notes_per_person": 2}
    directory = simulate_site(tmp_path / "cdm", "west", people=2000, labels=600, **design).folder
    analyses = {"topics": {"k": 3}, "process": {"events": "admission"}, "orders": {"k": 3}, "cases": {}}
    study = write_study(tmp_path, privacy={"mechanism": "differential"}, cohort={"visits": "inpatient"}, **analyses)
    settings = {"cases": {"labels": directory / "labels.csv"}, "annotator": {"replace_note_nlp": True}}
    measurements, driver_subjects, read_batches = [], set(), SparkSource.read_batches

    def record_measurement(mechanism, sums, *arguments):
        measurements.append((sums, mechanism(sums, *arguments)))
        return measurements[-1][1]

    def replay_measurement(sums, *arguments):
        """Later queries depend on earlier answers, so both runs must have the same noise."""
        expected_sums, answer = measurements.pop(0)
        np.testing.assert_equal(sums, expected_sums)
        return answer

    def record_subjects(source, sql, subject):
        for batch in read_batches(source, sql, subject):
            driver_subjects.update([subject] * (len(batch) > 1))
            yield batch

    for name in ("add_noise", "select_keys"):
        monkeypatch.setattr(mechanisms, name, partial(record_measurement, getattr(mechanisms, name)))
    run_study(study, write_site(tmp_path / "local", "west", directory, **settings), tmp_path / "local")
    assert len(measurements) > 10
    for name in ("add_noise", "select_keys"):
        monkeypatch.setattr(mechanisms, name, replay_measurement)
    monkeypatch.setattr(SparkSource, "read_batches", record_subjects)
    monkeypatch.setattr(RowStore, "write_batches", None)
    settings |= spark.load_cdm(directory, "private") | {"execution": build_execution(tmp_path)}
    site = write_site(tmp_path / "spark", "west", **settings)
    with use_small_partitions(1000, pickles_tasks=False):
        run_study(study, site, tmp_path / "spark")
    assert not measurements
    assert "CONCEPT" in driver_subjects
    assert driver_subjects <= {"CONCEPT", "CONCEPT_ANCESTOR", "CONCEPT_SYNONYM", "PROVIDER"}
    assert list((tmp_path / "shared").rglob("*.arrow"))
    omop_topics.site_clean(site, force=True)
    assert not list((tmp_path / "shared").iterdir())


@pytest.mark.parametrize("source", ["postgresql", "spark"])
def test_partition_snapshot_on_workers_has_exact_edge_values(spark, suite_settings, postgres, tmp_path, source):
    site = suite_settings if source == "spark" else postgres.load(write_suite_cdm(tmp_path / "cdm"), "for_spark")
    site = {**site, "execution": build_execution(tmp_path, spark.url)}

    def read_partition(snapshot):
        sql = "SELECT person_id, start_day, end_day, start_time FROM cohort NATURAL LEFT JOIN visit_occurrence"
        return os.getpid(), snapshot.db.execute(sql).fetchall()

    with (
        use_small_partitions(100, pickles_tasks=False),
        open_cdm_snapshot(site["cdm"], tmp_path, DataRequirements(), site=site) as snapshot,
    ):
        process_ids, partitions = zip(*snapshot.partition().map(read_partition), strict=True)
    assert len(partitions) == 2
    assert os.getpid() not in process_ids
    visits = {person_id: visit for rows in partitions for person_id, *visit in rows}
    assert sorted(visits) == sorted(PERSON_IDS)
    assert visits[1] == [date(2020, 1, 1), date(2020, 1, 5), datetime(2020, 1, 1, 23, 30)]
    assert visits[3] == [date(1969, 12, 31), date(9999, 12, 31), None]


def test_run_tasks_worker_killed_mid_run_gives_every_result(spark, engine, tmp_path):
    """It is last, because the cluster keeps only one worker."""
    victim = spark.cluster.workers[0]

    def square_item(item):
        if Path.cwd().parents[1].name == "worker-0":
            (tmp_path / "started").touch()
            time.sleep(120)
        while not (tmp_path / "killed").exists():
            time.sleep(0.05)
        return item**2

    with ThreadPoolExecutor(1) as executor:
        results = executor.submit(list, engine.run_tasks(square_item, range(4)))
        try:
            wait_until((tmp_path / "started").exists)
            kill_process_group(victim)
        finally:
            (tmp_path / "killed").touch()
        assert results.result() == [0, 1, 4, 9]
