"""The site's list of surgical visits, which overrides the providers' specialties."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from omop_topics.analyses.cases.site.unmatched import validate_match_rate
from omop_topics.common.errors import UserError
from omop_topics.site.cdm.clinical.visit_references import (
    VERIFICATION_COLUMNS,
    VISIT_ID,
    merge_visit_candidates,
    parse_visit_references,
)
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.tabular.user_tables import UserTable, read_user_table

SURGICAL_COLUMNS = (VISIT_ID, *VERIFICATION_COLUMNS)


@dataclass(frozen=True)
class SurgicalList:
    table: UserTable
    references: pa.Table


def read_surgical_list(path: Path) -> SurgicalList:
    table = read_user_table(path, SURGICAL_COLUMNS)
    return SurgicalList(table, parse_visit_references(table, range(len(table.parse_ids(VISIT_ID.name)))))


def validate_surgical_list(snapshot: Snapshot, surgical_list: SurgicalList, candidates: Iterable[pa.Table]) -> None:
    """Raise UserError if the list does not describe the CDM's visits. `candidates` are those of every partition."""
    table = surgical_list.table
    matches = merge_visit_candidates(snapshot, table, surgical_list.references, candidates)
    if not snapshot.is_sample and not (matches.admission_ids >= 0).any():
        raise UserError(
            f"No row of {table.name} matches an admission. Check that {VISIT_ID.name} holds this CDM's visit ids, "
            "or remove surgical_visits from [cases] in site.toml."
        )
    # The list covers a whole hospital, so it may include outpatient surgery and people outside the cohort.
    validate_match_rate(snapshot, table.name, matches, matches.has_visit, allows_unknown_people=True)
