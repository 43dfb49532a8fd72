"""A PostgreSQL source. Rows are transferred by COPY and parsed by Arrow, without creating Python objects."""

import codecs
import io
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import Empty, Queue
from typing import Any, cast

import psycopg2
import psycopg2.errorcodes
import pyarrow as pa
import pyarrow.csv
from sqlalchemy.exc import DBAPIError

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.sources.base import (
    RETRY_HINT,
    ExtractionInterruptedError,
    Source,
    SourceColumn,
    SourceTable,
    build_missing_schema_error,
    build_query_error,
    match_name,
)
from omop_topics.site.cdm.sources.discovery import POSTGRES_KINDS
from omop_topics.site.cdm.sources.urls import create_engine, describe_driver_error, parse_database_url
from omop_topics.study.settings import PASSWORD_VARIABLE

BLOCK_BYTES = 8 * 2**20
_CONNECTION_DEFAULTS = {
    "application_name": "omop-topics",
    "connect_timeout": "20",
    # Keepalives stop a firewall from dropping an idle connection during a long query, and detect a dropped one.
    "keepalives_idle": "60",
}
_ARROW_TYPES = {20: pa.int64(), 21: pa.int64(), 23: pa.int64(), 700: pa.float64(), 701: pa.float64()}
_ARROW_DATES = {1082: pa.date32(), 1114: pa.timestamp("us")}
"""Both mappings are keyed by PostgreSQL type OID."""
_WINDOWS_1252_FALLBACK = "omop_topics_windows_1252"
_PASSWORD_HINT = f"Put the password in the environment variable {PASSWORD_VARIABLE} or PGPASSWORD, or in .pgpass."
_CONNECTION_ERRORS = {
    "no password supplied": f"PostgreSQL asks for a password, and none was given. {_PASSWORD_HINT}",
    "authentication failed": f"PostgreSQL refused the user name or the password. {_PASSWORD_HINT}",
    "pg_hba.conf": "PostgreSQL does not accept this account from this machine. Ask your DBA, or try ?sslmode=require.",
    "does not exist": "PostgreSQL has no such database or user. Check cdm in site.toml.",
    "permission denied": "This account may not connect to the database. Ask your DBA to GRANT CONNECT.",
    "invalid dsn": "site.toml has an option, in [connect] or after the ? of cdm, that PostgreSQL does not recognize.",
    "SSL": "The encrypted connection to PostgreSQL failed. Check sslmode and sslrootcert in the URL.",
}
_TABLE_LOOKUP_SQL = """SELECT n.nspname, c.relname, pg_table_is_visible(c.oid) FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND lower(c.relname) = lower(%s)"""


