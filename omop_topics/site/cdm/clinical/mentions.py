"""The only reader of NOTE_NLP: mentions that are affirmed and about the patient."""

import numpy as np

from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.site.cdm.clinical.assertions import (
    Assertion,
    classify_assertion,
    find_unrecognized_keys,
    is_family_section,
    parse_overrides,
)
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import store_columns, temporary_table_exists
from omop_topics.site.execution.inferences import is_reference_partition
from omop_topics.vocabulary.concept_set import ConceptSet

NOTES = """(
    SELECT note_id, min(person_id) AS person_id, min(visit_id) AS visit_id, min(day) AS day,
           min(class_concept_id) AS class_concept_id
    FROM note ANTI JOIN shared_note USING (note_id) GROUP BY note_id HAVING min(person_id) = max(person_id))"""
"""SQL for NOTE with one row per id. An id that several people have, in any partitions, is excluded."""

_FLAG_COLUMNS = "term_exists, term_modifiers, term_temporal, section_concept_id"
MAX_UNRECOGNIZED_FRACTION = 0.01


def get_mention_requirements(concepts: tuple[ConceptSet, ...] | None = None) -> DataRequirements:
    """Return the data that `select_mentions` reads: the mentions of `concepts`, or all mentions if it is None."""
    return DataRequirements(tables=(TableRequirement("note"), TableRequirement("note_nlp", concepts=concepts)))


def _has_distinct_note_ids(snapshot: Snapshot) -> bool:
    """Return whether each row of NOTE has its own id. Sorting takes a tenth of the time of GROUP BY."""
    note_ids = snapshot.get_columns("note", ["note_id"])[0]
    if note_ids.null_count or snapshot.db.execute("FROM shared_note LIMIT 1").fetchall():
        return False
    sorted_ids = np.sort(note_ids.to_numpy())
    return bool(np.all(sorted_ids[1:] != sorted_ids[:-1]))


def select_notes(snapshot: Snapshot) -> str:
    """Return SQL for the rows of NOTES, without its GROUP BY where that would change nothing."""
    if _has_distinct_note_ids(snapshot):
        return "(SELECT note_id, person_id, visit_id, day, class_concept_id FROM note WHERE person_id NOT NULL)"
    return NOTES


def select_affirmed_rows(snapshot: Snapshot) -> str:
    """Return SQL for (note_id, concept_id, source_concept_id) of each affirmed mention.

    NOTE_NLP has one row per offset in a note, so equal rows in the result are not duplicates.
    """
    validate_note_independence(snapshot)
    counts = count_assertions(snapshot)
    unrecognized_count = counts[Assertion.UNRECOGNIZED]
    max_count = max(MAX_UNRECOGNIZED_FRACTION * sum(counts.values()), snapshot.min_cell_count)
    if is_reference_partition() and unrecognized_count >= max_count:
        raise AnalysisSkippedError(
            f"At least {MAX_UNRECOGNIZED_FRACTION:.0%} of the mentions in NOTE_NLP have an unrecognized flag that "
            f"could negate them. {describe_flag_fix(snapshot)}"
        )
    return f"""
        SELECT note_id, concept_id, source_concept_id FROM note_nlp
        WHERE hash({_FLAG_COLUMNS}) IN (
            SELECT key FROM mention_flags WHERE assertion <= {Assertion.PARTLY_RECOGNIZED:d})"""


def validate_note_independence(snapshot: Snapshot) -> None:
    """Under differential privacy, raise UserError if one person could determine which mentions another has."""
    if not snapshot.study.is_private:
        return
    if (
        not _has_distinct_note_ids(snapshot)
        and snapshot.db.execute(
            """SELECT note_id FROM note GROUP BY note_id HAVING min(person_id) < max(person_id) AND note_id NOT NULL
        UNION ALL SELECT note_id FROM shared_note LIMIT 1"""
        ).fetchall()
    ):
        raise UserError(
            "Several people have the same note_id in NOTE, so its NOTE_NLP rows belong to no single person. "
            "Make note_id unique."
        )
    # An empty NOTE_NLP selects the note text. This stop keeps one person from changing the source.
    if snapshot.lacks_note_nlp is False and not snapshot.is_sample and is_reference_partition():
        ((person_count,),) = snapshot.db.execute("""
            SELECT count(DISTINCT person_id)
            FROM note SEMI JOIN processed_note USING (note_id) SEMI JOIN cohort USING (person_id)
        """).fetchall()
        if person_count < snapshot.min_cell_count:
            raise UserError(
                f"NOTE_NLP has rows, but for fewer than {snapshot.min_cell_count} people of the cohort. To use the "
                "built-in annotator instead, add these lines at the end of site.toml:\n[annotator]\n"
                "replace_note_nlp = true"
            )


def select_mentions(snapshot: Snapshot) -> str:
    """Return SQL for the affirmed rows, with their notes' person_id, visit_id, day and class_concept_id."""
    return f"SELECT * FROM ({select_affirmed_rows(snapshot)}) JOIN {select_notes(snapshot)} USING (note_id)"


