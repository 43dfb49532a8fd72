"""The disclosure rule for topic-term cells."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from omop_topics.exchange.bins import COUNT_BIN_WIDTH, Float64Array, bin_cell_counts
from omop_topics.exchange.policy import (
    BIN_VARIANCE_RATIOS,
    MAX_PERSON_FRACTION,
    PERPLEXITY_BUDGET,
    TARGET_PEOPLE_PER_CELL,
    DisclosurePolicy,
)
from omop_topics.exchange.tables import TERM_TOTAL
from omop_topics.lda.counts import validate_counts
from omop_topics.site.execution.partitions import Partitioned
lazy from omop_topics.lda.evidence import calibrate_topics, cell_evidence
lazy from omop_topics.lda.inference import estimate_prior


class CellEvidence(NamedTuple):
    """Exact values of shape (1 + topics, terms). Row 0 has the terms' totals."""

    counts: Float64Array
    person_counts: Float64Array
    """As `counts`, with each person's contribution capped at 1."""
    max_contributions: Float64Array
    """The largest contribution of any one person."""
    population_size: int
    """The number of people with any term."""


class CandidateCells(NamedTuple):
    topic: NDArray[np.intp]
    column: NDArray[np.intp]
    bin_edges: tuple[Float64Array, Float64Array]
    person_counts: Float64Array


class PartitionedBags(NamedTuple):
    """The bags of more people than a model was fitted to. The gate sums their evidence where they are."""

    sample: sparse.csr_array
    """The rows that the model was fitted to."""
    partitions: Partitioned[sparse.csr_array]
    """All rows, including those of `sample`, with the same columns. Each person is in one partition."""
    shape: tuple[int, int]
    """Of all rows."""


def compute_cell_evidence(bags: Any, topics: ArrayLike) -> CellEvidence:
    """Return the evidence for `topics`, of shape (topics, terms), fitted to `bags`.

    `bags` is a matrix of shape (people, terms), or PartitionedBags.
    """
    sample, partitions = bags[:2] if isinstance(bags, PartitionedBags) else (bags, Partitioned.from_value(bags))
    prior = estimate_prior(sample, topics)
    task = partial(_compute_partition_evidence, calibrate_topics(sample, topics, prior), prior)
    return reduce(_merge_evidence, partitions.map(task, "Counting each cell's people"))


def _merge_evidence(left: CellEvidence, right: CellEvidence) -> CellEvidence:
    return CellEvidence(
        left.counts + right.counts,
        left.person_counts + right.person_counts,
        np.maximum(left.max_contributions, right.max_contributions),
        left.population_size + right.population_size,
    )


def _compute_partition_evidence(topics: Float64Array, prior: Float64Array, matrix: Any) -> CellEvidence:
    # Without duplicates, because two entries of one person would count as two people.
    bags = validate_counts(matrix)
    cells, term_count = cell_evidence(bags, topics, prior), bags.shape[1]
    max_term_counts = np.zeros(term_count, bags.dtype)
    np.maximum.at(max_term_counts, bags.indices, bags.data)
    return CellEvidence(
        np.vstack([np.bincount(bags.indices, bags.data, term_count), cells.counts]),
        np.vstack([np.bincount(bags.indices, np.minimum(bags.data, 1), term_count), cells.people]),
        np.vstack([max_term_counts, cells.largest]),
        int(np.count_nonzero(np.diff(bags.indptr))),
    )


def select_bin_variance_ratio(cell_count: int, person_count: int, token_count: float) -> float:
    """Return the largest variance ratio that membership protection requires and the perplexity budget allows.

    The power of a membership test grows with the cells per person, and binning divides that by about 1 + ratio.
    Each cell then costs about ratio / 4 in the log-likelihood of all tokens, when estimated with its term's total.
    """
    required_ratio = TARGET_PEOPLE_PER_CELL * cell_count / max(person_count, 1) - 1
    max_ratio = 4 * PERPLEXITY_BUDGET * token_count / max(cell_count, 1)
    return max(ratio for ratio in BIN_VARIANCE_RATIOS if ratio <= max(0, min(required_ratio, max_ratio)))


def select_candidate_cells(evidence: CellEvidence, min_cell_count: int) -> CandidateCells:
    """Return the cells and term totals that have `min_cell_count` contributors and no dominant one."""
    counts, person_counts, max_contributions, population_size = evidence
    row, column = np.nonzero((person_counts >= min_cell_count) & (max_contributions <= MAX_PERSON_FRACTION * counts))
    variance_ratio = select_bin_variance_ratio(int(np.count_nonzero(row)), population_size, counts[0].sum())
    # A total keeps a bin of five, as the term's person count does: suppressed cells are imputed from it.
    total_edges, cell_edges = (
        bin_cell_counts(counts[row, column], min_cell_count, ratio) for ratio in (0, variance_ratio)
    )
    low, high = np.where(row == 0, total_edges, cell_edges)
    return CandidateCells(row + TERM_TOTAL, column, (low, high), person_counts[row, column])


def compute_cell_threshold(
    support: Float64Array, weights: Float64Array, policy: DisclosurePolicy, cohort_size: int
) -> int:
    """Return the minimum person count of a released term or cell, given each candidate's count in `support`.

    A candidate's weight is `cohort_size` divided by the size of the population that its table describes.
    """
    order = np.argsort(-support, kind="stable")
    excluded_support = support[order][np.cumsum(weights[order]) * policy.min_people_per_cell > cohort_size]
    if not len(excluded_support):
        return policy.min_cell_count
    # A bin's lower edge, because an exact threshold would be some term's exact count.
    return max(
        policy.min_cell_count, int(excluded_support[0] - 1) // COUNT_BIN_WIDTH * COUNT_BIN_WIDTH + COUNT_BIN_WIDTH + 1
    )
