"""The statistics of each topic-term cell that disclosure control needs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from omop_topics.lda.counts import Float64Array, Matrix, get_csr_arrays, sample_rows, to_dense, validate_counts
from omop_topics.lda.inference import Topics
from omop_topics.lda.parallel import run_blocks, split_row_blocks
from omop_topics.lda.responsibilities import accumulate_cells

CALIBRATION_ITERATIONS = 2
CALIBRATION_ENTRIES = 2_000_000
MAX_BLOCKS = 8
MAX_CELLS = 3_000_000  # Summed over blocks, each of which has its own accumulator.


class CellEvidence(NamedTuple):
    """Arrays of shape (topics, terms). A patient contributes their term count times the topic's responsibility."""

    counts: Float64Array  # The sum of the contributions.
    people: Float64Array  # The sum with each contribution capped at 1.
    largest: Float64Array  # The maximum contribution.


def cell_evidence(
    X: Matrix, topics: Matrix, prior: ArrayLike | None = None, n_jobs: int | None = -1, *, fitted: bool = False
) -> CellEvidence:
    """Return each cell's statistics, after distributing the counts of `X`, shape (patients, terms), over `topics`.

    Responsibilities slightly favour a term's most probable topics, which adds about 2% to a released model's
    perplexity. Set `fitted` when `topics` are counts fitted to `X`, to calibrate the responsibilities to them.
    """
    model = Topics(calibrate_topics(X, topics, prior, n_jobs) if fitted else topics, prior)
    statistics = _compute_cell_statistics(model, validate_counts(X, model.n_terms), n_jobs)
    return CellEvidence(*(np.ascontiguousarray(statistic.T) for statistic in statistics))


def calibrate_topics(
    X: Matrix, topics: Matrix, prior: ArrayLike | None = None, n_jobs: int | None = -1
) -> Float64Array:
    """Return probabilities, shape (topics, terms), whose responsibilities reproduce `topics`, counts fitted to `X`.

    The method is iterative proportional fitting, towards each term's distribution over topics.
    """
    model, counts = Topics(topics, prior), to_dense(topics).T
    matrix = sample_rows(validate_counts(X, model.n_terms), CALIBRATION_ENTRIES)
    target_counts = counts * (matrix.sum(axis=0) / (counts.sum(axis=1) + 1e-30))[:, None]
    probabilities = model.term_probabilities[:, : model.n_topics]
    for _ in range(CALIBRATION_ITERATIONS):
        probabilities *= (target_counts + 0.5) / (_compute_cell_statistics(model, matrix, n_jobs)[0] + 0.5)
        # Renormalize: scaling a whole topic would feed back through patients' weights and oscillate.
        probabilities /= probabilities.sum(axis=0) + 1e-30
    return probabilities.T.astype(np.float64)


def _compute_cell_statistics(model: Topics, matrix: sparse.csr_array, n_jobs: int | None) -> Float64Array:
    """Return the fields of `CellEvidence` as one array, shape (3, terms, topics)."""
    csr = get_csr_arrays(matrix)

    def accumulate_block(block: tuple[int, int]) -> Float64Array:
        statistics = np.zeros((3, model.n_terms, model.n_topics))
        accumulate_cells(csr, *block, model.create_workspace(csr, *block), statistics)
        return statistics

    block_count = int(np.clip(MAX_CELLS // max(1, model.term_probabilities.size), 1, MAX_BLOCKS))
    blocks = split_row_blocks(csr.indptr, max(50_000, len(csr.terms) // block_count + 1))
    total, *partial_results = run_blocks(accumulate_block, blocks or [(0, 0)], n_jobs)
    for partial_result in partial_results:
        total[:2] += partial_result[:2]
        np.maximum(total[2], partial_result[2], out=total[2])
    return total
