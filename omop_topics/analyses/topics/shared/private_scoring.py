"""Noisy topic rates, overlaps and perplexities of a request's models."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
lazy from scipy.special import entr

from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.models import AlignedModels
from omop_topics.analyses.topics.shared.query_parameters import (
    SCORE_SCALE,
    MembershipParameters,
    ModelSelection,
    ScoreParameters,
    count_max_memberships,
)
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.noisy_tables import NoisyRows
from omop_topics.lda.matching import match_topics
from omop_topics.privacy.queries import Curator, SumQuery

MAX_LOG_PERPLEXITY_NOISE_SD = 0.25
"""A noisier perplexity is released as empty."""


def select_site_models(models: AlignedModels, site_name: str) -> ModelSelection:
    """Return the sites' models, with the pairing of the model of `site_name`, if it has one, with each other one."""
    other_names = [name for name in models.sites if name != site_name] if site_name in models.sites else []
    matches = {name: match_topics(models[site_name].counts, models[name].counts) for name in other_names}
    return ModelSelection(models, models.sites, site_name, matches)


def measure_memberships(
    curator: Curator, name: str, fraction: float, groups: Mapping[str, ModelSelection], threshold: float
) -> Iterator[NoisyRows]:
    """Yield the NOISY_ASSIGNED and NOISY_OVERLAP rows of `groups`, which has every group of the study."""
    max_topic_count = count_max_memberships(threshold)
    max_one_count = max(sum(min(size, max_topic_count) for size in group.column_counts) for group in groups.values())
    sizes = [size for group in groups.values() for size in group.column_counts]
    parameters = MembershipParameters(list(groups.values()))
    answer = curator.measure(
        SumQuery(name=name, fraction=fraction, size=sum(sizes), l2_bound=max_one_count**0.5, parameters=parameters)
    )
    segments = iter(np.split(answer.values, np.cumsum(sizes)))
    for group, selection in groups.items():
        models = selection.models
        for model in selection.names:
            yield tables.NOISY_ASSIGNED.create_rows(
                group=group,
                model=model,
                topic=models[model].topics,
                people=next(segments),
                people_noise_sd=answer.noise_sd,
            )
        for model, match in selection.matches.items():
            yield tables.NOISY_OVERLAP.create_rows(
                group=group,
                model=model,
                own_topic=models[selection.own_name].topics[match.a],
                topic=models[model].topics[match.b],
                people=next(segments),
                people_noise_sd=answer.noise_sd,
            )


def _compute_score_center(models: AlignedModels) -> float:
    """Return the log-likelihood per token that is halfway between knowing no topic and knowing each token's topic."""
    if NETWORK not in models:
        return 0.0
    counts = models[NETWORK].impute_counts()
    topic_sizes = counts.sum(axis=1)
    term_entropy = entr(counts.sum(axis=0) / topic_sizes.sum()).sum()
    topic_entropies = entr(counts / topic_sizes[:, None]).sum(axis=1)
    return -float(term_entropy + np.average(topic_entropies, weights=topic_sizes)) / 2


def measure_perplexities(
    curator: Curator, fraction: float, groups: Mapping[str, ModelSelection]
) -> Iterator[NoisyRows]:
    """Yield the NOISY_PERPLEXITY rows of `groups`, which has every group of the study."""
    centers = np.array([_compute_score_center(group.models) for group in groups.values()])
    parameters = ScoreParameters(list(groups.values()), centers)
    l2_bound = math.sqrt(3 + SCORE_SCALE**2 * max(len(group.names) for group in groups.values()))
    sizes = parameters.segment_sizes
    answer = curator.measure(
        SumQuery(name="perplexity", fraction=fraction, size=sum(sizes), l2_bound=l2_bound, parameters=parameters)
    )
    segments = np.split(answer.values, np.cumsum(sizes)[:-1])
    for (group, selection), center, segment in zip(groups.items(), centers, segments, strict=True):
        if not selection.names:
            continue
        weight, squared_weight, squared_score = segment[:3]
        means = segment[3:] / max(weight, 1)
        log_noise_sds = answer.noise_sd * np.hypot(1, means) / max(weight, 1)
        perplexities = np.exp(np.where(log_noise_sds <= MAX_LOG_PERPLEXITY_NOISE_SD, -center - means, np.nan))
        mean_square = np.mean(means**2)
        yield tables.NOISY_PERPLEXITY.create_rows(
            group=group,
            model=list(selection.names),
            perplexity=perplexities,
            perplexity_noise_sd=perplexities * log_noise_sds,
            weight=weight,
            weight_noise_sd=answer.noise_sd,
            squared_error=max(SCORE_SCALE**2 * squared_score - mean_square * squared_weight, 0),
            squared_error_noise_sd=answer.noise_sd * np.hypot(SCORE_SCALE**2, mean_square),
        )
