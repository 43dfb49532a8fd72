"""The rows of the covariate files: one per cohort entry, with the terms of that entry's window."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from omop_topics.analyses.topics.site.corpus import Corpus, combine_domains, create_domain_corpus
from omop_topics.common.errors import UserError
from omop_topics.lda.counts import IndexArray
from omop_topics.lda.parallel import compile_kernel
from omop_topics.site.cdm.cohort.builder import derive_index_entries
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.terms.term_events import TermEvents
from omop_topics.study.cohort_settings import MAX_OFFSET_DAYS, CohortSettings

type Window = tuple[int, int]
"""The first and last day from the index date, inclusive."""

BATCH_SIZE = 50_000
_DAY_BITS = 22
_MAX_DAY_NUMBER = (1 << _DAY_BITS) - 1


def resolve_window(cohort: CohortSettings, requested_window: Window | None) -> Window | None:
    """Return `requested_window`, or else the part of `cohort.window` before the index day. None without index dates."""
    if not cohort.has_index_dates:
        if requested_window:
            raise UserError("--window counts days from an index date. Set atlas, definition_id or visits in [cohort].")
        return None
    first_day, last_day = cohort.window or (-MAX_OFFSET_DAYS, MAX_OFFSET_DAYS)
    if requested_window is None:
        if first_day >= 0:
            raise UserError(
                f"window in [cohort] has no day before the index day, so covariates could reveal the outcome. Start it "
                f"earlier, or pass --window {first_day} {last_day} to use those days."
            )
        return first_day, min(last_day, -1)
    if len(requested_window) != 2 or not first_day <= requested_window[0] <= requested_window[1] <= last_day:
        raise UserError(
            f"--window must be a first and a last day, in that order, from {first_day} to {last_day}."
            + (" For other days, widen window in [cohort]." if cohort.window else "")
        )
    return int(requested_window[0]), int(requested_window[1])


def _read_entry_person_ids(snapshot: Snapshot) -> IndexArray:
    return np.asarray(snapshot.get_columns("index_entry", ["person_id"])[0], np.int64)


class RowNumbering:
    """The `rowId` of each entry: from 1 by person and index date, as PatientLevelPrediction numbers them.

    Without index dates it is the person_id, which is FeatureExtraction's default.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._entry_person_ids: IndexArray | None = None
        self.entry_count = snapshot.cohort_size
        if snapshot.study.cohort.has_index_dates:
            if snapshot.contents["format"] == 1:
                derive_index_entries(snapshot.db, snapshot.study.cohort)
            self._entry_person_ids = np.concatenate(list(snapshot.partition().map(_read_entry_person_ids)))
            self._entry_person_ids.sort()
            self.entry_count = len(self._entry_person_ids)

    def compute_row_ids(self, entries: pa.Table) -> IndexArray:
        """Return the rowId of each of `entries`, a batch of `build_entry_batches`."""
        person_ids: IndexArray = entries["person_id"].to_numpy()
        if self._entry_person_ids is None:
            return person_ids
        return np.asarray(np.searchsorted(self._entry_person_ids, person_ids) + entries["entry_number"].to_numpy())


def _format_day_number(column: str) -> str:
    return f"least(greatest({column} - DATE '0001-01-01', 0), {_MAX_DAY_NUMBER})"


def _read_entries(snapshot: Snapshot) -> pa.Table:
    """Return a partition's entries by person and index date. `entry_number` numbers each person's from 1."""
    if snapshot.study.cohort.has_index_dates:
        query = """SELECT person_index, entry.person_id, index_day, entry.age, sex
                   FROM index_entry AS entry JOIN cohort USING (person_index)"""
    else:
        query = "SELECT person_index, person_id, NULL::DATE AS index_day, age, sex FROM cohort"
    entries = snapshot.db.sql(f"""
        SELECT *, {_format_day_number("index_day")} AS day_number FROM ({query}) ORDER BY person_index, index_day
    """).to_arrow_table()
    person_indices = entries["person_index"].to_numpy()
    entry_numbers = np.arange(len(entries)) - np.searchsorted(person_indices, person_indices) + 1
    return entries.append_column("entry_number", [entry_numbers])


def _read_event_keys(snapshot: Snapshot, events: TermEvents) -> IndexArray:
    """Return the events in ascending order, each a packed (person_index, term_index, day number)."""
    cell = f"person_index::BIGINT * {len(events.terms)} + term_index"
    query = f"SELECT ({cell}) * {1 << _DAY_BITS} + {_format_day_number('day')} FROM ({events.sql})"
    return np.sort(np.asarray(snapshot.db.sql(query).to_arrow_table()[0], np.int64))


@compile_kernel
def _count_window_days(
    keys: IndexArray, bounds: IndexArray, indptr: IndexArray, terms: NDArray[np.int32], counts: NDArray[np.int32]
) -> None:
    """Fill the CSR arrays with each entry's number of distinct days of each term.

    A row of `bounds` has an entry's start and stop index in `keys`, its first and last day number, and the cell of
    its person's first term.
    """
    size = 0
    for row in range(len(bounds)):
        previous_key = -1
        for index in range(bounds[row, 0], bounds[row, 1]):
            key = keys[index]
            if key != previous_key and bounds[row, 2] <= key & _MAX_DAY_NUMBER <= bounds[row, 3]:
                if key >> _DAY_BITS != previous_key >> _DAY_BITS:
                    terms[size], counts[size] = (key >> _DAY_BITS) - bounds[row, 4], 0
                    size += 1
                counts[size - 1] += 1
                previous_key = key
        indptr[row + 1] = size


def _count_entry_terms(events: TermEvents, keys: IndexArray, entries: pa.Table, window: Window | None) -> Corpus:
    term_count, bounds = len(events.terms), np.empty((len(entries), 5), np.int64)
    bounds[:, 4] = entries["person_index"].to_numpy().astype(np.int64) * term_count
    bounds[:, :2] = np.searchsorted(keys, (bounds[:, 4:] + np.array([0, term_count], np.int64)) << _DAY_BITS)
    bounds[:, 2:4] = entries["day_number"].to_numpy()[:, None] + window if window else (0, _MAX_DAY_NUMBER)
    indptr, capacity = np.zeros(len(entries) + 1, np.int64), np.minimum(bounds[:, 1] - bounds[:, 0], term_count).sum()
    terms, counts = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
    _count_window_days(keys, bounds, indptr, terms, counts)
    arrays = counts[: indptr[-1]], terms[: indptr[-1]], indptr.astype(np.int32)
    matrix, names = sparse.csr_array(arrays, (len(entries), term_count)), zip(events.terms, events.names, strict=True)
    return create_domain_corpus(events, entries["person_id"].to_numpy(), matrix, dict(names))


def build_entry_batches(
    snapshot: Snapshot, domains: Sequence[TermEvents], window: Window | None
) -> Iterator[tuple[pa.Table, Corpus]]:
    """Yield batches of a partition's entries, each with a corpus that has the same rows."""
    all_entries, domain_keys = _read_entries(snapshot), [_read_event_keys(snapshot, events) for events in domains]
    for start_index in range(0, len(all_entries), BATCH_SIZE):
        entries = all_entries.slice(start_index, BATCH_SIZE)
        corpora = [
            _count_entry_terms(events, keys, entries, window) for events, keys in zip(domains, domain_keys, strict=True)
        ]
        yield entries, combine_domains(corpora)
