"""The paper's Figure 8: each person's weights in two matched topics. It is person-level data and is not released."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from omop_topics.analyses.topics.shared.names import TopicKey
from omop_topics.analyses.topics.site.applying import AppliedModel
from omop_topics.lda.counts import Float64Array
from omop_topics.lda.matching import match_topics
from omop_topics.reporting.blocks import Caveat, Figure, Row, Section
from omop_topics.reporting.page import write_page
lazy from omop_topics.reporting.theme import MUTED, Chart, build_chart_data, build_layer, encode_field

MAX_POINTS = 1000
MAX_PANELS = 4


class Panel(NamedTuple):
    cosine: float
    group: str
    titles: tuple[str, str]
    weights: tuple[Float64Array, Float64Array]


def build_best_match_panel(group: str, pair: Mapping[str, AppliedModel], names: Mapping[TopicKey, str]) -> Panel:
    """Return the weights in the best-matched topics of the two models in `pair`, for a sample of their members."""
    (own_name, own), (other_name, other) = pair.items()
    match = match_topics(own.model.counts, other.model.counts)
    a, b = match.a[match.cosines.argmax()], match.b[match.cosines.argmax()]
    rows = np.flatnonzero(own.is_member[:, a] | other.is_member[:, b])[:MAX_POINTS]
    topics = (own_name, int(own.model.topics[a])), (other_name, int(other.model.topics[b]))
    x, y = (f"{name} {topic + 1}: {names.get((group, name, topic), '')}" for name, topic in topics)
    return Panel(float(match.cosines.max()), group, (x, y), (own.weights[rows, a], other.weights[rows, b]))


def _build_scatter_chart(weights: pa.Table, x_title: str, y_title: str, threshold: float) -> Chart:
    position = {
        "x": encode_field("own:Q", title=x_title, scale={"domain": [0, 1]}),
        "y": encode_field("other:Q", title=y_title, scale={"domain": [0, 1]}),
    }
    layers = [{"data": weights, **build_layer("circle", position, size=16, opacity=0.4, aria=False)}]
    for channel in position:
        rule = build_layer("rule", {channel: encode_field("threshold:Q")}, color=MUTED, strokeDash=[4, 3])
        layers.append({"data": build_chart_data([{"threshold": threshold}]), **rule})
    return {"layer": layers, "width": 380, "height": 380}


def write_scatter(path: Path, site: str, panels: Sequence[Panel], threshold: float) -> Path:
    figures = [
        Figure(
            f"weights-{number}",
            _build_scatter_chart(pa.table(list(panel.weights), ["own", "other"]), *panel.titles, threshold),
            f"Group: {panel.group}. The topics' cosine is {panel.cosine:.2f}. Each point is one of up to "
            f"{MAX_POINTS:,} people who belong to either; the lines mark the membership threshold.",
        )
        for number, panel in enumerate(sorted(panels, key=lambda panel: -panel.cosine)[:MAX_PANELS])
    ]
    warning = Caveat("Each point is a patient. This page has not passed disclosure control: keep it at this site.")
    section = Section("Do matched topics contain the same people?", [warning, Row(figures)])
    return write_page(path, "Patients under matched topics", site, [section])
