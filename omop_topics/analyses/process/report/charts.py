"""The charts of the process analysis. Each curve is one row of quantized integers, which Vega flattens."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from omop_topics.analyses.process.coordinator.clustering import Tree
from omop_topics.analyses.process.coordinator.pooling import CurveSet
from omop_topics.common.settings_types import NETWORK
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
    build_site_color,
    encode_field,
    wrap_panels,
)

PANEL_WIDTH, PANEL_HEIGHT = 240, 150
TREE_WIDTH, LEAF_HEIGHT = 170, 13
_PROFILE_COLUMNS, _PROFILE_SCALE = ("r", "lower", "upper"), 10_000
_ALL_SITES = "(all sites)"


def format_label(event: str) -> str:
    return event.replace("_", " ")


def format_event_phrase(event: str) -> str:
    return f"an {event} visit" if event in ("emergency", "outpatient") else format_label(event)


def _build_menu(name: str, title: str, options: Sequence[str], default: str) -> dict[str, Any]:
    return {"name": name, "value": default, "bind": {"input": "select", "options": options, "name": f"{title} "}}


def _quantize_curves(values: Any, scale: int) -> pa.Array:
    """Return each row of the matrix `values` as a list of integers."""
    quantized = np.rint(values * scale).astype(np.int32)
    return pa.FixedSizeListArray.from_arrays(quantized.ravel(), values.shape[1])


def _layer_curves(curves: CurveSet, layers: Sequence[Chart], width: int, height: int) -> Chart:
    max_lag = int(curves.lags[-1])
    x = encode_field(
        "lag:Q",
        title="Days from the event",
        scale={"domain": [-max_lag, max_lag], "nice": False},
        axis={"values": [-max_lag, -max_lag // 2, 0, max_lag // 2, max_lag], "format": "d"},
    )
    zero_line = build_layer("rule", {"y": {"datum": 0}}, color=MUTED)
    zero_line["transform"] = [{"aggregate": [{"op": "count", "as": "_rows"}]}]
    curve_layers = [{**layer, "encoding": {**layer["encoding"], "x": x}} for layer in layers]
    return {"layer": [zero_line, *curve_layers], "width": width, "height": height}


def _flatten_curves(curves: CurveSet, columns: Sequence[str], scale: int) -> list[dict[str, Any]]:
    """Return transforms that expand a row to one per lag. `columns` are lists of values multiplied by `scale`."""
    max_lag = int(curves.lags[-1])
    return [
        {"calculate": f"sequence({-max_lag}, {max_lag + 1})", "as": "lag"},
        {"flatten": ["lag", *columns]},
        *({"calculate": f"datum.{name} / {scale}", "as": name} for name in columns),
    ]


def _facet_by_event(curves: CurveSet, layers: Sequence[Chart], **properties: Any) -> Chart:
    chart = {
        "facet": encode_field("event:N", title=None, sort=[format_label(event) for event in curves.events]),
        "spec": _layer_curves(curves, layers, PANEL_WIDTH, PANEL_HEIGHT),
        "spacing": {"row": 26, "column": 14},
        "resolve": {"axis": {"x": "independent", "y": "independent"}},
        **properties,
    }
    return wrap_panels(chart, 3, PANEL_WIDTH + 80)


def _build_tooltip_layer(name_field: Any, *other_fields: Any, where: str = "") -> Chart:
    tooltip = [name_field, encode_field("lag:Q", title="Day"), encode_field("r:Q", title="Correlation"), *other_fields]
    encoding = {"y": encode_field("r:Q"), "tooltip": tooltip}
    return build_layer("circle", encoding, where=where, size=140, opacity=0, aria=False)


def _build_curve_labels(curves: CurveSet, variables: Iterable[int], events: Iterable[int]) -> dict[str, list[str]]:
    return {
        "variable": [curves.variables[variable] for variable in variables],
        "event": [format_label(curves.events[event]) for event in events],
    }


def _build_network_rows(curves: CurveSet, variables: Any, events: Any) -> pa.Table:
    """Return a row for the network's curve at each pair of indices in `variables` and `events`."""
    columns = {
        name: _quantize_curves(values[0, variables, events], _PROFILE_SCALE)
        for name, values in zip(_PROFILE_COLUMNS, (curves.r, *curves.compute_interval()), strict=True)
    }
    return pa.table(_build_curve_labels(curves, variables, events) | columns)


def _build_profile_layers(color: dict[str, Any]) -> list[Chart]:
    interval = {"y": encode_field("lower:Q", title="Correlation"), "y2": {"field": "upper"}, "color": color}
    return [
        build_layer("area", interval, opacity=0.22),
        build_layer("line", {"y": encode_field("r:Q"), "color": color}, strokeWidth=1.5),
        _build_tooltip_layer(
            encode_field("variable:N", title="Variable"),
            encode_field("lower:Q", title="Lower limit"),
            encode_field("upper:Q", title="Upper limit"),
        ),
    ]


def build_summary_chart(curves: CurveSet, variable: int, event: int) -> Chart:
    """Return one network curve with its interval."""
    return {
        "data": _build_network_rows(curves, [variable], [event]),
        "transform": _flatten_curves(curves, _PROFILE_COLUMNS, _PROFILE_SCALE),
        **_layer_curves(curves, _build_profile_layers({"value": ACCENT}), 280, 130),
    }


