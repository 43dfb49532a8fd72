"""The Gibbs sampler's kernels.

A token's topic is argmin(-log(weights) + log(Exp(1))), the Gumbel-max trick. That categorical draw needs no cumulative
sum or branch, so it vectorizes over topics. Indices are unsigned to skip Numba's negative-index check.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, uint64
from numpy.typing import NDArray

from omop_topics.lda.costs import (
    COST_PER_OCTAVE,
    MAX_WEIGHT,
    CostArray,
    allocate_costs,
    find_min_cost,
    look_up_cost,
    store_costs,
)
from omop_topics.lda.counts import Float32Array, Float64Array
from omop_topics.lda.parallel import compile_kernel
from omop_topics.lda.simd import (
    LANE_COUNT,
    allocate_aligned,
    broadcast_scalar,
    copy_vector,
    load_vector,
    select_maximum,
    store_vector,
)
from omop_topics.lda.tokens import Tokens

NOISE_OFFSET_COUNT = 2**16
NOISE_STRIDE_BITS = 5
MAX_STRIDED_WIDTH = 64  # Wider rows read contiguous noise, because strided reads would miss the L1 cache.
MIN_REMAINING_FRACTION = 1e-6  # Of a smoothed count, after a token's own count is removed.


class SweepParameters(NamedTuple):
    """The constants of one sweep. The topic axis is padded to a multiple of `LANE_COUNT`."""

    term_costs: CostArray  # Of P(term | topic), shape (terms, topics), flattened.
    removal_costs: CostArray  # The increase of each of `term_costs` without one token.
    prior: Float32Array  # 0 for the padding.
    noise: CostArray
    cost_table: CostArray


class SweepBuffers(NamedTuple):
    """One thread's working memory."""

    posterior: Float32Array  # Prior plus token counts, shape (block size, topics), flattened.
    costs: CostArray  # Of `posterior`, followed by a row for the prior.
    saved_costs: CostArray  # Per patient, the cost of the current token's topic without that token.
    saved_indices: NDArray[np.uint64]  # The index in `costs` of each saved cost.


def allocate_buffers(block_size: int, width: int) -> SweepBuffers:
    posterior, costs = allocate_aligned(block_size * width), allocate_costs((block_size + 1) * width)
    return SweepBuffers(posterior, costs, np.empty(block_size, np.uint16), np.empty(block_size, np.uint64))


def build_noise_table(block_size: int, width: int, rng: np.random.Generator) -> CostArray:
    """Return permuted quantiles of the cost of 1 / Exp(1), extended cyclically to cover a block from any offset."""
    costs = COST_PER_OCTAVE * np.log2(-np.log((np.arange(NOISE_OFFSET_COUNT) + 0.5) / NOISE_OFFSET_COUNT))
    quantiles = (costs - costs.min()).round().astype(np.uint16)
    return np.resize(rng.permutation(quantiles), NOISE_OFFSET_COUNT + (block_size + 2**NOISE_STRIDE_BITS) * width)


@compile_kernel
def compute_term_costs(
    counts: NDArray[np.int32],
    previous_counts: Float32Array,
    momentum: float,
    pseudocounts: Float32Array,
    term_prior: Float64Array,
    own_count: float,
    smoothed_counts: Float32Array,
    parameters: SweepParameters,
) -> None:
    """Fill the cost matrices of `parameters`, and copy `counts` to `previous_counts`. Shapes are (terms, topics).

    `counts` is extrapolated by `momentum` times its last change. `pseudocounts` may be empty. `own_count` is a token's
    contribution to `counts`. `smoothed_counts` is a scratch buffer.
    """
    width = counts.shape[1]
    scales = np.zeros(width, float32)
    zero, one = broadcast_scalar(float32(0)), broadcast_scalar(float32(1))
    for term in range(len(counts)):
        for column in range(0, width, LANE_COUNT):
            index = term * width + column
            count = load_vector(counts, index)
            change = broadcast_scalar(float32(momentum)) * (count - load_vector(previous_counts, index))
            store_vector(previous_counts, index, count)
            # A positive count stays at least 1, so that a token's own count can be removed.
            smoothed = select_maximum(count + change, count - select_maximum(count - one, zero))
            smoothed = smoothed + broadcast_scalar(float32(term_prior[term]))
            if len(pseudocounts):
                smoothed = smoothed + load_vector(pseudocounts, index)
            store_vector(smoothed_counts, index, smoothed)
            store_vector(scales, column, load_vector(scales, column) + smoothed)
    for topic in range(width):
        scales[topic] = MAX_WEIGHT / scales[topic]
    for term in range(len(counts)):
        for column in range(0, width, LANE_COUNT):
            index = term * width + column
            smoothed = load_vector(smoothed_counts, index)
            store_costs(parameters.term_costs, index, smoothed * load_vector(scales, column))
            fraction = one - broadcast_scalar(float32(own_count)) / smoothed
            fraction = select_maximum(fraction, broadcast_scalar(float32(MIN_REMAINING_FRACTION)))
            store_costs(parameters.removal_costs, index, fraction * broadcast_scalar(float32(MAX_WEIGHT)))


