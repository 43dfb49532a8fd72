"""Finding the people who differ between two releases, by membership or by their data."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from omop_topics.site.disclosure.data_hashes import UInt64Array

_BLOCK_SIZE = 1 << 17
"""People are hashed and compared in blocks, so that temporary arrays do not grow with the cohort."""


def _split_blocks[T: NDArray[Any]](values: T) -> Iterator[T]:
    return (values[start : start + _BLOCK_SIZE] for start in range(0, len(values), _BLOCK_SIZE))  # type: ignore[misc]


def _split_by_value(first: NDArray[Any], second: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield the parts of two sorted arrays in each of some consecutive ranges of values."""
    boundaries = max(first, second, key=len)[_BLOCK_SIZE::_BLOCK_SIZE]
    first_parts, second_parts = (np.split(values, np.searchsorted(values, boundaries)) for values in (first, second))
    return zip(first_parts, second_parts, strict=True)


class KeyedData(NamedTuple):
    """One input's data hashes, in the order of the keyed person hashes."""

    people: UInt64Array
    hashes: NDArray[np.uint32]

    def select_hashes(self, people: UInt64Array) -> NDArray[np.uint32]:
        """Return the data hash of each of `people`, and 0 for a person who has no data."""
        if np.array_equal(people, self.people):
            return self.hashes
        hashes = np.zeros(len(people), np.uint32)
        if len(self.people):
            for block, block_hashes in zip(_split_blocks(people), _split_blocks(hashes), strict=True):
                indices = np.minimum(np.searchsorted(self.people, block), len(self.people) - 1)
                block_hashes[:] = np.where(self.people[indices] == block, self.hashes[indices], 0)
        return hashes


class PersonHasher:
    """Keyed hashes of person ids. A round has dozens of subsets of one cohort, so hashes are cached."""

    def __init__(self, key: bytes) -> None:
        self._keyed_state = hashlib.blake2b(key=key, digest_size=8)
        self._ids: NDArray[np.int64] = np.empty(0, np.int64)
        self._hashes: UInt64Array = np.empty(0, np.uint64)
        self._sorted: tuple[NDArray[np.int64], UInt64Array, NDArray[np.intp]] | None = None

    def sort_hashes(self, person_ids: ArrayLike) -> tuple[UInt64Array, NDArray[np.intp]]:
        """Return the ids' hashes in ascending order, and the index in `person_ids` of each. Both are shared."""
        ids = np.asarray(person_ids, np.int64)
        if self._sorted is None or not np.array_equal(ids, self._sorted[0]):
            self._sorted = None  # Frees the previous arrays first.
            hashes = self.hash_ids(ids)
            order = np.argsort(hashes)
            self._sorted = ids, hashes[order], order
        return self._sorted[1:]

    def hash_ids(self, ids: NDArray[np.int64]) -> UInt64Array:
        """Return the hash of each of `ids`. The array may be shared."""
        if (hashes := self._find_cached_hashes(ids)) is not None:
            return hashes
        self._ids = ids if np.all(ids[:-1] <= ids[1:]) else np.sort(ids)
        self._hashes = np.empty(len(ids), np.uint64)
        for block, hashes in zip(_split_blocks(self._ids), _split_blocks(self._hashes), strict=True):
            hashes[:] = np.frombuffer(b"".join(map(self._hash_id, block.astype("<i8").view("V8").tolist())), "<u8")
        return self.hash_ids(ids)

    def _find_cached_hashes(self, ids: NDArray[np.int64]) -> UInt64Array | None:
        if np.array_equal(ids, self._ids):
            return self._hashes
        hashes = np.empty(len(ids), np.uint64)
        for block, block_hashes in zip(_split_blocks(ids), _split_blocks(hashes), strict=True):
            indices = np.searchsorted(self._ids, block)
            if np.any(indices == len(self._ids)) or np.any(self._ids[indices] != block):
                return None
            block_hashes[:] = self._hashes[indices]
        return hashes

    def _hash_id(self, person_id: bytes) -> bytes:
        state = self._keyed_state.copy()
        state.update(person_id)
        return state.digest()


def find_moved_people(people: UInt64Array, earlier_people: UInt64Array, max_count: int) -> UInt64Array:
    """Return the first `max_count` people who are in only one of two sorted sets."""
    moved_people = np.empty(0, np.uint64)
    for block, earlier_block in _split_by_value(people, earlier_people):
        if len(moved_people) < max_count and not np.array_equal(block, earlier_block):
            moved_people = np.append(moved_people, np.setxor1d(block, earlier_block, assume_unique=True))
    return moved_people[:max_count].copy()


def find_changed_people(people: UInt64Array, current: KeyedData, earlier: KeyedData, max_count: int) -> UInt64Array:
    """Return the first `max_count` of `people` whose data differs."""
    return people[np.flatnonzero(current.select_hashes(people) != earlier.select_hashes(people))[:max_count]]


def count_unmatched_records(current: NDArray[np.uint32], earlier: NDArray[np.uint32]) -> int | None:
    """Return how many people differ when they are matched by their data, as after a reload that renumbers ids.

    Returns None if most people's data is not distinct, because unrelated cohorts could then match by chance.
    """
    distinct_count = matched_count = 0
    for blocks in _split_by_value(np.sort(current), np.sort(earlier)):
        (values, counts), (earlier_values, earlier_counts) = (np.unique(block, return_counts=True) for block in blocks)
        _, indices, earlier_indices = np.intersect1d(values, earlier_values, assume_unique=True, return_indices=True)
        distinct_count += len(values) + len(earlier_values) - len(indices)
        matched_count += int(np.minimum(counts[indices], earlier_counts[earlier_indices]).sum())
    return None if 2 * distinct_count < len(current) else max(len(current), len(earlier)) - matched_count
