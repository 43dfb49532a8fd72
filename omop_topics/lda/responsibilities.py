"""Deterministic kernels that compute responsibilities, P(topic | token), under fixed topics.

They share one file because Numba invalidates a cached kernel only when its own file changes.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, uint64

from omop_topics.lda.counts import CsrArrays, Float32Array, Float64Array
from omop_topics.lda.parallel import compile_kernel
from omop_topics.lda.simd import (
    LANE_COUNT,
    allocate_aligned,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    select_maximum,
    store_vector,
)

MAX_ITERATIONS = 100


class Workspace(NamedTuple):
    """The model and one patient's buffers. The topic axis is zero-padded to a multiple of `LANE_COUNT`."""

    term_probabilities: Float32Array  # P(term | topic), shape (terms, topics).
    prior: Float32Array
    posterior: Float32Array  # The prior plus the patient's expected token count, per topic.
    responsibilities: Float32Array  # Unnormalized, shape (the patient's terms, topics).
    normalizers: Float32Array  # The reciprocal of each row sum of `responsibilities`.


def allocate_workspace(term_probabilities: Float32Array, prior: Float32Array, max_term_count: int) -> Workspace:
    buffer = allocate_aligned(max_term_count + 1, len(prior))
    return Workspace(term_probabilities, prior, buffer[0], buffer[1:], np.empty(max_term_count, float32))


@compile_kernel
def update_responsibilities(csr: CsrArrays, row: int, workspace: Workspace) -> None:
    """Fill `workspace` for one row. A responsibility is P(term | topic) times the posterior without that token.

    Further iterations feed a token's influence back to it through the other tokens, which makes a short record
    overconfident. The iteration count therefore grows with the token count; one or two tokens get the exact posterior.
    """
    term_probabilities, prior, posterior, responsibilities, normalizers = workspace
    start, width = csr.indptr[row], len(prior)
    entry_count, token_count = csr.indptr[row + 1] - start, 0.0
    for entry in range(entry_count):
        token_count += csr.counts[start + entry]
    for column in range(0, width, LANE_COUNT):
        store_vector(posterior, column, load_vector(prior, column))
    for iteration in range(min(MAX_ITERATIONS, int(np.ceil(np.sqrt(2 * token_count))))):
        for entry in range(entry_count):
            term_offset, entry_offset = csr.terms[start + entry] * width, entry * width
            row_sum = broadcast_scalar(float32(0))
            token_weight = broadcast_scalar(
                min(csr.counts[start + entry], float32(1)) * normalizers[entry] if iteration else float32(0)
            )
            for column in range(0, width, LANE_COUNT):
                leave_one_out = select_maximum(
                    load_vector(posterior, column)
                    - token_weight * load_vector(responsibilities, entry_offset + column),
                    load_vector(prior, column),
                )
                responsibility = leave_one_out * load_vector(term_probabilities, term_offset + column)
                store_vector(responsibilities, entry_offset + column, responsibility)
                row_sum = row_sum + responsibility
            # A term that is in no topic has zero responsibilities, so it does not affect the posterior.
            normalizers[entry] = float32(1) / (reduce_sum(row_sum) + float32(1e-25))
        for column in range(0, width, LANE_COUNT):
            accumulator = load_vector(prior, column)
            for entry in range(entry_count):
                weight = broadcast_scalar(csr.counts[start + entry] * normalizers[entry])
                accumulator = accumulator + weight * load_vector(responsibilities, entry * width + column)
            store_vector(posterior, column, accumulator)


@compile_kernel
def infer_row_weights(csr: CsrArrays, start_row: int, workspace: Workspace, weights: Float64Array) -> None:
    """Fill `weights`, shape (rows, topics), with the posterior means of the rows from `start_row` on."""
    for row in range(len(weights)):
        update_responsibilities(csr, start_row + row, workspace)
        total = 0.0
        for topic in range(weights.shape[1]):
            total += workspace.posterior[topic]
        for topic in range(weights.shape[1]):
            weights[row, topic] = workspace.posterior[topic] * (1 / total)


