"""The charts of the topics section, built from lists of records."""

from collections.abc import Mapping, Sequence
from typing import Any

from omop_topics.reporting.theme import (
    ACCENT,
    CONTRAST,
    FOREGROUND,
    MUTED,
    PALETTE,
    Chart,
    build_chart_data,
    build_layer,
    build_site_color,
    encode_field,
    wrap_panels,
)

type Rows = Sequence[Mapping[str, Any]]
PANEL_SIZE = 230


def _encode_flag(field: str, true_color: str, false_color: str) -> dict[str, Any]:
    return encode_field(f"{field}:N", scale={"domain": [True, False], "range": [true_color, false_color]}, legend=None)


def build_heat_map(cells: Rows, rows: Sequence[str], columns: Sequence[str], titles: tuple[str, str, str]) -> Chart:
    """Return a heat map. `cells` have `row`, `column` and a `value` in [0, 1]; `titles` label those three fields."""
    step = max(3, min(44 if max(len(rows), len(columns)) <= 8 else 16, 640 // max(len(rows), len(columns))))
    label_options = {"labelFontSize": min(11, step), "labelOverlap": step < 7, "ticks": step >= 7}
    y_axis = {"titleAngle": 0, "titleAlign": "right", "titleX": -6, "titleY": -6, **label_options}
    encoding = {
        "x": encode_field(
            "column:N", title=titles[1], scale={"domain": columns}, axis={"labelLimit": 110, **label_options}
        ),
        "y": encode_field("row:N", title=titles[0], scale={"domain": rows}, axis=y_axis),
    }
    color_scale = {"domain": [0, 1], "range": ["#ffffff", "#08457e"], "interpolate": "lab"}
    layers = [build_layer("rect", {"color": encode_field("value:Q", title=titles[2], scale=color_scale)}, aria=False)]
    if step > 30:
        text_color = {"condition": {"test": "datum.value > 0.55", "value": "white"}, "value": FOREGROUND}
        layers.append(build_layer("text", {"text": encode_field("value:Q", format=".2f"), "color": text_color}))
    size = {"width": step * len(columns), "height": step * len(rows)}
    return {
        "data": build_chart_data(cells),
        "encoding": encoding,
        "layer": layers,
        **size,
        "usermeta": {"hasFixedWidth": True},
    }


def build_bipartite_graph(links: Rows, left: Sequence[str], right: Sequence[str], sites: tuple[str, str]) -> Chart:
    """Return a bipartite graph. `links` have indices `a` in `left` and `b` in `right`, a `cosine` and `matched`."""
    height, width = max(len(left), len(right)), 150
    y = encode_field("a:Q", axis=None, scale={"domain": [height - 0.5, -0.5], "nice": False})
    edges = {
        "x": {"value": 0},
        "x2": {"value": width},
        "y": y,
        "y2": {"field": "b"},
        "strokeWidth": encode_field("cosine:Q", scale={"domain": [0.2, 1], "range": [0.4, 5]}, legend=None),
        "color": _encode_flag("matched", ACCENT, MUTED),
        "tooltip": [encode_field("cosine:Q", title="Cosine", format=".2f")],
    }
    layers = [{"data": build_chart_data(links), **build_layer("rule", edges, opacity=0.6, aria=False)}]
    for site, names, x, alignment in ((sites[0], left, -6, "right"), (sites[1], right, width + 6, "left")):
        text = {"x": {"value": x}, "text": encode_field("name:N"), "tooltip": encode_field("name:N")}
        style: dict[str, Any] = {"align": alignment, "limit": 420, "color": FOREGROUND}
        labels = build_layer("text", {**text, "y": y}, fontSize=11, **style)
        heading = build_layer("text", {**text, "y": {"value": -12}}, fontSize=13, fontWeight="bold", **style)
        layers += [
            {"data": build_chart_data({"a": index, "name": name} for index, name in enumerate(names)), **labels},
            {"data": build_chart_data([{"name": site}]), **heading},
        ]
    return {"layer": layers, "width": width, "height": 16 * height, "usermeta": {"hasFixedWidth": True}}


def build_rate_scatter(points: Rows, line: Rows, title: str, axes: tuple[str, str], log_scale: bool = False) -> Chart:
    """Return a scatter plot. `points` have `x`, `y` and `outlier`; `line` has the `x` and `y` of two endpoints."""
    scale = {"type": "log", "nice": False, "padding": 10} if log_scale else {"zero": True}
    axis = {"format": "~%", "tickCount": 4 if log_scale else 5, "labelOverlap": True}
    position = {
        channel: encode_field(f"{channel}:Q", title=axis_title, scale=scale, axis=axis)
        for channel, axis_title in zip("xy", axes, strict=True)
    }
    markers = build_layer(
        "circle",
        {**position, "color": _encode_flag("outlier", CONTRAST, ACCENT)},
        size=45 if len(points) < 100 else 12,
        opacity=0.7,
        aria=False,
    )
    layers = [
        {"data": build_chart_data(line), **build_layer("line", position, color=MUTED, strokeDash=[4, 3])},
        {"data": build_chart_data(points), **markers},
    ]
    return {"layer": layers, "title": title, "width": PANEL_SIZE, "height": PANEL_SIZE}


def concat_panels(charts: Sequence[Chart]) -> Chart:
    return wrap_panels({"concat": charts}, 2 if len(charts) == 4 else 3, charts[0]["width"] + 80)


def build_interval_chart(rows: Rows, title: str) -> Chart:
    """Return an interval plot. `rows` have `label`, `value`, `low`, `high` and `highlighted`."""
    x_properties = {"title": title, "scale": {"zero": False, "padding": 12, "nice": False}, "axis": {"tickCount": 6}}
    return {
        "data": build_chart_data(rows),
        "encoding": {
            "y": encode_field("label:N", title=None, scale={"domain": [row["label"] for row in rows]}),
            "color": _encode_flag("highlighted", ACCENT, MUTED),
            "tooltip": [encode_field(f"{name}:Q", format=".4~g") for name in ("value", "low", "high")],
        },
        "layer": [
            build_layer("rule", {"x": encode_field("low:Q", **x_properties), "x2": {"field": "high"}}, strokeWidth=2),
            build_layer("circle", {"x": encode_field("value:Q", **x_properties)}, size=80, opacity=1),
        ],
        "width": 420,
        "height": {"step": 22 if len(rows) <= 20 else 14},
    }


def build_site_rate_chart(points: Rows, topics: Sequence[str], title: str) -> Chart:
    """Return a dot plot of each site's rate of `topics`. `points` have `topic`, `site` and `rate`."""
    encoding = {
        "x": encode_field("rate:Q", title=title, axis={"format": "~%", "tickCount": 4}),
        "y": encode_field("topic:N", title=None, scale={"domain": topics}, axis={"labelLimit": 300}),
        "color": build_site_color(point["site"] for point in points),
    }
    layer = build_layer("circle", encoding, size=70, opacity=0.85)
    return {"data": build_chart_data(points), **layer, "width": 220, "height": {"step": 20}}


def build_prevalence_chart(points: Rows, topics: Sequence[str]) -> Chart:
    """Return a panel of rates by `measure`. `points` also have `topic`, `site`, `rate`, `ci_low` and `ci_high`."""
    sites = {point["site"] for point in points}
    x_properties = {"title": "People in the topic", "axis": {"format": "~%", "tickCount": 5}}
    panel = {
        "encoding": {
            "y": encode_field("topic:N", title=None, sort=topics),
            "yOffset": encode_field("site:N", scale={"paddingOuter": 1}),
            "color": build_site_color(sites),
        },
        "layer": [
            build_layer(
                "rule", {"x": encode_field("ci_low:Q", **x_properties), "x2": {"field": "ci_high"}}, aria=False
            ),
            build_layer("circle", {"x": encode_field("rate:Q", **x_properties)}, opacity=1, aria=False),
        ],
        "width": 250,
        "height": len(topics) * (12 + 6 * min(len(sites), len(PALETTE))),
    }
    chart = {"data": build_chart_data(points), "facet": encode_field("measure:N", title=None), "spec": panel}
    return wrap_panels(chart, 2, 400)


def build_k_selection_chart(candidates: Rows) -> Chart:
    """Return the perplexity and mean cosine by k.

    `candidates` have `site`, `k`, `mean_cosine`, `chosen` and `excess`, the relative excess over the site's lowest
    perplexity.
    """
    ticks = sorted({row["k"] for row in candidates})
    encoding = {
        "x": encode_field(
            "k:Q", title="Number of topics", scale={"zero": False, "padding": 12}, axis={"values": ticks}
        ),
        "color": build_site_color(row["site"] for row in candidates),
    }
    panels = [
        {
            "encoding": {**encoding, "y": y},
            "layer": [build_layer("line", {}), build_layer("point", {}, where="datum.chosen", size=130, strokeWidth=2)],
            "width": 290,
            "height": PANEL_SIZE,
        }
        for y in (
            encode_field("excess:Q", title="Perplexity above the site's best", axis={"format": "~%"}),
            encode_field("mean_cosine:Q", title="Mean cosine among topics (Eq. 1)"),
        )
    ]
    return {"data": build_chart_data(candidates), **concat_panels(panels)}


def build_family_map(cells: Rows, families: Sequence[str], sites: Sequence[str]) -> Chart:
    """Return a family by site matrix. `cells` have `family`, `kind`, `site` and `topics`, the site's member count."""
    step = max(11, min(30, 560 // len(sites)))
    kind_scale = {
        "domain": ["shared", "split", "local", "unmatched"],
        "range": [PALETTE[4], PALETTE[1], PALETTE[3], "#b0b0b0"],
    }
    kind = encode_field("kind:N", title=None, scale=kind_scale, legend={"orient": "bottom", "columns": 2})
    return {
        "data": build_chart_data(cells),
        "encoding": {
            "x": encode_field("site:N", title=None, scale={"domain": sites}, axis={"orient": "top", "labelLimit": 110}),
            "y": encode_field("family:N", title=None, scale={"domain": families}),
        },
        "layer": [
            build_layer("rect", {"color": kind}, stroke="white", aria=False),
            build_layer(
                "text", {"text": encode_field("topics:Q")}, where="datum.topics > 1", color=FOREGROUND, fontSize=10
            ),
        ],
        "width": step * len(sites),
        "height": 15 * len(families),
        "usermeta": {"hasFixedWidth": True},
    }
