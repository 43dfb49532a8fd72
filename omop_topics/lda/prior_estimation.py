"""Steps of Minka's fixed-point iteration for the Dirichlet priors of a Gibbs sampler."""

import numpy as np
from numpy import float32, uint64
from numpy.typing import NDArray

from omop_topics.lda.costs import COST_PER_OCTAVE, CostArray, get_cost_table, look_up_cost
from omop_topics.lda.counts import Float32Array, Float64Array, IndexArray
from omop_topics.lda.parallel import compile_kernel
from omop_topics.lda.priors import DEFAULT_TERM_PRIOR, MAX_PRIOR, MIN_PRIOR, get_default_prior
from omop_topics.lda.tokens import Tokens

OVERRELAXATION = 3  # The assignments lag behind the prior's sum, so plain steps would take many sweeps.
MAX_TERM_PRIOR = 0.15  # Diffuse early topics give a larger estimate, which would keep them diffuse.
# digamma(n + a) - digamma(a) is within 3% of 1 / a + log((n - 1 + a + DIGAMMA_OFFSET) / (a + DIGAMMA_OFFSET)).
DIGAMMA_OFFSET = 0.56


def estimate_topic_prior(
    tokens: Tokens, assignments: NDArray[np.uint16], block_count: int, prior: Float64Array
) -> tuple[Float64Array, float]:
    """Return the next `prior`, and the approximate count of distinct (patient, topic) pairs in `block_count` blocks."""
    numerators, buffer = np.zeros(len(prior)), np.zeros(tokens.lengths.shape[1] * len(prior), np.float32)
    denominator = _sum_topic_statistics(tokens, assignments, block_count, prior, prior.sum(), buffer, numerators)
    estimate = (numerators + 1) / (denominator + 1 / get_default_prior(len(prior)))
    extrapolation = np.clip(estimate.sum() / prior.sum(), 0.8, 1.25) ** (OVERRELAXATION - 1)
    return np.clip(estimate * extrapolation, MIN_PRIOR, MAX_PRIOR), float(numerators.sum())


def estimate_term_prior(
    counts: NDArray[np.int32], topic_count: int, prior: Float64Array, groups: IndexArray
) -> Float64Array:
    """Return the next `prior`, one value per row of `counts`. Terms with the same index in `groups` share a value."""
    term_numerators, topic_sizes = np.empty(len(prior)), np.zeros(topic_count)
    _sum_term_statistics(counts, prior, get_cost_table(), term_numerators, topic_sizes)
    numerators, group_sizes = np.bincount(groups, term_numerators), np.bincount(groups)
    for _ in range(3):
        concentration, sizes = prior.sum(), topic_sizes[topic_sizes > 0]
        denominator = np.sum(1 / concentration + np.log1p((sizes - 1) / (concentration + DIGAMMA_OFFSET)))
        group_priors = (numerators + 1) / (group_sizes * denominator + 1 / DEFAULT_TERM_PRIOR)
        prior = np.clip(group_priors, MIN_PRIOR, MAX_PRIOR)[groups]
    return np.minimum(prior, MAX_TERM_PRIOR)


@compile_kernel
def _sum_topic_statistics(
    tokens: Tokens,
    assignments: NDArray[np.uint16],
    block_count: int,
    prior: Float64Array,
    concentration: float,
    counts: Float32Array,
    numerators: Float64Array,
) -> float:
    """Add to `numerators`, and return the denominator. `counts` is scratch, shape (block size, topics), flattened.

    digamma(n + a) - digamma(a) is the sum of 1 / (i + a) over i < n.
    """
    offset, denominator = uint64(0), 0.0
    for block in range(block_count):
        patient_count = tokens.lengths.shape[1]
        for cell in range(len(counts)):
            counts[cell] = 0
        for position in range(tokens.lengths[block, 0]):
            while tokens.lengths[block, patient_count - 1] <= position:
                patient_count -= 1
            denominator += patient_count / (concentration + position)
            for patient in range(uint64(patient_count)):
                topic = assignments[offset + patient]
                index = patient * uint64(len(prior)) + topic
                numerators[topic] += prior[topic] / (prior[topic] + counts[index])
                counts[index] += float32(1)
            offset += uint64(patient_count)
    return denominator


@compile_kernel
def _sum_term_statistics(
    counts: NDArray[np.int32],
    prior: Float64Array,
    cost_table: CostArray,
    numerators: Float64Array,
    topic_sizes: Float64Array,
) -> None:
    """Fill `numerators` with each term's sum of a * (digamma(n + a) - digamma(a)), and add to `topic_sizes`."""
    for term in range(len(counts)):
        base = float32(prior[term] + DIGAMMA_OFFSET)
        cost_sum, nonzero_count = 0, 0
        for topic in range(len(topic_sizes)):
            topic_sizes[topic] += counts[term, topic]
            nonzero_count += counts[term, topic] > 0
        for topic in range(len(topic_sizes)):
            cost_sum += look_up_cost(cost_table, base + float32(max(counts[term, topic] - 1, 0)))
        octaves = (len(topic_sizes) * look_up_cost(cost_table, base) - cost_sum) / COST_PER_OCTAVE
        numerators[term] = nonzero_count + prior[term] * octaves * np.log(2)
