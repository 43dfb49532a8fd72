"""The cells of each prevalence dimension that a person is in, from their own rows alone."""

import numpy as np
from scipy import sparse

from omop_topics.analyses.topics.shared.prevalence_strata import (
    AGE_SEX_SHAPE,
    Dimension,
    build_stratifications,
    list_years,
)
from omop_topics.exchange.common_tables import AGE_GROUPS, SEXES
from omop_topics.site.cdm.database import table_exists
from omop_topics.site.cdm.snapshot import Snapshot

type Cells = dict[Dimension, sparse.csr_array]
"""For each dimension, a 0/1 matrix of shape (people, cells)."""


def read_cells(snapshot: Snapshot) -> Cells:
    """Return the cells of the study's dimensions, with rows by person_index."""
    return {
        dimension: _read_dimension(snapshot, dimension) for dimension in build_stratifications(snapshot.study.cohort)
    }


def _read_dimension(snapshot: Snapshot, dimension: Dimension) -> sparse.csr_array:
    cohort = snapshot.study.cohort
    parameters: list[object]
    if dimension == "age_sex":
        # The age is that of the report's Table 1, so that the two tables agree.
        query = """
            SELECT person_index, coalesce(list_position($1, sex) - 1, len($1)) * (len($2) + 1)
                + if(entry_age IS NULL, len($2), len([edge FOR edge IN $2 IF edge <= entry_age]) - 1) AS cell
            FROM (SELECT person_index, sex, coalesce(age, first_visit_age) AS entry_age FROM cohort
                  LEFT JOIN (SELECT person_index, min(age) AS first_visit_age FROM visit GROUP BY ALL)
                  USING (person_index))"""
        parameters, cell_count = [list(SEXES), list(AGE_GROUPS.values())], AGE_SEX_SHAPE[0] * AGE_SEX_SHAPE[1]
    elif dimension == "year":
        # A format 1 snapshot, which a later study can reuse, has no index_entry.
        has_entries = cohort.has_index_dates and table_exists(snapshot.db, "index_entry")
        table, day = ("index_entry", "index_day") if has_entries else ("cohort_visit", "start_day")
        query = f"""SELECT person_index, year(min({day})) - $1 AS cell FROM {table}
            GROUP BY person_index HAVING cell >= 0 AND cell < $2"""
        years = list_years(cohort)
        parameters, cell_count = [years.start, len(years)], len(years)
    else:
        query = "SELECT DISTINCT person_index, list_position($1, name) - 1 AS cell FROM subcohort_entry"
        parameters, cell_count = [sorted(cohort.subcohorts)], len(cohort.subcohorts)
    rows, cells = snapshot.db.execute(query, parameters).fetchnumpy().values()
    return sparse.csr_array((np.ones(len(rows)), (rows, cells)), (snapshot.cohort_size, cell_count))


def compute_cell_vectors(cells: sparse.csr_array, memberships: sparse.csr_array) -> sparse.csr_array:
    """Return each person's segment for PrevalenceParameters. Both arguments have one row per person."""
    person_count, cell_count = cells.shape
    values = sparse.hstack([sparse.csr_array(np.ones((person_count, 1))), memberships], format="csr")
    rows, cell_indices = cells.nonzero()
    entries, width = values[rows].tocoo(), values.shape[1]
    coordinates = rows[entries.row], cell_indices[entries.row] * width + entries.col
    return sparse.csr_array((entries.data, coordinates), (person_count, cell_count * width))
