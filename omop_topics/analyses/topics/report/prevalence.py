"""The report's subsection on the network's topics by age, sex, year and sub-cohort."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from omop_topics.analyses.topics.coordinator.output_tables import GroupResults
from omop_topics.analyses.topics.coordinator.prevalence import Prevalence
from omop_topics.analyses.topics.report.charts import build_prevalence_chart
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.tables import RELEASED
from omop_topics.reporting.blocks import Block, Caveat, CollapsibleBlock, Figure, Heading, TableBlock, Text

MAX_PLOTTED_TOPICS = 15
EXPLANATIONS = frozendict(
    explained="Explained by age and sex",
    partly_explained="Partly explained by age and sex",
    not_explained="Not explained by age and sex",
    masked="Masked by age and sex",
    inconclusive="Too imprecise to tell",
    no_clear_difference="Not significant",
)
_RATE_TITLES = frozendict(rate="Crude", standardized_rate="Standardized by age and sex")


def _render_rate_chart(prevalence: Prevalence, labels: Mapping[int, str], suffix: str) -> Iterator[Block]:
    ranked = sorted(prevalence.comparisons, key=lambda row: -row["crude_range"])
    topics = [row["topic"] for row in ranked[:MAX_PLOTTED_TOPICS]]
    points = [
        {"site": row["site"], "topic": labels[row["topic"]], "measure": title, "rate": row[column]}
        | {edge: row[f"{column}_{edge}"] for edge in ("ci_low", "ci_high")}
        for row in prevalence.rates
        if row["stratum_type"] == "all" and row["site"] != NETWORK and row["topic"] in topics
        for column, title in _RATE_TITLES.items()
        if row["status"] == RELEASED and np.isfinite(row[column])
    ]
    yield Figure(
        f"topic-prevalence{suffix}",
        build_prevalence_chart(points, [labels[topic] for topic in topics]),
        f"The {len(topics)} topics whose rates differ most between sites, with 95% intervals. Points that converge "
        "when standardized differ because of age and sex. A rate that is suppressed or mostly noise is not drawn.",
    )


def _render_comparisons(prevalence: Prevalence, labels: Mapping[int, str], suffix: str) -> Iterator[Block]:
    topic_counts = Counter(row["explanation"] for row in prevalence.comparisons)
    summary = "; ".join(
        f"{text.lower()} for {topic_counts[code]}" for code, text in EXPLANATIONS.items() if topic_counts[code]
    )
    yield Text(
        "A standardized rate is the rate that a site would have with the network's mix of age and sex. Of the "
        f"{topic_counts.total()} topics, the difference between sites is: {summary}."
    )
    yield from _render_rate_chart(prevalence, labels, suffix)
    yield TableBlock(
        ["Topic", "Sites", "Crude range (points)", "Standardized range (points)", "Difference between sites"],
        [
            [
                labels[row["topic"]],
                row["sites"],
                100 * row["crude_range"],
                100 * row["standardized_range"],
                EXPLANATIONS[row["explanation"]],
            ]
            for row in prevalence.comparisons
        ],
        "A range is the highest site's rate minus the lowest's. Differences within an age group are not removed. The "
        f"standard population is the network's people in these strata: {', '.join(prevalence.standard_strata)}.",
    )


def _format_stratum(stratum_type: str, name: str) -> str:
    label = {"age": f"Age {name}", "subcohort": name}.get(stratum_type, name.capitalize())
    return f"{label}, %"


def _render_strata(prevalence: Prevalence, labels: Mapping[int, str]) -> Iterator[Block]:
    rows = [row for row in prevalence.rates if row["site"] == NETWORK and row["status"] == RELEASED]
    percentages = {(row["topic"], row["stratum_type"], row["stratum"]): 100 * row["rate"] for row in rows}
    strata = dict.fromkeys((row["stratum_type"], row["stratum"]) for row in prevalence.rates)
    shown_strata = {key[1:] for key in percentages}

    def build_table(stratum_types: set[str], caption: str) -> Iterator[Block]:
        if columns := [stratum for stratum in strata if stratum[0] in stratum_types and stratum in shown_strata]:
            cells = [
                [label, *(percentages.get((topic, *stratum)) for stratum in columns)] for topic, label in labels.items()
            ]
            caption += (
                " A dash is suppressed or mostly noise. topic_prevalence.csv has each site's rates and intervals."
            )
            yield TableBlock(["Topic", *(_format_stratum(*stratum) for stratum in columns)], cells, caption)

    yield from build_table({"all", "sex", "age", "subcohort"}, "Percent of the network's people in each topic.")
    if years := list(build_table({"year"}, "Percent of the network's people in each topic, by their year of entry.")):
        yield CollapsibleBlock("Topics by calendar year", years)


def render_prevalence(results: GroupResults, suffix: str) -> Iterator[Block]:
    aggregates, prevalence = results.aggregates, results.prevalence
    if not prevalence.rates:
        return
    topics = aggregates.models[NETWORK].topics.tolist()
    labels = {topic + 1: aggregates.format_topic_label(NETWORK, row) for row, topic in enumerate(topics)}
    yield Heading("Prevalence by age, sex, year and sub-cohort")
    yield from _render_strata(prevalence, labels)
    if prevalence.comparisons:
        yield from _render_comparisons(prevalence, labels, suffix)
    elif len(aggregates.sample_sizes) > 1:
        yield Caveat(
            "Sites are not compared on standardized rates: fewer than two released the same age and sex strata for "
            "most of their people."
        )
