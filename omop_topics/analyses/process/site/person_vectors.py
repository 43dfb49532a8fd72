"""Each person's vector for the curve query, from their own series alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from omop_topics.analyses.process.shared.curve_basis import CurveBasis, QueryLayout
from omop_topics.analyses.process.shared.moments import Float64Array
from omop_topics.analyses.process.site.person_curves import KNOTS_PER_STEP, LANE_COUNT, fill_person_vectors
from omop_topics.analyses.process.site.series import EventTable, IndexArray, VariableSeries
from omop_topics.lda.parallel import split_row_blocks
from omop_topics.site.disclosure.contribution_bounds import Contributions

ENTRIES_PER_BATCH = 250_000


def _build_projection(basis: CurveBasis) -> Float64Array:
    """Return the maps from a curve's inner products with the basis functions to its knot values and coefficients."""
    inverse_gram = basis.projection @ basis.projection.T
    padding = (0, -len(basis.knots) % KNOTS_PER_STEP)
    return np.pad([inverse_gram, basis.encoder @ inverse_gram], ((0, 0), (0, 0), padding))


def iter_person_vectors(
    layout: QueryLayout,
    variables: Mapping[int, VariableSeries],
    events: EventTable,
    person_ids: IndexArray,
    person_indices: range,
) -> Iterator[Contributions]:
    """Yield the vectors of `person_indices` in batches. `variables` is by index in `layout`, and has only their series.

    All of a person's curves are scaled together to CURVE_NORM. The gate enforces the bound on the whole vector.
    """
    start, stop, knot_count = person_indices.start, person_indices.stop, len(layout.basis.knots)
    indices = sorted(variables)
    series = [variables[index] for index in indices]
    series_counts, row_offsets = (
        [len(item.starts) for item in series],
        np.cumsum([0, *(len(item.day) for item in series)]),
    )
    series_people = np.concatenate([item.person_indices for item in series])
    order, series_offsets = np.argsort(series_people, kind="stable"), np.repeat(row_offsets[:-1], series_counts)
    series_starts = np.searchsorted(series_people[order], np.arange(start, stop + 1))
    day = np.concatenate([item.day for item in series])
    event_starts = events.starts[start:stop]
    first_day, last_day = day.min(initial=0), day.max(initial=0)
    shared_arguments: tuple[Any, ...] = (
        np.repeat(indices, series_counts)[order],
        (np.concatenate([item.starts for item in series]) + series_offsets)[order],
        (np.concatenate([item.stops for item in series]) + series_offsets)[order],
        day - first_day,
        np.concatenate([item.value for item in series]),
        events.day - first_day,
        events.is_duplicate,
        layout.basis.knots + layout.basis.max_lag,
        _build_projection(layout.basis),
        np.array(layout.offsets),
        *np.zeros((2, last_day - first_day + 2), np.int32),
        np.zeros((-(-len(series) // LANE_COUNT), layout.event_count, knot_count + 1, 2 * LANE_COUNT)),
    )
    curve_counts = np.diff(series_starts) * np.count_nonzero(np.diff(event_starts), axis=1)
    entry_counts = curve_counts * (knot_count + 3) + (curve_counts > 0) * layout.event_count * knot_count
    entry_offsets, column_count = np.append(0, np.cumsum(entry_counts)), layout.offsets[-1]
    for batch_start, batch_stop in split_row_blocks(entry_offsets, ENTRIES_PER_BATCH):
        rows = slice(batch_start, batch_stop + 1)
        row_starts = (entry_offsets[rows] - entry_offsets[batch_start]).astype(np.int32)
        data, columns = np.empty(row_starts[-1]), np.empty(row_starts[-1], np.int32)
        fill_person_vectors(row_starts, series_starts[rows], event_starts[rows], data, columns, *shared_arguments)
        vectors = sparse.csr_array((data, columns, row_starts), (batch_stop - batch_start, column_count))
        yield Contributions(person_ids[start + batch_start : start + batch_stop], vectors)
