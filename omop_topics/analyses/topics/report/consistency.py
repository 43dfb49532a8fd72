"""Report blocks on the consistency of topics over all pairs of sites."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from omop_topics.analyses.topics.coordinator.consistency import Consistency
from omop_topics.analyses.topics.coordinator.group_aggregates import Record
from omop_topics.analyses.topics.coordinator.permutation_test import SIGNIFICANCE_LEVEL, get_permutation_count
from omop_topics.analyses.topics.coordinator.record_values import MIN_NOISE_MULTIPLE, compute_finite_mean
from omop_topics.analyses.topics.report import charts
from omop_topics.analyses.topics.report.site_pair import render_site_pair
from omop_topics.analyses.topics.report.topics import LEVEL_NAMES, format_percent
from omop_topics.analyses.topics.shared.stability import OUTLIER_RULE
from omop_topics.common.settings_types import NETWORK
from omop_topics.reporting.blocks import (
    Block,
    Caveat,
    CollapsibleBlock,
    Figure,
    FormattedNumber,
    Heading,
    PanelSelector,
    TableBlock,
    Text,
)

MAX_LISTED_PAIRS = 15
MIN_DISTANCE_RATIO = 1.2
"""Two distances within this factor are described as about equal."""
AVERAGED_COLUMNS = (
    *("slope", "mean_distance", "sd_distance", "noise_distance", "null_distance", "points", "left_out"),
    *("rate_ratio", "rate_ratio_ci_low", "rate_ratio_ci_high"),
)
TRANSFER_LEVELS = frozendict(
    {
        "topics": "Each site's topics",
        "topics_without_outliers": "The same without outliers",
        "network_topics": "The network's topics",
        "random_groups": "Random groups of terms (control)",
        **{level: f"Single {name}" for level, name in LEVEL_NAMES.items()},
    }
)


def compute_column_mean(rows: list[Record], column: str) -> float:
    return compute_finite_mean([row.get(column, np.nan) for row in rows])


def render_similarity(consistency: Consistency, suffix: str) -> Iterator[Block]:
    pairs, sites = consistency.similarity, consistency.sites
    yield Heading("Similarity: do sites find the same topics?")
    if len(sites) > 2:
        cells = [
            {"row": row[first], "column": row[second], "value": row["adjusted_cosine"]}
            for row in pairs
            for first, second in (("site_a", "site_b"), ("site_b", "site_a"))
        ]
        yield Figure(
            f"topics-similarity{suffix}",
            charts.build_heat_map(cells, sites, sites, ("", "", "Adjusted cosine")),
            "The mean cosine of matched topics, adjusted for the sites' sizes, for each pair of sites.",
        )
    is_private = consistency.aggregates.is_private
    statistics = {"mean_cosine": "Mean cosine", "null_cosine": "Expected if the same", "adjusted_cosine": "Adjusted"}
    statistics |= {} if is_private else {"seed_sd": "SD by seed", "ceiling": "Ceiling"}
    if len(pairs) <= MAX_LISTED_PAIRS:
        yield TableBlock(
            ["Site", "Other site", *statistics.values(), "p"],
            [[row[key] for key in ("site_a", "site_b", *statistics, "p_value")] for row in pairs],
        )
    else:
        rows = []
        for site in sites:
            site_pairs = [row for row in pairs if site in (row["site_a"], row["site_b"])]
            means = (compute_column_mean(site_pairs, key) for key in statistics)
            rows.append(
                [
                    site,
                    *means,
                    f"{sum(row['p_value'] <= SIGNIFICANCE_LEVEL for row in site_pairs)} of {len(site_pairs)}",
                ]
            )
        table = TableBlock(
            [
                "Site",
                *statistics.values(),
                f"Pairs with p \N{LESS-THAN OR EQUAL TO} {SIGNIFICANCE_LEVEL}",
            ],
            rows,
        )
        yield CollapsibleBlock("Each site's means over all other sites", [table])
    explanation = (
        "Noise lowers the cosine, most for the smallest sites, so a low value does not show that two sites differ."
        if is_private
        else "The ceiling is the mean cosine between two halves of one site. Halves have fewer people than whole "
        "sites, so similar sites can exceed it."
    )
    yield Caveat(
        "Expected if the same: the cosine of two estimates of one topic, given these sites' sizes and disclosure "
        "control. The adjusted cosine is the mean cosine divided by it. Fits also vary by chance, so it is below 1 "
        "even for one population. "
        f"{explanation} For p, one site's terms were permuted "
        f"{get_permutation_count(len(sites))} times "
        "within frequency strata, and the topics matched again; it is not adjusted for multiple comparisons."
    )


def render_stability(consistency: Consistency) -> Iterator[Block]:
    rows, is_private = [], consistency.aggregates.is_private
    sd_column, sd_title = ("pearson_noise_sd", "Noise SD") if is_private else ("seed_sd", "SD by seed")
    for fit in consistency.multiple_stability:
        site_rows = [row for row in consistency.stability if row["population"] == fit["population"]]
        other_site_rows = [row for row in site_rows if row["other_site"] != NETWORK]
        network_correlation = compute_column_mean([row for row in site_rows if row["other_site"] == NETWORK], "pearson")
        means = (
            compute_column_mean(other_site_rows, key) for key in ("pearson", "pearson_without_outliers", sd_column)
        )
        rows.append([fit["population"], *means, fit["r"], fit["adjusted_r"], network_correlation])
    yield Heading("Stability: do matched topics have similar sizes?")
    table = TableBlock(
        ["Population", "Pearson r", "Without outliers", sd_title, "Multiple R", "Adjusted R", "With network model"],
        rows,
        "The correlation between the sizes of a site's own topics and of their matches in another model, in that "
        "site's people (Eq. 4), as a mean over the other sites. Multiple R uses all other sites jointly, "
        "and its adjustment allows for their number. Topics "
        f"whose size is {'mostly noise' if is_private else 'suppressed'} are excluded. {OUTLIER_RULE}",
    )
    yield table if len(rows) <= MAX_LISTED_PAIRS else CollapsibleBlock("Each site's stability", [table])


def summarize_transferability(consistency: Consistency) -> dict[str, Record]:
    """Return each level's means over the ordered pairs of sites that have a fit at the most levels."""
    records = [
        row
        for row in consistency.transferability
        if row["points"] and consistency.aggregates.is_averaged(row["site_a"], row["site_b"])
    ]
    levels_by_pair = defaultdict(set)
    for row in records:
        levels_by_pair[row["site_a"], row["site_b"]].add(row["level"])
    levels = max(levels_by_pair.values(), key=len, default=set())
    records = [row for row in records if levels_by_pair[row["site_a"], row["site_b"]] == levels]
    summaries = {}
    for level in TRANSFER_LEVELS:
        if rows := [row for row in records if row["level"] == level]:
            means = {key: compute_column_mean(rows, key) for key in AVERAGED_COLUMNS}
            p_values = [row["p_value"] for row in rows if row.get("tested_points")]
            summaries[level] = {
                **means,
                "left_out": means["left_out"] / (means["left_out"] + means["points"]),
                "tested_count": len(p_values),
                "different_count": sum(p_value <= SIGNIFICANCE_LEVEL for p_value in p_values),
            }
    return summaries


