"""The snapshot's note_nlp and processed_note tables, from the built-in annotator over the cohort's notes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.common.progress import log_warning, track_progress
from omop_topics.site.cdm.extraction.annotator_inputs import EmptyDictionaryError, load_annotator, normalize_notes
from omop_topics.site.cdm.extraction.cohort_selection import merge_datasets
from omop_topics.site.cdm.extraction.extractors import IdFilter, Query
from omop_topics.site.cdm.extraction.partitioned_tables import Partition, PartitionedTables
from omop_topics.site.cdm.sources.base import Source
from omop_topics.site.execution.row_store import Dataset, RowStore, concatenate_datasets
from omop_topics.site.nlp.skipped_notes import report_skipped_notes
from omop_topics.study.settings import SiteSettings
lazy from omop_topics.site.nlp.annotator import Annotator
lazy from omop_topics.site.nlp.streaming import annotate_stream

MAX_FILTERED_PERSON_COUNT = 2_000_000
"""For a larger cohort, the ids are not sent to every task, and other people's mentions are removed afterwards."""
_MENTIONS, _NOTES = "annotated_mention", "annotated_note"
_MENTION_COLUMNS = (
    *("note_id", "offset", "note_nlp_concept_id", "note_nlp_source_concept_id"),
    *("term_exists", "term_modifiers", "term_temporal"),
)
_MENTION_SCHEMA = pa.schema(
    dict.fromkeys(("note_id", "mention_offset", "concept_id", "source_concept_id"), pa.int64())
    | dict.fromkeys(("term_exists", "term_modifiers", "term_temporal"), pa.string())
    | {"person_id": pa.int64()}
)
_NOTE_SCHEMA = pa.schema({"note_id": pa.int64(), "person_id": pa.int64()})


class _AnnotatedPart(NamedTuple):
    mentions: Dataset
    notes: Dataset
    status_counts: Counter[str]


@dataclass(frozen=True)
class _AnnotationTask:
    annotator: Any
    """An Annotator. A dataclass evaluates its annotations, which would import Numba for every command."""
    store: RowStore
    columns: Sequence[str]
    person_ids: pa.Array | None
    """The source's person filter selects a superset of the cohort."""
    concept_ids: pa.Array | None

    def _select_notes(self, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        sorted_ids = None if self.person_ids is None else np.sort(self.person_ids)
        for batch in batches:
            notes = normalize_notes(batch.rename_columns(self.columns))
            notes = notes.filter(notes["person_id"].is_valid())
            if sorted_ids is not None:
                ids = np.asarray(notes["person_id"])
                notes = notes.filter(sorted_ids.take(np.searchsorted(sorted_ids, ids), mode="clip") == ids)
            yield notes

    def __call__(self, batches: Iterator[pa.Table]) -> _AnnotatedPart:
        status_counts, note_datasets, buffered_notes = Counter[str](), [], list[pa.Table]()

        def flush_notes() -> None:
            note_datasets.append(self.store.write_batches(_NOTE_SCHEMA, buffered_notes))
            buffered_notes.clear()

        def generate_mentions() -> Iterator[pa.Table]:
            with closing(annotate_stream(self.annotator, self._select_notes(batches))) as annotated_batches:
                for notes, (mentions, statuses) in annotated_batches:
                    status_counts.update(statuses.to_pylist())
                    buffered_notes.append(notes.select(_NOTE_SCHEMA.names).filter(pc.equal(statuses, "annotated")))
                    if sum(map(len, buffered_notes)) > 1_000_000:
                        flush_notes()
                    columns = [
                        *mentions.select(_MENTION_COLUMNS).columns,
                        notes["person_id"].take(mentions["note_index"]),
                    ]
                    rows = pa.table(columns, names=_MENTION_SCHEMA.names).cast(_MENTION_SCHEMA)
                    if self.concept_ids is not None:
                        is_required = (pc.is_in(rows[name], self.concept_ids) for name in _MENTION_SCHEMA.names[2:4])
                        rows = rows.filter(pc.or_(*is_required))
                    yield rows

        mentions = self.store.write_batches(_MENTION_SCHEMA, generate_mentions())
        flush_notes()
        return _AnnotatedPart(mentions, concatenate_datasets(note_datasets), status_counts)


def _publish_part(partition: Partition) -> dict[str, Dataset]:
    for table in ("cohort", _MENTIONS, _NOTES):
        partition.load_table(table)
    # A note that NOTE lists twice is annotated twice. Only those notes' mentions need the costly DISTINCT.
    mentions = f"""
        WITH repeated AS (SELECT note_id FROM {_NOTES} GROUP BY note_id HAVING count(*) > 1)
        SELECT * EXCLUDE (mention_offset) FROM (
            SELECT * FROM {_MENTIONS} ANTI JOIN repeated USING (note_id)
            UNION ALL
            SELECT DISTINCT * FROM {_MENTIONS} SEMI JOIN repeated USING (note_id)
        ) SEMI JOIN cohort USING (person_id)"""
    notes = f"SELECT note_id, min(person_id) AS person_id FROM {_NOTES} SEMI JOIN cohort USING (person_id) GROUP BY ALL"
    return {"note_nlp": partition.write_query(mentions), "processed_note": partition.write_query(notes)}


def store_annotations(
    tables: PartitionedTables,
    source: Source,
    site: SiteSettings,
    note_queries: list[Query],
    concept_filter: IdFilter | None,
) -> None:
    """Store note_nlp, with the mentions in `concept_filter`, and processed_note. `tables` must have note and cohort.

    Text is streamed and not stored. Unreadable notes are missing from processed_note, and stop no other analysis.
    """
    parts = [_AnnotatedPart(Dataset(_MENTION_SCHEMA), Dataset(_NOTE_SCHEMA), Counter())]
    if tables.datasets["note"].row_count:
        try:
            parts += _annotate_notes(tables, source, load_annotator(source, site), note_queries, concept_filter)
        except EmptyDictionaryError as error:
            log_warning(str(error))
    mentions, notes, status_counts = zip(*parts, strict=True)
    report_skipped_notes(sum(status_counts, Counter[str]()))
    tables.commit_datasets({_MENTIONS: concatenate_datasets(mentions), _NOTES: concatenate_datasets(notes)})
    published = merge_datasets(list(tables.partition(["cohort", _MENTIONS, _NOTES], 0.5).map(_publish_part)))
    tables.commit_datasets({**published, _MENTIONS: None, _NOTES: None})


def _annotate_notes(
    tables: PartitionedTables,
    source: Source,
    annotator: Annotator,
    note_queries: list[Query],
    concept_filter: IdFilter | None,
) -> list[_AnnotatedPart]:
    cohort, person_ids, parts = tables.datasets["cohort"], None, []
    if cohort.row_count <= MAX_FILTERED_PERSON_COUNT:
        person_ids = tables.store.read_table(cohort, ["person_id"])["person_id"].combine_chunks()
    concept_ids = None if concept_filter is None else pa.array(list(concept_filter.ids), pa.int64())
    with track_progress("Annotating notes"):
        for query in note_queries:
            task = _AnnotationTask(annotator, tables.store, list(query.columns), person_ids, concept_ids)
            parts += source.map_batches(query.sql, query.subject, task)
    return parts
