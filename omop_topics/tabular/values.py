"""The value parser: DuckDB SQL that converts a column of any type to an id, number, date or time.

An invalid value stops the query. DuckDB's own message would quote the value, so these expressions raise one
that holds only the column's name and the value's shape, such as 99/99/9999.
"""

import re
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Literal

import duckdb
import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.tabular.date_sql import build_local_timestamp
from omop_topics.tabular.number_sql import build_id_conversion, build_number_conversion
from omop_topics.tabular.text_column import TextColumn, bind_regex_groups, bind_variable, quote_text

type ValueType = Literal["BIGINT", "DOUBLE", "DATE", "TIMESTAMP", "VARCHAR"]

ZONED_TYPES = ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ")
_UTC_OFFSET = r"'\d[t :]\d\d?[:.]?\d\d[\d:.,]* ?(?:[ap]\.? ?m\.?)? ?(z|utc|gmt)? ?(?:([+-])(\d\d?):?(\d\d)?)?$'"
TIME_ZONE_FIX = 'Set time_zone in site.toml to the hospital\'s zone, as in time_zone = "America/New_York"'
_PROBLEMS = {
    "whole": "is not a whole number of at most 64 bits{shape}. Correct it",
    "rounded": "was rounded by a spreadsheet or stored as a floating-point number{shape}, so its last digits are "
    "lost. Start again from the original data, with ids as integers or text",
    "id_decimal_mark": "ends in three zeros that could be decimals or thousands{shape}. Write ids as plain digits",
    "number": "is not a number{shape}. Correct or empty it",
    "decimal_mark": "has a comma that could mark decimals or thousands{shape}. "
    "Write numbers with a decimal point and no thousands separator",
    "date": "is not a date{shape}. Write it as 2024-01-31 or 2024-01-31 14:30",
    "counted": "is not a date but a number that could count from any day{shape}. Write dates as 2024-01-31",
    "year": "is not a date with a four-digit year{shape}. Write dates as 2024-01-31",
    "date_order": "could be day first or month first{shape}. "
    'Set date_order = "dmy" or "mdy" in site.toml, or write dates as 2024-01-31',
    "wrong_date_order": "does not follow date_order in site.toml{shape}. Write dates as 2024-01-31",
    "time_zone": f"has a UTC offset{{shape}}. {TIME_ZONE_FIX}",
}
_DAY_ABOVE_TWELVE = r"(1[3-9]|[23]\d)"
_EVIDENCE_PATTERNS = {
    "date_order": {
        "dmy": rf"^{_DAY_ABOVE_TWELVE}[-/. ]+\d\d?[-/. ]",
        "mdy": rf"^\d\d?[-/. ]+{_DAY_ABOVE_TWELVE}[-/. ]",
    },
    "decimal_mark": {
        ",": r",(\d{1,2}|\d{4,})($|[eE])|^-?(0|\d{4,}),",
        ".": r"\.(\d{1,2}|\d{4,})($|[eE])|^-?(0|\d{4,})\.|,\d+[.,]",
    },
    # An id has no fraction, so the mark in 1.234 separates thousands, and the other mark is the decimal one.
    "id_decimal_mark": {
        decimal: rf"^-?(0|\d{{4,}})[{decimal}]000$|[{group}]([1-9]\d\d|\d[1-9]\d|\d\d[1-9]|\d{{3}}[.,]\d+)$"
        for decimal, group in (".,", ",.")
    },
}
_DATABASE_LOCK = Lock()


@dataclass(frozen=True)
class ValueFormat:
    """A table's conventions, which a single value may leave ambiguous."""

    date_order: str | None = None
    decimal_mark: str | None = None
    id_decimal_mark: str | None = None
    epoch_dates: bool = False
    time_zone: str | None = None
    """The zone to which times with a UTC offset are converted."""
    requires_time_zone: bool = False
    """Whether a UTC offset is an error when `time_zone` is None. Otherwise the offset is dropped."""
    invalid_as_null: bool = False


class InvalidValueError(UserError):
    def __init__(self, kind: str, column: str, shape: str) -> None:
        self.kind = kind
        self.problem = _PROBLEMS[kind].format(shape=f" (written like {shape})") + "."
        self._arguments = kind, column, shape
        super().__init__(f"{column} has a value that {self.problem}")

    def __reduce__(self) -> tuple[type[InvalidValueError], tuple[str, str, str]]:
        return InvalidValueError, self._arguments


