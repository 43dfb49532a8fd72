"""Admissions as timelines of items. Only this module splits a timeline into past and future."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

MINUTE, HOUR, DAY = 60, 3600, 86400
EVENTS_PER_BLOCK = 200_000
PREDICTIONS_PER_BLOCK = 1000
type IntegerArray = NDArray[np.integer[Any]]
type FloatArray = NDArray[np.floating[Any]]


class PredictionTimes(NamedTuple):
    """Index times, sorted by admission."""

    admission: IntegerArray
    time: IntegerArray
    order_set: IntegerArray
    """The index of the order set used at that time, or -1."""

    def select_rows(self, selector: Any) -> PredictionTimes:
        return PredictionTimes(*(column[selector] for column in self))

    def iter_blocks(self) -> Iterator[PredictionTimes]:
        """Yield blocks small enough that their scores for all orders fit in memory."""
        for start in range(0, len(self.time), PREDICTIONS_PER_BLOCK):
            yield self.select_rows(slice(start, start + PREDICTIONS_PER_BLOCK))


@dataclass(frozen=True)
class Timelines:
    """Times are seconds since admission or, with `whole_days`, since the preceding midnight.

    The field names are keys of admissions.npz.
    """

    terms: NDArray[np.str_]
    names: NDArray[np.str_]
    n_orders: int
    """The first `n_orders` items are orders. The others are context items, which are never suggested."""

    person: IntegerArray
    """Each admission's person_id, ascending."""
    discharge: IntegerArray
    starts: IntegerArray
    """CSR offsets: admission i has the events ``starts[i]:starts[i + 1]``, sorted by time."""
    item: IntegerArray
    time: IntegerArray
    """The time at which each event became available."""
    whole_days: bool = False

    @property
    def first_day(self) -> int:
        """The end of the first 24 hours. Without times of day, they can span two dates."""
        return 2 * DAY if self.whole_days else DAY

    def reindex_items(self, terms: Sequence[str], order_count: int, names: Sequence[str] | None = None) -> Timelines:
        """Return the timelines with exactly `terms`, of which the first `order_count` are orders."""
        indices = {term: index for index, term in enumerate(terms)}
        item = np.array([indices.get(term, -1) for term in self.terms.tolist()], np.int32)[self.item]
        is_selected = item >= 0
        starts = self.starts - np.searchsorted(np.flatnonzero(~is_selected), self.starts)
        subset = replace(self, terms=np.array(terms, str), names=np.array(names or terms, str), n_orders=order_count)
        return replace(subset, starts=starts, item=item[is_selected], time=self.time[is_selected])

    def select_admissions(self, admissions: IntegerArray) -> Timelines:
        _, item, time = self.get_events(admissions)
        starts = np.append(0, np.cumsum(np.diff(self.starts)[admissions]))
        subset = replace(self, person=self.person[admissions], discharge=self.discharge[admissions])
        return replace(subset, starts=starts, item=item, time=time)

    def get_events(self, admissions: IntegerArray) -> tuple[IntegerArray, IntegerArray, IntegerArray]:
        """Return, for each event of `admissions`, its index into `admissions`, its item and its time."""
        row, event_indices = expand_ranges(self.starts[admissions], self.starts[admissions + 1])
        return row, self.item[event_indices], self.time[event_indices]

    def count_items_before(self, admissions: IntegerArray, times: IntegerArray | int) -> sparse.csr_array:
        """Return the counts of items available strictly before each of `times`, with shape (admissions, items)."""
        row, item, time = self.get_events(admissions)
        is_available = time < (times[row] if isinstance(times, np.ndarray) else times)
        shape = len(admissions), len(self.terms)
        # NumPy sorts packed keys several times as fast as SciPy sorts each row.
        keys = (row * shape[1] + item)[is_available].astype(np.min_scalar_type(-max(2**31, (shape[0] + 1) * shape[1])))
        keys.sort()
        run_starts = np.flatnonzero(np.diff(keys, prepend=np.int32(-1), append=np.int32(-2)) != 0)
        keys, counts = keys[run_starts[:-1]], np.diff(run_starts).astype(np.float32)
        row_starts = keys.searchsorted(np.arange(shape[0] + 1, dtype=keys.dtype) * shape[1]).astype(np.int32)
        return sparse.csr_array((counts, (keys % max(shape[1], 1)).astype(np.int32), row_starts), shape)

    def find_next_orders(self, prediction_times: PredictionTimes, horizon: int) -> sparse.csr_array:
        """Return the delay plus 1, in seconds, of each order first placed in [time, time + horizon).

        The shape is (predictions, orders). Adding 1 distinguishes a delay of 0 from an empty cell.
        """
        row, item, time = self.get_events(prediction_times.admission)
        delay = time - prediction_times.time[row]
        is_relevant = (item < self.n_orders) & (delay < horizon)
        # After sorting, each cell's first key has its earliest event, whose value is 0 if it is in the past.
        keys = ((row * self.n_orders + item) * (horizon + 1) + np.maximum(delay + 1, 0))[is_relevant]
        keys.sort()
        cells, values = np.divmod(keys, horizon + 1)
        is_next_order = (np.diff(cells, prepend=-1) > 0) & (values > 0)
        cells, shape = cells[is_next_order], (len(prediction_times.time), self.n_orders)
        row_starts = cells.searchsorted(np.arange(shape[0] + 1) * shape[1])
        return sparse.csr_array((values[is_next_order], cells % max(shape[1], 1), row_starts), shape)

    def count_first_day_items(self, admissions: IntegerArray) -> sparse.csr_array:
        """Return the item counts of the first 24 hours, with shape (admissions, items)."""
        blocks = np.array_split(admissions, 1 + len(self.item) // EVENTS_PER_BLOCK)
        return sparse.vstack([self.count_items_before(block, self.first_day) for block in blocks], "csr")

    def count_person_items(self, admissions: IntegerArray) -> tuple[IntegerArray, sparse.csr_array]:
        """Return person IDs, and how many of each person's `admissions` have each item in their first day."""
        person_ids = self.person[admissions]
        return np.unique(person_ids), sum_by_person(binarize_counts(self.count_first_day_items(admissions)), person_ids)

    def build_prediction_times(self, admissions: IntegerArray, times: IntegerArray) -> PredictionTimes:
        """Return each combination of `admissions` and `times` that precedes discharge."""
        admission, time = np.repeat(admissions, len(times)), np.tile(times, len(admissions))
        return PredictionTimes(admission, time, np.full(len(time), -1)).select_rows(time < self.discharge[admission])


def expand_ranges(starts: IntegerArray, stops: IntegerArray) -> tuple[IntegerArray, IntegerArray]:
    """Return, for each element of each range from `starts` to `stops`, the index of its range, and the element."""
    lengths = stops - starts
    elements = np.repeat(stops - np.cumsum(lengths), lengths)
    elements += np.arange(len(elements))
    return np.repeat(np.arange(len(starts)), lengths), elements


def concatenate_timelines(groups: Sequence[Timelines]) -> Timelines:
    """Return the admissions of `groups`, which have the same items, in sequence. `person` is then not ascending."""
    names = ("person", "discharge", "item", "time")
    columns: dict[str, Any] = {name: np.concatenate([getattr(group, name) for group in groups]) for name in names}
    lengths = np.concatenate([[0], *(np.diff(group.starts) for group in groups)])
    return replace(groups[0], starts=np.cumsum(lengths), **columns)


def binarize_counts(counts: sparse.csr_array) -> sparse.csr_array:
    """Return a matrix with 1 at each stored entry of `counts`."""
    return sparse.csr_array((np.ones(counts.nnz, np.float32), counts.indices, counts.indptr), counts.shape)


def sum_by_person(bags: sparse.csr_array, person_ids: IntegerArray) -> sparse.csr_array:
    """Return the rows of `bags` summed by `person_ids`, in ascending order of ID."""
    _, row = np.unique(person_ids, return_inverse=True)
    cells = np.ones(len(row), np.float32), (row.astype(np.int32), np.arange(len(row), dtype=np.int32))
    return sparse.csr_array(cells, shape=(row.max(initial=-1) + 1, len(row))) @ bags
