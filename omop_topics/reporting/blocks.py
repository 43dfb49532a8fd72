"""The blocks of a page. All text is plain: the template escapes it. In prose, backticks mark code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Caveat:
    """A limitation that affects the interpretation of the adjacent results."""

    text: str


@dataclass(frozen=True)
class Definitions:
    """Terms or labels, each with its text."""

    entries: Mapping[str, str]


@dataclass(frozen=True)
class FormattedNumber:
    """A table cell that displays `text`, and that sorts and downloads as `value` and the limits of `interval`."""

    text: str
    value: float | None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class TableBlock:
    """A sortable, searchable table of any length. Floats show three significant digits; None and NaN show a dash."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]] | pa.Table
    """An Arrow table must have only string columns, without nulls."""
    caption: str = ""


@dataclass(frozen=True)
class Card:
    """A titled list with a bar behind each line, such as a topic's top terms."""

    title: str
    lines: Sequence[tuple[str, float, str]]
    """(label, bar length, displayed value). The longest bar fills the card."""
    subtitle: str = ""
    search_terms: Sequence[tuple[str, str, float]] = ()
    """(name, code, weight) of each term that the search finds in this card, displayed or not, heaviest first."""


@dataclass(frozen=True)
class Figure:
    """A chart with tooltips and downloads. Its initial state is saved as figures/<name>.svg."""

    name: str
    """Part of a file name and an element ID, so never derived from a site's or a term's name."""
    chart: dict[str, Any]
    """Vega-Lite, in which `data` may be an Arrow table."""
    caption: str


@dataclass(frozen=True)
class Row:
    """Blocks side by side, wrapping as the width allows."""

    blocks: Sequence[Block]


@dataclass(frozen=True)
class PanelSelector:
    """A menu that shows one panel at a time. Every figure in every panel adds rendering time."""

    label: str
    panels: Mapping[str, Sequence[Block]]


@dataclass(frozen=True)
class CollapsibleBlock:
    """Blocks that are collapsed until `label` is clicked."""

    label: str
    blocks: Sequence[Block]


Block = Heading | Text | Caveat | Definitions | TableBlock | Card | Figure | Row | PanelSelector | CollapsibleBlock


@dataclass(frozen=True, eq=False)
class Section:
    title: str
    blocks: Sequence[Block]
    summary: Sequence[str] = ()
    """Two to four plain sentences. The first is the headline on the report's first screen."""
    tables: Mapping[str, pa.Table] = frozendict()
    """By name. A report writes each as tables/<name>.csv, and offers it below the section."""
    encode_files: Callable[[], Mapping[str, bytes]] = dict
    """Returns the other files that a report writes, by their paths in its directory."""
    summary_figure: Figure | None = None
    """A small chart for the first screen, about 520 by 170 pixels."""
    short_title: str = ""
    """For the navigation bar."""
    methods: Sequence[str] = ()
    """Paragraphs for the report's methods section, in the past tense and with the study's own settings."""
    print_mode: Literal["flow", "one-sheet", "screen-only"] = "flow"
