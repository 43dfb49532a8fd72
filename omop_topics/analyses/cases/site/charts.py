"""Charts of person-level data, for the page that stays at the site."""

from collections.abc import Mapping, Sequence
from typing import Any

from omop_topics.reporting.theme import ACCENT, CONTRAST, Chart, build_chart_data, build_layer, encode_field


def build_beeswarm_chart(rows: Sequence[Mapping[str, Any]], features: Sequence[str]) -> Chart:
    """Return a SHAP beeswarm with a dot per person. `rows` have feature, shap, mentions and an offset in [-1, 1]."""
    color_scale = {"domain": ["0", "1", "2", "3 or more"], "range": [ACCENT, "#e69f00", CONTRAST, "#7a1f00"]}
    encoding = {
        "x": encode_field("shap:Q", title="SHAP value (log odds of being a case)"),
        "y": encode_field("feature:N", scale={"domain": features}, title=None, axis={"labelLimit": 480}),
        "yOffset": encode_field("offset:Q", scale={"domain": [-1, 1]}),
        "color": encode_field("mentions:N", scale=color_scale, legend={"title": "Mentions", "symbolOpacity": 1}),
    }
    layer = build_layer("circle", encoding, size=14, opacity=0.6)
    return {"data": build_chart_data(rows), **layer, "width": 420, "height": 44 * len(features)}
