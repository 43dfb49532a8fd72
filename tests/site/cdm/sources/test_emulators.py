"""The engine suite through BigQuery's and Snowflake's real drivers, on emulators that `make emulators` installs.

The emulators translate to DuckDB, so they test the drivers and the catalog calls, but not the vendors' SQL parsers.
"""

import socket
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa
import pytest
from support.availability import skip_unavailable
from support.cdm_files import read_tables
from support.engine_suite import EngineSuite, write_suite_cdm
from support.postgres import find_free_port
from support.spark_cluster import wait_for_port
lazy from google.auth.credentials import AnonymousCredentials
lazy from google.cloud import bigquery
lazy from snowflake import connector as snowflake_connector

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[4]


@contextmanager
def start_emulator(name, *arguments):
    """Yield the port of the emulator `name`, which its own Python runs with `arguments` and then the port."""
    python, port = CHECKOUT / ".venv" / "emulators" / name / "bin" / "python", find_free_port()
    if not python.exists():
        skip_unavailable("the emulators are not installed: make emulators")
    with subprocess.Popen([python, *arguments, str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            wait_for_port(port, process)
            yield port
        finally:
            process.kill()


def read_suite_tables(directory, sql_types):
    """Yield the name, the column types and the rows of each table. `sql_types` has the engine's name for each kind."""

    def get_kind(field):
        if field.name.endswith("_date"):
            return "date"
        if pa.types.is_integer(field.type) or field.name in ("subject_id", "cohort_definition_id"):
            return "integer"
        return "float" if pa.types.is_floating(field.type) else "time" if pa.types.is_temporal(field.type) else "text"

    for name, reader in read_tables(write_suite_cdm(directory)):
        rows = [
            [None if value is None else str(value) for value in row.values()] for row in reader.read_all().to_pylist()
        ]
        yield name, {field.name: sql_types[get_kind(field)] for field in reader.schema}, rows


class TestBigQuery(EngineSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def cdm(cls, tmp_path_factory):
        get_addresses = socket.getaddrinfo

        def resolve_loopback(host, *arguments, **options):
            assert host == "127.0.0.1"
            return get_addresses(host, *arguments, **options)

        script = CHECKOUT / "tests" / "emulators" / "serve_bigquery.py"
        with start_emulator("bigquery", script) as port, pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", resolve_loopback)
            # Default credentials would query a metadata server, and the Storage API has its own endpoint.
            endpoint = {"api_endpoint": f"http://127.0.0.1:{port}"}
            client = bigquery.Client("project", AnonymousCredentials(), client_options=endpoint)
            client._ensure_bqstorage_client = lambda *arguments, **options: None
            # The emulator reports a failed jobs.query as HTTP 200, which the client takes for an empty result.
            client.query_and_wait = lambda sql, job_config, **options: client.query(sql, job_config).result()
            client.create_dataset("cdm")
            sql_types = {"date": "DATE", "integer": "INT64", "float": "FLOAT64", "time": "DATETIME", "text": "STRING"}
            for name, columns, rows in read_suite_tables(tmp_path_factory.mktemp("bigquery"), sql_types):
                fields = [bigquery.SchemaField(*column) for column in columns.items()]
                table = client.create_table(bigquery.Table(f"project.cdm.{name}", fields))
                assert not client.insert_rows_json(table, [dict(zip(columns, row, strict=True)) for row in rows])
            url = "bigquery://project?user_supplied_client=True"
            yield {"cdm": url, "cdm_schema": "cdm", "connect": {"client": client}}


class TestSnowflake(EngineSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def cdm(cls, tmp_path_factory):
        with (
            start_emulator("snowflake", "-m", "fakesnow", "--server", "--port") as port,
            pytest.MonkeyPatch.context() as patch,
        ):
            # At login the driver would otherwise query the metadata servers of three clouds.
            patch.setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true")
            patch.setenv("SNOWFLAKE_HOME", str(tmp_path_factory.mktemp("snowflake-home")))
            options = {
                "account": "emulator",
                "protocol": "http",
                "client_out_of_band_telemetry_enabled": False,
                "enable_server_session_keep_alive_auto_detection": False,
            }
            address = {"user": "analyst", "password": "any", "host": "127.0.0.1", "port": port}
            sql_types = {
                "date": "DATE",
                "integer": "NUMBER(38, 0)",
                "float": "FLOAT",
                "time": "TIMESTAMP_NTZ",
                "text": "VARCHAR",
            }
            with closing(
                snowflake_connector.connect(**address, **options, database="OMOP", schema="CDM")
            ) as connection:
                cursor = connection.cursor()
                for name, columns, rows in read_suite_tables(tmp_path_factory.mktemp("snowflake"), sql_types):
                    cursor.execute(f"CREATE TABLE {name} ({', '.join(map(' '.join, columns.items()))})")
                    cursor.executemany(f"INSERT INTO {name} VALUES ({', '.join(['%s'] * len(columns))})", rows)
            yield {"cdm": f"snowflake://analyst:any@127.0.0.1:{port}/omop", "cdm_schema": "cdm", "connect": options}
