"""Small user-supplied tables, loaded into memory with their line numbers."""

import re
import unicodedata
import zlib
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from itertools import product
from pathlib import Path
from typing import Any, Self

lazy import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.tabular.header import Column
from omop_topics.tabular.text import MAX_BYTES, build_read_error, validate_file_size
lazy from omop_topics.tabular.reader import TableFile, open_table
lazy from omop_topics.tabular.text_column import NULL_TEXTS
lazy from omop_topics.tabular.time_zones import TimeZoneEvidence, validate_time_zone
lazy from omop_topics.tabular.values import (
    InvalidValueError,
    ValueFormat,
    ValueType,
    connect_in_memory,
    find_format_evidence,
    parse_values,
)

_TWO_DIGIT_YEAR = re.compile(r"^(\d{1,2}[-/. ]\w{1,3}[-/. ])(\d\d)\b")
_TYPOGRAPHY = str.maketrans("\u2010\u2013\u2014\u2212\u2018\u2019\u201c\u201d\0", "----''\"\" ")


@dataclass(frozen=True)
class UserTable:
    """Columns of trimmed text. Errors give the line and never the value, which may be a patient's."""

    name: str
    line_numbers: Sequence[int]
    columns: Mapping[str, list[str]]
    """The requested columns that the file has."""

    @classmethod
    def from_site_table(cls, name: str, cells: Mapping[str, Sequence[str | None]]) -> Self:
        """Create a table from the sorted text columns of a table in the site's database."""
        columns = {column: [(cell or "").strip() for cell in values] for column, values in cells.items()}
        return cls(f"Table {name} (sorted as text)", range(1, max(map(len, columns.values())) + 1), columns)

    def __len__(self) -> int:
        return len(self.line_numbers)

    def build_row_error(self, row: int, problem: str) -> UserError:
        return UserError(f"{self.name}, line {self.line_numbers[row]}: {problem}")

    def get_text(self, column: str) -> list[str]:
        """Return the cells of `column`, which are all empty for an optional column that the file lacks."""
        return self.columns.get(column) or [""] * len(self)

    def parse_column[Value](self, column: str, parse: Callable[[str], Value]) -> list[Value | None]:
        """Return `parse` of each cell of `column`, and None for a blank cell.

        The message of a ValueError from `parse` must complete the sentence "<column> ...".
        """
        cells = self.get_text(column)
        values: dict[str, Value | None] = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = None if cell.lower() in NULL_TEXTS else parse(cell)
            except ValueError as error:
                raise self.build_row_error(cells.index(cell), f"{column} {error}") from None
        return [values[cell] for cell in cells]

    def require_values[Value](self, column: str, values: Sequence[Value | None]) -> list[Value]:
        """Return the parsed `values` of `column`. Raise UserError if any is None."""
        non_null_values = [value for value in values if value is not None]
        if len(non_null_values) < len(values):
            raise self.build_row_error(values.index(None), f"{column} is empty. Fill it in, or delete the row.")
        return non_null_values

    def parse_optional_ids(self, column: str) -> list[int | None]:
        cells = self.get_text(column)
        if all(cell.isascii() and cell.isdecimal() and len(cell) < 19 for cell in cells):
            return list(map(int, cells))
        return self._convert_column(column, "BIGINT", ValueFormat())

    def parse_ids(self, column: str) -> list[int]:
        return self.require_values(column, self.parse_optional_ids(column))

    def parse_times(
        self, column: str, date_order: str | None = None, time_zone: str | None = None
    ) -> list[datetime | None]:
        """Return local times, with midnight for a plain date. `date_order` and `time_zone` are site settings."""
        # Arrow parses only ISO times with no zone, and is many times as fast.
        with suppress(ValueError, OverflowError):
            return list(pa.array(self.get_text(column), pa.string()).cast(pa.timestamp("us")).to_pylist())
        return self._convert_column(
            column, "TIMESTAMP", ValueFormat(date_order, time_zone=time_zone, requires_time_zone=True)
        )

    def parse_dates(
        self, column: str, date_order: str | None = None, time_zone: str | None = None
    ) -> list[date | None]:
        return self._convert_column(
            column, "DATE", ValueFormat(date_order, time_zone=time_zone, requires_time_zone=True)
        )

    def parse_candidate_dates(self, column: str) -> list[set[date] | None]:
        """Return every date that each cell can denote, in either date order and century. Blanks are None."""
        cells = list(dict.fromkeys(self.get_text(column)))
        texts = [_TWO_DIGIT_YEAR.sub(rf"\g<1>{century}\g<2>", cell) for century, cell in product((19, 20), cells)]
        candidates: dict[str, set[date]] = {cell: set() for cell in cells}
        with closing(connect_in_memory()) as db:
            for date_order in ("dmy", "mdy"):
                value_format = ValueFormat(date_order, invalid_as_null=True)
                days = parse_values(db, pa.array(texts, pa.string()), "DATE", column, value_format).to_pylist()
                for cell, day in zip(cells * 2, days, strict=True):
                    candidates[cell].update([day] if day else [])

        def get_candidates(cell: str) -> set[date]:
            if not candidates[cell]:
                raise ValueError("is not a date. Write it as 2024-01-31, or leave it empty.")
            return candidates[cell]

        return self.parse_column(column, get_candidates)

    def _convert_column(self, column: str, target_type: ValueType, value_format: ValueFormat) -> list[Any]:
        cells = self.get_text(column)
        distinct_cells = list(dict.fromkeys(cells))
        texts = pa.array(distinct_cells, pa.string())
        with closing(connect_in_memory()) as db:
            if value_format.time_zone:
                validate_time_zone(db, value_format.time_zone)
            field = "id_decimal_mark" if target_type == "BIGINT" else "date_order"
            if not value_format.date_order and len(field_values := find_format_evidence(db, texts, field)) == 1:
                value_format = replace(value_format, **{field: field_values.pop()})  # type: ignore[arg-type]

            def parse_prefix(count: int) -> pa.ChunkedArray | InvalidValueError:
                try:
                    return parse_values(db, texts[:count], target_type, column, value_format)
                except InvalidValueError as error:
                    return error

            result = parse_prefix(len(texts))
            if isinstance(result, InvalidValueError) and result.kind == "time_zone":
                # The CDM's times are local, so UTC alone cannot be compared with them.
                evidence = TimeZoneEvidence(local_columns={"the CDM's local time"})
                evidence.add_values(db, f"{self.name}: {column}", texts)
                value_format = replace(value_format, time_zone=evidence.infer_time_zone())
                result = parse_prefix(len(texts))
            if isinstance(result, InvalidValueError):
                index = bisect_left(
                    range(len(texts)), True, key=lambda last_index: isinstance(parse_prefix(last_index + 1), UserError)
                )
                error = parse_prefix(index + 1)
                raise self.build_row_error(cells.index(distinct_cells[index]), f"{column} {error.problem}")
        values = dict(zip(distinct_cells, result.to_pylist(), strict=True))
        return [values[cell] for cell in cells]


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores case, repeated spaces, and typographic dashes and quotes."""
    normalized = unicodedata.normalize("NFKC", name).translate(_TYPOGRAPHY)
    return " ".join(normalized.split()).casefold()


def read_user_table(path: Path, columns: Sequence[Column | str]) -> UserTable:
    """Read the named columns of a text file or workbook, wherever its header is."""
    requested_columns = [Column(column) if isinstance(column, str) else column for column in columns]
    required_names = [column.name for column in requested_columns if column.required]
    try:
        validate_file_size(path)
        table = open_table(path, requested_columns)
        indices = table.header.indices
        if table.is_empty:
            raise UserError(f"{path.name} is empty. It needs a header with the columns {', '.join(required_names)}.")
        if missing_names := [name for name in required_names if name not in indices]:
            raise UserError(
                f"{path.name} has no column {' or '.join(missing_names)}. "
                f"Its header needs the columns {', '.join(required_names)}."
            )
        table.header.validate_unique(path.name)
        required_indices = [indices[name] for name in required_names]
        return _collect_rows(table.with_row_shape(max(required_indices, default=0) + 1, required_indices))
    except OSError as error:
        raise build_read_error(path, error) from None
    except EOFError, zlib.error:
        raise UserError(f"{path.name} is damaged or incomplete. Copy it again.") from None


def _collect_rows(table: TableFile) -> UserTable:
    name, header = table.path.name, table.header
    line_numbers: list[int] = []
    columns: dict[str, list[str]] = {column: [] for column in header.indices}
    character_count = 0
    for line_number, cells in table.read_rows():
        character_count += sum(map(len, cells))
        if character_count > MAX_BYTES:
            raise UserError(f"{name} unpacks to over the limit of {MAX_BYTES >> 20} MB.")
        if "".join(cells[len(header.cells) :]).strip():
            raise UserError(
                f"{name}, line {line_number}: more cells than the header has. "
                f"Put quotes around any value that holds {table.syntax.delimiter!r}."
            )
        line_numbers.append(line_number)
        for column, index in header.indices.items():
            columns[column].append(cells[index].strip() if index < len(cells) else "")
    return UserTable(name, line_numbers, columns)