def build_profile_chart(curves: CurveSet, default_variables: Sequence[str]) -> Chart:
    """Return the network's curves and intervals, with a menu for each of the one or two `default_variables`."""
    rows = _build_network_rows(curves, *np.nonzero(curves.is_released[0]))
    options = sorted(set(rows["variable"].to_pylist()), key=str.casefold)
    menus = dict(zip(("variable_a", "variable_b"), default_variables, strict=False))
    color = encode_field("variable:N", scale={"range": [ACCENT, CONTRAST]}, title=None, legend=dict(LEGEND_ABOVE))
    titles = {"variable_a": "Variable", "variable_b": "Compare with"}
    row_filter = {"filter": " || ".join(f"datum.variable == {name}" for name in menus)}
    return _facet_by_event(
        curves,
        _build_profile_layers(color),
        data=rows,
        transform=[row_filter, *_flatten_curves(curves, _PROFILE_COLUMNS, _PROFILE_SCALE)],
        params=[_build_menu(name, titles[name], options, value) for name, value in menus.items()],
    )


def build_site_overlay_chart(curves: CurveSet, variables: Sequence[str]) -> Chart:
    """Return every site's curves and the network's, with a menu of `variables` that defaults to the first."""
    indices = np.nonzero(curves.is_released & np.isin(curves.variables, variables)[:, None])
    rows = pa.table(
        {
            "site": [curves.sites[site] for site in indices[0].tolist()],
            **_build_curve_labels(curves, *indices[1:]),
            "r": _quantize_curves(curves.r[indices], 1000),
        }
    )
    line = {"y": encode_field("r:Q", title="Correlation"), "detail": encode_field("site:N")}
    sites, color = curves.sites[1:], build_site_color(curves.sites)
    fits_palette = len(sites) <= len(PALETTE)
    is_network = f"datum.site == '{NETWORK}'"
    is_highlighted = f"selected_site == '{_ALL_SITES}' || datum.site == selected_site"
    layers = [
        build_layer(
            "line", line, where=f"!({is_network} || {is_highlighted})", strokeWidth=1, color=MUTED, opacity=0.3
        ),
        build_layer(
            "line",
            {**line, "color": color if fits_palette else {"value": CONTRAST}},
            where=f"!({is_network}) && ({is_highlighted})",
            strokeWidth=1.5,
        ),
        build_layer("line", {**line, "color": color}, where=is_network, strokeWidth=1.2, strokeDash=[3, 3]),
        _build_tooltip_layer(encode_field("site:N", title="Site"), where=f"{is_network} || {is_highlighted}"),
    ]
    site_options = [_ALL_SITES, *sites] if fits_palette else sites
    return _facet_by_event(
        curves,
        layers,
        data=rows,
        transform=[{"filter": "datum.variable == variable_a"}, *_flatten_curves(curves, ["r"], 1000)],
        params=[
            _build_menu("variable_a", "Variable", sorted(variables, key=str.casefold), variables[0]),
            _build_menu("selected_site", "Highlighted site", site_options, site_options[0]),
        ],
    )


def _iter_tree_rows(tree: Tree, title: str, lab_names: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield a dendrogram's line segments: each node to its parent's height, and one between each two siblings."""
    order = tree.members[-1]
    nodes: list[tuple[float, float, str | None]] = [(0.0, order.index(name), name) for name in tree.names]
    for left, right, height, _ in tree.merges:
        children = nodes[int(left)], nodes[int(right)]
        for x, y, name in children:
            yield {"tree": title, "x": x, "x2": height, "y": y, "y2": y, "name": name, "lab": name in lab_names}
        yield {"tree": title, "x": height, "x2": height, "y": children[0][1], "y2": children[1][1]}
        nodes.append((height, (children[0][1] + children[1][1]) / 2, None))


def build_dendrogram_chart(trees: Mapping[str, Tree], lab_names: Collection[str]) -> Chart:
    """Return `trees` of the same variables side by side, titled by key. Names outside `lab_names` are orange."""
    leaf_count = len(next(iter(trees.values())).names)
    y = encode_field("y:Q", axis=None, scale={"domain": [leaf_count - 0.3, -0.5], "nice": False, "zero": False})
    segments = {
        "x": encode_field("x:Q", title="Distance", axis={"tickCount": 4, "labelOverlap": True}),
        "x2": {"field": "x2"},
        "y": y,
        "y2": {"field": "y2"},
        "tooltip": encode_field("x2:Q", title="Merged at distance", format=".3f"),
    }
    names = {
        "x": {"value": 0},
        "y": y,
        "text": encode_field("name:N"),
        "color": {"condition": {"test": "datum.lab", "value": FOREGROUND}, "value": CONTRAST},
    }
    layers = [
        build_layer("rule", segments, color=FOREGROUND, aria=False),
        build_layer(
            "text", names, where="isValid(datum.name)", align="right", dx=-4, fontSize=11, limit=160, aria=False
        ),
    ]
    rows = (row for title, tree in trees.items() for row in _iter_tree_rows(tree, title, lab_names))
    chart = {
        "data": build_chart_data(rows),
        "facet": encode_field("tree:N", title=None, sort="descending"),
        "spec": {"layer": layers, "width": TREE_WIDTH, "height": LEAF_HEIGHT * leaf_count},
        "spacing": 30,
        "resolve": {"scale": {"x": "independent"}},
    }
    return wrap_panels(chart, 2, TREE_WIDTH + 190)
