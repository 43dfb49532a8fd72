"""The rows of topic_stability and topic_multiple_stability: whether matched topics have similar sizes."""

from collections.abc import Iterator, Sequence

import numpy as np

from omop_topics.analyses.topics.coordinator.group_aggregates import MOSTLY_NOISE, GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.record_values import MIN_NOISE_MULTIPLE, build_records, get_status
from omop_topics.analyses.topics.shared.stability import (
    compute_correlations,
    compute_multiple_correlation,
    find_outliers,
)
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.tables import RELEASED
from omop_topics.lda.counts import Float64Array

NOISE_DRAWS = 50


def get_matched_counts(aggregates: GroupAggregates, population: str, models: Sequence[str]) -> Float64Array:
    """Return the site's person counts in each model's matches of its own topics: (models, topics), NaN if unmatched."""
    matched_counts = np.full((len(models), len(aggregates.models[population].topics)), np.nan)
    for counts, model in zip(matched_counts, models, strict=True):
        match = aggregates.match_models(population, model)
        counts[match.a] = aggregates.get_person_counts(population, model)[match.b]
    return matched_counts


def _compute_noisy_pearson(counts: Float64Array, noise_sds: Float64Array, seed: int) -> Record:
    """Return the columns of a stability record that depend on the noise in the two rows of `counts`."""
    counts = counts[:, np.isfinite(counts).all(axis=0)]
    if np.any(counts.var(axis=1, ddof=1) < MIN_NOISE_MULTIPLE * noise_sds**2):
        return {"pearson": np.nan, "pearson_without_outliers": np.nan, "status": MOSTLY_NOISE}
    draws = counts + noise_sds[:, None] * np.random.default_rng(seed).standard_normal((NOISE_DRAWS, *counts.shape))
    return {"pearson_noise_sd": float(compute_correlations(draws[:, 0], draws[:, 1]).std(ddof=1))}


def build_stability_records(aggregates: GroupAggregates, population: str) -> Iterator[Record]:
    """Yield Eq. 4 in the people of `population`, between its own model and each other one."""
    models = [model for model in aggregates.models if model != population]
    own_counts = aggregates.get_person_counts(population, population)
    matched_counts = get_matched_counts(aggregates, population, models)
    is_outlier, is_finite = find_outliers(own_counts - matched_counts), np.isfinite(own_counts + matched_counts)
    columns = {
        "pearson": compute_correlations(own_counts, matched_counts),
        "pearson_without_outliers": compute_correlations(own_counts, np.where(is_outlier, np.nan, matched_counts)),
        "outliers": is_outlier.sum(axis=1),
        "points": is_finite.sum(axis=1),
        "left_out": (~is_finite).sum(axis=1),
    }
    for model, counts, record in zip(models, matched_counts, build_records(columns), strict=True):
        was_applied = aggregates.was_applied(population, population) and aggregates.was_applied(population, model)
        record |= {
            "seed_sd": aggregates.get_seed_sd(population, model, "pearson_sd"),
            "status": get_status(record["pearson"], was_applied),
        }
        if aggregates.is_private and record["status"] == RELEASED:
            noise_sds = np.array([aggregates.get_noise_sd(population, name) for name in (population, model)])
            record |= _compute_noisy_pearson(np.array([own_counts, counts]), noise_sds, aggregates.context.study.seed)
        yield {"population": population, "other_site": model, **record}


def build_multiple_stability_record(aggregates: GroupAggregates, site: str, stability: Sequence[Record]) -> Record:
    """Return Eq. 4 of `site` with all other sites jointly. `stability` has all results of `build_stability_records`."""
    predictors = get_matched_counts(aggregates, site, [other for other in aggregates.models.sites if other != site])
    fit = compute_multiple_correlation(aggregates.get_person_counts(site, site), predictors.T)
    status = get_status(fit.r, aggregates.was_applied(site, site))
    statuses = {row["status"] for row in stability if row["population"] == site and row["other_site"] != NETWORK}
    if MOSTLY_NOISE in statuses and RELEASED not in statuses:
        fit, status = fit._replace(r=np.nan, adjusted_r=np.nan), MOSTLY_NOISE
    return {"population": site, **fit._asdict(), "status": status}
