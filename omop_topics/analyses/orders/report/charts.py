"""The charts of the orders analysis."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from omop_topics.analyses.orders.coordinator.network_model import LabeledModel
from omop_topics.analyses.orders.coordinator.statistics import WHOLE_DAYS, Row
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

METHOD_LABELS = frozendict(
    {
        "blend": "Blend",
        "topics": "Topics",
        "association": "Association",
        "popularity": "Popularity",
        "order_sets": "Order sets",
    }
)
MEASURE_LABELS = frozendict(auc="AUC", precision="Precision", recall="Recall")
_METHOD_COLORS = dict(zip(METHOD_LABELS.values(), [FOREGROUND, ACCENT, PALETTE[2], MUTED, CONTRAST], strict=True))
EXAMPLE_TOPIC_WEIGHTS = (0.8, 0.2)
MAX_LABELED_MODELS = 10
_SCATTER_SIZE = 460


def format_horizon(row: Row) -> str:
    hours = row["horizon_hours"]
    if row["clock"] == WHOLE_DAYS:
        return "1 day" if hours == 24 else f"{hours / 24:g} days"
    return f"{round(hours * 60)} min" if hours < 1 else f"{hours:.3g} h"


def _list_horizon_labels(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(format_horizon(row) for row in sorted(rows, key=lambda row: row["horizon_hours"])))


def plot_horizon_curves(panels: dict[str, list[Row]]) -> Chart:
    """Return a faceted chart of accuracy by horizon, with a facet for each of `panels` and each measure."""
    points = [
        {
            "panel": f"{panel}: {label}",
            "method": METHOD_LABELS[row["method"]],
            "horizon": format_horizon(row),
            "mean": row[key],
            "lower": row.get(f"{key}_lower"),
            "upper": row.get(f"{key}_upper"),
        }
        for panel, rows in panels.items()
        for row in rows
        for key, label in MEASURE_LABELS.items()
    ]
    colors = {name: color for name, color in _METHOD_COLORS.items() if any(point["method"] == name for point in points)}
    horizons = _list_horizon_labels([row for rows in panels.values() for row in rows])
    color_scale = {"domain": list(colors), "range": list(colors.values())}
    encoding = {
        "x": encode_field("horizon:O", sort=horizons, title="Horizon", axis={"labelAngle": 0, "labelOverlap": True}),
        "color": encode_field("method:N", title=None, scale=color_scale, legend=dict(LEGEND_ABOVE)),
    }
    layers = [
        build_layer("line", {"y": encode_field("mean:Q", title=None, scale={"zero": False, "nice": True})}, point=True)
    ]
    if any(point["lower"] is not None for point in points):
        layers.append(build_layer("rule", {"y": encode_field("lower:Q", title=None), "y2": {"field": "upper"}}))
    chart = {
        "data": build_chart_data(points),
        "facet": encode_field("panel:N", sort=list(dict.fromkeys(point["panel"] for point in points)), title=None),
        "spec": {"encoding": encoding, "layer": layers, "width": 240, "height": 130},
        "resolve": {"scale": {"y": "independent"}, "axis": {"x": "independent"}},
        "spacing": {"row": 26, "column": 20},
    }
    return wrap_panels(chart, len(MEASURE_LABELS), 300)


def plot_precision_bars(rows: Sequence[Row]) -> Chart:
    """Return a bar chart of each row's precision, with its interval if it has one."""
    points = [
        {"method": METHOD_LABELS[row["method"]], "precision": row["precision"]}
        | {limit: row.get(f"precision_{limit}") for limit in ("lower", "upper")}
        for row in rows
    ]
    title = "Suggested orders that were placed"
    layers = [build_layer("bar", {"x": encode_field("precision:Q", title=title, axis={"format": "%", "tickCount": 5})})]
    if points[0]["lower"] is not None:
        interval = {"x": encode_field("lower:Q", title=title), "x2": {"field": "upper"}}
        layers.append(build_layer("rule", interval, color=FOREGROUND))
    encoding = {"y": encode_field("method:N", sort=None, title=None)}
    return {
        "data": build_chart_data(points),
        "encoding": encoding,
        "layer": layers,
        "width": 420,
        "height": {"step": 26},
    }


