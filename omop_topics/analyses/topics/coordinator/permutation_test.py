"""A permutation test of the similarity of two sites' topics.

One site's term labels are permuted within frequency strata, and the topics are matched again. The null distribution
therefore accounts both for shared frequent terms and for the optimization of the matching.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from omop_topics.analyses.topics.shared.models import AlignedModel
from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.lda.matching import match_cosines, normalize_l2

SIGNIFICANCE_LEVEL = 0.05
STRATUM_RATIO = 1.25
TOP_TERM_COUNT = 100
"""The observed and permuted statistics use only each topic's largest cells, which dominate a cosine."""


def get_permutation_count(site_count: int) -> int:
    return 999 if site_count <= 8 else 199 if site_count <= 25 else 99


def _select_top_cells(model: AlignedModel) -> sparse.csr_array:
    counts = model.counts.toarray()
    np.put_along_axis(counts, np.argsort(-counts, axis=1, kind="stable")[:, TOP_TERM_COUNT:], 0, axis=1)
    return sparse.csr_array(normalize_l2(counts).astype(np.float32))


def _draw_permutations(
    totals: Float64Array, used_terms: IndexArray, permutation_count: int, rng: np.random.Generator
) -> IndexArray:
    """Return term indices of shape (permutation_count + 1, len(used_terms)).

    Row 0 is the identity. Every other row maps each term to a distinct random term of its stratum.
    """
    strata = np.floor(np.log(np.maximum(totals, 1e-9)) / np.log(STRATUM_RATIO))
    indices = np.tile(used_terms, (permutation_count + 1, 1))
    for stratum in np.unique(strata[used_terms]):
        in_stratum = strata[used_terms] == stratum
        pool = np.tile(np.flatnonzero(strata == stratum), (permutation_count, 1))
        indices[1:, in_stratum] = rng.permuted(pool, axis=1)[:, : in_stratum.sum()]
    return indices


def _compute_p_value(cosines: Float64Array, column_maxima: Float64Array) -> float:
    """Return the p-value from `cosines` (permutations + 1, topics, topics), whose first matrix is observed."""
    observed = match_cosines(cosines[0]).mean_cosine - 1e-6
    # The mean nearest-neighbor cosine is an upper bound, which avoids almost all matchings for similar sites.
    upper_bounds = np.sort(column_maxima)[:, -cosines.shape[1] :].mean(axis=1)
    extreme_count = sum(match_cosines(matrix).mean_cosine >= observed for matrix in cosines[upper_bounds >= observed])
    return extreme_count / len(cosines)


def compute_p_values(models: Sequence[AlignedModel], seed: int) -> Float64Array:
    """Return a symmetric matrix of p-values for all pairs of `models`, with NaN on the diagonal."""
    p_values = np.full((len(models), len(models)), np.nan)
    if len(models) < 2:
        return p_values
    permutation_count = get_permutation_count(len(models))
    top_cells = [_select_top_cells(model) for model in models]
    offsets = np.cumsum([0, *(topics.shape[0] for topics in top_cells)])
    for b in range(1, len(models)):
        previous_topics = sparse.vstack(top_cells[:b], format="csr")
        # Terms absent from all previous models map to one row of zeros, which keeps the table small.
        previous_terms = np.unique(previous_topics.indices)
        table = np.vstack([previous_topics[:, previous_terms].T.toarray(order="C"), np.zeros(offsets[b], np.float32)])
        term_rows = np.full(previous_topics.shape[1], len(previous_terms))
        term_rows[previous_terms] = np.arange(len(previous_terms))
        current = top_cells[b]
        used_terms, column = np.unique(current.indices, return_inverse=True)
        permutations = term_rows[
            _draw_permutations(models[b].totals, used_terms, permutation_count, np.random.default_rng([seed, b]))
        ]
        # One product serves all permutations: its rows are each permutation's topics in turn.
        row_starts = np.append(0, np.cumsum(np.tile(np.diff(current.indptr), len(permutations))))
        permuted_topics = sparse.csr_array(
            (np.tile(current.data, len(permutations)), permutations[:, column].ravel(), row_starts),
            (len(row_starts) - 1, len(table)),
        )
        cosines = (permuted_topics @ table).reshape(len(permutations), current.shape[0], -1)
        column_maxima = cosines.max(axis=1)
        for a in range(b):
            topics = slice(offsets[a], offsets[a + 1])
            p_values[a, b] = p_values[b, a] = _compute_p_value(cosines[:, :, topics], column_maxima[:, topics])
    return p_values
