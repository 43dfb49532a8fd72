"""The per-person hashes that the ledger compares, at about four bytes per person and variable."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from omop_topics.analyses.process.site.series import EventSeries, IndexArray, VariableSeries, expand_ranges
from omop_topics.site.disclosure.data_hashes import DataHashes, hash_person_records


def hash_event_days(event: str, series: EventSeries, person_ids: IndexArray) -> DataHashes:
    """Return a hash of each cohort member's days of `event`. `person_ids` is by person index."""
    person_indices = np.repeat(np.arange(len(person_ids)), series.event_day_counts)
    return hash_person_records(
        f"process {event} days", person_ids, person_indices, series.day[series.is_duplicate == 0]
    )


def hash_variable_series(series: VariableSeries, person_ids: IndexArray) -> DataHashes:
    """Return a hash of each person's series. The name omits the variable's, which another study may change."""
    lengths, rows = series.stops - series.starts, expand_ranges(series.starts, series.stops)
    person_indices = np.repeat(np.arange(len(lengths)), lengths)
    # Rounding removes the floating-point noise of standardized values near 0.
    values = series.value[rows].round(5)
    return hash_person_records(
        "process series", person_ids[series.person_indices], person_indices, series.day[rows], values
    )


@dataclass(frozen=True, repr=False)
class PersonSet:
    """Person ids, as a bit mask over each partition's ids, which all sets share. `np.asarray` returns them."""

    partition_ids: list[IndexArray]
    masks: list[NDArray[np.uint8]]

    @classmethod
    def from_indices(cls, person_ids: IndexArray, person_indices: IndexArray) -> Self:
        is_member = np.zeros(len(person_ids), bool)
        is_member[person_indices] = True
        return cls([person_ids], [np.packbits(is_member)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> IndexArray:
        is_member = [
            np.unpackbits(mask, count=len(ids)) for ids, mask in zip(self.partition_ids, self.masks, strict=True)
        ]
        return np.asarray(np.concatenate(self.partition_ids)[np.concatenate(is_member).view(bool)], dtype)

    def __and__(self, other: PersonSet) -> PersonSet:
        return PersonSet(self.partition_ids, list(map(np.bitwise_and, self.masks, other.masks, strict=True)))

    def __or__(self, other: PersonSet) -> PersonSet:
        return PersonSet(self.partition_ids, list(map(np.bitwise_or, self.masks, other.masks, strict=True)))

    def merge(self, other: PersonSet) -> None:
        """Add the set of the next partition."""
        self.partition_ids.extend(other.partition_ids)
        self.masks.extend(other.masks)


@dataclass(frozen=True, repr=False)
class CompactHashes:
    name: str
    people: PersonSet
    hashes: list[NDArray[np.uint32]]
    """By partition. The ledger stores only these low bits."""

    @classmethod
    def from_hashes(cls, data: DataHashes, person_ids: IndexArray, person_indices: IndexArray) -> Self:
        """Return `data`, which is about the ascending `person_indices` of a partition's `person_ids`."""
        return cls(data.name, PersonSet.from_indices(person_ids, person_indices), [data.hashes.astype(np.uint32)])

    def merge(self, other: CompactHashes) -> None:
        self.people.merge(other.people)
        self.hashes.extend(other.hashes)

    def build_data_hashes(self) -> DataHashes:
        # The parts are replaced, so that only one copy is in memory.
        self.hashes[:] = [np.concatenate(self.hashes)]
        return DataHashes(self.name, cast(Any, self.people), self.hashes[0])
