"""The topics analysis's release under differential privacy, estimated from noisy sums alone."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.models import align_models, read_group_matrices
from omop_topics.analyses.topics.shared.prevalence_release import measure_prevalence
from omop_topics.analyses.topics.shared.privacy_budget import MIN_SIZE_SIGNAL_TO_NOISE, compute_fractions
from omop_topics.analyses.topics.shared.private_scoring import (
    measure_memberships,
    measure_perplexities,
    select_site_models,
)
from omop_topics.analyses.topics.shared.private_term_rates import measure_term_counts
from omop_topics.analyses.topics.shared.query_parameters import ModelSelection, PresenceParameters, SizeParameters
from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.common.progress import log_warning, track_progress
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.matrices import TopicCounts
from omop_topics.exchange.noisy_tables import NoisyRows, create_notice
from omop_topics.privacy.analysis import ReleaseContext
from omop_topics.privacy.queries import SumQuery
from omop_topics.privacy.topic_estimation import NoisyTopicModel, estimate_topics
from omop_topics.privacy.topic_refinement import measure_expected_counts
from omop_topics.vocabulary.phecodes import read_phecode_map
from omop_topics.vocabulary.terms import PHECODE, format_code_term


def read_phecode_names(settings: Settings) -> dict[str, str]:
    """Return the name, or "", of each term that the study's phecode map can produce."""
    if settings.phecode_map is None:
        return {}
    phecode_map = read_phecode_map(settings.phecode_map, settings.phecode_names)
    phecodes = sorted({phecode for phecodes in phecode_map.phecodes.values() for phecode in phecodes})
    return {format_code_term(PHECODE, phecode): phecode_map.get_name(phecode) or "" for phecode in phecodes}


def _measure_sizes(context: ReleaseContext[Settings], fraction: float) -> dict[str, NoisyRows]:
    """Return the NOISY_GROUP_SIZE row of each group whose noisy number of people with a term is large enough."""
    groups = context.settings.groups
    answer = context.curator.measure(
        SumQuery(name="sizes", fraction=fraction, size=2 * len(groups), parameters=SizeParameters())
    )
    min_size = max(MIN_SIZE_SIGNAL_TO_NOISE * answer.noise_sd, 3 * context.min_cell_count)
    return {
        group.name: tables.NOISY_GROUP_SIZE.create_rows(
            group=group.name,
            people=with_terms + without_terms,
            people_noise_sd=answer.noise_sd * np.sqrt(2),
            without_terms=without_terms,
            without_terms_noise_sd=answer.noise_sd,
        )
        for group, (with_terms, without_terms) in zip(groups, answer.values.reshape(-1, 2), strict=True)
        if min(with_terms, with_terms + without_terms) >= min_size
    }


def _describe_model(group: str, model: NoisyTopicModel) -> Iterator[NoisyRows]:
    topic_count = len(model.counts)
    yield tables.NOISY_FIT.create_rows(group=group, k=topic_count, resolved_topics=model.resolved_topic_count)
    if model.is_resolved:
        yield tables.NOISY_MODEL.create_rows(
            group=group, counts=model.counts, noise_sd=model.noise_sd, terms=model.terms
        )


def _estimate_models(context: ReleaseContext[Settings], fractions: Mapping[str, float]) -> Iterator[NoisyRows]:
    """Yield round 1's models and term counts."""
    settings, curator, groups = context.settings, context.curator, context.settings.groups
    has_public_terms = settings.terms == "phecode" and settings.domains == ("conditions",)
    with track_progress("Estimating topics from noisy sums"):
        models = estimate_topics(
            curator,
            fraction=fractions["model"],
            topic_count=settings.k,
            public_terms=list(read_phecode_names(settings)) if has_public_terms else None,
            group_count=len(groups),
        )
    for group, model in zip(groups, models, strict=True):
        yield from _describe_model(group.name, model)
        if not model.is_resolved:
            log_warning(
                f"[topics] The noise allows {model.resolved_topic_count} of {len(model.counts)} topics in the group "
                f'"{group.name}", so this site\'s model is not released, compared or merged. The site can still score '
                "and use the network model. `omop-topics site report` shows its exact model. A large site's data may "
                "have no more distinct topics than that: ask the study lead to add a smaller candidate to k."
            )
    presences = [PresenceParameters(settings.terms, [model.terms for model in models])]
    for presence in presences + [PresenceParameters(level) for level in settings.code_levels]:
        group_counts = measure_term_counts(curator, presence, len(groups), fractions[f"{presence.level}_rates"])
        for group, (terms, person_counts, noise_sds) in zip(groups, group_counts, strict=True):
            if terms:
                yield tables.NOISY_TERM_PEOPLE.create_rows(
                    group=group.name,
                    level=presence.level,
                    term=terms,
                    name=[name or term for term, name in zip(terms, curator.get_names(terms), strict=True)],
                    people=person_counts,
                    people_noise_sd=noise_sds,
                )


