"""The topics analysis at a site."""

from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from scipy import sparse

from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.site.corpus import (
    build_corpus,
    build_requirements,
    build_term_rule,
    find_code_events,
    find_model_events,
    read_group_indices,
    read_phecodes,
)
from omop_topics.analyses.topics.site.site_counts import GroupCounts, SiteCounts, count_site, explain_empty_corpus
from omop_topics.common.errors import AnalysisSkippedError, Finding
from omop_topics.common.progress import log_message, track_progress
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.exchange.tables import ExactValues
from omop_topics.lda.counts import Float64Array
from omop_topics.site.analysis import SiteContext, SitePlan
from omop_topics.site.cdm.checks.fractions import format_approximate_fraction
from omop_topics.site.cdm.checks.terms import check_terms
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.terms.term_rule import ExclusionReason
from omop_topics.site.disclosure.aggregates import Aggregate, create_aggregates
from omop_topics.site.workspace.stored_arrays import load_arrays, store_arrays
lazy from omop_topics.analyses.topics.shared.models import read_group_models
lazy from omop_topics.analyses.topics.shared.names import read_request_names
lazy from omop_topics.analyses.topics.site.applying import HeldOutSample
lazy from omop_topics.analyses.topics.site.fitting import fit_group
lazy from omop_topics.analyses.topics.site.group_sample import draw_group_sample
lazy from omop_topics.analyses.topics.site.prevalence_counts import count_prevalence
lazy from omop_topics.analyses.topics.site.scatter import Panel, build_best_match_panel, write_scatter
lazy from omop_topics.site.cdm.checks.concept_sets import check_concept_set
lazy from omop_topics.site.cdm.checks.mentions import check_mentions

type TopicsContext = SiteContext[Settings, None]
SCATTER_PAGE = "patients-under-matched-topics.html"


def get_requirements(plan: SitePlan[Settings, None]) -> DataRequirements:
    return build_requirements(plan.settings)


def _get_min_group_size(context: TopicsContext) -> int:
    """Return the number of people with a term that suffices for a test split and a training split."""
    return 3 * context.policy.min_person_count


def _build_skip_error(context: TopicsContext, has_terms: bool) -> AnalysisSkippedError:
    snapshot, settings = context.snapshot, context.settings
    if not has_terms:
        has_table = any(snapshot.has_table(build_term_rule(settings, domain).table) for domain in settings.domains)
        causes = explain_empty_corpus(snapshot, settings)
        return AnalysisSkippedError(causes, "no_usable_rows" if has_table else "missing_table")
    fix = "use fewer groups in [topics]" if len(context.settings.groups) > 1 else "widen [cohort]"
    return AnalysisSkippedError(
        f"A topic model needs {_get_min_group_size(context)} people with a term that occurs in at least "
        f"{context.policy.min_cell_count} people, and there are fewer. Ask the study lead to {fix}.",
        "too_few_people",
    )


def check_data(context: TopicsContext) -> list[Finding]:
    snapshot, min_cell_count = context.snapshot, context.policy.min_cell_count
    phecodes = read_phecodes(context.settings)
    events = find_model_events(snapshot, context.settings, phecodes)
    corpus = build_corpus(snapshot, events)
    if not snapshot.is_sample:
        is_frequent = np.bincount(corpus.counts.indices, minlength=len(corpus.terms)) >= min_cell_count
        corpus = corpus.select_terms(list(compress(corpus.terms, is_frequent)))
    if not corpus.counts.nnz:
        raise _build_skip_error(context, has_terms=False)
    findings = [finding for domain_events in events for finding in check_terms(snapshot, domain_events)]
    for domain_events in events:
        if domain_events.rule.roll_up_to:
            findings += check_concept_set(
                snapshot, domain_events.rule.roll_up_to, f"roll_up for {domain_events.rule.domain}"
            )
    if "notes" in context.settings.domains:
        findings += check_mentions(snapshot)
    nonempty_fraction = format_approximate_fraction(len(corpus.nonempty_rows), len(corpus), min_cell_count)
    findings.append(Finding("ok", f"Of the cohort's people, {nonempty_fraction} have a term."))
    for code_events in find_code_events(snapshot, context.settings, phecodes):
        if not code_events.terms:
            level = code_events.rule.level
            message = f"No condition maps to a {level} term, so this site's topics are not compared with that level."
            findings.append(Finding("warning", message, "Fill in condition_source_concept_id in the ETL."))
    groups = context.settings.groups
    group_indices = read_group_indices(snapshot, groups)[corpus.nonempty_rows]
    small_groups = [
        group.name
        for index, group in enumerate(groups)
        if np.sum(group_indices == index) < _get_min_group_size(context)
    ]
    if len(small_groups) == len(groups) and not (snapshot.is_sample or context.study.is_private):
        raise _build_skip_error(context, has_terms=True)
    if small_groups:
        message = f"These groups may have too few people with a term to get a model: {', '.join(small_groups)}."
        findings.append(Finding("warning", message, "Ask the study lead for wider groups."))
    return findings


def _is_format_1(context: TopicsContext) -> bool:
    return context.request is not None and context.request.manifest.format_version == 1


