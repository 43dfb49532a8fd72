"""The conventions by which a site's source values are read: declared in site.toml, or inferred from its rows.

Under differential privacy the inferred conventions never change a term. They can only stop the run.
"""

import json
from collections import Counter
from collections.abc import Collection

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.terms.record_key_index import RECORD_KEY_COLUMNS, RecordKeyIndex
from omop_topics.site.cdm.terms.term_reader import RecordKey
from omop_topics.site.cdm.terms.term_rule import TermRule
from omop_topics.site.execution.inferences import infer_once
from omop_topics.vocabulary.icd import get_icd_revision
from omop_topics.vocabulary.source_codes import AmbiguousCodeError, CodeConventions, CodeReader

_MAX_EDITION_COUNT_RATIO = 2
"""A declared edition is contradicted if another lists over this many times as many of the site's codes."""


def apply_code_conventions(
    snapshot: Snapshot, rule: TermRule, code_reader: CodeReader, key_index: RecordKeyIndex
) -> None:
    """Add the inferred conventions to `code_reader` or, under differential privacy, validate the declared ones."""
    declared = code_reader.conventions
    inferred = infer_once(
        ("code conventions", rule),
        lambda: code_reader.infer_code_conventions(
            {(key.source_concept_id, key.source_value) for key in key_index.keys}
        ),
    )
    if not snapshot.study.is_private:
        code_reader.conventions = inferred
        return

    def changes_terms(conventions: CodeConventions) -> bool:
        other_reader = code_reader.copy_with_conventions(conventions)
        key_ids = [
            key_id
            for key_id, key in enumerate(key_index.keys)
            if _read_codes(rule, code_reader, key) != _read_codes(rule, other_reader, key)
        ]
        return _has_min_person_count(snapshot, key_index, key_ids)

    if inferred.has_serial_numbers != declared.has_serial_numbers and changes_terms(
        declared._replace(has_serial_numbers=True)
    ):
        raise _build_setting_error(
            f"Most all-digit source values of {rule.table.upper()} are not known codes, so they are probably local "
            "serial numbers, and some would be misread as codes.",
            "serial_number_tables",
            [*snapshot.site.serial_number_tables, rule.table],
        )
    if rule.level == "source":
        editions = _propose_editions(code_reader, Counter(inferred.vocabulary_counts))
        if editions != declared.editions and changes_terms(declared._replace(editions=editions)):
            raise _build_setting_error(
                f"The ICD codes in the source values of {rule.table.upper()} fit another national edition better than "
                "the one that icd_editions selects.",
                "icd_editions",
                editions,
            )


def validate_declared_revision(snapshot: Snapshot, key_index: RecordKeyIndex, revisions: list[frozenset[int]]) -> None:
    """Raise UserError if `icd_revision` is contradicted. `revisions` has the candidate revisions of each key."""
    revision = snapshot.site.icd_revision
    key_ids = [key_id for key_id, candidates in enumerate(revisions) if candidates and revision not in candidates]
    if _has_min_person_count(snapshot, key_index, key_ids):
        raise UserError(
            f"site.toml has icd_revision = {revision}, but CONDITION_OCCURRENCE has diagnoses of the other revision. "
            "Correct that line, or remove it if the site has both."
        )


def validate_undeclared_revision(
    snapshot: Snapshot, rule: TermRule, code_reader: CodeReader, key_index: RecordKeyIndex, site_revision: int
) -> None:
    """Raise UserError if `site_revision` would resolve codes that people's own diagnoses do not."""
    key_ids = [
        key_id
        for key_id, key in enumerate(key_index.keys)
        if key.detail != site_revision
        and _read_codes(rule, code_reader, key) != _read_codes(rule, code_reader, key._replace(detail=site_revision))
    ]
    if _has_min_person_count(snapshot, key_index, key_ids):
        raise _build_setting_error(
            "CONDITION_OCCURRENCE has V or E codes that are valid in both ICD-9 and ICD-10, and its other diagnoses "
            f"are all ICD-{site_revision}.",
            "icd_revision",
            site_revision,
        )


def _propose_editions(code_reader: CodeReader, vocabulary_counts: Counter[str]) -> tuple[str, ...]:
    """Return the declared editions, with those replaced or added that `vocabulary_counts` contradicts."""
    editions = code_reader.conventions.editions
    inferred_reader = code_reader.copy_with_conventions(CodeConventions(vocabulary_counts=vocabulary_counts))
    for revision in (9, 10):
        other_editions = tuple(edition for edition in editions if get_icd_revision(edition) != revision)
        max_ratio = 1 if other_editions == editions else _MAX_EDITION_COUNT_RATIO
        inferred_edition = inferred_reader.select_edition(revision)
        if vocabulary_counts[inferred_edition] > max_ratio * vocabulary_counts[code_reader.select_edition(revision)]:
            editions = (*other_editions, inferred_edition)
    return editions


def _read_codes(rule: TermRule, code_reader: CodeReader, key: RecordKey) -> list[tuple[str, str]]:
    """Return the (vocabulary, code) pairs in the source value of `key` that can affect a term of `rule`."""
    try:
        codes = code_reader.parse_source_value(key.source_concept_id, key.source_value, key.detail)
    except AmbiguousCodeError:
        return []
    return [(code.vocabulary, code.code) for code in codes if code.is_releasable or rule.level != "source"]


def _has_min_person_count(snapshot: Snapshot, key_index: RecordKeyIndex, key_ids: Collection[int]) -> bool:
    """Return whether at least `min_cell_count` people of the cohort have a row with one of `key_ids`."""
    if not key_ids:
        return False
    ((person_count,),) = snapshot.db.execute(f"""
        SELECT count(DISTINCT person_id) FROM {key_index.rows_sql} SEMI JOIN cohort USING (person_id)
        SEMI JOIN (FROM {key_index.key_table} WHERE {build_in_condition("key_id", key_ids)})
            USING ({RECORD_KEY_COLUMNS})
    """).fetchall()
    return bool(person_count >= snapshot.min_cell_count)


def _build_setting_error(cause: str, setting: str, value: object) -> UserError:
    return UserError(
        f"{cause} If that is correct, put this line at the top of site.toml:\n{setting} = {json.dumps(value)}"
    )
