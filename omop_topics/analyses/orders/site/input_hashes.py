"""Per-person hashes of the orders analysis's inputs, for the ledger's differencing check."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from omop_topics.analyses.orders.site.conventions import EVENT_KINDS
from omop_topics.analyses.orders.site.items import OrdersContext, TimelineReader
from omop_topics.analyses.orders.site.timelines import DAY, IntegerArray, PredictionTimes, Timelines
from omop_topics.site.cdm.clinical.episodes import select_events_in_scope
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition, resolve_concept_set
from omop_topics.site.disclosure.data_hashes import DataHashes, hash_person_records, hash_strings

RECORDS_PER_BATCH = 32_768
"""Hashing makes many passes over a batch, so it should fit in the CPU's cache."""
type RecordBatch = tuple[IntegerArray, *tuple[ArrayLike, ...]]
"""Each record's admission index, then its values."""


def _hash_batches(name: str, admission_person_ids: IntegerArray, batches: Iterable[RecordBatch]) -> DataHashes:
    person_ids, first_admissions, person_indices = np.unique(
        admission_person_ids, return_index=True, return_inverse=True
    )
    # An admission's index changes with other people's admissions. Its ordinal within the person does not.
    ordinals = np.arange(len(person_indices)) - first_admissions[person_indices]
    hashes = np.zeros(len(person_ids), np.uint64)
    for admissions, *columns in batches:
        hashes += hash_person_records(
            name, person_ids, person_indices[admissions], ordinals[admissions], *columns
        ).hashes
    return DataHashes(name, person_ids.astype(np.int64), hashes)


def _read_items(timelines: Timelines, prefixes: tuple[str, ...]) -> Iterator[RecordBatch]:
    """Yield the events whose term starts with one of `prefixes`."""
    terms = timelines.terms.tolist()
    term_hashes, is_selected = hash_strings(terms), np.array([term.startswith(prefixes) for term in terms], bool)
    all_indices = np.flatnonzero(is_selected[timelines.item])
    admissions = np.repeat(np.arange(len(timelines.person)), np.diff(np.searchsorted(all_indices, timelines.starts)))
    for start in range(0, len(all_indices), RECORDS_PER_BATCH):
        batch = slice(start, start + RECORDS_PER_BATCH)
        yield admissions[batch], term_hashes[timelines.item[all_indices[batch]]], timelines.time[all_indices[batch]]


def _read_result_values(context: OrdersContext, reader: TimelineReader) -> Iterator[RecordBatch]:
    """Yield the values themselves, since which are abnormal depends on limits learned from other people."""
    snapshot, settings = context.snapshot, context.settings
    routine_ids = resolve_concept_set(snapshot.db, settings.routine_orders)
    measurements = f"""(
        SELECT person_id, visit_id, day, concept_id, value, value_concept_id, range_low, range_high FROM measurement
        WHERE concept_id <> 0 AND NOT {build_in_condition("concept_id", routine_ids)}
        AND NOT {build_in_condition("coalesce(type_concept_id, 0)", settings.exclude_record_types)})"""
    relation = snapshot.db.sql(f"""
        SELECT admission, concept_id, day - origin::DATE AS day_offset, coalesce(value_concept_id, 0),
               coalesce(COLUMNS(['value', 'range_low', 'range_high'])::DOUBLE, 'inf')
        FROM ({select_events_in_scope(snapshot, measurements, "admissions", "measurement")})
        JOIN {reader.admission_table} USING (admission_id) WHERE day_offset <= {reader.span_seconds // DAY}
    """)
    for batch in relation.to_arrow_reader(RECORDS_PER_BATCH):
        admissions, *columns = (column.to_numpy() for column in batch.columns)
        yield admissions, *columns


def hash_admissions(context: OrdersContext, reader: TimelineReader, timelines: Timelines) -> list[DataHashes]:
    """Return one DataHashes per kind of input, including rare items. `timelines` are from `reader`."""
    batches_by_kind: dict[str, Iterable[RecordBatch]] = {
        "discharge": [(np.arange(len(reader.person)), np.minimum(reader.discharge, reader.span_seconds))],
        **{kind: _read_items(timelines, (f"{kind}:",)) for kind in EVENT_KINDS},
        "patient": _read_items(timelines, ("age:", "sex:", "team:")),
        "result": _read_result_values(context, reader),
    }
    return [_hash_batches(f"orders.{kind}", reader.person, batches) for kind, batches in batches_by_kind.items()]


def hash_order_set_uses(reader: TimelineReader, uses: PredictionTimes, set_names: Sequence[str]) -> DataHashes:
    """Return the hashes of the people who have a use."""
    admissions, use_admissions = np.unique(uses.admission, return_inverse=True)
    batch = use_admissions, hash_strings(set_names)[uses.order_set], uses.time
    return _hash_batches("orders.order_set_use", reader.person[admissions], [batch])
