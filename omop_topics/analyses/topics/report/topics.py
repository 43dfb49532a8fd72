"""Report blocks on each site's data and model, the network model, and the topic explorer."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.noisy_rates import estimate_rates
from omop_topics.analyses.topics.coordinator.output_tables import (
    GroupResults,
    build_candidate_records,
    build_size_records,
)
from omop_topics.analyses.topics.report import charts
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.names import NAMES_FILE, get_top_indices
from omop_topics.analyses.topics.shared.privacy_budget import MIN_SIGNAL_TO_NOISE
from omop_topics.common.settings_types import NETWORK
from omop_topics.coordinator.topic_families import RELATED_COSINE
from omop_topics.exchange.bins import format_bin
from omop_topics.lda.counts import Float64Array
from omop_topics.privacy.intervals import Z_95
from omop_topics.privacy.topic_estimation import MIN_RESOLVED_FRACTION
from omop_topics.reporting.blocks import (
    Block,
    Card,
    Caveat,
    CollapsibleBlock,
    Figure,
    FormattedNumber,
    Heading,
    PanelSelector,
    Row,
    TableBlock,
    Text,
)

LEVEL_NAMES = frozendict(standard="standard concepts", source="source codes", phecode="phecodes")
MAX_PLOTTED_FAMILIES = 80
LIFT_CANDIDATE_COUNT = 50
"""Only a topic's top terms are ranked by lift. Otherwise the rarest terms would always rank first."""
FINAL_UPDATE_NOTE = (
    "The terms include an update from round 2. Rates, perplexities and covariates are of the model before that "
    "update; with `refinements = 1`, a third round applies the updated one."
)


def format_percent(fraction: float, decimals: int = 0) -> FormattedNumber | None:
    return FormattedNumber(f"{fraction:.{decimals}%}", fraction) if np.isfinite(fraction) else None


def render_site_summary(aggregates: GroupAggregates) -> Iterator[Block]:
    size_records, without_terms = (
        aggregates.get_records_by_site(tables.GROUP_SIZE),
        aggregates.get_records_by_site(tables.WITHOUT_TERMS),
    )
    statistics_by_site: dict[str, list[float]] = {site: [] for site in aggregates.group_sizes}
    for row in build_size_records(aggregates):
        statistics_by_site[row["site"]] += [row["terms"], row["assignments"]]
    levels = [LEVEL_NAMES[level] for level in aggregates.term_person_counts]
    yield Heading("Each site's data")
    yield TableBlock(
        [
            "Site",
            "People",
            "With no term",
            *(text for name in levels for text in (name.capitalize(), f"Assignments of {name}")),
        ],
        [
            [site, *_format_sizes(aggregates, size_records[site], without_terms.get(site)), *row]
            for site, row in statistics_by_site.items()
        ],
        "The paper's Table 2. An assignment is a distinct pair of a person and a code. Rare codes are suppressed, "
        "so both statistics are lower than in the site's data."
        + " Noisy counts are shown with their 95% margin."
        * aggregates.is_private,
    )
    yield _render_noisy_fits(aggregates) if aggregates.is_private else _render_fits(aggregates)


def _render_noisy_fits(aggregates: GroupAggregates) -> Block:
    return TableBlock(
        ["Site", "Topics", "Topics that the noise allows", "Compared and merged"],
        [
            [site, fit["k"], fit["resolved_topics"], "No" if site in aggregates.unresolved_fits else "Yes"]
            for site, fit in aggregates.get_records_by_site(tables.FIT).items()
        ],
        f"Each site's model, which is released if the noise allows {MIN_RESOLVED_FRACTION:.0%} of its topics. The "
        "exact model, the curve of perplexity by k, the spread over seeds and halves, and the excluded records are "
        "only in each site's local report (`omop-topics site report`).",
    )


def _render_fits(aggregates: GroupAggregates) -> Block:
    rows = []
    for site, fit in aggregates.get_records_by_site(tables.FIT).items():
        model = aggregates.models.get(site)
        released_fraction = model.counts.sum() / model.totals.sum() if model else 0.0
        statistics = fit["halves_cosine"], fit["seeds_cosine"], fit["perplexity_sd"]
        rows.append(
            [
                site,
                fit["k"],
                fit["k"] - (len(model.topics) if model else 0),
                format_percent(released_fraction),
                *statistics,
            ]
        )
    return TableBlock(
        ["Site", "Topics", "Fully suppressed", "Counts released", "Two halves", "Two seeds", "Perplexity SD"],
        rows,
        "Each site's model. A topic with no released cell is excluded from the results below. Two halves and two "
        "seeds: the mean matched cosine of models fitted to different people of one site, and to the same people "
        "with another seed. Perplexity SD is across seeds.",
    )


def _format_noisy_count(row: Record, column: str) -> str | None:
    count, noise_sd = row[column], row[f"{column}_noise_sd"]
    return f"{count:,.0f} ± {Z_95 * noise_sd:,.0f}" if count >= MIN_SIGNAL_TO_NOISE * noise_sd else "too few to measure"


