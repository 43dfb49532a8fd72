"""Conversion of a source's batch of rows to the snapshot's types and conventions."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import reduce

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.dates import FALLBACK_SUFFIX, MAX_UNKNOWN_DAY, MIN_UNKNOWN_DAY
from omop_topics.site.cdm.extraction.extractors import Query
from omop_topics.tabular.values import ValueFormat, ValueType, connect_in_memory, parse_values

ARROW_TYPES: frozendict[ValueType, pa.DataType] = frozendict(
    {
        "BIGINT": pa.int64(),
        "DOUBLE": pa.float64(),
        "DATE": pa.date32(),
        "TIMESTAMP": pa.timestamp("us"),
        "VARCHAR": pa.string(),
    }
)
_TYPE_ERRORS = (duckdb.InvalidInputException, duckdb.ConversionException, duckdb.NotImplementedException)


@dataclass(frozen=True)
class BatchConverter:
    query: Query
    types: Mapping[str, ValueType]
    value_format: ValueFormat

    @property
    def schema(self) -> pa.Schema:
        names = [name for name in self.query.columns if not name.endswith(FALLBACK_SUFFIX)]
        return pa.schema({name: ARROW_TYPES[self.types[name]] for name in names})

    def convert_batch(self, batch: pa.Table) -> pa.Table:
        """Return `batch`, whose columns are in the query's order, with `schema` and without empty rows."""
        query = self.query
        try:
            columns = {
                name: _convert_column(column, self.types[name], f"{query.subject}.{cdm_name}", self.value_format)
                for column, (name, cdm_name) in zip(batch.columns, query.columns.items(), strict=True)
            }
        except (*_TYPE_ERRORS, pa.ArrowNotImplementedError):
            raise UserError(
                f"{query.subject} holds values of a type that cannot be read. Give its columns the CDM's types."
            ) from None
        rows = pa.table(columns)
        # Spreadsheets save an empty row as a line of delimiters.
        if all(column.null_count for column in rows.columns):
            rows = rows.filter(reduce(pc.or_, (column.is_valid() for column in rows.columns)))
        columns = dict(zip(rows.column_names, map(normalize_values, rows.columns), strict=True))
        for name in [name for name in columns if name.endswith(FALLBACK_SUFFIX)]:
            day = name.removesuffix(FALLBACK_SUFFIX)
            columns[day] = _fill_unknown_dates(columns[day], columns.pop(name))
        return pa.table(columns)


def _convert_column(
    column: pa.ChunkedArray, target_type: ValueType, label: str, value_format: ValueFormat
) -> pa.ChunkedArray:
    arrow_type = ARROW_TYPES[target_type]
    if column.type == arrow_type or (
        target_type == "TIMESTAMP" and pa.types.is_timestamp(column.type) and not column.type.tz
    ):
        return column.cast(arrow_type, safe=False)
    is_exact = pa.types.is_null(column.type) or (
        pa.types.is_integer(column.type) and target_type in ("BIGINT", "DOUBLE")
    )
    is_text = pa.types.is_string(column.type) and not (target_type == "DOUBLE" and value_format.decimal_mark == ",")
    if is_exact or is_text:
        # Arrow parses only plain numbers and ISO dates, which covers nearly every column.
        with suppress(pa.ArrowInvalid):
            return column.cast(arrow_type)
    # Other formats are slow to parse, so each distinct value is parsed once.
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    distinct_values = column.unique()
    with closing(connect_in_memory()) as db:
        parsed_values = parse_values(db, distinct_values, target_type, label, value_format)
    return parsed_values.cast(arrow_type).take(pc.index_in(column, distinct_values))


def normalize_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` as stored: text is trimmed, empty text and non-finite numbers are null, and dates are clamped."""
    if column.null_count == len(column) or pa.types.is_integer(column.type):
        return column
    if pa.types.is_temporal(column.type):
        return _clamp_dates(column)
    if pa.types.is_string(column.type):
        # CHAR columns and fixed-width exports pad their text.
        if any(map(_has_padding, column.chunks)):
            column = pc.ascii_trim(column, " ")
        is_usable = pc.binary_length(column).cast(pa.bool_())
    else:
        is_usable = pc.is_finite(column)
    return column if pc.all(is_usable).as_py() else pc.if_else(is_usable, column, None)


def _has_padding(text: pa.StringArray) -> bool:
    """Return False if no value starts or ends with a space. It takes a fraction of the time of trimming."""
    _, offset_buffer, data_buffer = text.buffers()
    if not (len(text) and data_buffer):
        return False
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, 4 * text.offset)
    data = np.frombuffer(data_buffer, np.uint8)
    return any((data.take(indices, mode="clip") == ord(" ")).any() for indices in (offsets, offsets - 1))


def _clamp_dates(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """'infinity' and years after 9999 mean "no end yet". Clamping them keeps date arithmetic in range."""
    bounds = (date.min, date.max, date.max)
    if pa.types.is_timestamp(column.type):
        bounds = (datetime.min, datetime.max, datetime(9999, 12, 31))
    first, last, replacement = (pa.scalar(bound, column.type) for bound in bounds)
    smallest, largest = pc.min_max(column).values()
    if smallest.value < first.value:
        column = pc.if_else(pc.less(column, first), first, column)
    return pc.if_else(pc.greater(column, last), replacement, column) if largest.value > last.value else column


def _fill_unknown_dates(days: pa.ChunkedArray, fallback_times: pa.ChunkedArray) -> pa.ChunkedArray:
    if fallback_times.null_count == len(fallback_times):
        return days

    def is_known(values: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.and_(pc.greater(values, MIN_UNKNOWN_DAY), pc.less(values, MAX_UNKNOWN_DAY)).fill_null(False)

    fallback_days = fallback_times.cast(pa.date32(), safe=False)
    return pc.if_else(pc.and_not(is_known(fallback_days), is_known(days)), fallback_days, days)
