"""Chart-review labels: reading them, and matching them to admissions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from omop_topics.analyses.cases.shared.settings import SiteSettings
from omop_topics.analyses.cases.site.splitting import BoolArray, Int64Array
from omop_topics.analyses.cases.site.unmatched import validate_match_rate
from omop_topics.common.errors import UserError
from omop_topics.site.cdm.checks.preflight import read_site_table
from omop_topics.site.cdm.clinical.visit_references import (
    VERIFICATION_COLUMNS,
    VISIT_ID,
    find_visit_candidates,
    merge_visit_candidates,
    parse_visit_references,
)
from omop_topics.site.cdm.extraction.source_tables import find_named_table
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.sources import open_source
from omop_topics.site.cdm.temporary_tables import store_columns
from omop_topics.tabular.header import Column
from omop_topics.tabular.user_tables import UserTable, read_user_table

LABEL = Column("label", ("is_case", "case"))
_CASE_VALUES = ("1", "y", "yes", "t", "true", "present", "positive", "pos", "case")
_NON_CASE_VALUES = ("0", "n", "no", "f", "false", "absent", "negative", "neg", "noncase", "notacase", "control")
_NO_REVIEW_HINT = "To run without chart review, remove the setting from [cases] in site.toml."


@dataclass(frozen=True)
class Labels:
    """The rows of `table` with a non-empty label. `rows` holds their indices."""

    table: UserTable
    rows: Int64Array
    visit_ids: Int64Array
    is_case: BoolArray
    references: pa.Table
    """The result of `parse_visit_references`, with the column is_case."""


@dataclass(frozen=True)
class MatchedLabels:
    """One labelled admission per person, sorted by person_id."""

    person_ids: Int64Array
    visit_ids: Int64Array
    is_case: BoolArray


NO_LABELS = MatchedLabels(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, bool))


@dataclass(frozen=True)
class LabelEvidence:
    """The labels' matches in one partition, before they are validated."""

    candidates: pa.Table
    matched: MatchedLabels
    conflicts: list[tuple[int, int]]
    """The first row with a case and the first with a non-case, of each admission that has both."""
    has_known_visit: bool
    """Whether any label has the id of a visit, eligible or not."""


def _parse_label(cell: str) -> bool:
    normalized = re.sub(r"^'|[.,]0+(e\+?0+)?$|(?<=[a-z])[\s_-]", "", cell.casefold())
    if normalized not in _CASE_VALUES + _NON_CASE_VALUES:
        raise ValueError("is neither 1 nor 0. Write 1 for a case and 0 for none, or leave it empty if unsure.")
    return normalized in _CASE_VALUES


def _read_label_table(snapshot: Snapshot, local_settings: SiteSettings) -> UserTable | None:
    if local_settings.labels:
        return read_user_table(local_settings.labels, [VISIT_ID, LABEL, *VERIFICATION_COLUMNS])
    if not local_settings.labels_table:
        return None
    # Read from the source database, because chart review continues after the snapshot is created.
    required_names = [VISIT_ID.name, LABEL.name]
    optional_names = [name for column in VERIFICATION_COLUMNS for name in (column.name, *column.aliases)]
    with open_source(snapshot.site) as source:
        source_table = find_named_table(
            source, snapshot.site, local_settings.labels_table, required_names + optional_names
        )
    available_names = source_table.columns if source_table else {}
    source_names = {name: name for name in required_names}
    for column in VERIFICATION_COLUMNS:
        if names := [name for name in (column.name, *column.aliases) if name in available_names]:
            source_names[column.name] = names[0]
    rows = read_site_table(snapshot.site, local_settings.labels_table, list(source_names.values()))
    return UserTable.from_site_table(local_settings.labels_table, rows.rename_columns(list(source_names)).to_pydict())


def read_labels(
    snapshot: Snapshot, local_settings: SiteSettings, *, requires_both_classes: bool = True
) -> Labels | None:
    """Return the site's labels, or None if no source is configured or every label is empty."""
    table = _read_label_table(snapshot, local_settings)
    if table is None:
        return None
    labels, visit_ids = table.parse_column(LABEL.name, _parse_label), table.parse_optional_ids(VISIT_ID.name)
    rows = [row for row, label in enumerate(labels) if label is not None]
    if not rows:
        return None
    for row in rows:
        if visit_ids[row] is None:
            raise table.build_row_error(row, f"a label has no {VISIT_ID.name}. Fill it in, or delete the row.")
    is_case = np.array([labels[row] for row in rows], bool)
    if requires_both_classes:
        _require_both_classes(is_case, f"Every label in {table.name}")
    references = parse_visit_references(table, rows).append_column("is_case", pa.array(is_case))
    return Labels(table, np.array(rows), references["visit_id"].to_numpy(), is_case, references)


