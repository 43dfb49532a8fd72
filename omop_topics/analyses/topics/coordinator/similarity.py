"""The rows of topic_similarity and topic_matches: the cosines and overlaps of two sites' matched topics."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.permutation_test import compute_p_values
from omop_topics.analyses.topics.coordinator.record_values import build_records, compute_finite_mean, get_status
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.stability import compute_jaccard
from omop_topics.exchange.tables import RELEASED
from omop_topics.lda.counts import Float64Array

type Overlaps = Mapping[tuple[object, ...], float]
"""Person counts by site, other model, own topic and other topic."""


def _get_null_cosines(aggregates: GroupAggregates, a: str, b: str) -> Float64Array:
    """Return the null cosine of each matched pair of topics of sites `a` and `b`."""
    match, slices = aggregates.match_models(a, b), aggregates.topic_slices
    return np.asarray(aggregates.null_cosines[slices[a], slices[b]][match.a, match.b])


def build_similarity_records(aggregates: GroupAggregates) -> Iterator[Record]:
    sites = aggregates.models.sites
    p_values = compute_p_values([aggregates.models[site] for site in sites], aggregates.context.study.seed)
    fits = aggregates.get_records_by_site(tables.FIT)
    for (index_a, a), (index_b, b) in combinations(enumerate(sites), 2):
        match, null_cosine = aggregates.match_models(a, b), float(_get_null_cosines(aggregates, a, b).mean())
        seed_sds = aggregates.get_seed_sd(a, b, "mean_cosine_sd"), aggregates.get_seed_sd(b, a, "mean_cosine_sd")
        yield {
            "site_a": a,
            "site_b": b,
            "mean_cosine": match.mean_cosine,
            "null_cosine": null_cosine,
            "adjusted_cosine": min(match.mean_cosine / null_cosine, 1.0),
            "p_value": p_values[index_a, index_b],
            "total_cost": float((1 - match.cosines).sum()),
            "matched_topics": len(match.a),
            "ceiling": compute_finite_mean([fits.get(site, {}).get("halves_cosine", np.nan) for site in (a, b)]),
            "seed_sd": float(np.hypot(*seed_sds)),
            "status": RELEASED,
        }


def _build_pair_matches(aggregates: GroupAggregates, a: str, b: str, overlaps: Overlaps) -> list[Record]:
    match = aggregates.match_models(a, b)
    topics_a, topics_b = aggregates.models[a].topics[match.a], aggregates.models[b].topics[match.b]
    columns = {
        "topic_a": topics_a + 1,
        "topic_b": topics_b + 1,
        "cosine": match.cosines,
        "null_cosine": _get_null_cosines(aggregates, a, b),
    }
    for name, site, other, topics in (("a", a, b, (topics_a, topics_b)), ("b", b, a, (topics_b, topics_a))):
        intersections = [overlaps.get((site, other, *pair), np.nan) for pair in np.transpose(topics).tolist()]
        jaccard = compute_jaccard(
            aggregates.get_person_counts(site, a)[match.a],
            aggregates.get_person_counts(site, b)[match.b],
            intersections,
        )
        if aggregates.is_private:
            jaccard = np.where((jaccard < 0) | (jaccard > 1), 1, jaccard)
            # The delta method. All three counts come from one query, so they have the same noise SD.
            derivative_norms = np.sqrt((1 + jaccard) ** 2 + 2 * jaccard**2) * jaccard / intersections
            columns[f"jaccard_at_{name}_noise_sd"] = aggregates.get_noise_sd(site, site) * derivative_norms
        columns[f"jaccard_at_{name}"] = jaccard
    was_applied = aggregates.was_applied(a, b) and aggregates.was_applied(b, a)
    records = build_records({"site_a": a, "site_b": b, **columns})
    for record in records:
        record["status"] = get_status(record["jaccard_at_a"] + record["jaccard_at_b"], was_applied)
    return sorted(records, key=lambda record: -record["cosine"])


def build_match_records(aggregates: GroupAggregates) -> dict[tuple[str, str], list[Record]]:
    """Return, by pair of sites, the matched topics in descending order of cosine, with Eq. 7 at each site."""
    rows = aggregates.get_rows(tables.OVERLAP, 2)
    keys = zip(*(rows[name].to_numpy().tolist() for name in ("site", "model", "own_topic", "topic")), strict=True)
    overlaps = dict(zip(keys, rows["people"].to_numpy().tolist(), strict=True))
    pairs = combinations(aggregates.models.sites, 2)
    return {(a, b): _build_pair_matches(aggregates, a, b, overlaps) for a, b in pairs}
