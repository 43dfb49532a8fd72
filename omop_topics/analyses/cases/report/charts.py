"""The charts of the cases section."""

from collections.abc import Mapping, Sequence
from typing import Any

from omop_topics.analyses.cases.shared.bounds import METRIC_NAMES, Proportion
from omop_topics.reporting.theme import (
    ACCENT,
    CONTRAST,
    FOREGROUND,
    LEGEND_ABOVE,
    MUTED,
    PALETTE,
    Chart,
    build_chart_data,
    build_layer,
    encode_field,
    wrap_panels,
)

type Rows = Sequence[Mapping[str, Any]]


def get_point_fields(proportion: Proportion) -> dict[str, float | None]:
    """Return the fields value, low and high of a point with its 95% interval. The value is None if suppressed."""
    low, high = proportion.interval
    return {"value": proportion.value, "low": low, "high": high}


def _encode_percent(field: str, title: str | None, **scale: Any) -> dict[str, Any]:
    return encode_field(
        f"{field}:Q", title=title, axis={"format": "%", "tickCount": 5, "labelOverlap": True}, scale=scale
    )


def _build_estimate_layers(title: str | None, where: str = "", **scale: Any) -> list[Chart]:
    """Return the layers of an interval and of its point estimate."""
    tooltip = [
        encode_field(f"{field}:Q", title=label, format=".1%")
        for field, label in (("value", "Estimate"), ("low", "Lower limit"), ("high", "Upper limit"))
    ]
    interval = {"x": _encode_percent("low", title, **scale), "x2": {"field": "high"}, "tooltip": tooltip}
    point = {"x": _encode_percent("value", title, **scale), "tooltip": tooltip}
    return [
        build_layer("rule", interval, where=where, strokeWidth=2),
        build_layer("circle", point, where=where, size=45, opacity=1),
    ]


def _encode_series(field: str, names: Sequence[str], colors: Sequence[str], **legend: Any) -> dict[str, Any]:
    return {
        "yOffset": encode_field(f"{field}:N", scale={"domain": names, "paddingOuter": 0.6}),
        "color": encode_field(
            f"{field}:N", scale={"domain": names, "range": colors}, title=None, legend={**LEGEND_ABOVE, **legend}
        ),
    }


def _facet_by_metric(panel: Chart, rows: Rows) -> Chart:
    facet = encode_field("metric:N", sort=list(METRIC_NAMES.values()), title=None)
    chart = {
        "data": build_chart_data(rows),
        "facet": facet,
        "spec": {**panel, "width": 165},
        "spacing": 28,
        "resolve": {"axis": {"x": "independent"}},
    }
    return wrap_panels(chart, len(METRIC_NAMES), 250)


def build_algorithm_chart(rows: Rows, methods: Sequence[str]) -> Chart:
    """Return the pooled and per-site metrics chart. `rows` have method, metric, pooled and the point fields."""
    site_x = _encode_percent("value", None, domain=[0, 1])
    site_ticks = build_layer("tick", {"x": site_x}, where="!datum.pooled", color=MUTED, opacity=0.7, size=16)
    interval, point = _build_estimate_layers(None, "datum.pooled", domain=[0, 1])
    point["mark"]["color"] = FOREGROUND
    y = encode_field("method:N", scale={"domain": methods}, title=None)
    return _facet_by_metric(
        {"encoding": {"y": y}, "layer": [site_ticks, interval, point], "height": {"step": 30}}, rows
    )


def build_external_validation_chart(rows: Rows, origins: Sequence[str], methods: Sequence[str]) -> Chart:
    """Return the external validation chart. `rows` have origin, method, metric and the point fields."""
    y = encode_field("origin:N", scale={"domain": origins}, title="Training site")
    panel = {
        "encoding": {"y": y, **_encode_series("method", methods, PALETTE[: len(methods)], columns=1)},
        "layer": _build_estimate_layers(None, zero=False, nice=True),
        "height": len(origins) * (42 if len(origins) < 12 else 22),
    }
    return _facet_by_metric(panel, rows)


def build_source_chart(rows: Rows, labels: Sequence[str], title: str, width: int = 480) -> Chart:
    """Return a chart of proportions by notes and by codes. `rows` have label, source and the point fields."""
    y = encode_field("label:N", scale={"domain": labels}, title=None)
    return {
        "data": build_chart_data(rows),
        "encoding": {"y": y, **_encode_series("source", ["Notes", "Codes"], [ACCENT, CONTRAST])},
        "layer": _build_estimate_layers(title),
        "width": width,
        "height": len(labels) * (28 if len(labels) < 12 else 16),
    }


def build_bar_chart(rows: Rows, title: str, number_format: str) -> Chart:
    """Return a bar chart in the order of `rows`, which have name and value."""
    encoding = {
        "x": encode_field("value:Q", title=title, axis={"format": number_format, "tickCount": 5}),
        "y": encode_field("name:N", sort=None, title=None, axis={"labelLimit": 480}),
    }
    return {"data": build_chart_data(rows), **build_layer("bar", encoding), "width": 320, "height": {"step": 20}}