def run_round(context: TopicsContext) -> list[Aggregate]:
    # The stored results of a format 1 study have no prevalence, and must replay unchanged.
    site = count_site(context, reads_cells=context.round_number == 2 and not _is_format_1(context))
    groups = [group for group in site.groups if group.nonempty_count >= _get_min_group_size(context)]
    if not groups:
        raise _build_skip_error(context, site.has_frequent_term)
    populations = [group.population for group in groups]
    values = [
        tables.GROUP_SIZE.create_values(people=group.size, denominator=None, group=group.name) for group in groups
    ]
    if context.round_number > 1:
        later_values, prevalence = _run_later_round(context, site, groups)
        return create_aggregates(values + later_values, *populations) + prevalence
    values += [
        tables.TOO_SMALL.create_values("too_few_people", group=group.name)
        for group in site.groups
        if group not in groups
    ]
    values += _describe_terms(context.settings, site, groups)
    for group in groups:
        fit = fit_group(draw_group_sample(context, site, group), context.settings, context.study.seed)
        store_arrays(
            _get_seed_models_path(context, group.name),
            terms=np.array(group.frequent_terms),
            topics=np.array(fit.seed_matrices, np.float32),
        )
        values += fit.aggregates
    return create_aggregates(values, *populations)


def _get_seed_models_path(context: TopicsContext, group: str) -> Path:
    return context.directory / f"reseeded {group}.npz"


def _load_seed_models(context: TopicsContext, sample: HeldOutSample) -> list[tuple[Float64Array, Float64Array]]:
    """Return each seed's round 1 matrix, reindexed to the request's terms, with its topics' person counts."""
    path = _get_seed_models_path(context, sample.group)
    if not path.exists() or context.settings.seeds == 1:
        return []
    terms, fits = load_arrays(path, "terms", "topics")
    matrices = [reindex_columns(sparse.csr_array(fit), terms.tolist(), sample.models.terms).toarray() for fit in fits]
    return [(matrix, sample.count_topic_members(matrix)) for matrix in matrices]


def _describe_terms(settings: Settings, site: SiteCounts, groups: Sequence[GroupCounts]) -> Iterator[ExactValues]:
    """Yield the person counts of terms, codes and excluded records."""
    for group in groups:
        for level, person_counts in group.term_person_counts.items():
            yield tables.TERM_PEOPLE.create_values(
                term=list(person_counts),
                name=[site.names[level][term] for term in person_counts],
                people=np.array(list(person_counts.values()), np.int64),
                denominator=group.size,
                group=group.name,
                level=level,
            )
        yield tables.WITHOUT_TERMS.create_values(
            people=group.size - group.nonempty_count, denominator=group.size, group=group.name
        )
    # Every reason has a row. Otherwise the presence of a row would disclose a small nonzero count.
    reasons = [reason.value for reason in ExclusionReason]
    for domain, excluded_counts in zip(settings.domains, site.excluded_person_counts, strict=True):
        yield tables.LEFT_OUT.create_values(
            people=excluded_counts, denominator=site.size, domain=domain, reason=reasons
        )


def _run_later_round(
    context: TopicsContext, site: SiteCounts, groups: Sequence[GroupCounts]
) -> tuple[list[ExactValues], list[Aggregate]]:
    """Apply the request's models to each of `groups`, including the terms that are rare at this site.

    Returns the groups' values, and the prevalence aggregates, which have populations of their own.
    """
    prevalence: list[Aggregate] = []
    settings, values = context.settings, []
    panels: list[Panel] = []
    for group in groups:
        models = read_group_models(context.get_request_table(tables.MODELS), group.name)
        if NETWORK not in models:
            continue
        group_sample = draw_group_sample(context, site, group)
        sample = HeldOutSample(
            group_sample,
            models,
            seed=context.study.seed,
            threshold=settings.threshold,
            estimates_prior=_is_format_1(context),
        )
        values.append(tables.SAMPLE_SIZE.create_values(people=sample.size, denominator=None, group=group.name))
        values += (
            _compare_models(context, sample, panels) if context.round_number == 2 else sample.apply_model(NETWORK)[1]
        )
        if group_sample.cells:
            prevalence += count_prevalence(
                context.study.cohort, sample, group_sample.cells, context.policy.min_cell_count
            )
        if context.round_number < settings.round_count:
            with track_progress("Refining the network model"):
                values += sample.refine_network_model()
    if panels:
        page = write_scatter(context.directory / SCATTER_PAGE, context.site.name, panels, settings.threshold)
        log_message(f"Wrote a person-level chart of matched topics, which must stay at this site: {page}")
    return values, prevalence


def _compare_models(context: TopicsContext, sample: HeldOutSample, panels: list[Panel]) -> list[ExactValues]:
    """Return the values from applying every model and comparing it with this site's model, if the request has one.

    Appends a scatter plot panel to `panels` for each comparison.
    """
    site_name, models = context.site.name, sample.models
    own, values = sample.apply_model(site_name) if site_name in models else (None, [])
    seed_models = _load_seed_models(context, sample) if own else []
    names = read_request_names(context.get_request_table(tables.TOPIC_LIST))
    with track_progress("Applying each site's topics", len(models) - bool(own)) as advance:
        for name in (name for name in models if name != site_name):
            other, model_values = sample.apply_model(name)
            values += model_values
            if own and name != NETWORK:
                values.append(sample.count_overlap(own, name, other))
                values += [sample.compute_seed_statistics(seed_models, name, other)] if seed_models else []
                panels.append(build_best_match_panel(sample.group, {site_name: own, name: other}, names))
            advance(1)
    return values
