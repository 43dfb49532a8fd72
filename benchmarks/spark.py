"""Round 1 of a private study on a standalone Spark cluster with two one-core workers, against the local engine.

Both read the same Parquet files. Linux only.
"""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow.dataset
import tomlkit
lazy from support.spark_cluster import LOOPBACK_PROPERTIES, start_cluster

import omop_topics
from benchmarks.measure import measure_in_subprocess, print_table
from benchmarks.studies import draw_seed, simulate_cdm, write_site, write_toml
from omop_topics.registry.specs import SPECS
from omop_topics.site.execution.spark_sessions import get_shared_session

SIMULATION_PARAMETERS = {"measurements_per_person": 40, "notes_per_person": 3, "labels": 3040}


def get_cpu_seconds(process_ids):
    """Return the CPU time of the processes and of their descendants, including those that have exited."""
    roots = [psutil.Process(process_id) for process_id in process_ids]
    processes = [process for root in roots for process in (root, *root.children(recursive=True))]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def run_locally(site, study):
    omop_topics.site_run(site, study, site.parent / "out")
    return get_cpu_seconds([os.getpid()])


def run_on_spark(site, study, cdm, master_url, worker_ids):
    """Return the seconds to start Spark and register the tables, the round's CPU seconds, and the JVM's peak MB."""
    start = time.perf_counter()
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    session = get_shared_session(master_url, {**LOOPBACK_PROPERTIES, "spark.sql.warehouse.dir": site.parent})
    for path in cdm.glob("*.parquet"):
        session.sql(f"CREATE TABLE {path.stem} USING parquet LOCATION '{path}'")
    startup_seconds, process_ids = time.perf_counter() - start, [os.getpid(), *worker_ids]
    startup_cpu_seconds = get_cpu_seconds(process_ids)
    omop_topics.site_run(site, study, site.parent / "out")
    cpu_seconds = get_cpu_seconds(process_ids) - startup_cpu_seconds
    java_status = Path(f"/proc/{session.sparkContext._gateway.proc.pid}/status").read_text()
    session.stop()
    return startup_seconds, cpu_seconds, int(java_status.split("VmHWM:")[1].split()[0]) / 1024


def measure_engines(cdm, study, cluster, directory):
    """Return the table's row for `cdm`."""
    local = measure_in_subprocess(run_locally, write_site(directory / "local", "site", cdm), study)
    shutil.rmtree(directory / "local")
    site = write_site(directory / "spark", "site", cdm)
    execution = {"engine": "spark", "url": cluster.master_url, "snapshot_dir": "shared"}
    write_toml(site, **tomlkit.loads(site.read_text()).unwrap() | {"cdm": "spark://active", "execution": execution})
    worker_ids = [worker.pid for worker in cluster.workers]
    spark = measure_in_subprocess(run_on_spark, site, study, cdm, cluster.master_url, worker_ids)
    shutil.rmtree(directory / "spark")
    startup_seconds, cpu_seconds, java_peak_mb = spark.value
    seconds = spark.seconds - startup_seconds
    return [
        pyarrow.dataset.dataset(cdm / "person.parquet").count_rows(),
        *(local.seconds, seconds, seconds / local.seconds, startup_seconds, local.value, cpu_seconds),
        *map(round, (local.peak_mb, spark.peak_mb, java_peak_mb)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=1_000_000, help="Simulate this many people, and a tenth of it.")
    parser.add_argument("--cdm", type=Path, nargs="+", help="Use these simulated CDM directories instead.")
    parser.add_argument("--analyses", nargs="+", choices=list(SPECS), default=list(SPECS))
    parser.add_argument("--quick", action="store_true", help="The same as --people 50000.")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        directory, cdms = Path(temporary), [cdm.resolve() for cdm in options.cdm or ()]
        tables = {name: {} for name in options.analyses}
        study = write_toml(directory / "study.toml", name="benchmark", cohort={"visits": "inpatient"}, **tables)
        if not cdms:
            max_person_count, seed = 50_000 if options.quick else options.people, draw_seed()
            print(f"Simulated with seed {seed}.")
            for person_count in (max_person_count // 10, max_person_count):
                cdms.append(directory / f"cdm-{person_count}")
                simulate_cdm(cdms[-1], people=person_count, seed=seed, **SIMULATION_PARAMETERS)
        # This run compiles the kernels.
        measure_in_subprocess(run_locally, write_site(directory / "compiling", "site", cdms[0]), study)
        with start_cluster(directory) as cluster:
            rows = [measure_engines(cdm, study, cluster, directory) for cdm in cdms]
    print_table(
        f"Round 1 of a private study ({', '.join(options.analyses)}), snapshot included",
        [
            *("People", "Local, s", "Spark, s", "Times the local", "Starting Spark, s", "Local CPU, s", "Spark CPU, s"),
            *("Local peak MB", "Driver's Python, peak MB", "Driver's JVM, peak MB"),
        ],
        rows,
    )


if __name__ == "__main__":
    main()