def _format_sizes(aggregates: GroupAggregates, size: Record, without_terms: Record | None) -> list[str | None]:
    """Return a site's number of people, and of people with no term."""
    if aggregates.is_private:
        return [_format_noisy_count(size, column) for column in ("people", "without_terms")]
    return [format_bin(row["people_low"], row["people_high"]) if row else None for row in (size, without_terms)]


def _format_rate(aggregates: GroupAggregates, site: str, rate: float) -> FormattedNumber | str | None:
    """Return `rate`, that of a network topic at `site`, with its 95% interval under differential privacy."""
    if not aggregates.was_applied(site, NETWORK):
        return None
    if not aggregates.is_private:
        return format_percent(rate, 1) or "suppressed"
    if np.isnan(rate):
        return "too few to measure"
    size = aggregates.sample_size_records[site]
    noise_sd = np.array(aggregates.get_noise_sd(site, NETWORK))
    columns = estimate_rates(np.array(rate * size["people"]), noise_sd, size["people"], size["people_noise_sd"])
    low, high = float(columns["rate_ci_low"]), float(columns["rate_ci_high"])
    return FormattedNumber(f"{rate:.1%} ({low:.1%} to {high:.1%})", rate, (low, high))


def render_k_selection(aggregates: GroupAggregates, suffix: str) -> Iterator[Block]:
    rows = [row for row in build_candidate_records(aggregates) if row["perplexity"] >= 1]
    if len(aggregates.context.settings.k) > 1 and rows:
        min_perplexities = {row["site"]: row["perplexity"] for row in sorted(rows, key=lambda row: -row["perplexity"])}
        yield Figure(
            f"topics-choice-of-k{suffix}",
            charts.build_k_selection_chart(
                [{**row, "excess": row["perplexity"] / min_perplexities[row["site"]] - 1} for row in rows]
            ),
            "The choice of k. Of the candidates within one standard error of its best held-out perplexity, each site "
            "selected the one with the lowest mean cosine among topics (circled).",
        )


def _build_card(aggregates: GroupAggregates, title: str, model: str, counts: Float64Array, term_count: int) -> Card:
    weights = counts / counts.sum()
    terms = aggregates.models.terms
    clear_counts = aggregates.get_clear_counts(model, counts)
    indices = get_top_indices(clear_counts, len(terms))
    return Card(
        title,
        [
            (aggregates.get_term_name(terms[index]), weights[index], f"{weights[index]:.1%}")
            for index in indices[:term_count]
        ],
        search_terms=[(aggregates.get_term_name(terms[index]), terms[index], weights[index]) for index in indices],
    )


def render_site_topics(aggregates: GroupAggregates) -> Iterator[Block]:
    panels: dict[str, list[Block]] = {}
    for site in aggregates.models.sites:
        matrix = aggregates.models[site].counts.toarray()
        panels[site] = [
            Row(
                [
                    _build_card(aggregates, aggregates.format_topic_label(site, row), site, counts, 5)
                    for row, counts in enumerate(matrix)
                ]
            )
        ]
    yield CollapsibleBlock("Each site's own topics, by their five top terms", [PanelSelector("Site", panels)])


def _build_explorer_panel(
    results: GroupResults, topic: int, counts: Float64Array, rates: dict[str, Float64Array]
) -> list[Block]:
    aggregates = results.aggregates
    totals = aggregates.models[NETWORK].totals
    top_indices = get_top_indices(aggregates.get_clear_counts(NETWORK, counts), LIFT_CANDIDATE_COUNT)
    lifts = counts[top_indices] / counts.sum() / (totals[top_indices] / totals.sum())
    lift_lines = [
        (
            aggregates.get_term_name(aggregates.models.terms[top_indices[index]]),
            lifts[index],
            f"\N{MULTIPLICATION SIGN}{lifts[index]:.1f}",
        )
        for index in get_top_indices(lifts, 10)
    ]
    kinds = {member: family.kind for family in results.families for member in family.members}
    rows = []
    for site in aggregates.group_sizes:
        cosines = aggregates.get_cosines(NETWORK, site)[topic] if site in aggregates.models else np.zeros(0)
        rate = _format_rate(aggregates, site, rates[site][topic])
        if cosines.max(initial=0) > RELATED_COSINE:
            nearest = int(cosines.argmax())
            rows.append(
                [site, rate, aggregates.format_topic_label(site, nearest), cosines[nearest], kinds[site, nearest]]
            )
        elif site in aggregates.unresolved_fits:
            rows.append([site, rate, "No model released", None, None])
        else:
            rows.append([site, rate, f"None above {RELATED_COSINE}", None, None])
    return [
        Row(
            [
                _build_card(aggregates, "By weight", NETWORK, counts, 10),
                Card("By lift: weight here over weight overall", lift_lines),
            ]
        ),
        TableBlock(
            ["Site", "People in the topic", "The site's nearest own topic", "Cosine", "Kind"],
            rows,
            "Kind is that of the nearest topic's family: see Shared, split and local topics."
            * (len(aggregates.models.sites) > 1),
        ),
    ]


