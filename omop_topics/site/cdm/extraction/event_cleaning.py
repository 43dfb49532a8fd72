"""Removal of the fetched rows that no analysis may read, partition by partition.

deleted_after_death(table_name, person_id, row_count) records the rows that were after the death cutoff.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.site.cdm.cohort.event_bounds import BOUNDS_TABLES, build_out_of_bounds_condition
from omop_topics.site.cdm.cohort.observation import DATED_EVENT_TABLES, DEATH_CUTOFFS
from omop_topics.site.cdm.dates import build_valid_date_condition
from omop_topics.site.cdm.extraction.cohort_selection import merge_datasets
from omop_topics.site.cdm.extraction.partitioned_tables import Partition, PartitionedTables
from omop_topics.site.cdm.extraction.plan import MENTION_TABLES, PERSON_TABLES
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS
from omop_topics.site.execution.row_store import Dataset

DELETED_AFTER_DEATH = "deleted_after_death"
MIN_MEMBER_FRACTION = 0.75
"""Below it, other people's rows are removed, so that a partition has enough of the cohort for `infer_once`."""
_DELETIONS_SCHEMA = pa.schema({"table_name": pa.string(), "person_id": pa.int64(), "row_count": pa.int64()})


class _CleanedPart(NamedTuple):
    datasets: dict[str, Dataset]
    concept_ids: dict[str, set[int]]
    tables_with_source_values: set[str]


class _PartitionCleaner:
    def __init__(self, partition: Partition, removes_other_people: bool) -> None:
        self.partition, self.db, self.removes_other_people = partition, partition.db, removes_other_people
        self.has_bounds = "event_period" in partition.datasets
        self.deletions = [_DELETIONS_SCHEMA.empty_table()]
        self.deleted_note_ids = pa.array([], pa.int64())
        partition.load_table("cohort")
        partition.load_table("death", DEFAULT_COLUMNS["death"])
        for table in BOUNDS_TABLES if self.has_bounds else ():
            partition.load_table(table)

    def _mark_rows(self, row_count: int, condition: str, join: str = "") -> pa.Array:
        sql = f"SELECT row_index FROM keyed_row AS event {join} WHERE {condition}"
        is_marked = np.zeros(row_count, bool)
        is_marked[self.db.execute(sql).fetchnumpy()["row_index"]] = True
        return pa.array(is_marked)

    def _find_deleted_rows(self, table: str, keys: pa.Table) -> pa.Array:
        if table in MENTION_TABLES:
            return pc.is_in(keys["note_id"], self.deleted_note_ids)
        is_deleted = pa.repeat(False, len(keys))
        if table in DATED_EVENT_TABLES:
            is_deleted = self._mark_rows(
                len(keys),
                f"day > cutoff_day AND {build_valid_date_condition('day')}",
                f"JOIN {DEATH_CUTOFFS} USING (person_id)",
            )
            person_ids, counts = np.unique(keys["person_id"].filter(is_deleted).to_numpy(), return_counts=True)
            self.deletions.append(pa.table([pa.repeat(table, len(counts)), person_ids, counts], _DELETIONS_SCHEMA))
            if self.has_bounds:
                is_deleted = pc.or_(is_deleted, self._mark_rows(len(keys), build_out_of_bounds_condition()))
        if self.removes_other_people:
            member_ids = self.partition.loaded_tables["cohort"]["person_id"]
            sampled_ids = keys["person_id"].take(pa.arange(0, len(keys), 1 + len(keys) // 10_000))
            if (pc.mean(pc.is_in(sampled_ids, member_ids)).as_py() or 0) < MIN_MEMBER_FRACTION:
                is_deleted = pc.or_(is_deleted, pc.invert(pc.is_in(keys["person_id"], member_ids)))
        if table == "note" and pc.any(is_deleted).as_py():
            deleted_ids, kept_ids = (keys["note_id"].filter(mask) for mask in (is_deleted, pc.invert(is_deleted)))
            self.deleted_note_ids = deleted_ids.filter(pc.invert(pc.is_in(deleted_ids, kept_ids))).drop_null().unique()
        return is_deleted

    def clean_table(self, table: str) -> tuple[Dataset, pa.Table]:
        """Return the cleaned dataset, and its rows with at least the concept columns and source_value."""
        partition, dataset = self.partition, self.partition.datasets[table]
        columns = [name for name in dataset.schema.names if name.endswith("concept_id") or name == "source_value"]
        rows = partition.read_table(table, [*columns, "person_id", "note_id", "day", *["visit_id"] * self.has_bounds])
        self.db.register("keyed_row", rows.append_column("row_index", pa.arange(0, len(rows))))
        is_deleted, is_unlinked = self._find_deleted_rows(table, rows), None
        if self.has_bounds and table in DATED_EVENT_TABLES and "visit_id" in rows.column_names:
            # A reference to a removed visit would count as a broken reference in the CDM.
            is_unlinked = self._mark_rows(
                len(rows),
                """EXISTS (FROM out_of_bounds_visit AS removed
                           WHERE removed.person_id = event.person_id AND removed.visit_id = event.visit_id)""",
            )
        self.db.unregister("keyed_row")
        if not any(mask is not None and pc.any(mask).as_py() for mask in (is_deleted, is_unlinked)):
            return dataset, rows
        rows = partition.read_table(table)
        if is_unlinked is not None:
            visit_ids = pc.if_else(is_unlinked, None, rows["visit_id"])
            rows = rows.set_column(rows.column_names.index("visit_id"), "visit_id", visit_ids)
        rows = rows.filter(pc.invert(is_deleted))
        return partition.store.write_table(rows), rows


def _clean_part(names: Sequence[str], removes_other_people: bool, partition: Partition) -> _CleanedPart:
    cleaner, part = _PartitionCleaner(partition, removes_other_people), _CleanedPart({}, {}, set())
    for table in names:
        part.datasets[table], rows = cleaner.clean_table(table)
        concept_columns = [rows[name] for name in rows.column_names if name.endswith("concept_id")]
        part.concept_ids[table] = {id_ for column in concept_columns for id_ in column.unique().drop_null().to_pylist()}
        if "source_value" in rows.column_names and rows["source_value"].null_count < len(rows):
            part.tables_with_source_values.add(table)
    part.datasets[DELETED_AFTER_DEATH] = partition.store.write_table(pa.concat_tables(cleaner.deletions))
    return part


def clean_events(tables: PartitionedTables, event_tables: Sequence[str]) -> None:
    """Remove the events after death or outside the event bounds, and the mentions of removed notes.

    Also store table_summary(table_name, concept_ids, has_source_value), from which the vocabulary is fetched.
    """
    names = [table for table in (*PERSON_TABLES, *event_tables) if table in tables]
    partitions = tables.partition([*names, "cohort", *BOUNDS_TABLES])
    parts = list(partitions.map(partial(_clean_part, names, len(partitions) > 1), "Cleaning events"))
    tables.db.begin()
    tables.db.execute(
        """CREATE OR REPLACE TABLE table_summary AS SELECT unnest(?::VARCHAR[]) AS table_name,
        unnest(?::BIGINT[][]) AS concept_ids, unnest(?::BOOLEAN[]) AS has_source_value""",
        [
            names,
            [sorted(set[int]().union(*(part.concept_ids[table] for part in parts))) for table in names],
            [any(table in part.tables_with_source_values for part in parts) for table in names],
        ],
    )
    tables.commit_datasets(merge_datasets([part.datasets for part in parts]))
    tables.db.commit()
