"""Sanitizing the text that sites, studies and leads supply. Every page, chart and report table passes through here."""

import re
from collections.abc import Collection
from typing import Any

lazy import pyarrow as pa
lazy import pyarrow.compute as pc

MAX_LABEL_LENGTH = 120
_LINE_BREAKS_AND_TABS = re.compile("[\t-\r\x85\u2028\u2029]+")
_PLANE_END_NONCHARACTERS = "".join(chr(plane << 16 | code) for plane in range(17) for code in (0xFFFE, 0xFFFF))
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f"  # Control characters, which XML forbids
    "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # Bidirectional controls, which reorder the text around them
    f"\ud800-\udfff\ufdd0-\ufdef{_PLANE_END_NONCHARACTERS}]"  # Surrogates and noncharacters
)
# Vega looks strings up in plain JavaScript objects, so these crash its parser or blank a chart.
_VEGA_RESERVED = re.compile(
    r"if|constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|to(Locale)?String|valueOf|__\w+__"
)
_EXPRESSION_KEYS = ("calculate", "expr", "filter", "test")


def sanitize_text(text: str) -> str:
    """Replace line breaks and tabs with a space, and other unprintable characters with U+FFFD."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", _LINE_BREAKS_AND_TABS.sub(" ", text))


def sanitize_table(table: pa.Table) -> pa.Table:
    """Apply `sanitize_text` to every string column."""
    for index, field in enumerate(table.schema):
        if pa.types.is_string(field.type) or pa.types.is_large_string(field.type):
            values = table.column(index).unique().drop_null()
            if not "".join(texts := values.to_pylist()).isprintable():
                sanitized = pa.array(map(sanitize_text, texts), field.type)
                table = table.set_column(index, field, sanitized.take(pc.index_in(table.column(index), values)))
    return table


def _build_label(text: str, used_labels: Collection[str]) -> str:
    label = sanitize_text(text)
    if len(label) > MAX_LABEL_LENGTH:
        label = f"{label[: MAX_LABEL_LENGTH - 1]}\N{HORIZONTAL ELLIPSIS}"
    while label in used_labels or _VEGA_RESERVED.fullmatch(label):
        label += "\N{ZERO WIDTH SPACE}"
    return label


def sanitize_specification(specification: dict[str, Any]) -> dict[str, Any]:
    """Return a Vega-Lite specification whose strings are safe to draw.

    Equal strings stay equal and distinct ones distinct, so categories, sort orders and menus still match the data.
    Expressions are code and are left unchanged: they must refer to user text through a field or a parameter.
    """
    labels: dict[str, str] = {}
    used_labels: set[str] = set()

    def sanitize_node(node: Any, key: str = "") -> Any:
        if isinstance(node, dict):
            return {name: sanitize_node(child, name) for name, child in node.items()}
        if isinstance(node, list | tuple):
            # A list holds values of one type, and a curve is a long list of integers.
            return node if node and type(node[0]) is int else [sanitize_node(child, key) for child in node]
        if not isinstance(node, str) or key in _EXPRESSION_KEYS:
            return node
        if node not in labels:
            labels[node] = _build_label(node, used_labels)
            used_labels.add(labels[node])
        # Vega-Lite copies a title into an expression without escaping its backslashes.
        return labels[node].replace("\\", "\N{SET MINUS}") if key == "title" else labels[node]

    return dict(sanitize_node(specification))
