"""Streaming of query results from a source into a local table or a dataset, with the snapshot's types."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.database import ROW_GROUP_SIZE, Database, quote_identifier
from omop_topics.site.cdm.dates import FALLBACK_SUFFIX
from omop_topics.site.cdm.extraction.batch_conversion import ARROW_TYPES, BatchConverter
from omop_topics.site.cdm.extraction.extractors import Query
from omop_topics.site.cdm.sources.base import Source
from omop_topics.site.cdm.sources.local_times import LocalSource
from omop_topics.site.execution.row_store import Dataset, RowStore, concatenate_datasets
from omop_topics.tabular.time_zones import validate_time_zone
from omop_topics.tabular.values import (
    InvalidValueError,
    ValueFormat,
    ValueType,
    connect_in_memory,
    find_format_evidence,
)

MAX_BUFFERED_BYTES = 64 * 2**20
_TYPES_BY_AMBIGUITY = {"date_order": ("DATE", "TIMESTAMP"), "decimal_mark": ("DOUBLE",), "id_decimal_mark": ("BIGINT",)}


@dataclass(frozen=True)
class RowTransfer:
    """The rows of `queries`, with the columns in `types`."""

    source: Source
    types: Mapping[str, ValueType]
    queries: Sequence[Query]
    date_order: str | None = None
    time_zone: str | None = None
    build_full_query: Callable[[Sequence[str]], Query] | None = None
    """Returns an unfiltered query for some columns, from whose rows an ambiguous date or number format is inferred."""

    @property
    def stored_types(self) -> dict[str, ValueType]:
        return {name: value_type for name, value_type in self.types.items() if not name.endswith(FALLBACK_SUFFIX)}

    def store_table(self, db: Database, table: str) -> None:
        """Create `table` in one transaction. A column that the queries lack is NULL."""
        self._infer_format_and_run(partial(self._write_table, db, table))

    def store_dataset(self, store: RowStore, key: str = "person_id") -> Dataset:
        """Return the rows as a dataset. A column that the queries lack is absent."""
        if not self.queries:
            return Dataset(pa.schema({name: ARROW_TYPES[value] for name, value in self.stored_types.items()}))

        def write_dataset(converters: Sequence[BatchConverter]) -> Dataset:
            datasets = [Dataset(converters[0].schema)]
            for converter in converters:
                query, task = converter.query, partial(_write_batches, store, converter, key)
                datasets += self.source.map_batches(query.sql, query.subject, task)
            return concatenate_datasets(datasets)

        return self._infer_format_and_run(write_dataset)

    def _infer_format_and_run[R](self, write: Callable[[Sequence[BatchConverter]], R]) -> R:
        source, queries = self.source, self.queries
        if self.time_zone:
            with closing(connect_in_memory()) as db:
                validate_time_zone(db, self.time_zone)
        # A server returns all zoned values in its session's time zone. Each file can have a different one.
        value_format = ValueFormat(
            self.date_order,
            epoch_dates=source.epoch_dates,
            time_zone=self.time_zone,
            requires_time_zone=isinstance(source, LocalSource),
        )
        while True:
            try:
                return write([BatchConverter(query, self.types, value_format) for query in queries])
            except InvalidValueError as error:
                if error.kind == "time_zone" and isinstance(source, LocalSource):
                    value_format = replace(value_format, time_zone=source.inferred_time_zone)
                    continue
                ambiguous_types = _TYPES_BY_AMBIGUITY.get(error.kind, ())
                columns = [name for name in queries[0].columns if self.types[name] in ambiguous_types]
                if not columns or self.build_full_query is None or getattr(value_format, error.kind):
                    raise
                query, task = self.build_full_query(columns), partial(_detect_formats, error.kind)
                formats = set[str]().union(*source.map_batches(query.sql, query.subject, task))
                if len(formats) > 1:
                    raise UserError(
                        f"{queries[0].subject} mixes two {'date' if 'dmy' in formats else 'number'} formats. "
                        "Export it with dates as 2024-01-31 and numbers as 1234.5."
                    ) from None
                if not formats:
                    raise
                value_format = replace(value_format, **{error.kind: formats.pop()})  # type: ignore[arg-type]

    def _write_table(self, db: Database, table: str, converters: Sequence[BatchConverter]) -> None:
        def insert_rows(rows: pa.Table) -> None:
            if len(rows):
                values = (quote_identifier(name) if name in rows.column_names else "NULL" for name in self.stored_types)
                # A registered view would keep every batch in memory until the commit; a relation does not.
                db.from_arrow(rows).project(", ".join(values)).insert_into(quote_identifier(table))

        db.begin()
        try:
            columns = ", ".join(f"{quote_identifier(name)} {value}" for name, value in self.stored_types.items())
            db.execute(f"CREATE OR REPLACE TABLE {quote_identifier(table)} ({columns})")
            buffered_rows: list[pa.Table] = []
            for converter in converters:
                with closing(self.source.prefetch_batches(converter.query.sql, converter.query.subject)) as batches:
                    for batch in batches:
                        rows = pa.concat_tables([*buffered_rows, converter.convert_batch(batch)])
                        # DuckDB would write a partial row group now, and rewrite it when it merges row groups.
                        flush_count = len(rows) - len(rows) % ROW_GROUP_SIZE * (rows.nbytes <= MAX_BUFFERED_BYTES)
                        insert_rows(rows.slice(0, flush_count))
                        buffered_rows = [rows.slice(flush_count)]
            for rows in buffered_rows:
                insert_rows(rows)
        except BaseException:
            db.rollback()
            raise
        db.commit()


def _write_batches(store: RowStore, converter: BatchConverter, key: str, batches: Iterator[pa.Table]) -> Dataset:
    return store.write_batches(converter.schema, map(converter.convert_batch, batches), key)


def _detect_formats(field: str, batches: Iterator[pa.Table]) -> set[str]:
    """Return the values of the ValueFormat attribute `field` for which `batches` contain evidence."""
    with closing(connect_in_memory()) as db:
        columns = (column for batch in batches for column in batch.columns)
        return {value for column in columns for value in find_format_evidence(db, column.unique(), field)}