def describe_control_comparison(own: Record, control: Record) -> str:
    """Return a clause that compares the summary of the sites' topics with that of the random groups."""
    distance, control_distance = own["mean_distance"], control["mean_distance"]
    if abs(distance - control_distance) < np.fmax(own["noise_distance"], control["noise_distance"]):
        return "the noise hides whether their rates transfer better than those of random groups"
    if own["tested_count"] and not own["different_count"]:
        return "their rates differ between sites by no more than sampling and disclosure control explain"
    low, high = sorted((distance, control_distance))
    if high <= MIN_DISTANCE_RATIO * low:
        return "their rates transfer about as well as those of random groups of terms"
    factor = f"{high / low:.1f} times " if round(low, 9) else ""
    direction = "better" if distance < control_distance else "worse"
    return f"their rates transfer {factor}{direction} than those of random groups of terms"


def _render_rate_comparisons(levels: dict[str, Record]) -> Iterator[Block]:
    rows = [
        [
            TRANSFER_LEVELS[level],
            row["mean_distance"],
            row["null_distance"],
            FormattedNumber(
                f"{row['rate_ratio']:.2f} ({row['rate_ratio_ci_low']:.2f} to {row['rate_ratio_ci_high']:.2f})",
                row["rate_ratio"],
                (row["rate_ratio_ci_low"], row["rate_ratio_ci_high"]),
            )
            if np.isfinite(row["rate_ratio"])
            else None,
            f"{row['different_count']:,} of {row['tested_count']:,} comparisons differ"
            if row["different_count"]
            else "Within sampling error and noise",
        ]
        for level, row in levels.items()
        if row["tested_count"]
    ]
    if rows:
        yield TableBlock(
            ["Level", "Mean distance", "Expected by chance", "Rate ratio (95% interval)", "Conclusion"],
            rows,
            "Expected by chance: the distance between two samples of one population, at these sites' sizes and with "
            "their disclosure control. Rate ratio: the typical factor between two sites' rates beyond chance, where 1 "
            "is no difference. Values and interval limits are means over the same pairs of sites, each in both "
            f"directions. A comparison differs if p is at most {SIGNIFICANCE_LEVEL}, as 1 in 20 do by chance.",
        )


