"""A variable's records in one partition, in a compact form from which the series of any range of people is built."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from omop_topics.analyses.process.site.series import DayArray, IndexArray, VariableSeries, expand_ranges
from omop_topics.site.cdm.clinical.lab_results import DailyValues

type Records = LabRecords | IndicatorRecords
_DAY_BITS = 20
"""Enough for every day from the year 1900 to 2999, so that a person index and a day pack into one sortable key."""
DAY_KEY_BITS = _DAY_BITS + 31
DAY_KEY_SQL = f"(person_index::BIGINT << {_DAY_BITS}) + (day - DATE '1900-01-01')"


def split_day_keys(keys: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return (person indices, days since 1970)."""
    return keys >> _DAY_BITS, (keys & (2**_DAY_BITS - 1)) + np.datetime64("1900-01-01").astype(np.int64)


@dataclass(frozen=True)
class LabRecords:
    means: DailyValues

    def build_series(self, person_indices: range) -> VariableSeries:
        start, stop = person_indices.start, person_indices.stop
        offsets = self.means.offsets[start : stop + 1]
        rows = slice(offsets[0], offsets[-1])
        return VariableSeries.from_observations(
            np.arange(start, stop), np.diff(offsets), self.means.day[rows], self.means.value[rows]
        )


@dataclass(frozen=True)
class IndicatorRecords:
    """The days on which a concept could have been recorded, which variables share, and those on which it was."""

    offsets: IndexArray
    """Shape (cohort size + 1,). Delimits each person's elements of `day`."""
    day: DayArray
    match_rows: IndexArray
    """Ascending indices of `day`."""
    match_person_indices: IndexArray

    @classmethod
    def from_keys(cls, record_keys: IndexArray, match_keys: Iterable[IndexArray], cohort_size: int) -> Iterator[Self]:
        """Yield the records of each of `match_keys`. Keys are sorted and distinct. A match needs a record."""
        person_index, day = split_day_keys(record_keys)
        offsets, days = np.searchsorted(person_index, np.arange(cohort_size + 1)), day.astype(np.int32)
        padded_keys = np.append(record_keys, -1)
        for keys in match_keys:
            rows = np.searchsorted(record_keys, keys)
            rows = rows[padded_keys[rows] == keys]
            yield cls(offsets, days, rows, person_index[rows])

    def build_series(self, person_indices: range) -> VariableSeries:
        """Return 1 on matching days and 0 on the other days, for those of `person_indices` who have a match."""
        matches = slice(*np.searchsorted(self.match_person_indices, [person_indices.start, person_indices.stop]))
        is_first_match = np.diff(self.match_person_indices[matches], prepend=-1) > 0
        matched_indices = self.match_person_indices[matches][is_first_match]
        starts, stops = self.offsets[matched_indices], self.offsets[matched_indices + 1]
        rows, row_shifts = expand_ranges(starts, stops), np.cumsum(stops - starts) - stops
        value = np.zeros(len(rows))
        value[self.match_rows[matches] + row_shifts[np.cumsum(is_first_match) - 1]] = 1
        return VariableSeries.from_observations(matched_indices, stops - starts, self.day[rows], value)
