"""A domain's rows as (person, day, term) events, and the rows that were excluded."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from omop_topics.site.cdm.clinical.episodes import is_visit_scope, select_events_in_scope
from omop_topics.site.cdm.clinical.event_links import Scope
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.dates import build_valid_date_condition
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import generate_table_name, store_columns
from omop_topics.site.cdm.terms.record_key_index import RECORD_KEY_COLUMNS, RecordKeyIndex
from omop_topics.site.cdm.terms.record_keys import index_record_keys
from omop_topics.site.cdm.terms.term_reader import TermNames, TermReader, create_code_reader
from omop_topics.site.cdm.terms.term_rule import ExclusionReason, TermRule
from omop_topics.site.cdm.terms.vocabulary_names import validate_vocabulary_names
from omop_topics.vocabulary.phecodes import PhecodeMap


class ExclusionCount(NamedTuple):
    """Exact counts, which may be released only through disclosure control."""

    reason: ExclusionReason
    row_count: int
    person_count: int


@dataclass(frozen=True)
class TermEvents:
    rule: TermRule
    sql: str
    """A query for person_index, person_id, visit_id, day, time, type_concept_id, note_id and term_index; in
    the scope `admissions`, also admission_id. A source row is repeated for each of its terms. Duplicates are kept."""
    terms: tuple[str, ...]
    """Sorted. They include terms that only one person has, and some with no event in scope."""
    names: tuple[str, ...]
    """Parallel to `terms`. A term with no known name is its own name."""
    max_event_count: int
    """An upper bound on the row count of `sql`."""
    classified_rows_sql: str
    """A query for every row in scope, with its record key and `reason`, which is NULL if it has a term."""
    is_linked: bool
    """Whether the scope includes only events that belong to a visit."""


def build_term_events(
    snapshot: Snapshot,
    rule: TermRule,
    *,
    scope: Scope = "cohort",
    phecodes: PhecodeMap | None = None,
    reference_person_indices: NDArray[np.integer] | None = None,
) -> TermEvents:
    """Return the events of `rule` in `scope`. `snapshot` must satisfy `rule.requirements`.

    If `reference_person_indices` is given, the normal limits of lab results are estimated from only those people.
    Under differential privacy, a person's events and their names do not depend on other people's rows.
    """
    if rule.level == "phecode" and phecodes is None:
        raise ValueError('phecodes must not be None when rule.level is "phecode"')
    snapshot.get_shared(("vocabulary names", rule), lambda: validate_vocabulary_names(snapshot, rule))
    code_reader = create_code_reader(snapshot, rule.table, phecodes)
    key_index = index_record_keys(snapshot, rule, code_reader, reference_person_indices)
    reader = snapshot.get_shared(
        ("term reader", rule, phecodes and phecodes.content_hash, code_reader.conventions),
        lambda: TermReader(snapshot, rule, phecodes, code_reader),
    )
    outcomes = [reader.read_terms(key) for key in key_index.keys]
    terms_by_key = {
        key_id: outcome for key_id, outcome in enumerate(outcomes) if not isinstance(outcome, ExclusionReason)
    }
    names: TermNames = {}
    for key_terms in terms_by_key.values():
        for term, name in key_terms.items():
            names[term] = names.get(term) or name
    terms = sorted(names)
    if rule.level == "phecode" and not snapshot.study.is_private and not all(names.values()):
        source_names = _select_source_concept_names(snapshot, key_index, terms_by_key, reader)
        names = {term: name or source_names.get(term) for term, name in names.items()}

    term_indices = {term: index for index, term in enumerate(terms)}
    pairs = [(key_id, term_indices[term]) for key_id, key_terms in terms_by_key.items() for term in key_terms]
    reasons = [
        (key_id, outcome.sql_code) for key_id, outcome in enumerate(outcomes) if isinstance(outcome, ExclusionReason)
    ]
    term_table = _create_lookup_table(snapshot, key_index, "term_index", pairs)
    reason_table = _create_lookup_table(snapshot, key_index, "reason", reasons)
    is_included_type = _build_record_type_condition(rule)
    is_dated = build_valid_date_condition("day") if rule.times else "day NOT NULL"
    source_table = None if rule.domain == "notes" else rule.table
    events = f"""(
        SELECT person_id, visit_id, day, time, type_concept_id, note_id, term_index
        FROM {key_index.rows_sql} JOIN {term_table} USING ({RECORD_KEY_COLUMNS})
        WHERE {is_included_type} AND {is_dated})"""
    classified_rows = f"""(
        SELECT person_id, visit_id, day, type_concept_id, {RECORD_KEY_COLUMNS},
               CASE WHEN NOT {is_included_type} THEN {ExclusionReason.RECORD_TYPE.sql_code}
                    WHEN reason IS NULL AND NOT ({is_dated}) THEN {ExclusionReason.NO_DATE.sql_code}
                    ELSE reason END AS reason
        FROM {key_index.rows_sql} LEFT JOIN {reason_table} USING ({RECORD_KEY_COLUMNS}))"""
    return TermEvents(
        rule,
        select_events_in_scope(snapshot, events, scope, source_table),
        tuple(terms),
        tuple(names[term] or term for term in terms),
        sum(key_index.row_counts[key_id] for key_id, _ in pairs),
        select_events_in_scope(snapshot, classified_rows, scope, source_table),
        is_visit_scope(snapshot, scope),
    )


def count_exclusions(snapshot: Snapshot, events: TermEvents) -> list[ExclusionCount]:
    """Return, per reason, the number of rows in scope that have no term, and of people who have such a row."""
    counts = snapshot.db.execute(f"""
        SELECT reason, count(*), count(DISTINCT person_index) FROM ({events.classified_rows_sql})
        WHERE reason NOT NULL GROUP BY reason ORDER BY reason
    """).fetchall()
    return [
        ExclusionCount(list(ExclusionReason)[reason], row_count, person_count)
        for reason, row_count, person_count in counts
    ]


def _build_record_type_condition(rule: TermRule) -> str:
    is_included = build_in_condition("type_concept_id", rule.record_types) if rule.record_types else "true"
    return f"({is_included} AND NOT {build_in_condition('type_concept_id', rule.exclude_record_types)})"


def _create_lookup_table(
    snapshot: Snapshot, key_index: RecordKeyIndex, column: str, pairs: list[tuple[int, int]]
) -> str:
    """Create a temporary table that maps record keys to `column` from (key_id, value) `pairs`. Return its name."""
    table_name = generate_table_name(column)
    key_id, value = np.array(pairs, dtype=np.int32).reshape(-1, 2).T
    store_columns(snapshot.db, f"{table_name}_pairs", key_id=pa.array(key_id), value=pa.array(value))
    snapshot.db.execute(f"""
        CREATE TEMP TABLE {table_name} AS SELECT {RECORD_KEY_COLUMNS}, value AS {column}
        FROM {key_index.key_table} JOIN {table_name}_pairs USING (key_id); DROP TABLE {table_name}_pairs
    """)
    return table_name


def _select_source_concept_names(
    snapshot: Snapshot, key_index: RecordKeyIndex, terms_by_key: dict[int, TermNames], reader: TermReader
) -> dict[str, str]:
    """Return, per term, the name of its most frequent source concept among those that `min_cell_count` people have."""
    min_cell_count = snapshot.min_cell_count
    counts = snapshot.db.execute(f"""
        SELECT source_concept_id, count(DISTINCT person_index) AS person_count
        FROM {key_index.rows_sql} JOIN cohort USING (person_id) GROUP BY source_concept_id
        HAVING person_count >= {min_cell_count}
    """).fetchall()
    person_counts = dict(counts)
    candidates = []
    for key_id, terms in terms_by_key.items():
        source_concept_id = key_index.keys[key_id].source_concept_id
        if (
            source_concept_id in person_counts
            and (code := reader.code_reader.get_concept_code(source_concept_id))
            and code.is_releasable
            and code.name
        ):
            candidates += [(-person_counts[source_concept_id], code.name, term) for term in terms]
    return {term: name for _, name, term in sorted(candidates, reverse=True)}