@compile_kernel
def score_rows(
    observed: CsrArrays,
    held_out: CsrArrays,
    start_row: int,
    workspace: Workspace,
    min_probability: float,
    scores: Float64Array,
) -> None:
    """Add to `scores` the log-likelihood of `held_out` given `observed`, for the rows from `start_row` on."""
    width = len(workspace.prior)
    for row in range(start_row, start_row + len(scores)):
        update_responsibilities(observed, row, workspace)
        posterior_sum = broadcast_scalar(float32(0))
        for column in range(0, width, LANE_COUNT):
            posterior_sum = posterior_sum + load_vector(workspace.posterior, column)
        for entry in range(held_out.indptr[row], held_out.indptr[row + 1]):
            dot_product = broadcast_scalar(float32(0))
            for column in range(0, width, LANE_COUNT):
                posterior = load_vector(workspace.posterior, column)
                probabilities = load_vector(workspace.term_probabilities, held_out.terms[entry] * width + column)
                dot_product = dot_product + posterior * probabilities
            probability = max(reduce_sum(dot_product) / reduce_sum(posterior_sum), min_probability)
            scores[row - start_row] += held_out.counts[entry] * np.log(probability)


@compile_kernel
def accumulate_cells(
    csr: CsrArrays, start_row: int, stop_row: int, workspace: Workspace, statistics: Float64Array
) -> None:
    """Add a row range to `statistics`, shape (3, terms, topics): the contributions' sum, capped sum and maximum."""
    for row in range(start_row, stop_row):
        update_responsibilities(csr, row, workspace)
        start = csr.indptr[row]
        for entry in range(csr.indptr[row + 1] - start):
            term, weight = csr.terms[start + entry], csr.counts[start + entry] * workspace.normalizers[entry]
            for topic in range(statistics.shape[2]):
                contribution = weight * workspace.responsibilities[entry, topic]
                statistics[0, term, topic] += contribution
                statistics[1, term, topic] += min(contribution, 1.0)
                statistics[2, term, topic] = max(statistics[2, term, topic], contribution)


@compile_kernel
def collect_topic_counts(
    csr: CsrArrays, workspace: Workspace, topic_count: int, use_context: bool, min_value: float, output: CsrArrays
) -> None:
    """Fill `output` with each row's counts by topic and term, in column term * topic_count + topic.

    A token is divided by its responsibilities or, with `use_context`, gets a unit vector of the squared topic counts
    of the row's other tokens. Values below `min_value` are omitted. `output` needs `topic_count` values per entry.
    """
    values = np.empty(topic_count, float32)
    position = output.indptr[0] = 0
    for row in range(len(csr.indptr) - 1):
        start, entry_count = csr.indptr[row], csr.indptr[row + 1] - csr.indptr[row]
        update_responsibilities(csr, row, workspace)
        for entry in range(entry_count):
            count, squared_norm = csr.counts[start + entry], float32(0)
            for topic in range(topic_count):
                value = workspace.responsibilities[entry, topic] * workspace.normalizers[entry]
                if use_context:
                    value = (workspace.posterior[topic] - workspace.prior[topic] - min(count, float32(1)) * value) ** 2
                    squared_norm += value * value
                values[topic] = value
            # The constant keeps rounding errors from becoming a unit vector where there is no other token.
            scale = 1 / np.sqrt(squared_norm + float32(1e-8)) if use_context else float32(1)
            first_column = csr.terms[start + entry] * topic_count
            for topic in range(topic_count):
                # The next value overwrites an omitted one. A branch here would be mispredicted.
                value = values[topic] * scale
                output.terms[uint64(position)] = first_column + topic
                output.counts[uint64(position)] = value * count
                position += value >= min_value
        output.indptr[row + 1] = position