def parse_value_error(error: Exception) -> InvalidValueError | None:
    """Return the cause of a DuckDB error, if one of these expressions raised it."""
    match = re.match(r"[\w ]+: unreadable\|(\w+)\|([^|]+)\|(.*)", str(error))
    return InvalidValueError(*match.groups()) if match else None


@cache
def _create_empty_database() -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": "", "threads": 1})
    return db.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")


def connect_in_memory() -> duckdb.DuckDBPyConnection:
    """Connect to the process's empty database for small inputs, which downloads no extension and writes no file."""
    with _DATABASE_LOCK:
        return _create_empty_database().cursor().execute("SET enable_progress_bar = false")


def parse_values(
    db: duckdb.DuckDBPyConnection,
    values: pa.Array,
    target_type: ValueType,
    label: str,
    value_format: ValueFormat,
) -> pa.ChunkedArray:
    """Convert `values` to `target_type`, or raise InvalidValueError."""
    relation = db.from_arrow(pa.table({"raw_value": values}))
    sql = build_conversion("raw_value", str(relation.types[0]), target_type, label, value_format)
    try:
        return relation.project(sql).to_arrow_table()[0]
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        raise parse_value_error(error) or error from None


def find_format_evidence(db: duckdb.DuckDBPyConnection, values: pa.Array, field: str) -> set[str]:
    """Return each value of the ValueFormat `field` that one of `values` implies, as 25/12/2024 implies "dmy"."""
    relation = db.from_arrow(pa.table({"raw_value": values}))
    return {
        field_value
        for field_value, pattern in _EVIDENCE_PATTERNS[field].items()
        if relation.filter(f"regexp_matches(trim(CAST(raw_value AS VARCHAR)), '{pattern}')").limit(1).fetchall()
    }


def build_conversion(
    value: str, source_type: str, target_type: ValueType, label: str, value_format: ValueFormat
) -> str:
    """Return SQL for `value`, of DuckDB type `source_type`, as `target_type`. `label` names the column in errors."""
    column = TextColumn(f"CAST({value} AS VARCHAR)", label, value_format.invalid_as_null)
    if target_type == "VARCHAR":
        return column.text
    if target_type == "BIGINT":
        return build_id_conversion(value, source_type, column, value_format.id_decimal_mark)
    if target_type == "DOUBLE":
        # Through text, a 32-bit 48.1 stays 48.1 and a DECIMAL becomes the nearest double.
        return build_number_conversion(column, value_format.decimal_mark)
    is_typed = source_type.startswith(("DATE", "TIMESTAMP"))
    if source_type.startswith(ZONED_TYPES):
        value = f"CAST({value} AS TIMESTAMPTZ)"
    local_timestamp = (
        f"CAST({value} AS TIMESTAMP)"
        if is_typed
        else build_local_timestamp(column, value_format.date_order, value_format.epoch_dates)
    )
    if value_format.time_zone:
        zone = quote_text(value_format.time_zone)
        local_time = f"timezone({zone}, timezone('UTC', parsed.local_timestamp - to_minutes(parsed.minutes)))"
    elif value_format.requires_time_zone:
        local_time = column.build_error("time_zone")
    else:
        return f"CAST({local_timestamp} AS {target_type})"
    is_unchanged = "parsed.minutes IS NULL"
    if target_type == "DATE" and not label.endswith("time"):
        # Exports write a plain date as 2024-01-31T00:00:00Z.
        is_unchanged += " OR parsed.local_timestamp = CAST(parsed.local_timestamp AS DATE)"
    parsed = f"{{'local_timestamp': {local_timestamp}, 'minutes': {build_utc_offset(value, source_type)}}}"
    body = f"CASE WHEN {is_unchanged} THEN parsed.local_timestamp ELSE {local_time} END"
    return f"CAST({bind_variable('parsed', parsed, body)} AS {target_type})"


def build_utc_offset(value: str, source_type: str) -> str:
    """Return SQL for the UTC offset of `value` in minutes, which is null where it has none."""
    if source_type.startswith(ZONED_TYPES):
        return f"CASE WHEN isfinite(CAST({value} AS TIMESTAMPTZ)) THEN 0 END"
    if source_type != "VARCHAR":
        return "CAST(NULL AS INTEGER)"
    minutes = "CAST(zone.c AS INTEGER) * 60 + coalesce(TRY_CAST(zone.d AS INTEGER), 0)"
    body = f"CASE WHEN zone.b = '+' THEN {minutes} WHEN zone.b = '-' THEN -({minutes}) WHEN zone.a <> '' THEN 0 END"
    return bind_regex_groups("zone", TextColumn(value, "").normalized, _UTC_OFFSET, body)
