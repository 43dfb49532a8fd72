"""A standalone Spark cluster on loopback: a master and two workers with one core each."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import pyarrow.parquet as pq
from support.availability import skip_unavailable
from support.cdm_files import read_tables
from support.postgres import find_free_port

LOOPBACK_PROPERTIES = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
SHORT_LIVED_JVM_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote "
    "-XX:ReservedCodeCacheSize=200m -XX:MetaspaceSize=300m"
)
"""They reduce the CPU time of a JVM that does little work."""


@dataclass
class Cluster:
    master_url: str
    directory: Path
    workers: list[subprocess.Popen]

    def read_logs(self):
        """Return the logs of the master, the workers and their executors."""
        paths = [*self.directory.glob("*.log"), *self.directory.glob("worker-*/app-*/*/std*")]
        return "\n".join(path.read_text(errors="replace") for path in paths)


def kill_process_group(process):
    """Kill a daemon of the cluster with its executors. Their Python processes exit when their input closes."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_port(port, process, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"{process.args} did not listen on port {port}.")


@contextmanager
def start_cluster(directory):
    """Yield a Cluster whose files are in `directory`. Its workers may still be starting."""
    if find_spec("pyspark") is None or which("java") is None:
        skip_unavailable("PySpark or Java is not installed")
    spark_home, port = Path(find_spec("pyspark").origin).parent, find_free_port()
    environment = {
        **os.environ,
        "SPARK_HOME": str(spark_home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(directory / "local"),
        "SPARK_DAEMON_JAVA_OPTS": f"{SHORT_LIVED_JVM_OPTIONS} -Dspark.master.rest.enabled=false",
    }
    with ExitStack() as stack:

        def start_daemon(name, class_name, *arguments):
            process = subprocess.Popen(
                [
                    *("bash", spark_home / "bin" / "spark-class", f"org.apache.spark.deploy.{class_name}"),
                    *("--host", "127.0.0.1", "--webui-port", "0", *arguments),
                ],
                env=environment,
                stdout=stack.enter_context((directory / f"{name}.log").open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(kill_process_group, process)
            return process

        master_url = f"spark://127.0.0.1:{port}"
        # A worker that finds no master waits up to 15 seconds before its next attempt.
        wait_for_port(port, start_daemon("master", "master.Master", "--port", str(port)))
        options = ("--cores", "1", "--memory", "2g", master_url)
        workers = [
            start_daemon(name, "worker.Worker", "--work-dir", directory / name, *options)
            for name in ("worker-0", "worker-1")
        ]
        yield Cluster(master_url, directory, workers)


def register_cdm(session, directory, schema, parquet_directory):
    """Create `schema` with the tables of the CDM in `directory`, which are copied to `parquet_directory`."""
    session.sql(f"CREATE SCHEMA {schema}")
    for name, rows in read_tables(directory):
        file = parquet_directory / f"{schema}_{name}.parquet"
        pq.write_table(rows.read_all(), file, coerce_timestamps="us")
        session.sql(f"CREATE TABLE {schema}.{name} USING parquet LOCATION '{file.as_posix()}'")
    return f"spark_catalog.{schema}"
