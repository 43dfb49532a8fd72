"""The distinct record keys of a domain's rows: the four columns that determine a row's terms."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from omop_topics.site.cdm.clinical.abnormal_results import select_abnormal_results
from omop_topics.site.cdm.clinical.mentions import select_mentions
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.dates import build_consistent_time_expression
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import generate_table_name, store_columns
from omop_topics.site.cdm.terms.code_conventions import (
    apply_code_conventions,
    validate_declared_revision,
    validate_undeclared_revision,
)
from omop_topics.site.cdm.terms.record_key_index import RECORD_KEY_COLUMNS, RecordKeyIndex, create_key_index
from omop_topics.site.cdm.terms.term_rule import TermRule
from omop_topics.site.execution.inferences import infer_once, is_reference_partition
from omop_topics.vocabulary.numeric_codes import NUMERIC_CODE, build_lost_zeros_error, select_numeric_codes
from omop_topics.vocabulary.source_codes import CodeReader

_MAX_SOURCE_VALUE_LENGTH = 60


def index_record_keys(
    snapshot: Snapshot, rule: TermRule, code_reader: CodeReader, reference_person_indices: NDArray[np.integer] | None
) -> RecordKeyIndex:
    """Return the distinct keys of the rows of `rule.table`, and set the site's conventions in `code_reader`."""
    key_index = create_key_index(snapshot, _select_keyed_rows(snapshot, rule, code_reader, reference_person_indices))
    if not rule.reads_codes:
        return key_index
    if is_reference_partition():
        _validate_numeric_codes(snapshot, rule, code_reader, key_index)
    apply_code_conventions(snapshot, rule, code_reader, key_index)
    if rule.domain != "conditions":
        return key_index
    revisions = [code_reader.get_candidate_revisions(key.source_concept_id, key.source_value) for key in key_index.keys]
    site_revisions = {revision for candidates in revisions if len(candidates) == 1 for revision in candidates}
    site_revisions |= infer_once(("ICD revisions", rule), site_revisions.copy)
    if all(len(candidates) < 2 for candidates in revisions):
        return key_index
    if snapshot.site.icd_revision:
        validate_declared_revision(snapshot, key_index, revisions)
        return _assign_revision(key_index, snapshot.site.icd_revision)
    if not site_revisions:
        return key_index
    if len(site_revisions) == 1 and not snapshot.study.is_private:
        return _assign_revision(key_index, min(site_revisions))
    key_index = create_key_index(snapshot, _select_with_inferred_revision(snapshot, key_index, revisions))
    if len(site_revisions) == 1:
        validate_undeclared_revision(snapshot, rule, code_reader, key_index, min(site_revisions))
    return key_index


def _assign_revision(key_index: RecordKeyIndex, revision: int) -> RecordKeyIndex:
    return replace(key_index, keys=[key._replace(detail=revision) for key in key_index.keys])


def _validate_numeric_codes(
    snapshot: Snapshot, rule: TermRule, code_reader: CodeReader, key_index: RecordKeyIndex
) -> None:
    """Raise UserError if the codes that `rule` reads lost zeros."""
    if code_reader.has_lost_zeros_in_concepts():
        raise build_lost_zeros_error("concept", "concept_code")
    if values := select_numeric_codes(key.source_value for key in key_index.keys):
        rows = snapshot.db.execute(
            f"FROM (SELECT DISTINCT source_value FROM {rule.table}) WHERE regexp_full_match(trim(source_value), ?)",
            [NUMERIC_CODE],
        ).fetchall()
        if code_reader.has_lost_zeros_in_values(values, values | select_numeric_codes(value for (value,) in rows)):
            raise build_lost_zeros_error(rule.table, f"{rule.table.partition('_')[0]}_source_value")


