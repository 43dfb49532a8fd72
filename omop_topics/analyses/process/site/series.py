"""People's time series, concatenated into flat arrays for the kernel. Days are integers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from omop_topics.analyses.process.shared.moments import Float64Array

MIN_DAYS = 3
type IndexArray = NDArray[np.int64]
type DayArray = NDArray[np.int32]


def expand_ranges(starts: IndexArray, stops: IndexArray) -> IndexArray:
    """Return the concatenation of each range from `starts` to `stops`."""
    lengths = stops - starts
    indices: IndexArray = np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
    return indices


@dataclass(frozen=True)
class VariableSeries:
    """A variable, standardized within each person."""

    person_indices: IndexArray
    """The people with at least MIN_DAYS days and non-zero variance. `starts` and `stops` delimit their rows."""
    starts: IndexArray
    stops: IndexArray
    day: DayArray
    value: Float64Array

    @classmethod
    def from_observations(
        cls, person_indices: IndexArray, day_counts: NDArray[np.integer], day: NDArray[np.integer], value: Float64Array
    ) -> Self:
        """Return the series of consecutive runs of `day` and `value`, one of `day_counts` rows for each person."""
        person_indices, lengths = person_indices[day_counts > 0], day_counts[day_counts > 0].astype(np.int64)
        stops = np.cumsum(lengths)
        starts = stops - lengths
        mean = np.add.reduceat(value, starts) / lengths
        centered = value - np.repeat(mean, lengths)
        sd = np.sqrt(np.add.reduceat(centered * centered, starts) / lengths)
        # The daily means of a constant differ in their last bits, which must not count as variance.
        is_usable = (lengths >= MIN_DAYS) & (sd > 1e-12 * np.abs(mean))
        centered /= np.repeat(np.where(is_usable, sd, 1), lengths)
        return cls(person_indices[is_usable], starts[is_usable], stops[is_usable], np.asarray(day, np.int32), centered)


@dataclass(frozen=True)
class EventSeries:
    """1 on event days, and 0 on the day before and the day after.

    It is stored as the three days around each event, less the duplicates: the days that two such spans share.
    """

    starts: IndexArray
    """Shape (cohort size + 1,). Row offsets by person index."""
    day: DayArray
    """Each person's event days and duplicates, in ascending order."""
    is_duplicate: NDArray[np.uint8]
    event_day_counts: IndexArray
    """Shape (cohort size,)."""

    @classmethod
    def from_events(cls, person_index: NDArray[np.integer], day: NDArray[np.integer], cohort_size: int) -> Self:
        """Return the series of distinct events, which must be sorted by (`person_index`, `day`)."""
        gap_days = np.where(np.diff(person_index) == 0, np.diff(day), 3)
        # The columns are the event, a duplicate on its day, and a duplicate on the next day.
        is_included = np.zeros((len(day), 3), dtype=bool)
        is_included[:, 0], is_included[:-1, 1], is_included[:-1, 2] = True, gap_days == 1, gap_days <= 2
        event_index, column = np.nonzero(is_included)
        return cls(
            np.searchsorted(person_index[event_index], np.arange(cohort_size + 1)),
            (day[event_index] + (column == 2)).astype(np.int32),
            (column > 0).astype(np.uint8),
            np.bincount(person_index, minlength=cohort_size),
        )


@dataclass(frozen=True)
class EventTable:
    """The series of several events, ordered by person and then event, so that a person's rows are contiguous."""

    starts: IndexArray
    """Shape (cohort size, event + 1). Row offsets."""
    day: DayArray
    is_duplicate: NDArray[np.uint8]
    day_counts: NDArray[np.int32]
    """Shape (event, cohort size). The days with the value 0 or 1."""

    @classmethod
    def from_series(cls, events: Collection[EventSeries]) -> Self:
        row_counts = np.array([np.diff(series.starts) for series in events])
        person_indices = np.repeat(np.tile(np.arange(row_counts.shape[1]), len(events)), row_counts.ravel())
        order, stops = np.argsort(person_indices, kind="stable"), np.cumsum(row_counts.T).reshape(-1, len(events))
        return cls(
            np.column_stack([stops[:, 0] - row_counts[0], stops]),
            np.concatenate([series.day for series in events])[order],
            np.concatenate([series.is_duplicate for series in events])[order],
            (4 * np.array([series.event_day_counts for series in events]) - row_counts).astype(np.int32),
        )
