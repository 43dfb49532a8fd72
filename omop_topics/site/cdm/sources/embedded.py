"""Sources that DuckDB reads in process: the base class, and a .duckdb file."""

import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.database import ROW_GROUP_SIZE, connect_database, quote_identifier
from omop_topics.site.cdm.sources.base import (
    SourceColumn,
    SourceTable,
    build_missing_schema_error,
    build_query_error,
    match_name,
    normalize_column_name,
)
from omop_topics.site.cdm.sources.column_types import get_value_type
from omop_topics.site.cdm.sources.local_times import LocalSource
from omop_topics.study.settings import SiteSettings
from omop_topics.tabular.values import (
    ZONED_TYPES,
    ValueFormat,
    build_conversion,
    find_format_evidence,
    parse_value_error,
)

ROWS_PER_BATCH = 4 * ROW_GROUP_SIZE
NOTES_PER_BATCH = 8192
_ID_SAMPLE_ROWS = 10_000


class EmbeddedSource(LocalSource):
    dialect = "duckdb"
    # DuckDB turns one long list into a hash join, and each further query would read the file again.
    ids_per_list = 10**9

    def __init__(self, site: SiteSettings, path: Path | None = None) -> None:
        self.db = connect_database(
            path, work_dir=site.work_dir, memory_limit_mb=max(200, site.memory_limit_mb // 4), read_only=True
        )
        self.db.execute("SET enable_external_file_cache = false")

    def read_batches(self, sql: str, subject: str) -> Generator[pa.Table]:
        with self.translate_errors(subject):
            batch_size = NOTES_PER_BATCH if subject == "NOTE" else ROWS_PER_BATCH
            for batch in self.db.sql(sql).to_arrow_reader(batch_size):
                yield pa.Table.from_batches([batch])

    def cancel_query(self) -> None:
        self.db.interrupt()

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def translate_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException, OSError, EOFError, zlib.error) as error:
            raise parse_value_error(error) or self.explain_error(error, subject) from None

    def explain_error(self, error: Exception, subject: str) -> UserError:
        return build_query_error(subject, type(error).__name__)

    def create_view(self, name: str, rows_sql: str, requested_columns: Sequence[str]) -> SourceTable:
        """Create a view `name` over `rows_sql` and return it. Its ids are integers, so filters and joins are exact."""
        types = {
            column: source_type
            for column, source_type, *_ in self.db.execute(f"DESCRIBE {rows_sql}").fetchall()
            if normalize_column_name(column) in requested_columns
            or normalize_column_name(column).removesuffix("time") in requested_columns
        }
        id_columns = [
            column
            for column in types
            if normalize_column_name(column).endswith("_id")
            and get_value_type(normalize_column_name(column)) == "BIGINT"
        ]
        id_format = self._infer_id_format(rows_sql, [column for column in id_columns if types[column] == "VARCHAR"])
        expressions, columns = [], []
        for column, source_type in types.items():
            value = quote_identifier(column)
            if column in id_columns:
                value = build_conversion(
                    value, source_type, "BIGINT", f"{name.upper()}.{normalize_column_name(column)}", id_format
                )
            expressions.append(f"{value} AS {quote_identifier(column)}")
            # An instant has no date until it is converted to the hospital's zone, after the query.
            is_date = source_type.startswith(("DATE", "TIMESTAMP")) and not source_type.startswith(ZONED_TYPES)
            columns.append(SourceColumn(column, "number" if column in id_columns else "date" if is_date else "other"))
        select = f"SELECT {', '.join(expressions) or 1} FROM ({rows_sql})"
        self.db.execute(f"CREATE OR REPLACE TEMP VIEW {quote_identifier(name)} AS {select}")
        table = SourceTable.from_columns([name], columns)
        self.register_time_columns(table, requested_columns)
        return table

    def _infer_id_format(self, rows_sql: str, text_columns: Sequence[str]) -> ValueFormat:
        """Decide from the first rows whether 12.000 is 12 or 12000. Without evidence, such an id is an error."""
        if not text_columns:
            return ValueFormat()
        column_list = ", ".join(map(quote_identifier, text_columns))
        sample = f"SELECT unnest([{column_list}]) FROM ({rows_sql} LIMIT {_ID_SAMPLE_ROWS})"
        marks = find_format_evidence(self.db, self.db.sql(sample).to_arrow_table()[0], "id_decimal_mark")
        return ValueFormat(id_decimal_mark=marks.pop() if len(marks) == 1 else None)


class DuckDbFileSource(EmbeddedSource):
    def __init__(self, path: Path, site: SiteSettings) -> None:
        self.path = path
        try:
            super().__init__(site, path)
        except duckdb.Error as error:
            if any(pattern in str(error).lower() for pattern in ("lock", "another process", "already")):
                raise UserError(
                    "The CDM's DuckDB file is open for writing in another program. Close it there and run again."
                ) from None
            raise UserError(
                "cdm in site.toml points to a file that cannot be read as a DuckDB or SQLite database. "
                "For CSV or Parquet files, give the directory that contains them, unpacked."
            ) from None

    def get_description(self) -> str:
        return "a DuckDB file"

    def get_file_stamp(self) -> str:
        return format_file_stamp(self.path)

    def find_table(self, schema: Sequence[str], name: str, columns: Sequence[str]) -> SourceTable | None:
        with self.translate_errors(name.upper()):
            tables = self.db.execute(
                "SELECT table_schema, table_name FROM information_schema.tables WHERE table_catalog = 'stored'"
            ).fetchall()
            matched_schema = match_name(schema[-1], [row[0] for row in tables]) if schema else "main"
            if matched_schema is None:
                raise build_missing_schema_error(schema)
            table = match_name(name, [row[1] for row in tables if row[0] == matched_schema])
            if table is None:
                return None
            return self.create_view(
                name, f"FROM stored.{quote_identifier(matched_schema)}.{quote_identifier(table)}", columns
            )


def format_file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{path.name} {status.st_size} {status.st_mtime_ns}"
