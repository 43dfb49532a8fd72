"""Building the cohort, partition by partition, from the fetched person tables."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from omop_topics.common.errors import UserError
from omop_topics.common.settings_types import VisitKind
from omop_topics.site.cdm.cohort.builder import (
    COHORT_TABLES,
    EmptyCohortError,
    build_cohort,
    explain_empty_cohort,
    list_attrition_steps,
    select_usable_entries,
)
from omop_topics.site.cdm.cohort.event_bounds import BOUNDS_TABLES, store_event_bounds
from omop_topics.site.cdm.cohort.observation import count_observed_people, validate_observation_coverage
from omop_topics.site.cdm.cohort.visit_coding import find_visit_coding_errors, store_visit_coding_errors
from omop_topics.site.cdm.cohort.visit_kinds import get_min_cell_count
from omop_topics.site.cdm.database import quote_literal, table_exists
from omop_topics.site.cdm.extraction.partitioned_tables import Partition, PartitionedTables
from omop_topics.site.cdm.extraction.plan import PERSON_TABLES
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS
from omop_topics.site.execution.inferences import is_reference_partition
from omop_topics.site.execution.row_store import Dataset, concatenate_datasets
from omop_topics.study.settings import SiteSettings, StudySettings

SELECTED_TABLES = (*COHORT_TABLES, *BOUNDS_TABLES)
SUBCOHORT_SOURCE = "subcohort_source"
"""The dataset of all sub-cohorts' entries as fetched: name, person_id, start_day and end_day."""
_SIZE_FACTOR = 0.2
"""Cleaning visits takes several times the memory of their rows."""


class _CohortPart(NamedTuple):
    datasets: dict[str, Dataset]
    step_counts: list[int]
    observed_counts: tuple[int, int]
    visit_coding_errors: dict[VisitKind, str]


def merge_datasets(parts: Sequence[Mapping[str, Dataset]]) -> dict[str, Dataset]:
    return {name: concatenate_datasets([part[name] for part in parts]) for name in parts[0]}


def load_person_tables(partition: Partition) -> None:
    for table in PERSON_TABLES:
        if table in partition.datasets:
            partition.load_table(table, DEFAULT_COLUMNS[table])


def _build_cohort_part(site: SiteSettings, study: StudySettings, partition: Partition) -> _CohortPart:
    db, step_counts = partition.db, []
    load_person_tables(partition)
    errors = find_visit_coding_errors(db, site, get_min_cell_count(site, study)) if is_reference_partition() else {}
    for kind in study.cohort.visit_kinds:
        if kind in errors:
            raise UserError(errors[kind])
    if "cohort" in partition.datasets:
        for table in filter(partition.datasets.__contains__, SELECTED_TABLES):
            db.register("copied_rows", partition.read_table(table))
            db.execute(f"CREATE TEMP TABLE {table} AS FROM copied_rows")
    else:
        step_counts = build_cohort(db, site, study)
    store_event_bounds(db, study.cohort)
    datasets = {table: partition.write_query(f"FROM {table}") for table in SELECTED_TABLES if table_exists(db, table)}
    return _CohortPart(datasets, step_counts, count_observed_people(db), errors)


def _explain_empty_part(
    site: SiteSettings, study: StudySettings, steps: list[tuple[str, int]], partition: Partition
) -> str:
    load_person_tables(partition)
    return explain_empty_cohort(partition.db, site, study, steps)


def select_cohort(
    tables: PartitionedTables, site: SiteSettings, study: StudySettings, cdm_person_count: int | None
) -> None:
    """Store SELECTED_TABLES, attrition and visit_coding_error. A cohort that `tables` already has is only bounded.

    `cdm_person_count` is the first attrition count if the source has already applied the study's sample.
    """
    db, worker_site = tables.db, site.remove_connection_settings()
    partitions = tables.partition((*PERSON_TABLES, *SELECTED_TABLES), _SIZE_FACTOR, has_reference=True)
    parts = list(partitions.map(partial(_build_cohort_part, worker_site, study), "Building the cohort"))
    steps = []
    if "cohort" not in tables:
        step_counts = np.sum([part.step_counts for part in parts], axis=0).tolist()
        steps = list_attrition_steps(study.cohort, step_counts, cdm_person_count)
        if not all(step_counts):
            (cause,) = partitions.head(1).map(partial(_explain_empty_part, worker_site, study, steps))
            raise EmptyCohortError(cause)
    if study.is_private:
        observed_count, person_count = np.sum([part.observed_counts for part in parts], axis=0).tolist()
        validate_observation_coverage(observed_count, person_count, get_min_cell_count(site, study))
    db.begin()
    store_visit_coding_errors(db, parts[0].visit_coding_errors)
    if steps:
        db.execute("CREATE OR REPLACE TABLE attrition (step INTEGER, reason VARCHAR, people BIGINT)")
        rows = [(index, *step) for index, step in enumerate(steps, 1)]
        db.executemany("INSERT INTO attrition VALUES (?, ?, ?)", rows)
    tables.commit_datasets(merge_datasets([part.datasets for part in parts]))
    db.commit()


def _select_subcohort_part(study: StudySettings, partition: Partition) -> Dataset:
    load_person_tables(partition)
    partition.load_table("cohort")
    partition.load_table(SUBCOHORT_SOURCE)
    selects = []
    for name, definition in study.cohort.subcohorts.items():
        rows = f"(FROM {SUBCOHORT_SOURCE} WHERE name = {quote_literal(name)})"
        selects.append(f"""
            SELECT {quote_literal(name)} AS name, person_id, start_day AS index_day, max(end_day) AS end_day
            FROM ({select_usable_entries(partition.db, rows, definition)}) SEMI JOIN cohort USING (person_id)
            GROUP BY person_id, start_day""")
    return partition.write_query(" UNION ALL ".join(selects))


def select_subcohort_entries(tables: PartitionedTables, study: StudySettings) -> None:
    """Replace SUBCOHORT_SOURCE by subcohort_entry(name, person_id, index_day, end_day), for the cohort's people."""
    partitions = tables.partition(("observation_period", "death", "cohort", SUBCOHORT_SOURCE))
    entries = concatenate_datasets(list(partitions.map(partial(_select_subcohort_part, study))))
    tables.commit_datasets({"subcohort_entry": entries, SUBCOHORT_SOURCE: None})
