"""Per-person hashes of the data that contributes to a release. The ledger compares them between releases."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from omop_topics.lda.parallel import split_row_blocks
from omop_topics.site.random_keys import mix_bits

type UInt64Array = NDArray[np.uint64]

_RECORDS_PER_BLOCK = 1 << 14
"""A block's temporary arrays stay in the CPU cache."""


@dataclass(frozen=True)
class DataHashes:
    """One hash per person of one kind of input, such as the diagnoses or the days of admission."""

    name: str
    """Identifies the input across studies. The ledger stores it, so renaming it requires a migration."""
    person_ids: NDArray[np.int64]
    """Distinct, in any order."""
    hashes: NDArray[np.unsignedinteger]
    """Aligned with `person_ids`. A person with no rows has 0. The ledger uses only the low 32 bits."""


def hash_strings(strings: Sequence[str]) -> UInt64Array:
    """Return a hash of each string that is stable across processes and releases."""
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in strings), "<u8")


def _hash_records(columns: Iterable[ArrayLike], prefix_hashes: UInt64Array | None = None) -> UInt64Array:
    """Return each record's hash. `prefix_hashes` are the hashes of the columns that precede `columns`."""
    hashes = np.zeros(1, np.uint64) if prefix_hashes is None else prefix_hashes
    for column in map(np.asarray, columns):
        # Single precision ignores differences in the order of floating-point summation.
        bits = (column.astype(np.float32) + 0).view(np.uint32) if column.dtype.kind == "f" else column
        hashes = mix_bits(hashes + bits.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15))
    return hashes


def hash_person_records(name: str, person_ids: ArrayLike, person_indices: ArrayLike, *columns: ArrayLike) -> DataHashes:
    """Return an order-independent hash of each person's records.

    Record i belongs to `person_ids[person_indices[i]]` and has one numeric value in each of `columns`. Values must
    not depend on other people or on row identifiers: pass `hash_strings(terms)[column]`, not a column index.
    """
    person_ids = np.asarray(person_ids, np.int64)
    hashes = np.zeros(len(person_ids), np.uint64)
    indices, *arrays = np.broadcast_arrays(person_indices, *columns)
    for start in range(0, len(indices), _RECORDS_PER_BLOCK):
        block = slice(start, start + _RECORDS_PER_BLOCK)
        np.add.at(hashes, indices[block].astype(np.intp), _hash_records(array[block] for array in arrays))
    return DataHashes(name, person_ids, hashes)


def hash_term_counts(name: str, person_ids: ArrayLike, counts: sparse.csr_array, terms: Sequence[str]) -> DataHashes:
    """Return a hash of each row of `counts`, of shape (len(person_ids), len(terms)). A record is a term and a count."""
    term_hashes, hashes = _hash_records([hash_strings(terms)]), np.zeros(counts.shape[0], np.uint64)
    for start, stop in split_row_blocks(counts.indptr, _RECORDS_PER_BLOCK):
        offsets = counts.indptr[start : stop + 1]
        block = slice(offsets[0], offsets[-1])
        record_hashes = _hash_records([counts.data[block].astype(np.float32)], term_hashes[counts.indices[block]])
        hashes[start:stop] = np.diff(np.cumulative_sum(record_hashes, include_initial=True)[offsets - offsets[0]])
    return DataHashes(name, np.asarray(person_ids, np.int64), hashes)