def _select_keyed_rows(
    snapshot: Snapshot, rule: TermRule, code_reader: CodeReader, reference_person_indices: NDArray[np.integer] | None
) -> str:
    table, record_type, detail = rule.table, "type_concept_id", "route_concept_id" if rule.routes else "0"
    if rule.domain == "notes":
        table, record_type = f"({select_mentions(snapshot)})", "class_concept_id"
    elif rule.domain == "measurements":
        table, detail = (
            f"({select_abnormal_results(snapshot, generate_table_name('limits'), reference_person_indices)})",
            "direction",
        )
    has_event_columns = rule.domain != "notes"
    source = "coalesce(source_concept_id, 0)" if rule.reads_source_concepts else "0"
    time = build_consistent_time_expression("time", "day") if rule.times and has_event_columns else "NULL::TIMESTAMP"
    value, value_key = "NULL::VARCHAR", "0"
    if rule.reads_codes and has_event_columns:
        source_concepts = snapshot.db.execute(f"SELECT DISTINCT {source} FROM {rule.table}").fetchall()
        # If every source concept determines its code, as in a fully mapped CDM, no source value is read.
        if unresolved_ids := [
            concept_id for (concept_id,) in source_concepts if code_reader.requires_source_value(concept_id)
        ]:
            is_read = (
                f"{build_in_condition(source, unresolved_ids)} AND strlen(source_value) <= {_MAX_SOURCE_VALUE_LENGTH}"
            )
            value, value_key = f"if({is_read}, source_value, NULL)", f"if({is_read}, hash(source_value), 0)"
    rows = f"""(
        SELECT person_id, visit_id, day, {time} AS time,
               coalesce({record_type}, 0) AS type_concept_id, coalesce(concept_id, 0) AS concept_id,
               {source} AS source_concept_id, {value} AS source_value, {value_key}::UBIGINT AS value_key,
               coalesce({detail}, 0) AS detail, {"NULL::BIGINT" if has_event_columns else "note_id"} AS note_id
        FROM {table})"""
    if rule.domain not in ("notes", "measurements"):
        return rows
    # These rows are costly to derive, and are read several times.
    table_name = generate_table_name("keyed_row")
    snapshot.db.execute(f"CREATE TEMP TABLE {table_name} AS {rows}")
    return table_name


def _select_with_inferred_revision(
    snapshot: Snapshot, key_index: RecordKeyIndex, revisions: list[frozenset[int]]
) -> str:
    """Return SQL for the rows, with `detail` as the ICD revision inferred for each day that has an ambiguous code.

    The unambiguous codes of that day determine it. If there are none, the person's history does, because no site
    reverts to ICD-9. `revisions` has the candidate revisions of each key.
    """
    key_revisions, day_revisions = generate_table_name("revision"), generate_table_name("day_revision")
    # 0: ambiguous. -1: not an ICD code.
    revision_codes = [min(candidates) if len(candidates) == 1 else 0 if candidates else -1 for candidates in revisions]
    store_columns(snapshot.db, key_revisions, key_id=np.arange(len(revision_codes)), revision=np.array(revision_codes))
    snapshot.db.execute(f"""
        CREATE TEMP TABLE {day_revisions} AS
        WITH days AS (
            SELECT person_id, day, bool_or(revision = 0) AS is_ambiguous,
                   bool_or(revision = 9) AS has_9, bool_or(revision = 10) AS has_10
            FROM {key_index.rows_sql}
            JOIN (FROM {key_index.key_table} JOIN {key_revisions} USING (key_id)) USING ({RECORD_KEY_COLUMNS})
            GROUP BY person_id, day
        ), history AS (
            SELECT person_id, max(day) FILTER (has_9) AS last_9, min(day) FILTER (has_10) AS first_10
            FROM days GROUP BY person_id
        )
        SELECT person_id, day, CASE
            WHEN has_9 AND has_10 THEN 0 WHEN has_9 THEN 9 WHEN has_10 THEN 10
            WHEN day < last_9 AND day > first_10 THEN 0
            WHEN day < last_9 THEN 9 WHEN day > first_10 THEN 10 ELSE 0 END AS revision
        FROM days JOIN history USING (person_id) WHERE is_ambiguous
    """)
    return f"""(
        SELECT r.* REPLACE (coalesce(revision, 0) AS detail)
        FROM {key_index.rows_sql} AS r LEFT JOIN {day_revisions} USING (person_id, day))"""
