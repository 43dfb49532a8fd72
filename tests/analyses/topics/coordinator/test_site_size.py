"""Similarity and families between a site and a small random sample of its own population."""

import numpy as np
import pytest
from scipy import sparse
from support.topic_results import build_context, build_first_result

from omop_topics.analyses.topics.coordinator.analysis import compute_results
from omop_topics.analyses.topics.coordinator.null_similarity import compute_null_cosines
from omop_topics.analyses.topics.shared.models import align_models
from omop_topics.exchange.matrices import TopicCounts

TERM_COUNT, TOKENS_PER_PERSON = 150, 0.12
WEIGHTS = np.arange(1, TERM_COUNT + 1) ** -0.6 / np.sum(np.arange(1, TERM_COUNT + 1) ** -0.6)
SHARED_TOPICS = "abcdef"


def draw_result(topic_names, person_count, rng):
    """Return a round 1 result with one topic for each letter, in which counts below 11 are suppressed."""
    counts = rng.poisson(person_count * TOKENS_PER_PERSON * WEIGHTS, (len(topic_names), TERM_COUNT))
    topics = [
        {f"{name}{index}": count for index, count in enumerate(row.tolist()) if count >= 11}
        for name, row in zip(topic_names, counts, strict=True)
    ]
    return build_first_result(topics, person_count)


def compute_tables(directory, **sites):
    rng = np.random.default_rng(0)
    first_round = {site: draw_result(*design, rng) for site, design in sites.items()}
    tables = compute_results(build_context(directory, first_round, {})).tables
    return {name: tables[f"topic_{name}"].to_pylist() for name in ("families", "similarity")}


def test_compute_results_random_sample_has_only_shared_topics_and_expected_cosine(tmp_path):
    tables = compute_tables(tmp_path, region=(SHARED_TOPICS, 100_000), sample=(SHARED_TOPICS, 3000))
    assert [row["kind"] for row in tables["families"]] == ["shared"] * 12
    (pair,) = tables["similarity"]
    assert pair["mean_cosine"] < 0.7
    assert pair["null_cosine"] == pytest.approx(pair["mean_cosine"], abs=0.08)
    assert pair["adjusted_cosine"] > 0.9


def test_compute_results_planted_topic_is_local_beside_a_small_site(tmp_path):
    sites = {"north": (SHARED_TOPICS + "z", 100_000), "south": (SHARED_TOPICS, 100_000), "west": (SHARED_TOPICS, 3000)}
    rows = compute_tables(tmp_path, **sites)["families"]
    assert [(row["site"], row["topic"], row["kind"]) for row in rows if row["kind"] != "shared"] == [
        ("north", 7, "local")
    ]


@pytest.mark.parametrize("noise_sd", [0, 30, 100])
def test_compute_null_cosines_noisy_estimates_match_simulated_cosine(noise_sd):
    means, rng = 5000 * WEIGHTS[:100], np.random.default_rng(0)
    model = TopicCounts([f"{index:03}" for index in range(100)], sparse.csr_array(means[None]), means)
    # A cell near 0 shows that the sites have no threshold.
    model.counts.data[-1] = 0.01
    noise_sds = dict.fromkeys("ab", np.full(100, noise_sd))
    null_cosine = compute_null_cosines(align_models({"a": model, "b": model}), noise_sds, np.ones(100))[0, 1]
    shrinkage = means**2 / (means**2 + means + noise_sd**2)
    a, b = shrinkage * rng.normal(rng.poisson(means, (2, 500, 100)), noise_sd)
    assert null_cosine == pytest.approx(np.sum(a * b) / np.sqrt(np.sum(a * a) * np.sum(b * b)), abs=0.02)
