"""Spark SQL, through Spark Connect (sc://) or the SparkSession that is already running (spark://active)."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.sources.base import (
    ColumnKind,
    Source,
    SourceColumn,
    SourceTable,
    build_missing_schema_error,
    build_query_error,
)
from omop_topics.site.cdm.sources.row_batches import convert_rows
from omop_topics.site.execution.engine import Engine
from omop_topics.site.execution.spark import SparkEngine
from omop_topics.site.execution.spark_sessions import (
    ACTIVE_SESSION,
    CONNECT_SCHEME,
    build_cdm_url,
    close_session,
    connect_session,
    get_active_session,
    get_error_code,
    is_active_session,
    require_pyspark,
    set_properties,
    suppress_query_logs,
)

_KINDS: dict[str, ColumnKind] = {
    **dict.fromkeys(("byte", "short", "integer", "long", "decimal", "float", "double"), "number"),
    **dict.fromkeys(("date", "timestamp", "timestamp_ntz"), "date"),
}


class SparkSource(Source):
    dialect = "spark"

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        require_pyspark()
        self.owns_session = url.startswith(CONNECT_SCHEME)
        if not self.owns_session and not is_active_session(url):
            raise UserError(
                f'For Spark, set cdm = "sc://host:15002" (Spark Connect), or cdm = "{ACTIVE_SESSION}" '
                "where a SparkSession is running."
            )
        if options and not self.owns_session:
            raise UserError(f'[connect] in site.toml cannot configure cdm = "{ACTIVE_SESSION}". Remove [connect].')
        self.session = connect_session(build_cdm_url(url, options)) if self.owns_session else get_active_session()
        self._engine: SparkEngine | None = None

    def get_description(self) -> str:
        with self._translate_errors("its version"):
            return f"Spark {self.session.version}"

    def find_table(self, schema: Sequence[str], name: str, columns: Sequence[str]) -> SourceTable | None:
        """Spark matches names case-insensitively."""
        with self._translate_errors(name.upper()):
            if schema and not self.session.catalog.databaseExists(_quote_path(schema)):
                raise build_missing_schema_error(schema)
            if not self.session.catalog.tableExists(_quote_path([*schema, name])):
                return None
            fields = self.session.table(_quote_path([*schema, name])).schema.fields
        source_columns = [SourceColumn(field.name, _KINDS.get(field.dataType.typeName(), "other")) for field in fields]
        return SourceTable.from_columns([*schema, name], source_columns)

    def _build_data_frame(self, sql: str) -> Any:
        data_frame = self.session.sql(sql)
        data_frame = data_frame.toDF(*(f"c{index}" for index in range(len(data_frame.columns))))
        # The cast preserves the session's local time. PySpark would convert to this machine's time zone.
        return data_frame.selectExpr(
            *(
                f"CAST({name} AS TIMESTAMP_NTZ) AS {name}" if kind == "timestamp" else name
                for name, kind in data_frame.dtypes
            )
        )

    def read_batches(self, sql: str, subject: str) -> Generator[pa.Table]:
        with self._translate_errors(subject):
            # toArrow() would hold the whole result in memory.
            yield from convert_rows(self._build_data_frame(sql).toLocalIterator(), subject)

    def use_engine(self, engine: Engine) -> None:
        if isinstance(engine, SparkEngine) and engine.is_on_cdm_cluster:
            engine.validate_cluster()
            # The engine's own session is long-lived, and may have cached a table's files from before a reload.
            set_properties(self.session, engine.properties)
            self._engine = engine

    def map_batches[R](self, sql: str, subject: str, task: Callable[[Iterator[pa.Table]], R]) -> list[R]:
        if self._engine is None:
            return super().map_batches(sql, subject, task)
        with self._translate_errors(subject):
            return self._engine.map_rows(self._build_data_frame(sql), partial(_run_on_tables, task))

    def cancel_query(self) -> None:
        if self.owns_session:
            with suppress(Exception):
                self.session.interruptAll()

    def close(self) -> None:
        if self.owns_session:
            close_session(self.session)

    @contextmanager
    def _translate_errors(self, subject: str) -> Iterator[None]:
        try:
            with suppress_query_logs():
                yield
        except UserError:
            raise
        except Exception as error:  # From PySpark, gRPC or Py4J.
            raise build_query_error(subject, get_error_code(error)) from None


def _run_on_tables[R](task: Callable[[Iterator[pa.Table]], R], batches: Iterator[pa.RecordBatch]) -> R:
    return task(pa.Table.from_batches([batch]) for batch in batches)


def _quote_path(path: Sequence[str]) -> str:
    return ".".join(f"`{part.replace('`', '``')}`" for part in path)
