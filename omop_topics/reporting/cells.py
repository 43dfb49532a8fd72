"""The cells of a page's tables, as displayed texts and as exact values for sorting and download."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.reporting.blocks import FormattedNumber
from omop_topics.reporting.text import sanitize_table, sanitize_text


def format_cell(value: Any) -> str:
    if isinstance(value, str):
        return sanitize_text(value)
    if isinstance(value, FormattedNumber):
        return value.text
    if value is None or (isinstance(value, numbers.Real) and not math.isfinite(value)):
        return "\N{EN DASH}"
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if abs(float(value)) >= 99.95 or value == 0:
            return f"{value:,.0f}"
        # A small value was rounded at its site. Zero padding, as in 0.00100, would overstate its precision.
        return f"{value:.3g}" if abs(float(value)) < 0.1 else f"{value:#.3g}"
    return sanitize_text(str(value))


def _encode_value(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value and sanitize_text(value)
    if isinstance(value, FormattedNumber):
        return [_encode_value(number) for number in (value.value, *(value.interval or ()))]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return (int(value) if isinstance(value, numbers.Integral) else float(value)) if math.isfinite(value) else None
    return sanitize_text(str(value))


def format_rows(rows: Sequence[Sequence[Any]] | pa.Table, row_count: int) -> list[list[str]]:
    """Return the displayed texts of the first `row_count` of `rows`."""
    if isinstance(rows, pa.Table):
        rows = list(zip(*(column.to_pylist() for column in rows.slice(0, row_count).columns), strict=True))
    return [list(map(format_cell, row)) for row in rows[:row_count]]


def encode_rows(rows: Sequence[Sequence[Any]] | pa.Table) -> str | list[list[list[Any]]]:
    """Return each row as [displayed texts, exact values], without the values if they are the same.

    An Arrow table becomes one string of tab-separated lines. Sanitized text has no tab or line break.
    """
    if isinstance(rows, pa.Table):
        return "\n".join(pc.binary_join_element_wise(*sanitize_table(rows).columns, "\t").to_pylist())
    encoded_rows = []
    for row in rows:
        texts, values = list(map(format_cell, row)), list(map(_encode_value, row))
        encoded_rows.append([texts] if texts == values else [texts, values])
    return encoded_rows
