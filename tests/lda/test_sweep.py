from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.special import gammaln

from omop_topics.lda.chain import Chain
from omop_topics.lda.tokens import build_tokens


def create_chain(counts, initial_counts, topic_prior, term_prior):
    rng = np.random.default_rng(0)
    tokens, _ = build_tokens(sparse.csr_array(counts), 16, rng)
    chain = Chain(tokens, np.array(initial_counts, np.float32), topic_prior, term_prior, rng, 1)
    chain.activate_blocks(len(tokens.lengths))
    return chain


@pytest.mark.parametrize("k", [3, 40, 100])
def test_activate_blocks_single_token_samples_in_proportion_to_probability(k):
    probabilities = np.geomspace(0.9, 0.005, k)
    chain = create_chain(np.tile([1, 0], (200_000, 1)), 1e6 * np.array([probabilities, 1 - probabilities]), 0.1, 0.01)
    expected = 200_000 * probabilities / probabilities.sum()
    assert np.abs((chain.counts[0, :k] - expected) / np.sqrt(expected)).max() < 5


def test_run_sweep_three_tokens_matches_exact_posterior():
    probabilities, prior, patient_count = np.array([[0.6, 0.1], [0.3, 0.2], [0.1, 0.7]]), 0.4, 20_000
    expected = np.zeros((3, 2))
    for topics in product(range(2), repeat=3):
        weight = probabilities[range(3), topics].prod() * np.exp(
            gammaln(prior + np.bincount(topics, minlength=2)).sum()
        )
        expected[range(3), topics] += weight
    chain = create_chain(np.ones((patient_count, 3)), 1e9 * probabilities, prior, 0.01)
    chain.pseudocounts = np.pad(1e9 * probabilities, [(0, 0), (0, 14)]).astype(np.float32)
    for _ in range(15):
        chain.run_sweep()
    assert chain.counts[:, :2] / patient_count == pytest.approx(
        expected / expected.sum(axis=1, keepdims=True), abs=0.012
    )


def test_run_sweep_unique_terms_excludes_own_count():
    chain = create_chain(np.eye(2_000), np.ones((2_000, 2)), 0.1, 0.001)
    previous_assignments = chain.assignments.copy()
    chain.run_sweep()
    assert (chain.assignments != previous_assignments).mean() == pytest.approx(0.5, abs=0.05)
