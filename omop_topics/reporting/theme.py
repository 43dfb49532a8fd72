"""The theme of all charts, and the parts of Vega-Lite specifications that they share."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from omop_topics.common.settings_types import NETWORK

type Chart = dict[str, Any]
"""Vega-Lite, in which `data` may be an Arrow table."""
_FIELD_TYPES = frozendict(Q="quantitative", N="nominal", O="ordinal")
FOREGROUND, MUTED, ACCENT, CONTRAST = "#1c2733", "#8a96a3", "#0072b2", "#d55e00"
# Based on the Okabe-Ito palette, which is distinguishable with the common color vision deficiencies.
PALETTE = [ACCENT, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", CONTRAST, "#7a5c00", "#6a5acd"]
LEGEND_ABOVE = frozendict(orient="top", symbolOpacity=1, columns=4)
"""A legend beside a chart would be off a phone's screen."""

CONFIG: dict[str, Any] = {
    "font": "Arial, Liberation Sans, sans-serif",
    "background": "white",
    "view": {"stroke": None, "continuousWidth": 420, "continuousHeight": 260},
    "mark": {"color": ACCENT, "tooltip": True},
    "range": {"category": PALETTE, "heatmap": {"scheme": "blues"}, "ramp": {"scheme": "blues"}},
    "title": {"fontSize": 13, "anchor": "start", "color": FOREGROUND},
    "header": {"labelFontSize": 12, "titleFontSize": 12},
    "legend": {"labelFontSize": 11, "titleFontSize": 11, "labelLimit": 240},
    "axis": {
        "gridColor": "#edf0f3",
        "domainColor": MUTED,
        "tickColor": MUTED,
        "labelFontSize": 11,
        "labelLimit": 420,
        "maxExtent": 440,
        "labelSeparation": 4,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titleColor": FOREGROUND,
    },
}


def build_chart_data(rows: pa.Table | Iterable[Mapping[str, Any]]) -> pa.Table:
    """Return `rows` as an Arrow table, for the `data` of a chart."""
    return rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(list(rows))


def encode_field(typed_name: str, **properties: Any) -> dict[str, Any]:
    """Return a field definition. `typed_name` ends in the initial of the field's type, as in "lag:Q"."""
    name, _, initial = typed_name.rpartition(":")
    return {"field": name, "type": _FIELD_TYPES[initial], **properties}


def build_layer(mark_type: str, encoding: Mapping[str, Any], *, where: str = "", **mark_properties: Any) -> Chart:
    """Return a unit specification, of the rows that satisfy the Vega expression `where`."""
    transform = {"transform": [{"filter": where}]} if where else {}
    return {"mark": {"type": mark_type, **mark_properties}, "encoding": dict(encoding), **transform}


def wrap_panels(chart: Chart, max_columns: int, panel_width: int) -> Chart:
    """Return the facet or concat `chart` in `max_columns` columns. The page uses fewer if they do not fit."""
    return {**chart, "columns": max_columns, "usermeta": {"panelWidth": panel_width}}


def build_site_color(sites: Iterable[str]) -> dict[str, Any]:
    """Return a color encoding for `sites`, with the network in FOREGROUND. More sites than PALETTE are all grey."""
    site_set = set(sites)
    names = sorted(site_set - {NETWORK})
    fits_palette = len(names) <= len(PALETTE)
    colors = dict(zip(names, PALETTE if fits_palette else [MUTED] * len(names), strict=False))
    if NETWORK in site_set:
        colors[NETWORK] = FOREGROUND
    scale = {"domain": list(colors), "range": list(colors.values())}
    return encode_field("site:N", scale=scale, legend={"title": None, **LEGEND_ABOVE} if fits_palette else None)
