"""Matching the rows of a user's table to visits. An ETL may renumber visits, so the id alone is not trusted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import store_columns
from omop_topics.tabular.header import Column
from omop_topics.tabular.user_tables import UserTable

VISIT_ID = Column("visit_occurrence_id", ("visit_id",))
PERSON_ID = Column("person_id", required=False)
DATE_COLUMNS = (
    Column("admission_date", ("admit_date", "visit_start_date", "visit_start_datetime"), required=False),
    Column("discharge_date", ("visit_end_date", "visit_end_datetime"), required=False),
)
VERIFICATION_COLUMNS = (PERSON_ID, *DATE_COLUMNS)
# A chart may date an admission from the arrival at the emergency department.
DATE_TOLERANCE = timedelta(days=1)

_RENUMBERED_FIX = (
    "If the CDM was reloaded with new ids, replace each visit_occurrence_id by that of the same person and dates. "
    "Otherwise correct the row."
)


@dataclass(frozen=True)
class VisitMatches:
    """Each array is aligned with the requested rows."""

    admission_ids: NDArray[np.int64]
    """-1 where the visit is not part of an admission. An id is unique only within its person's partition."""
    person_ids: NDArray[np.int64]
    """The person of the visit, where `has_visit`."""
    has_visit: NDArray[np.bool_]
    has_person_id: NDArray[np.bool_]
    is_outside_cohort: NDArray[np.bool_]
    """The row's person_id is filled in, and is not in the cohort."""


def parse_visit_references(table: UserTable, row_indices: Sequence[int]) -> pa.Table:
    """Return the columns row, visit_id and person_id for the ascending `row_indices` of `table`."""
    visit_ids, person_ids = table.parse_optional_ids(VISIT_ID.name), table.parse_optional_ids(PERSON_ID.name)
    return pa.table(
        {
            "row": np.array(row_indices, np.int64),
            "visit_id": pa.array([visit_ids[row] for row in row_indices], pa.int64()),
            "person_id": pa.array([person_ids[row] for row in row_indices], pa.int64()),
        }
    )


def find_visit_candidates(snapshot: Snapshot, references: pa.Table) -> pa.Table:
    """Return one partition's evidence on `references`. Call `create_admission_tables` first.

    There is a row for each visit that has a reference's visit id, and for each reference whose person is in the
    partition. `admission_id` is -1 unless the visit is part of an admission and the reference can be its person's.
    """
    store_columns(snapshot.db, "visit_reference", **{name: references[name] for name in references.column_names})
    return snapshot.db.sql("""
        SELECT row, v.person_id, coalesce(r.person_id <> v.person_id, false) AS has_other_person,
               if(has_other_person, -1, coalesce(admission_id, -1))::BIGINT AS admission_id,
               a.start_day, if(a.is_open, NULL, a.end_day) AS end_day, c.person_id NOT NULL AS is_in_cohort
        FROM visit_reference AS r LEFT JOIN visit AS v USING (visit_id)
        LEFT JOIN admission_visit AS member ON member.visit_id = v.visit_id AND member.person_id = v.person_id
        LEFT JOIN admission AS a USING (admission_id)
        LEFT JOIN cohort AS c ON c.person_id = r.person_id
        WHERE v.person_id NOT NULL OR is_in_cohort
    """).to_arrow_table()


def merge_visit_candidates(
    snapshot: Snapshot, table: UserTable, references: pa.Table, candidates: Iterable[pa.Table]
) -> VisitMatches:
    """Return the matches of `references`, given every partition's `candidates`. It reads no table of `snapshot`.

    Raises UserError if a row's person_id or dates, where present, contradict those of its visit.
    """
    for name, rows in (("visit_reference", references), ("visit_candidate", pa.concat_tables(candidates))):
        store_columns(snapshot.db, name, **{column: rows[column] for column in rows.column_names})
    # Where two people share a visit id, the row's person_id selects one of them.
    matches = snapshot.db.sql("""
        SELECT row, coalesce(admission_id, -1) AS admission_id, coalesce(c.person_id, 0) AS person_id,
               c.person_id NOT NULL AS has_visit, r.person_id NOT NULL AS has_person_id,
               has_person_id AND count(*) FILTER (is_in_cohort) OVER same_row = 0 AS is_outside_cohort,
               coalesce(c.has_other_person, false) AS has_other_person,
               NOT has_person_id AND count(c.person_id) OVER same_row > 1 AS is_ambiguous, start_day, end_day
        FROM visit_reference AS r LEFT JOIN visit_candidate AS c USING (row) WINDOW same_row AS (PARTITION BY row)
        QUALIFY row_number() OVER (PARTITION BY row ORDER BY c.person_id IS NULL, c.has_other_person) = 1 ORDER BY row
    """).to_arrow_table()
    violations = {
        "has_other_person": f"in the CDM, this visit belongs to another person_id. {_RENUMBERED_FIX}",
        "is_ambiguous": "in the CDM, several people have this visit_occurrence_id. Add a person_id column.",
    }
    for column, message in violations.items():
        if violating_rows := matches["row"].filter(matches[column]).to_pylist():
            raise table.build_row_error(violating_rows[0], message)
    for date_column in DATE_COLUMNS:
        if date_column.name in table.columns:
            _validate_dates(table, date_column.name, matches)
    columns = ("admission_id", "person_id", "has_visit", "has_person_id", "is_outside_cohort")
    return VisitMatches(*(np.array(matches[column]) for column in columns))


def _validate_dates(table: UserTable, column: str, matches: pa.Table) -> None:
    candidates = table.parse_candidate_dates(column)
    admissions = (matches[name].to_pylist() for name in ("row", "start_day", "end_day"))
    for row, start_day, end_day in zip(*admissions, strict=True):
        days = candidates[row]
        if start_day and days and all(max(start_day - day, day - (end_day or day)) > DATE_TOLERANCE for day in days):
            raise table.build_row_error(
                row, f"{column} is outside this visit's admission in the CDM. {_RENUMBERED_FIX}"
            )