@compile_kernel
def sweep_blocks(
    tokens: Tokens,
    assignments: NDArray[np.uint16],
    start_block: int,
    seeds: NDArray[np.uint64],
    parameters: SweepParameters,
    is_unassigned: bool,
    buffers: SweepBuffers,
    counts: NDArray[np.int32],
) -> None:
    """Resample `assignments` in one block per seed, from `start_block` on, and add them to flattened `counts`.

    `is_unassigned` means that these tokens have no topic yet.
    """
    term_costs, removal_costs, prior, noise, cost_table = parameters
    posterior, costs, saved_costs, saved_indices = buffers
    terms, width, token_weight = tokens.terms, uint64(len(prior)), float32(not is_unassigned)
    patient_stride = uint64(LANE_COUNT) if width <= MAX_STRIDED_WIDTH else width
    for topic in range(len(prior)):
        costs[len(posterior) + topic] = look_up_cost(cost_table, prior[topic])

    def add_token(index: uint64) -> None:
        weight = posterior[index] = posterior[index] + float32(1)
        costs[index] = look_up_cost(cost_table, weight)

    for block in range(start_block, start_block + len(seeds)):
        lcg_state = seeds[block - start_block]
        for column in range(0, len(prior), LANE_COUNT):
            for cell in range(column, len(posterior), len(prior)):
                store_vector(posterior, cell, load_vector(prior, column))
                copy_vector(costs, cell, len(posterior) + column)
        offset, patient_count = uint64(tokens.block_offsets[block]), len(saved_costs)
        for position in range(0 if is_unassigned else tokens.lengths[block, 0]):
            while tokens.lengths[block, patient_count - 1] <= position:
                patient_count -= 1
            for patient in range(uint64(patient_count)):
                add_token(patient * width + assignments[offset + patient])
            offset += uint64(patient_count)
        offset, patient_count = uint64(tokens.block_offsets[block]), len(saved_costs)
        for position in range(tokens.lengths[block, 0]):
            while tokens.lengths[block, patient_count - 1] <= position:
                patient_count -= 1
            # A separate loop, so that the cache misses overlap.
            for patient in range(uint64(patient_count)):
                saved_costs[patient] = removal_costs[terms[offset + patient] * width + assignments[offset + patient]]
            # Remove each token from its patient's counts. `term_costs` is shared between threads, so its
            # leave-one-out correction is also applied to the patient's cost, until the draw is complete.
            for patient in range(uint64(patient_count)):
                old_topic = uint64(assignments[offset + patient])
                removal_cost = saved_costs[patient]
                index = saved_indices[patient] = patient * width + old_topic
                weight = posterior[index] = max(posterior[index] - token_weight, prior[old_topic])
                cost = saved_costs[patient] = look_up_cost(cost_table, weight)
                costs[index] = cost + removal_cost
            lcg_state = lcg_state * uint64(6364136223846793005) + uint64(1442695040888963407)
            noise_offset = (lcg_state >> uint64(40)) % uint64(NOISE_OFFSET_COUNT)
            # A random stride pairs the table's vectors in many ways, which reduces the error of a finite table.
            noise_stride = uint64(len(saved_costs)) + (lcg_state >> uint64(64 - NOISE_STRIDE_BITS))
            strides = uint64(1), uint64(1), noise_stride if width <= MAX_STRIDED_WIDTH else uint64(1)
            for patient in range(uint64(patient_count)):
                offsets = patient * width, terms[offset + patient] * width, noise_offset + patient * patient_stride
                assignments[offset + patient] = find_min_cost((costs, term_costs, noise), offsets, strides, width)
            for patient in range(uint64(patient_count)):
                costs[saved_indices[patient]] = saved_costs[patient]
                add_token(patient * width + assignments[offset + patient])
            offset += uint64(patient_count)
        for token in range(uint64(tokens.block_offsets[block]), offset):
            counts[terms[token] * width + assignments[token]] += 1