def render_explorer(results: GroupResults) -> Iterator[Block]:
    aggregates = results.aggregates
    rates = {site: aggregates.get_rates(site, NETWORK) for site in aggregates.group_sizes}
    yield Heading("Explore the network's topics")
    yield Text(
        f"A person belongs to each topic that has over {aggregates.context.settings.threshold:g} of their weight. To "
        f"name topics, copy tables/{NAMES_FILE} beside the study file, edit its names, and run the coordinator again."
        + " Rates have 95% intervals, and terms that are mostly noise are not listed."
        * aggregates.is_private
    )
    if aggregates.is_private and not aggregates.context.settings.refinements:
        yield Text(FINAL_UPDATE_NOTE)
    matrix = aggregates.models[NETWORK].counts.toarray()
    yield PanelSelector(
        "Topic",
        {
            aggregates.format_topic_label(NETWORK, topic): _build_explorer_panel(results, topic, row, rates)
            for topic, row in enumerate(matrix)
        },
    )


def render_families(results: GroupResults, suffix: str) -> Iterator[Block]:
    plotted_families = {
        f"F{index}. {family.name}": family for index, family in enumerate(results.families[:MAX_PLOTTED_FAMILIES], 1)
    }
    cells = [
        {"family": label, "kind": family.kind, "site": site, "topics": topic_count}
        for label, family in plotted_families.items()
        for site, topic_count in Counter(site for site, _ in family.members).items()
    ]
    truncation_note = (
        " The least widespread families are in the table only." if len(results.families) > len(plotted_families) else ""
    )
    yield Heading("Shared, split and local topics")
    yield Figure(
        f"topics-families{suffix}",
        charts.build_family_map(cells, list(plotted_families), results.aggregates.models.sites),
        "Which sites have each family (F) of topics. Shared: one topic at each of several sites. Split: a site has "
        "several (the number shown) where another has one. Local: one site has it, and its terms are clearly rarer "
        "elsewhere, allowing for site size and noise. Unmatched: one site's model has it, but other sites have its "
        f"terms too, or the sites are too small to tell.{truncation_note}",
    )


def _format_model_label(row: Record) -> str:
    if row["model_site"] != NETWORK:
        return f"{row['model_site']} alone"
    return f"Network, refinement {row['refinements']}" if row["refinements"] else "Network"


def get_pooled_perplexities(results: GroupResults) -> list[Record]:
    return sorted((row for row in results.perplexities if row["site"] == NETWORK), key=lambda row: row["perplexity"])


def is_clearly_lower(first: Record, second: Record) -> bool:
    """Return whether the perplexity of `first` is below that of `second` by more than noise explains."""
    margin = Z_95 * np.hypot(first.get("perplexity_noise_sd", 0), second.get("perplexity_noise_sd", 0))
    return bool(first["perplexity"] + margin < second["perplexity"])


def render_perplexities(results: GroupResults, suffix: str) -> Iterator[Block]:
    yield Heading("How well each model predicts")
    if not (pooled := get_pooled_perplexities(results)):
        yield Caveat("No site released a score for every model, so the models cannot be compared.")
        return
    is_private = results.aggregates.is_private
    site_counts = f"{pooled[0]['sites']} of {len(results.aggregates.group_sizes)}"
    rows = [
        {
            "label": _format_model_label(row),
            "value": row["perplexity"],
            "low": row["perplexity_ci_low"] if is_private else row["perplexity"] - row["perplexity_se"],
            "high": row["perplexity_ci_high"] if is_private else row["perplexity"] + row["perplexity_se"],
            "highlighted": row["model_site"] == NETWORK,
        }
        for row in pooled
    ]
    yield Figure(
        f"topics-perplexity{suffix}",
        charts.build_interval_chart(rows, "Held-out perplexity (lower is better)"),
        f"How well each model predicts half of each person's record from the other half, at {site_counts} sites, with "
        "95% intervals for noise and sampling error. A site's people also contributed to its own noisy model."
        if is_private
        else f"Each released model on the people whom {site_counts} "
        "sites held out, with one standard error. All models are scored on the same people, so the differences "
        "between them are more precise than the bars suggest.",
    )
    scores = [row for row in pooled if row["model_site"] == NETWORK]
    if scores and is_clearly_lower(scores[0], max(scores, key=lambda row: row["refinements"])):
        yield Caveat(
            "The last refinement is not the best network model. That happens at small sites, whose counts under the "
            f"network's many topics are mostly {'noise' if is_private else 'suppressed'}. This report shows the last; "
            f"for covariates from the best, use request.round{scores[0]['refinements'] + 2}.zip."
        )
