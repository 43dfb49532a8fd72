"""The rows of topic_ranking: each model's topics, by the largest rate ratio between sites that is plausible."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from omop_topics.analyses.topics.coordinator.group_aggregates import MOSTLY_NOISE, GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.rate_comparison import compute_log_ratio_bounds
from omop_topics.analyses.topics.coordinator.record_values import MIN_NOISE_MULTIPLE, compute_finite_means, get_status
from omop_topics.analyses.topics.coordinator.site_rates import build_topic_rates
from omop_topics.analyses.topics.coordinator.transferability import fit_rates
from omop_topics.analyses.topics.coordinator.transferability_levels import compute_point_noise_distances
from omop_topics.common.settings_types import NETWORK


def build_ranking_records(aggregates: GroupAggregates, model: str) -> Iterator[Record]:
    """Yield the topics of `model` in order of rank. Eq. 6 would favor small topics, so it is not the criterion.

    Means are over the pairs that start with the model's site, or over all pairs for the network model. A topic that is
    suppressed in more pairs ranks below one suppressed in fewer.
    """
    sites = list(aggregates.sample_sizes)
    pairs = [
        (index_a, index_b)
        for (index_a, site_a), (index_b, site_b) in permutations(enumerate(sites), 2)
        if model in (site_a, NETWORK) and aggregates.is_averaged(site_a, site_b)
    ]
    site_rates = build_topic_rates(aggregates, model, sites)
    a, b = map(site_rates.select_sites, np.array(pairs, np.int64).reshape(-1, 2).T)
    distances = compute_finite_means(fit_rates(a.rates, b.rates).distances, axis=0)
    noise_distances = compute_finite_means(compute_point_noise_distances(aggregates, a, b), axis=0)
    is_mostly_noise = distances < MIN_NOISE_MULTIPLE * noise_distances
    log_bounds = compute_log_ratio_bounds(a, b)
    bounds = np.exp(compute_finite_means(log_bounds, axis=0))
    for rank, row in enumerate(np.lexsort((bounds, np.isnan(log_bounds).sum(axis=0))).tolist(), 1):
        topic, rates = int(aggregates.models[model].topics[row]), site_rates.rates[:, row]
        yield {
            "site": model,
            "topic": topic + 1,
            "name": aggregates.names[aggregates.group, model, topic],
            "rank": rank if np.isfinite(bounds[row]) else None,
            "rate_ratio_bound": bounds[row],
            "mean_distance": distances[row],
            "noise_distance": noise_distances[row],
            "lowest_rate": np.fmin.reduce(rates, initial=np.nan),
            "highest_rate": np.fmax.reduce(rates, initial=np.nan),
            "sites": int(np.isfinite(rates).sum()),
            "status": MOSTLY_NOISE if is_mostly_noise[row] else get_status(distances[row], bool(pairs)),
        }