def plot_k_curve(rows: Sequence[Row], by_horizon: bool) -> Chart:
    """Return a chart of AUC by topic count: a facet per site if `by_horizon`, otherwise a line per site."""
    points = [{"site": row["site"], "k": row["k"], "auc": row["auc"], "horizon": format_horizon(row)} for row in rows]
    topic_counts = sorted({row["k"] for row in rows})
    x_scale = {"type": "log", "base": 2, "nice": False, "padding": 8}
    encoding = {
        "x": encode_field("k:Q", title="Number of topics", scale=x_scale, axis={"values": topic_counts}),
        "y": encode_field("auc:Q", title="AUC", scale={"zero": False}),
        "color": build_site_color(row["site"] for row in rows),
    }
    if not by_horizon:
        return {"data": build_chart_data(points), **build_layer("line", encoding, point=True)}
    encoding["color"] = encode_field(
        "horizon:O", title="Horizon", sort=_list_horizon_labels(rows), scale={"scheme": "viridis", "reverse": True}
    )
    panel = {**build_layer("line", encoding, point=True), "width": 190, "height": 170}
    chart = {"data": build_chart_data(points), "facet": encode_field("site:N", title=None), "spec": panel}
    return wrap_panels(chart, 4, 250)


def select_contrasting_topics(model: LabeledModel) -> tuple[int, int] | None:
    """Return two dissimilar topics, of the 12 largest, with varied order weights, or None if there is no pair."""
    largest_topics = np.argsort(-model.token_fractions, kind="stable")[:12]
    weights = dict(zip(largest_topics.tolist(), model.weights[largest_topics].toarray() * model.is_order, strict=True))
    unit_vectors = {topic: row / np.linalg.norm(row) for topic, row in weights.items() if np.count_nonzero(row) >= 3}
    # The tests of a lab panel have equal weights, and would be drawn as a single point.
    distinct_weight_counts = {
        topic: len(np.unique(np.round(20 * row / row.max()))) for topic, row in unit_vectors.items()
    }
    return max(
        combinations(unit_vectors, 2),
        key=lambda pair: (
            (1 - unit_vectors[pair[0]] @ unit_vectors[pair[1]])
            * distinct_weight_counts[pair[0]]
            * distinct_weight_counts[pair[1]]
        ),
        default=None,
    )


def _lay_out_labels(points: list[Row], axis_max: float) -> list[Row]:
    """Return labels for the outermost points that overlap no other label or point. Those near the x axis rotate."""
    labels: list[Row] = []
    pixel_positions = np.array([[point["x"], point["y"]] for point in points]) / axis_max * _SCATTER_SIZE
    for point in sorted(points, key=lambda point: -max(point["x"], point["y"])):
        x, y = point["x"] / axis_max * _SCATTER_SIZE, point["y"] / axis_max * _SCATTER_SIZE
        label = point["name"] if len(point["name"]) <= 36 else f"\u2026{point['name'][-35:]}"
        is_rotated = x > 3 * y
        offsets = np.arange(6, 12 + 5 * len(label), 5)[:, None] * ([0.5, 0.866] if is_rotated else [1, 0])
        path = np.array([x, y]) + offsets
        is_clear = np.linalg.norm(path[1:, None] - pixel_positions, axis=2).min() > 4
        if is_clear and all(np.linalg.norm(path[:, None] - other["path"], axis=2).min() > 10 for other in labels):
            labels.append(
                {"x": point["x"], "y": point["y"], "label": label, "is_rotated": bool(is_rotated), "path": path}
            )
    return [{key: value for key, value in label.items() if key != "path"} for label in labels[:30]]


