"""The differencing check against format-1 ledger entries, which have no data hashes but may still have a snapshot."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.database import query_ids, quote_literal
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.snapshot import SNAPSHOT_FILE, Snapshot, snapshot_exists
from omop_topics.site.disclosure.aggregates import Population
from omop_topics.site.disclosure.ledger import Conflict, Ledger

# The columns of each table that format 1 always stored, less row identifiers, which a reload may change.
_EVENT_COLUMNS = "person_id, concept_id, day"
_RECORDS = {
    "person": "SELECT person_id, 0 AS concept_id, gender_concept_id, year_of_birth FROM {0}person",
    "visit_occurrence": "SELECT person_id, concept_id, start_day, end_day FROM {0}visit_occurrence",
    "condition_occurrence": f"SELECT {_EVENT_COLUMNS}{{1}} FROM {{0}}condition_occurrence",
    "drug_exposure": f"SELECT {_EVENT_COLUMNS}{{1}} FROM {{0}}drug_exposure",
    "procedure_occurrence": f"SELECT {_EVENT_COLUMNS}{{1}} FROM {{0}}procedure_occurrence",
    "measurement": f"SELECT {_EVENT_COLUMNS}{{1}} FROM {{0}}measurement",
    "note_nlp": f"SELECT {_EVENT_COLUMNS}, term_exists FROM {{0}}note_nlp JOIN {{0}}note USING (note_id)",
}
_OPTIONAL_COLUMNS = {"source_value", "value"}


def _count_changed_people(snapshot: Snapshot, earlier_directory: Path) -> Counter[str]:
    """Return, for each table of both snapshots, how many of the cohort's people have different records."""
    db, counts = snapshot.db, Counter[str]()
    db.execute(f"ATTACH {quote_literal(str(earlier_directory / SNAPSHOT_FILE))} AS earlier (TYPE duckdb, READ_ONLY)")
    try:
        (earlier_tables,) = db.execute("SELECT json::JSON->'tables' FROM earlier.contents").fetchall()[0]
        for table, earlier in json.loads(earlier_tables).items():
            current = snapshot.contents["tables"].get(table)
            if table not in _RECORDS or current is None:
                continue
            optional = tuple(sorted(_OPTIONAL_COLUMNS & set(earlier["columns"]) & set(current["columns"])))
            extra_columns = "".join(f", {column}" for column in optional)
            old, new = (_RECORDS[table].format(prefix, extra_columns) for prefix in ("earlier.", ""))
            partitions = snapshot.partition(DataRequirements((TableRequirement(table, optional),)), on_driver=True)
            condition = "true"
            if earlier["concepts"] != current["concepts"]:
                concept_ids = set[int]().union(*partitions.map(partial(_list_concepts, new)))
                condition = build_in_condition("concept_id", concept_ids & _list_concepts(old, snapshot))
            counts[table] = sum(partitions.map(partial(_count_differences, old, new, condition)))
    finally:
        db.execute("DETACH earlier")
    return counts


def _list_concepts(records: str, snapshot: Snapshot) -> set[int]:
    return query_ids(snapshot.db, f"SELECT DISTINCT concept_id FROM ({records})")


def _count_differences(old: str, new: str, condition: str, snapshot: Snapshot) -> int:
    ((person_count,),) = snapshot.db.execute(f"""
        WITH old AS (FROM ({old}) SEMI JOIN cohort USING (person_id) WHERE {condition}),
             new AS (FROM ({new}) SEMI JOIN cohort USING (person_id) WHERE {condition})
        SELECT count(DISTINCT person_id) FROM ((FROM old EXCEPT FROM new) UNION ALL (FROM new EXCEPT FROM old))
    """).fetchall()
    return int(person_count)


def find_format_1_conflict(ledger: Ledger, cohort: Population, snapshot: Snapshot, snapshot_id: str) -> Conflict | None:
    """Return a conflict if a format-1 release had the same cohort, and only a few people's records have changed."""
    entries = ledger.read_entries()
    if any(entry.snapshot == snapshot_id for entry in entries):
        return None
    for entry in {entry.snapshot: entry for entry in entries if entry.data is None}.values():
        assert entry.work_directory is not None
        directory = entry.work_directory / "patient-data" / entry.snapshot / "snapshot"
        if snapshot_exists(directory) and ledger.was_released(cohort, entry):
            for table, person_count in _count_changed_people(snapshot, directory).items():
                if 0 < person_count < max(snapshot.min_cell_count, entry.min_cell_count):
                    return Conflict(cohort, entry, table.upper())
    return None