class PostgresSource(Source):
    dialect = "postgres"
    has_snapshot_isolation = True

    def __init__(self, url_text: str, options: Mapping[str, Any]) -> None:
        url = parse_database_url(url_text).set(drivername="postgresql+psycopg2")
        url = url.set(query={**_CONNECTION_DEFAULTS, **url.query})
        try:
            self.pooled_connection = create_engine(url, {**options, "client_encoding": "utf8"}).raw_connection()
        except (psycopg2.Error, DBAPIError) as error:
            default_reason = "Could not reach PostgreSQL. Check the host and port in site.toml, and the network."
            reason = next(
                (reason for pattern, reason in _CONNECTION_ERRORS.items() if pattern in str(error)), default_reason
            )
            raise UserError(f"{reason} {describe_driver_error(error, url, options)}") from None
        self.connection = cast(Any, self.pooled_connection.driver_connection)
        # A SQL_ASCII server stores bytes unvalidated, and fails on those that are invalid in the client's encoding.
        self.is_sql_ascii = self.connection.get_parameter_status("server_encoding") == "SQL_ASCII"
        with self._translate_errors("its settings"):
            self.connection.rollback()
            # One transaction gives a consistent view of all tables.
            self.connection.set_session(isolation_level="REPEATABLE READ", readonly=True)
            self.connection.cursor().execute("SET LOCAL DateStyle = 'ISO'; SET LOCAL extra_float_digits = 3")

    def get_description(self) -> str:
        return f"PostgreSQL {self.connection.server_version // 10_000}"

    def find_table(self, schema: Sequence[str], name: str, columns: Sequence[str]) -> SourceTable | None:
        with self._translate_errors(name.upper()):
            tables = self._fetch_rows(_TABLE_LOOKUP_SQL, name)
            if schema:
                matched_schema = match_name(
                    schema[-1], [row[0] for row in self._fetch_rows("SELECT nspname FROM pg_namespace")]
                )
                is_other_database = len(schema) > 1 and schema[0].lower() != self.connection.info.dbname.lower()
                if matched_schema is None or is_other_database:
                    raise build_missing_schema_error(schema)
                schemas = {table: owner for owner, table, _ in tables if owner == matched_schema}
            else:
                schemas = {table: owner for owner, table, is_visible in tables if is_visible}
            if (table := match_name(name, schemas)) is None:
                return None
            path = (schemas[table], table)
            description = self._describe_query(f"SELECT * FROM {self._quote_path(path)}")
        return SourceTable.from_columns(
            path, [SourceColumn(column.name, POSTGRES_KINDS.get(column.type_code, "other")) for column in description]
        )

    def can_write(self, table: SourceTable) -> bool:
        with self._translate_errors(table.path[-1].upper()):
            privilege_sql = "SELECT has_table_privilege(%s, 'INSERT, UPDATE, DELETE, TRUNCATE')"
            return bool(self._fetch_rows(privilege_sql, self._quote_path(table.path))[0][0])

    def read_batches(self, sql: str, subject: str) -> Generator[pa.Table]:
        with self._translate_errors(subject):
            type_ids = [column.type_code for column in self._describe_query(sql)]
            partial_row = b""
            with self._stream_copy(sql) as blocks:
                for block in blocks:
                    block = partial_row + block
                    end = _find_last_row_end(block)
                    partial_row = block[end:]
                    if end:
                        rows = memoryview(block)[:end]
                        yield _parse_rows(_convert_to_utf8(rows) if self.is_sql_ascii else rows, type_ids)

    def cancel_query(self) -> None:
        with suppress(psycopg2.Error):
            self.connection.cancel()

    def close(self) -> None:
        self.pooled_connection.invalidate()

    @contextmanager
    def _stream_copy(self, sql: str) -> Iterator[Iterator[bytes]]:
        """Yield an iterator over the CSV blocks of `sql`.

        It raises the server's error, so truncation is never silent.
        """
        sink = _QueueWriter()
        cursor = self.connection.cursor()
        encoding = "SQL_ASCII" if self.is_sql_ascii else "UTF8"

        def run_copy() -> None:
            try:
                # psycopg2 writes row by row, and a BufferedWriter accepts each row without running Python code.
                with io.BufferedWriter(sink, BLOCK_BYTES) as writer:
                    cursor.copy_expert(f"COPY ({sql}) TO STDOUT (FORMAT csv, ENCODING '{encoding}')", writer)
            finally:
                sink.blocks.put(b"")

        def iterate_blocks() -> Iterator[bytes]:
            yield from iter(sink.blocks.get, b"")
            copy_future.result()

        # The savepoint lets the transaction continue if the reader stops early and the COPY is cancelled.
        cursor.execute("SAVEPOINT reading")
        with ThreadPoolExecutor(1) as executor:
            copy_future = executor.submit(run_copy)
            try:
                yield iterate_blocks()
            finally:
                if not copy_future.done():
                    self.cancel_query()
                while not copy_future.done():
                    with suppress(Empty):
                        sink.blocks.get(timeout=0.05)
                with suppress(psycopg2.Error):
                    cursor.execute("ROLLBACK TO reading; RELEASE reading")

    def _fetch_rows(self, sql: str, *parameters: str) -> list[tuple[Any, ...]]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return list(cursor.fetchall())

    def _describe_query(self, sql: str) -> Any:
        with self.connection.cursor() as cursor:
            cursor.execute(f"SELECT * FROM ({sql}) AS described LIMIT 0")
            return cursor.description

    def _quote_path(self, path: Sequence[str]) -> str:
        return ".".join(psycopg2.extensions.quote_ident(part, self.connection) for part in path)

    @contextmanager
    def _translate_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except psycopg2.Error as error:
            with suppress(psycopg2.Error):
                self.connection.rollback()
            raise _build_error(error.pgcode, subject) from None