def plot_topic_pair(model: LabeledModel, pair: tuple[int, int]) -> Chart:
    """Return a scatter plot of P(order | topic) for the two topics in `pair`."""
    weights = model.weights[list(pair)].toarray() * model.is_order
    item_indices = np.flatnonzero(weights.max(axis=0) >= min(0.002, weights.max()))
    points = [{"name": model.names[index], "x": weights[0, index], "y": weights[1, index]} for index in item_indices]
    axis_max = 1.08 * float(weights.max())
    first_weight, second_weight = EXAMPLE_TOPIC_WEIGHTS
    levels = float((np.array(EXAMPLE_TOPIC_WEIGHTS) @ weights).max()) * np.array([1, 2, 3]) / 3
    isolines = [{"x": level / first_weight, "y": 0.0, "x2": 0.0, "y2": level / second_weight} for level in levels]
    patient_line = [{"x": 0.0, "y": 0.0, "x2": 0.9 * axis_max, "y2": 0.9 * axis_max * second_weight / first_weight}]
    position = {
        channel: encode_field(
            f"{channel}:Q",
            title=f"P(order | topic {topic + 1})",
            scale={"domain": [0, axis_max], "nice": False},
            axis={"format": "~%", "tickCount": 6},
        )
        for channel, topic in zip("xy", pair, strict=True)
    }
    segment = {**position, "x2": {"field": "x2"}, "y2": {"field": "y2"}}
    tooltip = [
        encode_field("name:N", title="Order"),
        *(
            {**encode_field(f"{channel}:Q"), "title": definition["title"], "format": ".1%"}
            for channel, definition in position.items()
        ),
    ]
    labels = build_chart_data(_lay_out_labels(points, axis_max))
    layers = [
        {"data": build_chart_data(isolines), **build_layer("rule", segment, color=MUTED, strokeDash=[4, 4], clip=True)},
        {"data": build_chart_data(patient_line), **build_layer("rule", segment, color=CONTRAST, strokeWidth=2)},
        {
            "data": build_chart_data(points),
            **build_layer("circle", {**position, "tooltip": tooltip}, size=45, opacity=0.75),
        },
    ]
    for where, angle in (("!datum.is_rotated", 0), ("datum.is_rotated", 300)):
        text = {**position, "text": encode_field("label:N")}
        layer = build_layer("text", text, where=where, align="left", dx=7, fontSize=10, color=FOREGROUND, angle=angle)
        layers.append({"data": labels, **layer})
    return {"layer": layers, "width": _SCATTER_SIZE, "height": _SCATTER_SIZE, "usermeta": {"hasFixedWidth": True}}


def plot_transfer_matrix(cells: list[Row], models: list[str], measure: str) -> Chart:
    """Return a heatmap of `measure` by site and model. Each of `cells` has site, model, value and gain."""
    has_labels = len(models) <= MAX_LABELED_MODELS
    max_gain = max(0.01, *(abs(cell["gain"]) for cell in cells))
    x_axis = {"labelAngle": -45 if has_labels else -90, "labelLimit": 140}
    color_scale = {"scheme": "redblue", "domain": [-1.4 * max_gain, 1.4 * max_gain]}
    color = encode_field("gain:Q", title=["Gain over", "own popularity"], scale=color_scale)
    layers = [build_layer("rect", {"color": color}, aria=False)]
    if has_labels:
        text = encode_field("value:Q", format=".3f")
        layers.append(build_layer("text", {"text": text}, fontSize=11, color=FOREGROUND))
    return {
        "data": build_chart_data(cells),
        "title": MEASURE_LABELS[measure],
        "encoding": {
            "x": encode_field("model:N", sort=models, title="Model from", axis=x_axis),
            "y": encode_field("site:N", title="Scored at", axis={"labelLimit": 140}),
        },
        "layer": layers,
        "width": {"step": 48 if has_labels else 13},
        "height": {"step": 30 if has_labels else 13},
    }