def require_mentions(snapshot: Snapshot) -> None:
    snapshot.require_table("note")
    snapshot.require_table("note_nlp")
    if not is_reference_partition():
        return
    if snapshot.is_annotated and not snapshot.db.execute(f"FROM ({select_mentions(snapshot)}) LIMIT 1").fetchall():
        raise AnalysisSkippedError(
            "The built-in annotator found no affirmed mention in this cohort's notes. `site annotate` shows the cause."
        )
    if not snapshot.db.execute("FROM note_nlp LIMIT 1").fetchall():
        raise AnalysisSkippedError(
            "NOTE_NLP is empty for this cohort. Run an NLP pipeline over NOTE and load its output there."
        )
    if not snapshot.db.execute(f"FROM ({select_mentions(snapshot)}) LIMIT 1").fetchall():
        raise AnalysisSkippedError(
            "No row of NOTE_NLP is both affirmed and linked to a note. Check its note_id against NOTE, and that "
            "term_exists is Y or N."
        )


def count_assertions(snapshot: Snapshot) -> dict[Assertion, int]:
    """Return the number of NOTE_NLP rows per assertion. The counts are exact and must not be released."""
    _create_flag_table(snapshot)
    counts = dict(snapshot.db.execute("SELECT assertion, sum(row_count) FROM mention_flags GROUP BY ALL").fetchall())
    return {assertion: counts.get(assertion, 0) for assertion in Assertion}


def describe_flag_fix(snapshot: Snapshot) -> str:
    keys = find_common_unrecognized_keys(snapshot, snapshot.min_cell_count)
    return (f"Unrecognized flags: {', '.join(keys[:10])}. " if keys else "") + (
        'Define each under [note_modifiers] in site.toml, as in "name=value" = "negated" or name = "ignore". '
        "SELECT DISTINCT term_exists, term_modifiers FROM note_nlp lists the values."
    )


def find_common_unrecognized_keys(snapshot: Snapshot, min_person_count: int) -> list[str]:
    """Return the unrecognized keys of the flag patterns that at least `min_person_count` people have."""
    _create_flag_table(snapshot)
    patterns = snapshot.db.execute(f"""
        SELECT any_value(term_exists), any_value(term_modifiers)
        FROM note_nlp JOIN mention_flags ON key = hash({_FLAG_COLUMNS}) JOIN note USING (note_id)
        WHERE assertion IN ({Assertion.PARTLY_RECOGNIZED:d}, {Assertion.UNRECOGNIZED:d})
        GROUP BY pattern_hash HAVING count(DISTINCT person_id) >= {min_person_count}
        ORDER BY count(*) DESC, pattern_hash LIMIT 100
    """).fetchall()
    overrides = parse_overrides(snapshot.site.note_modifiers)
    return sorted(
        {
            name
            for term_exists, modifiers in patterns
            for name in find_unrecognized_keys(term_exists, modifiers, overrides)
        }
    )


def _create_flag_table(snapshot: Snapshot) -> None:
    """Create the temporary table mention_flags, with the assertion of each distinct combination of flags."""
    db = snapshot.db
    if temporary_table_exists(db, "mention_flags"):
        return
    # [note_modifiers] describes the site's own pipeline.
    overrides = parse_overrides({} if snapshot.is_annotated else snapshot.site.note_modifiers)
    sections = db.sql(
        "SELECT concept_id, name FROM concept WHERE concept_id IN (SELECT section_concept_id FROM note_nlp)"
    )
    family_section_ids = [concept_id for concept_id, name in sections.fetchall() if is_family_section(name or "")]
    # Scores and offsets would make every row a distinct pattern, and they do not affect the assertion.
    number_pattern = r"\d\.\d*[1-9]\d*"
    if not any(character.isdigit() for character in "".join(snapshot.site.note_modifiers)):
        number_pattern += r"|\d\d+|[3-9]"
    db.execute(rf"""
        CREATE OR REPLACE TEMP TABLE raw_flags AS
        SELECT hash({_FLAG_COLUMNS}) AS key, count(*) AS row_count, term_exists,
               {build_in_condition("section_concept_id", family_section_ids)} AS in_family_section,
               regexp_replace(term_modifiers, '{number_pattern}', '2', 'g') AS modifiers,
               regexp_replace(term_temporal, '\d+', '2', 'g') AS temporal
        FROM note_nlp GROUP BY {_FLAG_COLUMNS}
    """)
    pattern_columns = "term_exists, modifiers, temporal"
    patterns = db.execute(
        f"SELECT hash({pattern_columns}), {pattern_columns} FROM raw_flags GROUP BY {pattern_columns}"
    )
    batches = [np.empty((0, 2), dtype=np.uint64)]
    while batch := patterns.fetchmany(50_000):
        classified = [
            (key, classify_assertion(term_exists, modifiers, time, overrides))
            for key, term_exists, modifiers, time in batch
        ]
        batches.append(np.array(classified, dtype=np.uint64))
    pattern_hash, assertions = np.concatenate(batches).T
    store_columns(db, "pattern_assertions", pattern_hash=pattern_hash, assertion=assertions)
    db.execute(f"""
        CREATE TEMP TABLE mention_flags AS
        SELECT key, row_count, pattern_hash,
               if(in_family_section, {Assertion.SOMEONE_ELSE:d}, assertion) AS assertion
        FROM raw_flags JOIN pattern_assertions ON pattern_hash = hash({pattern_columns});
        DROP TABLE raw_flags; DROP TABLE pattern_assertions
    """)
