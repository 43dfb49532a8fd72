"""Report blocks for one pair of sites: the paper's Figures 5, 7, 9 and 10."""

from collections.abc import Iterator

import numpy as np

from omop_topics.analyses.topics.coordinator.consistency import Consistency
from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.size_correlation import get_matched_counts
from omop_topics.analyses.topics.coordinator.transferability import CODE_BIN_COUNT, fit_rates
from omop_topics.analyses.topics.report import charts
from omop_topics.analyses.topics.report.topics import LEVEL_NAMES
from omop_topics.analyses.topics.shared.names import get_top_indices
from omop_topics.analyses.topics.shared.stability import find_outliers
from omop_topics.coordinator.topic_families import RELATED_COSINE
from omop_topics.lda.counts import Float64Array
from omop_topics.reporting.blocks import Block, Figure, FormattedNumber, TableBlock
from omop_topics.reporting.theme import Chart

MAX_CELLS = 1200
MAX_POINTS = 400


def _format_top_terms(aggregates: GroupAggregates, site: str, topic: int) -> str:
    model = aggregates.models[site]
    row = int(np.searchsorted(model.topics, topic - 1))
    terms = [aggregates.models.terms[index] for index in get_top_indices(model.counts[[row]].toarray()[0], 5)]
    custom_name = aggregates.custom_names.get((aggregates.group, site, topic - 1))
    prefix = f"{custom_name}: " if custom_name else ""
    return f"{topic}. {prefix}{'; '.join(aggregates.get_term_name(term) for term in terms)}"


def _render_cosines(aggregates: GroupAggregates, a: str, b: str, suffix: str) -> Iterator[Block]:
    cosines, match = aggregates.get_cosines(a, b), aggregates.match_models(a, b)
    cosine_order = np.argsort(-match.cosines, kind="stable")
    # Matched topics have the same index, in descending order of cosine. Unmatched topics follow.
    rows, columns = (
        list(dict.fromkeys([*matched[cosine_order].tolist(), *range(size)]))
        for matched, size in zip((match.a, match.b), cosines.shape, strict=True)
    )
    cosines = cosines[np.ix_(rows, columns)]
    left, right = (
        [aggregates.format_topic_label(a, row) for row in rows],
        [aggregates.format_topic_label(b, row) for row in columns],
    )
    column_labels = [str(aggregates.models[b].topics[row] + 1) for row in columns]
    cells = [divmod(int(index), len(columns)) for index in get_top_indices(cosines.ravel(), MAX_CELLS)]
    yield Figure(
        f"topics-cosines{suffix}",
        charts.build_heat_map(
            [{"row": left[i], "column": column_labels[j], "value": cosines[i, j]} for i, j in cells],
            left,
            column_labels,
            (f"Topics of {a}", f"Topics of {b}", "Cosine"),
        ),
        "The cosine of each pair of topics (Eq. 2). Matched topics lie on the diagonal.",
    )
    # On real data nearly half of all pairs exceed the paper's 0.2, and their edges would obscure the matching.
    is_neighbor = (cosines >= np.sort(cosines, axis=1)[:, -2:][:, :1]) | (cosines >= np.sort(cosines, axis=0)[-2:][:1])
    edges = np.argwhere((is_neighbor | (np.eye(len(rows), len(columns)) > 0)) & (cosines >= RELATED_COSINE)).tolist()
    links = [{"a": i, "b": j, "cosine": cosines[i, j], "matched": i == j} for i, j in edges]
    if links:
        yield Figure(
            f"topics-links{suffix}",
            charts.build_bipartite_graph(sorted(links, key=lambda link: link["matched"]), left, right, (a, b)),
            f"Each topic's match (blue) and its two nearest topics, where the cosine is {RELATED_COSINE} or more. "
            "A wider line is a closer pair.",
        )


