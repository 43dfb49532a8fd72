"""Selecting one admission per adult, with its strata and the result of the ICD rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from omop_topics.analyses.cases.shared.settings import Settings, SiteSettings
from omop_topics.analyses.cases.shared.tables import AGE_STRATA, ALL
from omop_topics.analyses.cases.site.eligibility import select_coded_admissions
from omop_topics.analyses.cases.site.labels import MatchedLabels
from omop_topics.analyses.cases.site.splitting import BoolArray, Int64Array
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import store_columns


@dataclass(frozen=True)
class Admissions:
    """One row per person, sorted by person_id."""

    table: pa.Table
    """Columns: person_id, visit_id, start_day, end_day and age."""
    strata: dict[str, BoolArray]
    is_coded: BoolArray
    """The ICD rule's predictions."""
    has_codes: bool
    """Whether the ICD rule matches a diagnosis of any admission, selected or not."""

    def __len__(self) -> int:
        return len(self.table)

    def get_integer_column(self, column: str) -> Int64Array:
        return np.asarray(self.table[column].to_numpy(), np.int64)

    def select_rows(self, rows: Int64Array) -> Admissions:
        strata = {name: mask[rows] for name, mask in self.strata.items()}
        return Admissions(self.table.take(rows), strata, self.is_coded[rows], self.has_codes)


def merge_admissions(partitions: Sequence[Admissions]) -> tuple[Admissions, Int64Array]:
    """Return the site's admissions, without the strata that its data lacks, and their indices in the concatenation."""
    table = pa.concat_tables(admissions.table for admissions in partitions)
    strata = {
        name: np.concatenate([admissions.strata[name] for admissions in partitions]) for name in partitions[0].strata
    }
    # If most specialties are missing, the non-surgical stratum would mean "not recorded".
    if 2 * np.count_nonzero(strata["surgical"] | strata["non_surgical"]) <= len(table):
        del strata["surgical"], strata["non_surgical"]
    is_coded = np.concatenate([admissions.is_coded for admissions in partitions])
    has_codes = any(admissions.has_codes for admissions in partitions)
    order = np.argsort(table["person_id"].to_numpy(), kind="stable")
    return Admissions(table, strata, is_coded, has_codes).select_rows(order), order


def _build_surgical_condition(snapshot: Snapshot, local_settings: SiteSettings, candidates: pa.Table | None) -> str:
    """Return a SQL condition on the admission `a`, which is NULL if its provider has no specialty."""
    if candidates is not None:
        store_columns(snapshot.db, "case_surgical", admission_id=candidates["admission_id"])
        return "admission_id IN (FROM case_surgical)"
    is_surgeon = build_in_condition("specialty_concept_id", local_settings.surgical_specialties)
    return f"""(SELECT bool_or({is_surgeon}) FROM provider AS p
                WHERE p.provider_id = a.provider_id AND specialty_concept_id <> 0)"""


def read_admissions(
    snapshot: Snapshot,
    settings: Settings,
    local_settings: SiteSettings,
    labels: MatchedLabels,
    surgical_candidates: pa.Table | None = None,
) -> Admissions:
    """Return one of each person's rows of case_eligible: the one in `labels` if any, otherwise a random one.

    They are also stored in the temporary table case_admission, with the row index as `row`.
    """
    db = snapshot.db
    store_columns(db, "case_labelled_visit", person_id=labels.person_ids, labelled_visit=labels.visit_ids)
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE case_admission AS
        SELECT (row_number() OVER (ORDER BY person_index) - 1)::INTEGER AS row, * FROM (
            FROM case_eligible LEFT JOIN case_labelled_visit USING (person_id) QUALIFY row_number() OVER (
                PARTITION BY person_index ORDER BY labelled_visit IS DISTINCT FROM visit_id, random_key) = 1);

        CREATE OR REPLACE TEMP TABLE case_coded AS {select_coded_admissions(snapshot, settings.codes)}
    """)
    table = db.sql(f"""
        SELECT a.person_id, visit_id, start_day, end_day, a.age,
               coalesce(sex = 'female', false) AS female, coalesce(sex = 'male', false) AS male,
               {_build_surgical_condition(snapshot, local_settings, surgical_candidates)} AS surgical,
               admission_id IN (FROM case_coded) AS coded
        FROM case_admission AS a JOIN cohort USING (person_index) ORDER BY row
    """).to_arrow_table()
    age = table["age"].to_numpy()
    strata = {ALL: np.ones(len(table), bool), "female": table["female"].to_numpy(), "male": table["male"].to_numpy()}
    # An admission with no specialty is in neither stratum.
    strata["surgical"] = table["surgical"].fill_null(False).to_numpy()
    strata["non_surgical"] = ~table["surgical"].fill_null(True).to_numpy()
    strata |= {name: (age >= low) & (age <= high) for name, (low, high) in AGE_STRATA.items()}
    has_codes = bool(db.execute("FROM case_coded LIMIT 1").fetchall())
    columns = table.drop_columns(["female", "male", "surgical", "coded"])
    return Admissions(columns, strata, table["coded"].to_numpy(), has_codes)