def render_transferability(consistency: Consistency, suffix: str) -> Iterator[Block]:
    yield Heading("Transferability: does one site's rate predict another's?")
    if not (levels := summarize_transferability(consistency)):
        yield Caveat("No two sites released enough rates to fit a line.")
        return
    is_private = consistency.aggregates.is_private
    yield from _render_rate_comparisons(levels)
    noise_titles = ["From noise alone"] * is_private
    bars = [
        {
            "label": TRANSFER_LEVELS[level]
            + " (mostly noise)" * (row["mean_distance"] < MIN_NOISE_MULTIPLE * row["noise_distance"]),
            "value": row["mean_distance"],
            "low": max(row["mean_distance"] - row["sd_distance"], 0),
            "high": row["mean_distance"] + row["sd_distance"],
            "highlighted": "topics" in level,
        }
        for level, row in levels.items()
    ]
    yield Figure(
        f"topics-transferability{suffix}",
        charts.build_interval_chart(bars, "Distance from the line (Eq. 6; lower transfers better)"),
        "The mean distance and its standard deviation, averaged over the same pairs of sites"
        + (" that released a model." if is_private and len(consistency.sites) > 1 else "."),
    )
    yield TableBlock(
        ["Level", "Mean distance", *noise_titles, "SD", "Slope", "Points", "Excluded"],
        [
            [
                TRANSFER_LEVELS[level],
                row["mean_distance"],
                *[row["noise_distance"]] * is_private,
                row["sd_distance"],
                row["slope"],
                round(row["points"]),
                format_percent(row["left_out"]),
            ]
            for level, row in levels.items()
        ],
        "Each point is a topic or a code, and the slope is that of the log-log line through them. Excluded: of the "
        "points that either site released, the fraction that is suppressed or zero at the other, "
        "or an outlier. Codes suppressed at both sites are not counted."
        + " From noise alone: the distance that privacy noise would cause, without sampling error."
        * is_private,
    )
    yield Caveat(
        "The distance increases with the rate, and disclosure control suppresses rare codes, which raises the codes' "
        "mean distance and biases the comparison towards topics. Any grouping also averages out differences between "
        "sites, so compare topics with the random groups, whose rates are scaled to the topics' mean."
    )
    ranked = [row for row in consistency.ranking if row["site"] == NETWORK and row["rank"]]
    if ranked:
        table = TableBlock(
            [
                "Rank",
                "Topic",
                "Rate ratio, at most",
                "Mean distance",
                "Lowest rate",
                "Highest rate",
                "Sites with a released rate",
            ],
            [
                [
                    row["rank"],
                    f"{row['topic']}. {row['name']}",
                    row["rate_ratio_bound"],
                    row["mean_distance"],
                    format_percent(row["lowest_rate"], 1),
                    format_percent(row["highest_rate"], 1),
                    row["sites"],
                ]
                for row in ranked
            ],
            "Topics are ranked by the upper 95% limit of the ratio between two sites' rates, so a small or noisy topic "
            "gains nothing. Topics that are suppressed at some sites come last.",
        )
        yield CollapsibleBlock("The network's topics, ranked by transferability", [table])


def render_site_pairs(consistency: Consistency, max_pair_count: int, suffix: str) -> Iterator[Block]:
    pairs = sorted(consistency.similarity, key=lambda row: -row["mean_cosine"])
    yield Heading("Two sites in detail")
    if len(pairs) > max_pair_count:
        indices = np.linspace(0, len(pairs) - 1, min(max_pair_count, 3)).round().astype(int)
        pairs = [pairs[index] for index in indices]
        selection = "The most, median and least similar pairs" if max_pair_count >= 3 else "The most similar pair"
        yield Text(f"{selection} of sites can be selected here. The tables contain every pair.")
    yield PanelSelector(
        "Sites",
        {
            f"{row['site_a']} and {row['site_b']}": list(
                render_site_pair(consistency, row["site_a"], row["site_b"], f"{suffix}-pair{number}")
            )
            for number, row in enumerate(pairs, 1)
        },
    )
