"""Cosine similarity and optimal matching of topics, within one model and between two."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
lazy from scipy.optimize import linear_sum_assignment

from omop_topics.lda.counts import Float64Array, IndexArray, Matrix, to_dense, validate_topics


class TopicMatch(NamedTuple):
    """Topic `a[i]` of one model is paired with topic `b[i]` of the other. `a` is ascending."""

    a: IndexArray
    b: IndexArray
    cosines: Float64Array

    @property
    def mean_cosine(self) -> float:
        return float(self.cosines.mean()) if len(self.cosines) else float("nan")


def normalize_l2(topics: Matrix) -> sparse.csr_array:
    """Return `topics` with each row scaled to unit L2 norm. An all-zero row stays zero, so its cosines are 0."""
    matrix = validate_topics(topics)
    matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(axis=1)), np.diff(matrix.indptr))
    return matrix


def cosine_matrix(a: Matrix, b: Matrix) -> Float64Array:
    """Return the cosines, shape (topics of `a`, topics of `b`), of two models with the same terms."""
    normalized_a, normalized_b = normalize_l2(a), normalize_l2(b)
    if normalized_a.shape[1] != normalized_b.shape[1]:
        raise ValueError(
            f"a has {normalized_a.shape[1]} terms and b has {normalized_b.shape[1]}. "
            "Reindex both to the same list of terms."
        )
    if all(10 * matrix.nnz > np.prod(matrix.shape) for matrix in (normalized_a, normalized_b)):
        normalized_a, normalized_b = to_dense(normalized_a), to_dense(normalized_b)
    # The low-order bits depend on the BLAS thread count and would reorder ties, so round them off.
    return to_dense(normalized_a @ normalized_b.T).round(12)


def mean_cosine(topics: Matrix) -> float:
    """Return the mean cosine over all pairs of `topics`: low for distinct topics, and 0 for a single topic."""
    cosines = cosine_matrix(topics, topics)
    return float(cosines[np.triu_indices(len(cosines), 1)].mean()) if len(cosines) > 1 else 0.0


def match_cosines(cosines: Float64Array) -> TopicMatch:
    """Return the one-to-one assignment of rows to columns with the maximum sum (the Hungarian method)."""
    rows, columns = linear_sum_assignment(cosines, maximize=True)
    return TopicMatch(rows, columns, cosines[rows, columns])


def match_topics(a: Matrix, b: Matrix) -> TopicMatch:
    """Return the optimal pairing of two models' topics. The larger model's surplus topics stay unmatched."""
    return match_cosines(cosine_matrix(a, b))