class _QueueWriter(io.RawIOBase):
    def __init__(self) -> None:
        self.blocks: Queue[bytes] = Queue(maxsize=2)

    def writable(self) -> bool:
        return True

    def write(self, block: Any) -> int:
        self.blocks.put(bytes(block))
        return len(block)


def _build_error(code: str | None, subject: str) -> UserError:
    if code is None or code.startswith(("08", "57P")):
        return ExtractionInterruptedError(
            f"The connection to PostgreSQL was lost while reading {subject}. {RETRY_HINT}"
        )
    if code == psycopg2.errorcodes.INSUFFICIENT_PRIVILEGE:
        return ExtractionInterruptedError(
            f"This account may not read {subject}. Ask your DBA to grant it USAGE on the schema and SELECT "
            "on the table: the site kit has the GRANT script."
        )
    if code == psycopg2.errorcodes.QUERY_CANCELED:
        return ExtractionInterruptedError(
            f"PostgreSQL cancelled the query for {subject}. If statement_timeout did that, ask your DBA to "
            f"raise it for this account. {RETRY_HINT}"
        )
    if code in (psycopg2.errorcodes.CHARACTER_NOT_IN_REPERTOIRE, psycopg2.errorcodes.UNTRANSLATABLE_CHARACTER):
        return UserError(
            f"{subject} has text that is invalid in the database's own encoding (SQLSTATE {code}). "
            "Ask your DBA to correct those rows or to convert the database to UTF-8."
        )
    try:
        name = psycopg2.errorcodes.lookup(code).lower().replace("_", " ")
    except KeyError:
        name = "error"
    return build_query_error(subject, f"{name}, SQLSTATE {code}")


def _decode_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_1252_FALLBACK, _decode_windows_1252)


def _convert_to_utf8(rows: memoryview) -> memoryview:
    """Keep valid UTF-8 and read other bytes as Windows-1252, since one SQL_ASCII table may hold both."""
    return memoryview(str(rows, "utf-8", _WINDOWS_1252_FALLBACK).encode())


def _find_last_row_end(block: bytes) -> int:
    """Return the offset after the last complete row. A newline ends a row if an even number of quotes precede it."""
    end = block.rfind(b"\n") + 1
    quote_count = block.count(b'"', 0, end) if b'"' in block else 0
    while quote_count % 2:
        previous_end = block.rfind(b"\n", 0, end - 1) + 1
        quote_count -= block.count(b'"', previous_end, end)
        end = previous_end
    return end


def _parse_rows(rows: memoryview, type_ids: Sequence[int]) -> pa.Table:
    def read_csv(types_by_oid: dict[int, pa.DataType]) -> pa.Table:
        types = {str(index): types_by_oid.get(type_id, pa.string()) for index, type_id in enumerate(type_ids)}
        return pyarrow.csv.read_csv(
            pa.BufferReader(rows),
            pyarrow.csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(rows) + 1),
            pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        )

    try:
        return read_csv(_ARROW_TYPES | _ARROW_DATES)
    except pa.ArrowInvalid:
        # Arrow cannot parse 'infinity' or the year 10000, so this block's dates are returned as text.
        return read_csv(_ARROW_TYPES)