def _measure_refinement(
    context: ReleaseContext[Settings], models: Sequence[TopicCounts | None], fraction: float
) -> Iterator[NoisyRows]:
    answers = measure_expected_counts(context.curator, models, fraction=fraction, name="refinement")
    for group, (terms, counts, noise_sds) in zip(context.settings.groups, answers, strict=True):
        if counts.size:
            topics, columns = np.indices(counts.shape).reshape(2, -1)
            yield tables.NOISY_EXPECTED_COUNTS.create_rows(
                group=group.name,
                topic=topics,
                term=np.array(terms, object)[columns],
                count=counts.ravel(),
                count_noise_sd=noise_sds[columns],
            )


def _apply_models(
    context: ReleaseContext[Settings], matrices: Mapping[str, Mapping[str, TopicCounts]], fractions: Mapping[str, float]
) -> Iterator[NoisyRows]:
    """Yield a later round's measurements in `fractions`. `matrices` has the request's models by group and name."""
    curator, threshold = context.curator, context.settings.threshold
    groups = {group: align_models(models) for group, models in matrices.items()}
    network = {group: ModelSelection(models, [NETWORK] * (NETWORK in models)) for group, models in groups.items()}
    if "network_rates" in fractions:
        yield from measure_memberships(curator, "network_rates", fractions["network_rates"], network, threshold)
    if "site_rates" in fractions:
        sites = {group: select_site_models(models, context.site_name) for group, models in groups.items()}
        yield from measure_memberships(curator, "site_rates", fractions["site_rates"], sites, threshold)
    if "perplexity" in fractions:
        all_models = {group: ModelSelection(models, list(models)) for group, models in groups.items()}
        yield from measure_perplexities(
            curator, fractions["perplexity"], all_models if context.round_number == 2 else network
        )
    if "prevalence" in fractions:
        yield from measure_prevalence(context, fractions["prevalence"], network)
    if "refinement" in fractions:
        network_models = [models.get(NETWORK) for models in matrices.values()]
        yield from _measure_refinement(context, network_models, fractions["refinement"])


def _read_request_matrices(context: ReleaseContext[Settings]) -> dict[str, dict[str, TopicCounts]]:
    """Return the request's nonempty models by group and name. A group without a network model has none."""
    rows, groups = context.get_request_table(tables.MODELS), {}
    for group in context.settings.groups:
        matrices = read_group_matrices(rows, group.name)
        models = {name: model for name, model in matrices.items() if model.counts.count_nonzero()}
        groups[group.name] = models if NETWORK in models else {}
    return groups


def build_release(context: ReleaseContext[Settings]) -> list[NoisyRows]:
    settings, notices = context.settings, []
    if context.round_number == 1:
        fractions = compute_fractions(settings, 1)
        sizes, rows = _measure_sizes(context, fractions["sizes"]), list(_estimate_models(context, fractions))
        notices = [
            create_notice(tables.TOO_SMALL, "too_few_people", group=group.name)
            for group in settings.groups
            if group.name not in sizes
        ]
    else:
        matrices = _read_request_matrices(context)
        max_model_count = max(map(len, matrices.values()))
        omitted = {"site_rates"} if max_model_count < 2 else set()
        omitted |= set() if max_model_count else set(compute_fractions(settings, context.round_number)) - {"sizes"}
        fractions = compute_fractions(settings, context.round_number, omitted)
        with track_progress("Applying the request's topics"):
            sizes, rows = _measure_sizes(context, fractions["sizes"]), list(_apply_models(context, matrices, fractions))
    return [*sizes.values(), *notices, *(table_rows for table_rows in rows if table_rows.columns["group"] in sizes)]
