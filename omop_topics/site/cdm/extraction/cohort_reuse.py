"""Reuse of an earlier snapshot's people and visits with newly fetched events."""

from functools import partial

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.cohort.observation import has_observation_periods, store_observation_flag
from omop_topics.site.cdm.database import Database, table_exists
from omop_topics.site.cdm.extraction.cohort_selection import SELECTED_TABLES, load_person_tables, merge_datasets
from omop_topics.site.cdm.extraction.input_digests import COHORT_ENTRY, read_digest, store_digest
from omop_topics.site.cdm.extraction.partitioned_tables import Partition, PartitionedTables
from omop_topics.site.cdm.extraction.pipeline import COPIED_COHORT, Extraction
from omop_topics.site.cdm.extraction.plan import PERSON_TABLES
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.site.execution.row_store import Dataset, RowStore

_CURRENT_ROWS = "current_rows"


def _copy_part(store: RowStore, db: Database) -> dict[str, Dataset]:
    destination, datasets = Partition(db, store, {}), {}
    for table in (*PERSON_TABLES, *SELECTED_TABLES):
        if table_exists(db, table):
            datasets[table] = destination.write_query(
                f"SELECT {', '.join(DEFAULT_COLUMNS.get(table, '*'))} FROM {table}"
            )
    return datasets


def copy_cohort(tables: PartitionedTables, earlier: Database, earlier_partitions: Partitioned[Database]) -> None:
    """Copy the person and cohort tables of an earlier snapshot, whose shared tables are in `earlier`."""
    db = tables.db
    if table_exists(db, COPIED_COHORT):
        return
    datasets = merge_datasets(list(earlier_partitions.map(partial(_copy_part, tables.store))))
    db.begin()
    db.from_arrow(earlier.sql("FROM attrition").to_arrow_table()).create("attrition")
    store_observation_flag(db, has_observation_periods(earlier))
    store_digest(db, read_digest(earlier, COHORT_ENTRY))
    db.execute(f"CREATE TABLE {COPIED_COHORT} AS SELECT true AS copied")
    tables.commit_datasets(datasets)
    db.commit()


def validate_copied_cohort(tables: PartitionedTables, extraction: Extraction) -> None:
    """Raise UserError unless the CDM still has the rows that `copy_cohort` copied for the cohort's people."""
    person_filter = extraction.build_cohort_filter(tables)
    for table in PERSON_TABLES:
        if table == COHORT_ENTRY or table not in extraction.table_names or table not in tables:
            continue
        tables.commit_datasets({_CURRENT_ROWS: extraction.fetch_dataset(tables.store, table, person_filter)})
        partitions = tables.partition([table, "visit_occurrence", "cohort", _CURRENT_ROWS], 0.5)
        if any(list(partitions.map(partial(_has_changed_rows, table)))):
            raise UserError(
                f"The earlier snapshot lacks rows that are now needed, and {table.upper()} has changed for its cohort "
                "since it was taken. Reading only the missing rows would join two loads of the CDM. Run `site run "
                "--refresh` to read everything again, or restore the settings that the snapshot was taken with."
            )
        tables.commit_datasets({_CURRENT_ROWS: None})


def _has_changed_rows(table: str, partition: Partition) -> bool:
    load_person_tables(partition)
    partition.load_table("cohort")
    partition.load_table(_CURRENT_ROWS, DEFAULT_COLUMNS[table])
    copied_rows, current_rows = (f"(FROM {name} SEMI JOIN cohort USING (person_id))" for name in (table, _CURRENT_ROWS))
    removed_rows = f"({copied_rows} EXCEPT {current_rows})"
    if table == "person":
        # Unchanged visits show that a person_id which PERSON no longer lists still means the same person.
        removed_rows = f"(FROM {removed_rows} ANTI JOIN visit_occurrence USING (person_id))"
    sql = f"({current_rows} EXCEPT {copied_rows}) UNION ALL {removed_rows} LIMIT 1"
    return bool(partition.db.execute(sql).fetchall())
