"""The topics section of the report, and its summary."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from omop_topics.analyses.topics.coordinator.analysis import TopicsResults
from omop_topics.analyses.topics.coordinator.output_tables import GroupResults
from omop_topics.analyses.topics.coordinator.permutation_test import SIGNIFICANCE_LEVEL
from omop_topics.analyses.topics.report import consistency as consistency_section
from omop_topics.analyses.topics.report import topics
from omop_topics.analyses.topics.report.consistency import compute_column_mean
from omop_topics.analyses.topics.report.overview import DEFINITIONS, build_summary_figure, describe_methods
from omop_topics.analyses.topics.report.prevalence import render_prevalence
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.names import NAMES_FILE
from omop_topics.common.progress import log_warning
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.bins import format_bin
from omop_topics.reporting.blocks import (
    Block,
    Caveat,
    CollapsibleBlock,
    Definitions,
    PanelSelector,
    Section,
    TableBlock,
    Text,
)

MAX_PLOTTED_PAIRS = 6


def _render_caveats(results: GroupResults) -> Iterator[Block]:
    aggregates = results.aggregates
    small_sites = list(aggregates.get_records_by_site(tables.TOO_SMALL))
    suppressed_sites = [
        site for site in aggregates.group_sizes if site not in aggregates.models and not aggregates.is_private
    ]
    unresolved_sites = [
        f"{site} ({fit['resolved_topics']} of {fit['k']} topics)" for site, fit in aggregates.unresolved_fits.items()
    ]
    absent_sites = [site for site in aggregates.models.sites if site not in aggregates.sample_sizes]
    late_sites = [
        site for site in aggregates.models.sites if site not in absent_sites and not aggregates.was_applied(site, site)
    ]
    for sites, template in (
        (small_sites, "Too few people in this group have a term for a model at: {}."),
        (
            suppressed_sites,
            "Every cell of the model was suppressed at: {}. Fewer topics or broader terms would release more.",
        ),
        (
            unresolved_sites,
            "The noise allows too few topics at: {}. Models of noise look alike, so these are not compared or merged. "
            "These sites can still score and use a network model. A smaller k, broader terms, or fewer groups or "
            "analyses would help.",
        ),
        (absent_sites, "No topic rates were received from: {}. Only the models of these sites are compared."),
        (
            late_sites,
            "The network model was built before a result was received from: {}. These models were not applied.",
        ),
    ):
        if sites:
            yield Caveat(template.format(", ".join(sites)))


def _render_group(results: GroupResults, max_pair_count: int, suffix: str) -> Iterator[Block]:
    aggregates, consistency = results.aggregates, results.consistency
    yield from _render_caveats(results)
    if aggregates.group_sizes:
        yield from topics.render_site_summary(aggregates)
        yield from topics.render_k_selection(aggregates, suffix)
    if NETWORK in aggregates.models:
        yield from topics.render_explorer(results)
    if consistency.sites:
        yield from topics.render_site_topics(aggregates)
    yield from render_prevalence(results, suffix)
    if len(consistency.sites) > 1:
        yield from topics.render_families(results, suffix)
        yield from topics.render_perplexities(results, suffix)
        yield from consistency_section.render_similarity(consistency, suffix)
        yield from consistency_section.render_stability(consistency)
    elif aggregates.is_private and NETWORK in aggregates.models:
        yield from topics.render_perplexities(results, suffix)
    if len(aggregates.group_sizes) > 1:
        yield from consistency_section.render_transferability(consistency, suffix)
    if consistency.similarity:
        yield from consistency_section.render_site_pairs(consistency, max_pair_count, suffix)
    else:
        yield Text("Comparing topics requires two sites with a released model.")


def _render_excluded_records(excluded_records: pa.Table) -> Iterator[Block]:
    rows = [
        [row["site"], row["domain"], row["reason"], format_bin(row["people_low"], row["people_high"])]
        for row in excluded_records.to_pylist()
        if row["people_low"] is not None
    ]
    caption = (
        "People with at least one record that yielded no term. A reason is suppressed if it applies to very few of a "
        "site's people, or to nearly all: `omop-topics site check` reports the details at the site."
    )
    blocks = [TableBlock(["Site", "Domain", "The record is", "People"], rows, caption) if rows else Text(caption)]
    yield CollapsibleBlock("Records excluded at each site", blocks)


def _format_headline(results: GroupResults) -> str:
    """Return the finding for the first screen, in words that need no definition."""
    aggregates, pairs = results.aggregates, results.consistency.similarity
    common_count = sum(family.kind in ("shared", "split") for family in results.families)
    significant_count = sum(row["p_value"] <= SIGNIFICANCE_LEVEL for row in pairs)
    comparison = "no more alike than chance" if not significant_count else "more alike than chance"
    if 0 < significant_count < len(pairs):
        comparison += f" for {significant_count:,} of {len(pairs):,} pairs of sites"
    compared_count, site_count = len(aggregates.models.sites), len(aggregates.group_sizes)
    scope = f" Only {compared_count} of the {site_count} sites could be compared." * (compared_count < site_count)
    return (
        f"Of {len(results.families)} topics (sets of terms that occur in the same people), {common_count} were found "
        f"at more than one site. The sites' topics are {comparison}.{scope}"
    )


def _summarize_similarity(results: GroupResults) -> Iterator[str]:
    pairs = results.consistency.similarity
    cosines = [row["mean_cosine"] for row in pairs]
    cosine_range = " to ".join(dict.fromkeys(f"{value:.2f}" for value in (min(cosines), max(cosines))))
    ceiling = compute_column_mean(pairs, "ceiling")
    ceiling_clause = f", where two halves of one site reach {ceiling:.2f}" if np.isfinite(ceiling) else ""
    yield f"Matched topics have a mean cosine of {cosine_range} between sites{ceiling_clause}."
    if kinds := Counter(family.kind for family in results.families):
        yield (
            f"The sites' topics form {kinds.total()} families: {kinds['shared']} shared, {kinds['split']} split "
            f"differently between sites, and {kinds['local']} local to one site."
            + f" For {kinds['unmatched']} with no single match, the data do not show that other sites lack them."
            * bool(kinds["unmatched"])
        )


def _summarize_stability(results: GroupResults) -> Iterator[str]:
    site_rows = [row for row in results.consistency.stability if row["other_site"] != NETWORK]
    if np.isfinite(correlation := compute_column_mean(site_rows, "pearson")):
        levels, transfer_clause = consistency_section.summarize_transferability(results.consistency), ""
        if {"topics", "random_groups"} <= levels.keys():
            clause = consistency_section.describe_control_comparison(levels["topics"], levels["random_groups"])
            transfer_clause = f"; {clause}"
        yield f"In the same people, matched topics have a mean size correlation of {correlation:.2f}{transfer_clause}."


def _summarize_group(results: GroupResults) -> Iterator[str]:
    models = results.aggregates.models
    if not models.sites:
        yield "No site had enough people to release a topic."
    elif len(models.sites) == 1:
        yield f"Only {models.sites[0]} released topics ({len(models[models.sites[0]].topics)}), so none are compared."
    else:
        yield _format_headline(results)
        yield from _summarize_similarity(results)
        pooled = topics.get_pooled_perplexities(results)
        site_scores = [row for row in pooled if row["model_site"] != NETWORK]
        if site_scores and len(pooled) > len(site_scores):
            last_score = max(
                (row for row in pooled if row["model_site"] == NETWORK), key=lambda row: row["refinements"]
            )
            comparison = "better than" if topics.is_clearly_lower(last_score, site_scores[0]) else "no better than"
            subject = "unseen patients"
            if results.aggregates.is_private:
                subject = "held-out terms"
                if comparison != "better than" and not topics.is_clearly_lower(site_scores[0], last_score):
                    comparison = "about as well as"
            yield (
                f"The network model predicts {subject} {comparison} the best single site's "
                f"(perplexity {last_score['perplexity']:.1f} against {site_scores[0]['perplexity']:.1f})."
            )
        yield from _summarize_stability(results)


def build_section(results: TopicsResults) -> Section:
    groups, unused_lines = results.groups, results.unused_name_lines
    blocks: list[Block] = [
        Definitions(DEFINITIONS),
        Text(
            'Table and equation numbers are those of the paper "Building Bridges Across Electronic Health Record '
            'Systems Through Inferred Phenotypic Topics".'
        ),
    ]
    if unused_lines:
        message = (
            f"{len(unused_lines)} of the names in {NAMES_FILE} are not used, the first on line {unused_lines[0]}: "
            f"no topic has that group, site, number and leading term. Start again from tables/{NAMES_FILE}."
        )
        log_warning(message)
        blocks.append(Caveat(message))
    if len(groups) == 1:
        blocks += _render_group(groups[0], MAX_PLOTTED_PAIRS, "")
        summary = list(_summarize_group(groups[0]))
    else:
        panels = {
            group.aggregates.group: [
                Text(" ".join(_summarize_group(group))),
                *_render_group(group, 1, f"-group{number}"),
            ]
            for number, group in enumerate(groups, 1)
        }
        blocks.append(PanelSelector("Group", panels))
        summary = [f"{group.aggregates.group.capitalize()}: {next(_summarize_group(group))}" for group in groups]
    if not groups[0].aggregates.is_private:
        blocks += _render_excluded_records(results.excluded_records)
    return Section(
        "Topics",
        blocks,
        summary,
        summary_figure=build_summary_figure(groups[0]),
        short_title="Topics",
        methods=describe_methods(groups[0].aggregates.context),
    )