def _build_points(x: Float64Array, y: Float64Array, residuals: Float64Array | None = None) -> list[Record]:
    """Return the finite points, subsampled evenly in descending order of `x`. `residuals` determine the outliers."""
    finite_indices = np.flatnonzero(np.isfinite(x + y))
    is_outlier = find_outliers(residuals) if residuals is not None else np.zeros(len(x), bool)
    plotted_indices = finite_indices[np.argsort(-x[finite_indices], kind="stable")][
        :: len(finite_indices) // MAX_POINTS + 1
    ]
    return [{"x": x[index], "y": y[index], "outlier": bool(is_outlier[index])} for index in plotted_indices]


def _build_stability_panels(consistency: Consistency, a: str, b: str) -> Iterator[Chart]:
    correlations = {(row["population"], row["other_site"]): row["pearson"] for row in consistency.stability}
    for population, other in ((a, b), (b, a)):
        size = consistency.aggregates.sample_sizes.get(population, np.nan)
        own_counts = consistency.aggregates.get_person_counts(population, population)
        (matched_counts,) = get_matched_counts(consistency.aggregates, population, [other])
        if np.isfinite(correlation := correlations[population, other]):
            points = _build_points(own_counts / size, matched_counts / size, own_counts - matched_counts)
            diagonal = [{"x": end, "y": end} for end in (0.0, points[0]["x"])]
            axes = f"In a topic of {population}", f"In its match from {other}"
            yield charts.build_rate_scatter(points, diagonal, f"People of {population}: r = {correlation:.2f}", axes)


def _build_transfer_panels(aggregates: GroupAggregates, a: str, b: str) -> Iterator[Chart]:
    plots: list[tuple[str, str, str, Float64Array, Float64Array, int | None]] = [
        (f"Topics of {own}", own, other, aggregates.get_rates(own, own), aggregates.get_rates(other, own), None)
        for own, other in ((a, b), (b, a))
    ]
    plots += [
        (LEVEL_NAMES[level].capitalize(), a, b, rates[a], rates[b], CODE_BIN_COUNT)
        for level, rates in aggregates.term_rates.items()
    ]
    for title, site_y, site_x, y, x, bin_count in plots:
        if np.isfinite((fit := fit_rates(y, x, bin_count)).slope):
            points = _build_points(x, y, None if bin_count else y - fit.predict_rates(x))
            endpoints = np.array([points[0]["x"], points[-1]["x"]])
            line = [{"x": end, "y": rate} for end, rate in zip(endpoints, fit.predict_rates(endpoints), strict=True)]
            yield charts.build_rate_scatter(
                points, line, title, (f"Rate at {site_x}", f"Rate at {site_y}"), log_scale=True
            )


def render_site_pair(consistency: Consistency, a: str, b: str, suffix: str) -> Iterator[Block]:
    aggregates = consistency.aggregates
    yield from _render_cosines(aggregates, a, b, suffix)
    yield TableBlock(
        [a, b, "Cosine", f"Overlap at {a}", f"Overlap at {b}"],
        [
            [
                _format_top_terms(aggregates, a, row["topic_a"]),
                _format_top_terms(aggregates, b, row["topic_b"]),
                *(
                    FormattedNumber(f"{row[key]:.2f}", row[key]) if np.isfinite(row[key]) else None
                    for key in ("cosine", "jaccard_at_a", "jaccard_at_b")
                ),
            ]
            for row in consistency.matches[a, b]
        ],
        "Matched topics side by side. Overlap is the Jaccard index of the people in the two (Eq. 7); a dash means "
        f"that a count was {'mostly noise' if aggregates.is_private else 'suppressed'} or not received.",
    )
    if panels := list(_build_stability_panels(consistency, a, b)):
        yield Figure(
            f"topics-stability{suffix}",
            charts.concat_panels(panels),
            "Stability (Eq. 4). Each point is a matched pair of topics, and the line is equality. Outliers are orange.",
        )
    if panels := list(_build_transfer_panels(aggregates, a, b)):
        yield Figure(
            f"topics-transfer{suffix}",
            charts.concat_panels(panels),
            f"Transferability, with the line of Eq. 5. Outlying topics are orange. At most {MAX_POINTS} codes are "
            "plotted, sampled evenly by rate; the statistics use all codes.",
        )