def _require_both_classes(is_case: BoolArray, subject: str) -> None:
    if is_case.all() or not is_case.any():
        raise UserError(
            f"{subject} is of one class. Validation requires people with the condition (1) and without "
            f"it (0), and an empty label means not reviewed. Label a random sample of both. {_NO_REVIEW_HINT}"
        )


def match_labels(snapshot: Snapshot, references: pa.Table) -> LabelEvidence:
    """Return one partition's matches: one labelled eligible admission per person, at random if there are several.

    A label on any visit of an admission applies to the whole admission.
    """
    db = snapshot.db
    candidates = find_visit_candidates(snapshot, references)
    store_columns(db, "case_label", **{name: references[name] for name in ("row", "visit_id", "is_case")})
    store_columns(db, "case_label_match", row=candidates["row"], admission_id=candidates["admission_id"])
    admission_labels = """
        SELECT admission_id, min(is_case) AS is_case, min(is_case) <> max(is_case) AS has_conflict,
               min(row) FILTER (is_case) AS case_row, min(row) FILTER (NOT is_case) AS non_case_row
        FROM case_label JOIN case_label_match USING (row) WHERE admission_id >= 0 GROUP BY admission_id"""
    conflicts = db.execute(f"SELECT case_row, non_case_row FROM ({admission_labels}) WHERE has_conflict").fetchall()
    matched_columns = db.sql(f"""
        SELECT person_id, visit_id, is_case FROM ({admission_labels}) JOIN case_eligible USING (admission_id)
        QUALIFY row_number() OVER (PARTITION BY person_index ORDER BY random_key) = 1 ORDER BY person_index
    """).to_arrow_table()
    has_known_visit = bool(
        len(matched_columns) or db.execute("FROM case_label JOIN visit_occurrence USING (visit_id) LIMIT 1").fetchall()
    )
    matched = MatchedLabels(*(column.to_numpy() for column in matched_columns.columns))
    return LabelEvidence(candidates, matched, conflicts, has_known_visit)


def merge_labels(
    snapshot: Snapshot, labels: Labels, partitions: Sequence[LabelEvidence], *, requires_both_classes: bool = True
) -> MatchedLabels:
    """Return the matched labels of all `partitions`. Raise UserError if the labels do not describe the CDM's visits."""
    candidates = (evidence.candidates for evidence in partitions)
    matches = merge_visit_candidates(snapshot, labels.table, labels.references, candidates)
    if conflicts := [conflict for evidence in partitions for conflict in evidence.conflicts]:
        first_row, second_row = sorted(min(conflicts))
        message = f"line {labels.table.line_numbers[first_row]} gives the same admission the other label. Keep one."
        raise labels.table.build_row_error(second_row, message)
    person_ids, visit_ids, is_case = (
        np.concatenate([getattr(evidence.matched, name) for evidence in partitions])
        for name in ("person_ids", "visit_ids", "is_case")
    )
    # A sampled snapshot may contain few or none of the labelled people.
    if requires_both_classes and not snapshot.is_sample:
        if len(is_case) == 0:
            has_known_visit = any(evidence.has_known_visit for evidence in partitions)
            raise UserError(_explain_no_match(labels.table.name, has_known_visit))
        _require_both_classes(is_case, f"Every label in {labels.table.name} that matches an admission")
    validate_match_rate(snapshot, labels.table.name, matches, matches.admission_ids >= 0)
    order = np.argsort(person_ids)
    return MatchedLabels(person_ids[order], visit_ids[order], is_case[order])


def _explain_no_match(name: str, has_known_visit: bool) -> str:
    """Return the error message for the labels of the table `name`, which match no eligible admission."""
    if has_known_visit:
        return (
            f"No label in {name} matches an admission of the study: its visits are not inpatient, are outside "
            f"[cohort], are of children, obstetric or still open, or have no processed note. Draw a sample with "
            f"`site sample`. {_NO_REVIEW_HINT}"
        )
    return (
        f"No label in {name} matches a visit. Check that {VISIT_ID.name} holds this CDM's visit ids, not person "
        f"ids or chart numbers, and that the CDM was not reloaded with new ids. {_NO_REVIEW_HINT}"
    )
