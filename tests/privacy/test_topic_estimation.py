import math

import numpy as np
import pytest
from scipy import sparse
from support.memory_curator import MemoryCurator, create_batch, create_terms
from support.planted_topics import build_disjoint_topics, draw_counts
from support.sensitivity import compute_distance, seed_noise

from omop_topics.exchange.matrices import TopicCounts, reindex_columns
from omop_topics.lda.matching import match_topics
from omop_topics.privacy.topic_estimation import estimate_topics, forecast_resolved_topic_count
from omop_topics.privacy.topic_merging import merge_noisy_models
from omop_topics.privacy.topic_refinement import measure_expected_counts, refine_topics
from omop_topics.site.disclosure.curator import sum_partition
from omop_topics.site.disclosure.topic_contributions import TermBatch, compute_topic_contributions

TOPICS = build_disjoint_topics(4)
TERMS = create_terms(TOPICS.shape[1])


@pytest.fixture(autouse=True)
def seeded_noise():
    with seed_noise():
        yield


def estimate_models(counts, groups=0, **options):
    curator = MemoryCurator([create_batch(counts, groups)])
    options = {"topic_count": 4, "public_terms": None} | options
    return estimate_topics(curator, fraction=0.7, **options), curator.queries


def compute_cosine(model, topics=TOPICS):
    return match_topics(reindex_columns(sparse.csr_array(model.counts), model.terms, TERMS), topics).cosines.min()


@pytest.mark.parametrize(("token_count", "public_terms"), [(5, TERMS), (5, None), (40, TERMS), (40, None)])
def test_estimate_topics_planted_topics_recovers_them(token_count, public_terms):
    counts, _ = draw_counts(TOPICS, 4000, token_count)
    (model,), queries = estimate_models(counts, public_terms=public_terms)
    assert model.is_resolved
    assert compute_cosine(model) > 0.98
    assert model.counts.sum() == pytest.approx(counts.sum(), rel=0.15)
    assert model.person_count == pytest.approx(4000, rel=0.05)
    assert math.fsum(query.fraction for query in queries) == pytest.approx(0.7)


def test_estimate_topics_groups_returns_each_groups_topics():
    counts = sparse.vstack([draw_counts(topics, 3000, 8)[0] for topics in (TOPICS[:2], TOPICS[2:], TOPICS)], "csr")
    (first, second), _ = estimate_models(counts, np.repeat([0, 1, -1], 3000), topic_count=2, group_count=2)
    assert compute_cosine(first, TOPICS[:2]) > 0.98
    assert compute_cosine(second, TOPICS[2:]) > 0.98
    assert not set(first.terms) & set(second.terms)


def test_estimate_topics_several_topic_counts_selects_largest_resolved():
    (model,), _ = estimate_models(draw_counts(TOPICS, 3000, 8)[0], topic_count=[2, 4, 20])
    assert len(model.counts) == 4


@pytest.mark.parametrize("public_terms", [TERMS, None])
@pytest.mark.parametrize(("person_count", "topic_count"), [(0, 4), (0, 1), (30, 4), (1000, 200)])
def test_estimate_topics_too_few_people_is_unresolved(person_count, topic_count, public_terms):
    counts = draw_counts(TOPICS, 1000, 8)[0][:person_count]
    (model,), queries = estimate_models(counts, topic_count=topic_count, public_terms=public_terms)
    assert not model.is_resolved
    assert model.counts.shape == (topic_count, len(model.noise_sd)) == (topic_count, len(model.terms))
    assert np.all(np.isfinite(model.counts) & (model.counts > 0))
    assert math.fsum(query.fraction for query in queries) == pytest.approx(0.7)


def test_estimate_topics_independent_terms_is_unresolved():
    (model,), _ = estimate_models(draw_counts(TOPICS.mean(axis=0, keepdims=True), 20_000, 8)[0], topic_count=3)
    assert not model.is_resolved


@pytest.mark.parametrize("person_count", [60, 5000])
def test_forecast_resolved_topic_count_sample_matches_estimate(person_count):
    counts, _ = draw_counts(TOPICS, 5000, 8)
    (model,), _ = estimate_models(counts[:person_count], public_terms=TERMS)
    assert abs(forecast_resolved_topic_count(counts[:2000], person_count, 0.7**0.5) - model.resolved_topic_count) <= 1


@pytest.mark.parametrize("value", [1.0, 1e6, 1e300, np.nan, np.inf, -1.0])
def test_compute_topic_contributions_added_person_leaves_others_unchanged(value):
    counts, _ = draw_counts(TOPICS, 1000, 20)
    _, queries = estimate_models(counts)
    # The added person has a term of their own, and the batch lists the terms in another order.
    rows = np.vstack([np.pad(counts.toarray(), ((0, 0), (0, 1))), np.full(len(TERMS) + 1, value)])
    neighbour = TermBatch(np.arange(1001), sparse.csr_array(rows[:, ::-1]), [*TERMS, "unique"][::-1])
    for query in queries:
        sums = [sum_partition(query, 0, MemoryCurator([batch])) for batch in (create_batch(counts), neighbour)]
        assert compute_distance(*sums) <= (1 if 0 < value <= 1e6 else 0), query.name


@pytest.mark.parametrize("value", [0.0, 1e300, np.nan, -1.0])
def test_measure_expected_counts_crafted_model_gives_finite_contributions(value):
    batches = [create_batch(draw_counts(TOPICS, 20)[0])]
    model = TopicCounts(TERMS, sparse.csr_array(np.where(TOPICS > 0.1, value, TOPICS)), TOPICS.sum(axis=0))
    curator = MemoryCurator(batches)
    answer, missing_answer = measure_expected_counts(curator, [model, None], fraction=1)
    assert np.isfinite(refine_topics(model, [answer, missing_answer])).all()
    assert all(
        np.isfinite(batch.vectors.data).all() for batch in compute_topic_contributions(curator.queries[0], batches)
    )


def test_refine_topics_term_in_wrong_topic_moves_it():
    counts = 1000 * TOPICS + 0.01
    counts[:2, 5] = counts[1::-1, 5]
    model = TopicCounts(TERMS, sparse.csr_array(counts), counts.sum(axis=0))
    curators = [MemoryCurator([create_batch(draw_counts(TOPICS, 2000, 6, seed=seed)[0])]) for seed in range(2)]
    refined = refine_topics(model, [measure_expected_counts(curator, [model], fraction=0.3)[0] for curator in curators])
    assert refined[:, 5].argmax() == 0
    assert refined.sum() == pytest.approx(counts.sum())


def test_refine_topics_pure_noise_keeps_model():
    model = TopicCounts(TERMS, sparse.csr_array(100 * TOPICS + 1), TOPICS.sum(axis=0))
    answers = measure_expected_counts(MemoryCurator([]), [model], fraction=0.3)
    np.testing.assert_array_equal(refine_topics(model, answers), model.counts.toarray())


def test_merge_noisy_models_sites_with_different_topics_recovers_all():
    sites = [1000 * TOPICS[[0, 1, 2]], 500 * TOPICS[[3, 2, 1]]]
    counts, destinations = merge_noisy_models(sites)
    assert match_topics(counts, TOPICS).cosines.min() > 0.99
    assert counts.sum() == pytest.approx(4500)
    assert list(destinations[0][1:]) == list(destinations[1][:0:-1])
    assert len({*destinations[0], *destinations[1]}) == 4
