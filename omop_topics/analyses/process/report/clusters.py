"""The report's subsection on clusters of the network's curves."""

from collections.abc import Sequence

import numpy as np

from omop_topics.analyses.process.coordinator.analysis import ProcessResults
from omop_topics.analyses.process.coordinator.clustering import Clustering, MirrorPair
from omop_topics.analyses.process.report import charts
from omop_topics.reporting.blocks import (
    Block,
    CollapsibleBlock,
    Figure,
    Heading,
    PanelSelector,
    Section,
    TableBlock,
    Text,
)

_CAPTIONS = {
    ("labs", "euclidean"): "Labs",
    ("all", "euclidean"): "All variables",
    ("labs", "sign_free"): "Labs, ignoring sign,",
    ("all", "sign_free"): "All variables, ignoring sign,",
}
_MAX_MIRROR_PAIRS = 10


def _build_tree_panels(results: ProcessResults) -> dict[str, list[Block]]:
    """Return dendrograms by menu label: Euclidean for each variable set, and sign-free for each event's largest."""
    panels: dict[str, list[Block]] = {}
    largest_sets = {clustering.event: clustering.variable_set for clustering in results.clusterings}
    for clustering in results.clusterings:
        event, variable_set, distance = clustering.event, clustering.variable_set, clustering.distance
        if distance == "euclidean" or (distance == "sign_free" and variable_set == largest_sets[event]):
            trees = {f"{linkage.capitalize()} linkage": tree for linkage, tree in clustering.trees.items()}
            subject = _CAPTIONS[variable_set, distance]
            caption = f"{subject} by their curves around {charts.format_event_phrase(event)}."
            caption += " Concepts are orange, and labs black." if variable_set == "all" else ""
            chart = charts.build_dendrogram_chart(trees, results.lab_names)
            figure = Figure(f"process_tree_{event}_{variable_set}_{distance}", chart, caption)
            panels[f"{charts.format_label(event)}: {subject.rstrip(',').lower()}"] = [figure]
    return panels


def _build_mirror_blocks(pairs: Sequence[MirrorPair]) -> list[Block]:
    columns = ["Variable", "Its mirror", "Distance", "Ignoring sign", "Ignoring sign and height"]
    caption = (
        "The pairs that are most nearly mirror images over all events: one rises where the other falls. The values "
        "are distances between their curves."
    )
    return [TableBlock(columns, pairs[:_MAX_MIRROR_PAIRS], caption)] if pairs else []


def _build_agreement_blocks(clusterings: Sequence[Clustering]) -> list[Block]:
    euclidean_agreements = [
        (clustering.cophenetic_correlation, clustering.shared_cluster_fraction)
        for clustering in clusterings
        if clustering.distance == "euclidean" and not np.isnan(clustering.cophenetic_correlation)
    ]
    if not euclidean_agreements:
        return []
    correlation, shared_fraction = np.median(euclidean_agreements, axis=0)
    text = (
        f"Single and average linkage have {shared_fraction:.0%} of their clusters in common, and their cophenetic "
        f"correlation, which compares the heights at which variables merge, is {correlation:.2f} (medians over the "
        "trees with Euclidean distance)."
    )
    columns = ["Event", "Variables", "Distance", "Cophenetic correlation", "Fraction of clusters in common"]
    rows = [
        [
            *map(charts.format_label, (clustering.event, clustering.variable_set, clustering.distance)),
            clustering.cophenetic_correlation,
            clustering.shared_cluster_fraction,
        ]
        for clustering in clusterings
    ]
    return [Text(text), CollapsibleBlock("Agreement of the two linkages, by tree", [TableBlock(columns, rows)])]


def build_cluster_subsection(results: ProcessResults) -> Section:
    heading = Heading("Clusters of variables")
    if not results.clusterings:
        kind = "significant curves" if results.curves.is_private else "curves"
        return Section("", [heading, Text(f"No event has {kind} for two variables, so nothing is clustered.")])
    blocks: list[Block] = [
        heading,
        Text(
            "Variables merge early when their network curves are close. The cause may be physiology, or a shared "
            "recording process. Nearly flat curves are also close, whatever they measure. "
            "Single linkage joins clusters by their closest pair of variables, and average linkage by all pairs. "
            "Ignoring sign also merges a variable with one that falls as it rises."
            + (" Curves that cannot be told from noise are left out." if results.curves.is_private else "")
        ),
        PanelSelector("Tree", _build_tree_panels(results)),
        *_build_mirror_blocks(results.mirror_pairs),
        *_build_agreement_blocks(results.clusterings),
    ]
    return Section("", blocks)
