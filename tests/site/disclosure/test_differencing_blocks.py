"""The comparisons of releases give the same answers in blocks of any size."""

import hashlib
from collections import Counter

import numpy as np
import pytest

from omop_topics.site.disclosure import differencing
from omop_topics.site.disclosure.differencing import KeyedData, PersonHasher


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(differencing, "_BLOCK_SIZE", 7)


def test_sort_hashes_subsets_and_new_ids_match_keyed_blake2b():
    hasher, rng = PersonHasher(b"key"), np.random.default_rng(0)
    for ids in (np.arange(-20, 20), rng.permutation(15), np.array([3, 3]), rng.permutation(60), np.arange(0)):
        digests = [hashlib.blake2b(value.tobytes(), key=b"key", digest_size=8).digest() for value in ids.astype("<i8")]
        expected = np.frombuffer(b"".join(digests), "<u8")
        hashes, order = hasher.sort_hashes(ids)
        assert hashes.tolist() == sorted(expected) == expected[order].tolist()


@pytest.mark.parametrize("max_count", [1, 11, 1000])
def test_find_moved_people_overlapping_sets_returns_first_differences(max_count):
    people, earlier = (np.setdiff1d(np.arange(100), removed).astype(np.uint64) for removed in ([5, 50], range(80, 100)))
    assert differencing.find_moved_people(people, earlier, max_count).tolist() == [5, 50, *range(80, 100)][:max_count]


def test_find_changed_people_missing_data_counts_as_zero():
    people = np.arange(30, dtype=np.uint64)
    current, earlier = KeyedData(people, np.ones(30, np.uint32)), KeyedData(people[1:-2], np.ones(27, np.uint32))
    assert differencing.find_changed_people(people, current, earlier, 11).tolist() == [0, 28, 29]


def test_count_unmatched_records_repeated_hashes_match_multiset_difference():
    current, earlier = (np.random.default_rng(size).integers(0, 80, size, np.uint32) for size in (90, 100))
    assert differencing.count_unmatched_records(current, earlier) == (Counter(earlier) - Counter(current)).total()
    assert differencing.count_unmatched_records(current % 5, earlier % 5) is None
