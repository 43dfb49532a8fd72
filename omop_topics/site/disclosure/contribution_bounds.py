"""Bounding each person's contribution to a query, and summing the contributions as integers.

Floating-point sums can exceed their sensitivity by rounding. Each vector is therefore truncated towards zero in units
of its L2 bound / UNIT_NORM, so one person moves a sum by at most UNIT_NORM in L2 norm.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from omop_topics.privacy.queries import TEST_FRACTION, KeyQuery, PairQuery, Query, SumQuery
from omop_topics.site.random_keys import compute_random_keys
lazy from omop_topics.site.disclosure.pair_sums import add_pair_products
lazy from omop_topics.site.disclosure.vector_sums import add_by_column, truncate_rows

UNIT_NORM = 2**20
_SCALED_NORM = UNIT_NORM * (1 - 1e-9)  # Leaves room for rounding errors in a norm.

type Int64Array = NDArray[np.int64]


@dataclass(frozen=True, eq=False, repr=False)
class Contributions:
    """One batch of people's unbounded vectors. A person may appear only once in all the batches of a query."""

    person_ids: ArrayLike
    vectors: sparse.csr_array | NDArray[np.floating]
    """Shape (people, query.size), or (people, len(keys)) for a KeyQuery."""
    keys: Sequence[str] = ()
    """For a KeyQuery: the distinct key of each column."""
    blocks: ArrayLike = 0
    """For a PairQuery: each person's block."""


def is_in_test_split(person_ids: ArrayLike, seed: int) -> NDArray[np.bool_]:
    """Return whether each person is in the test split. It depends on the id and `seed` alone."""
    return np.asarray(
        compute_random_keys(np.asarray(person_ids, np.int64), seed) >> np.uint64(32) < TEST_FRACTION * 2**32
    )


def _select_rows(
    query: Query, batches: Iterable[Contributions], seed: int
) -> Iterator[tuple[Contributions, sparse.csr_array]]:
    """Yield each batch with a copy of its vectors, in which excluded people's and non-finite rows are zero."""
    seen_ids = [np.empty(0, np.int64)]
    for batch in batches:
        seen_ids.append(person_ids := np.asarray(batch.person_ids, np.int64))
        vectors = sparse.csr_array(batch.vectors, dtype=np.float64, copy=True)
        column_count = query.size if isinstance(query, SumQuery | PairQuery) else len(set(batch.keys))
        if vectors.shape != (len(person_ids), column_count):
            raise TypeError(f"The contributions to {query.name!r} have the wrong shape.")
        vectors.sum_duplicates()
        is_excluded = np.zeros(len(person_ids), bool)
        is_excluded[np.searchsorted(vectors.indptr, np.flatnonzero(~np.isfinite(vectors.data)), "right") - 1] = True
        if query.split != "all":
            is_excluded |= is_in_test_split(person_ids, seed) != (query.split == "test")
        if is_excluded.any():
            vectors.data[np.repeat(is_excluded, np.diff(vectors.indptr))] = 0
        # Zeros do not affect a SumQuery, whose vectors can be large.
        if not isinstance(query, SumQuery):
            vectors.eliminate_zeros()
        yield batch, vectors
    all_ids = np.sort(np.concatenate(seen_ids))
    if np.any(all_ids[1:] == all_ids[:-1]):
        raise TypeError(f"A person contributes to {query.name!r} more than once.")


def bound_rows(vectors: sparse.csr_array, l2_bound: float, *, normalize: bool) -> Int64Array:
    """Return `vectors.data` as integers whose L2 norm in each row is at most UNIT_NORM."""
    integers = np.empty(len(vectors.data), np.int64)
    truncate_rows(vectors.indptr.astype(np.int64), vectors.data, float(l2_bound), normalize, _SCALED_NORM, integers)
    return integers


def sum_vectors(query: SumQuery, batches: Iterable[Contributions], seed: int) -> Int64Array:
    """Return the sum of the bounded vectors, of shape (query.size,)."""
    sums = np.zeros(query.size, np.int64)
    for _, vectors in _select_rows(query, batches, seed):
        add_by_column(vectors.indices, bound_rows(vectors, query.l2_bound, normalize=query.normalize), sums)
    return sums


def sum_pairs(query: PairQuery, batches: Iterable[Contributions], seed: int) -> Int64Array:
    """Return the sum of the bounded pair products: each block's strict upper triangle, row by row."""
    sums = np.zeros((query.block_count, query.size, query.size), np.int64)
    for batch, vectors in _select_rows(query, batches, seed):
        blocks = np.array(np.broadcast_to(batch.blocks, vectors.shape[0]), np.int64)
        if np.any((blocks < 0) | (blocks >= query.block_count)):
            raise TypeError(f"A block of {query.name!r} is out of range.")
        row_starts, columns = vectors.indptr.astype(np.int64), vectors.indices.astype(np.int64)
        add_pair_products(row_starts, columns, vectors.data, blocks, _SCALED_NORM, sums)
    return sums[:, *np.triu_indices(query.size, 1)].ravel()


def _keep_largest(vectors: sparse.csr_array, keys: Sequence[str], max_key_count: int) -> None:
    """Zero all but each row's largest positive values. Ties go by key, since column order may depend on others."""
    vectors.data[vectors.data < 0] = 0
    for row in np.flatnonzero(np.diff(vectors.indptr) > max_key_count):
        span = slice(*vectors.indptr[row : row + 2])
        order = np.lexsort(([keys[column] for column in vectors.indices[span]], -vectors.data[span]))
        vectors.data[span][order[max_key_count:]] = 0
    vectors.eliminate_zeros()


def sum_by_key(query: KeyQuery, batches: Iterable[Contributions], seed: int) -> dict[str, int]:
    """Return the sum of the bounded values of each key. A key whose sum is 0 is absent."""
    sums: Counter[str] = Counter()
    for batch, vectors in _select_rows(query, batches, seed):
        _keep_largest(vectors, batch.keys, query.max_key_count)
        batch_sums = np.zeros(len(batch.keys), np.int64)
        add_by_column(vectors.indices, bound_rows(vectors, query.l2_bound, normalize=query.normalize), batch_sums)
        sums.update({batch.keys[column]: int(batch_sums[column]) for column in np.flatnonzero(batch_sums).tolist()})
    return dict(sums)
