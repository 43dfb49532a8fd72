"""Per-person hashes of the inputs of the topics analysis, for the ledger."""

import numpy as np
from numpy.typing import NDArray

from omop_topics.analyses.topics.site.corpus import Corpus, get_term_prefix
from omop_topics.lda.counts import IndexArray
from omop_topics.site.cdm.clinical.episodes import select_events_in_scope
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.terms.term_events import TermEvents
from omop_topics.site.cdm.terms.term_rule import ExclusionReason
from omop_topics.site.disclosure.data_hashes import DataHashes, hash_person_records, hash_term_counts

type Exclusions = tuple[NDArray[np.integer], NDArray[np.integer]]
"""The distinct pairs of a person_index and the `sql_code` of a reason why one of their rows has no term."""

_ROWS_PER_BATCH = 1 << 20


def hash_corpus(events: TermEvents, corpus: Corpus) -> DataHashes:
    """Return the hashes of `corpus`, which has all the terms of `events`."""
    name, prefix = f"{events.rule.domain}: days with each {events.rule.level} term", get_term_prefix(events)
    terms = [term.removeprefix(prefix) for term in corpus.terms]
    return hash_term_counts(name, corpus.person_ids, corpus.counts, terms)


def read_exclusions(snapshot: Snapshot, events: TermEvents) -> Exclusions:
    query = f"SELECT DISTINCT person_index, reason FROM ({events.classified_rows_sql}) WHERE reason NOT NULL"
    person_indices, reasons = snapshot.db.sql(query).to_arrow_table().columns
    return person_indices.to_numpy(), reasons.to_numpy()


def count_excluded_people(exclusions: Exclusions) -> IndexArray:
    """Return the number of people with each ExclusionReason."""
    return np.bincount(exclusions[1], minlength=len(ExclusionReason))


def hash_exclusions(events: TermEvents, person_ids: IndexArray, exclusions: Exclusions) -> DataHashes:
    return hash_person_records(
        f"{events.rule.domain}: reasons for no {events.rule.level} term", person_ids, *exclusions
    )


def hash_measurement_values(snapshot: Snapshot, person_ids: IndexArray) -> DataHashes:
    """Normal limits are learned from all people, so one person's values can change other people's terms."""
    name, hashes = "measurements: values", np.zeros(len(person_ids), np.uint64)
    query = f"""
        SELECT person_index, coalesce(concept_id, 0), value
        FROM ({select_events_in_scope(snapshot, "measurement", "cohort", "measurement")})
        WHERE value NOT NULL"""
    # Hashes are sums, so batches can be added.
    for batch in snapshot.db.sql(query).to_arrow_reader(_ROWS_PER_BATCH):
        hashes += hash_person_records(name, person_ids, *(column.to_numpy() for column in batch.columns)).hashes
    return DataHashes(name, person_ids, hashes)
