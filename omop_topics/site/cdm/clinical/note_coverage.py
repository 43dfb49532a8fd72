"""Which notes the NLP pipeline processed: as site.toml declares, or else as inferred from the first partition's notes.

A note with no NOTE_NLP row was either skipped or processed with no finding, and the CDM does not record which.
Counting skipped notes as negative biases a result. So does excluding processed ones, which selects on the outcome.
Under differential privacy the inference never selects a note. It can only stop the run.
"""

from typing import Literal

from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.site.cdm.clinical.episodes import create_admission_tables
from omop_topics.site.cdm.clinical.mentions import select_notes, validate_note_independence
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.database import Database, query_ids, quote_literal
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import temporary_table_exists
from omop_topics.site.execution.inferences import infer_once, is_reference_partition
from omop_topics.study.settings import NoteCoverage

type NotesWithoutRows = Literal["auto", "missing", "negative"]

MIN_EXPECTED_COUNT = 10
"""A count of zero has probability exp(-10) at this Poisson mean."""
GENERAL_PIPELINE_MIN_CONCEPTS, GENERAL_PIPELINE_MIN_FRACTION = 3, 0.9
MIN_RATE_RATIO = 0.4
MIN_AMBIGUOUS_FRACTION = 0.05
_STRATA = {"is_inpatient_day": "on inpatient and other days", "visit_type": "by visit type", "note_class": "by class"}


def select_processed_notes(snapshot: Snapshot, notes_without_rows: NotesWithoutRows = "auto") -> str:
    """Return SQL for the rows of `NOTES` that were processed: all of them, in a snapshot without processed_note."""
    if not snapshot.has_table("processed_note"):
        return select_notes(snapshot)
    validate_note_independence(snapshot)
    if notes_without_rows == "auto":
        notes_without_rows = snapshot.site.note_coverage.notes_without_rows
    if notes_without_rows == "missing" or snapshot.is_annotated:
        return f"(FROM {select_notes(snapshot)} SEMI JOIN processed_note USING (note_id))"
    conditions = _build_declared_conditions(snapshot)
    if notes_without_rows == "auto" and not conditions and not snapshot.study.is_private:
        return _select_covered_notes(snapshot)
    notes = select_notes(snapshot)
    if conditions:
        is_declared = f"coalesce({' AND '.join(conditions)}, false)"
        if is_reference_partition():
            _validate_excluded_notes(snapshot, is_declared)
        notes = f"(FROM {notes} AS n WHERE {is_declared} OR note_id IN (SELECT note_id FROM processed_note))"
    if notes_without_rows == "auto" and is_reference_partition():
        _validate_included_notes(snapshot, notes)
    return notes


def _build_declared_conditions(snapshot: Snapshot) -> list[str]:
    """Return the SQL conditions of [note_coverage] on the note `n`."""
    coverage, conditions = snapshot.site.note_coverage, []
    if coverage.note_classes:
        conditions.append(build_in_condition("coalesce(n.class_concept_id, 0)", coverage.note_classes))
    if coverage.start:
        conditions.append(f"n.day >= DATE '{coverage.start}'")
    if coverage.end:
        conditions.append(f"n.day <= DATE '{coverage.end}'")
    if coverage.inpatient is not None:
        snapshot.require_table("visit_occurrence")
        create_admission_tables(snapshot)
        conditions.append(f"""{coverage.inpatient} = (EXISTS (
            FROM admission AS a WHERE a.person_id = n.person_id AND n.day BETWEEN a.start_day AND a.end_day))""")
    return conditions


def _is_common(snapshot: Snapshot, notes: str, condition: str) -> bool:
    """Return whether `condition` holds for MIN_AMBIGUOUS_FRACTION of `notes`, and for `min_cell_count` people."""
    ((is_common,),) = snapshot.db.execute(f"""
        SELECT count_if(is_match) >= {MIN_AMBIGUOUS_FRACTION} * count(*)
               AND count(DISTINCT person_id) FILTER (is_match) >= {snapshot.min_cell_count}
        FROM (SELECT person_id, {condition} AS is_match FROM {notes} AS n SEMI JOIN cohort USING (person_id))
    """).fetchall()
    return bool(is_common)


def _validate_excluded_notes(snapshot: Snapshot, is_declared: str) -> None:
    if _is_common(
        snapshot, f"(FROM {select_notes(snapshot)} SEMI JOIN processed_note USING (note_id))", f"NOT {is_declared}"
    ):
        raise UserError(
            "NOTE_NLP has rows for many notes that [note_coverage] in site.toml declares as not processed. "
            "Correct or remove its note_classes, inpatient, start or end."
        )


def _validate_included_notes(snapshot: Snapshot, notes: str) -> None:
    _infer_coverage(snapshot)
    if _is_common(snapshot, notes, "note_id NOT IN (SELECT note_id FROM covered_note WHERE note_id NOT NULL)"):
        raise UserError(
            "The NLP pipeline appears to have skipped some notes, which would count as having no finding. If it "
            'processed every note, set notes_without_rows = "negative" under [note_coverage] in site.toml. '
            f"Otherwise {_describe_coverage_fix(snapshot)}"
        )


def _describe_coverage_fix(snapshot: Snapshot) -> str:
    """Return instructions with the [note_coverage] table that describes covered_note. Dates are rounded to months."""
    summary = """
        SELECT list(DISTINCT {note_class} ORDER BY {note_class}),
               date_trunc('month', min(day))::DATE, last_day(max(day)) FROM {notes}"""
    ((all_classes, first_day, last_day),), ((classes, start, end),) = (
        snapshot.db.execute(summary.format(note_class=note_class, notes=notes)).fetchall()
        for note_class, notes in (
            ("coalesce(class_concept_id, 0)", "note SEMI JOIN cohort USING (person_id)"),
            ("note_class", "covered_note"),
        )
    )
    ((row_fraction, inpatient_values),) = snapshot.db.execute(
        "SELECT avg(has_rows::INTEGER), list(DISTINCT is_inpatient_day) FROM covered_note"
    ).fetchall()
    instruction = "add these lines at the end of site.toml:\n[note_coverage]\n"
    missing_line = 'notes_without_rows = "missing"'
    if row_fraction >= GENERAL_PIPELINE_MIN_FRACTION:
        return instruction + missing_line
    lines = [f"note_classes = {classes}"] * (classes != all_classes)
    lines += [f"inpatient = {str(inpatient_values[0]).lower()}"] * (len(inpatient_values) == 1)
    lines += [f"start = {start}"] * (start != first_day) + [f"end = {end}"] * (end != last_day)
    if lines and snapshot.site.note_coverage == NoteCoverage():
        return instruction + "\n".join(lines)
    return (
        "declare the exact start and end there, or load a NOTE_NLP row with term_exists = 'N' for each processed "
        f"note that has none, and {instruction}{missing_line}"
    )


def require_unambiguous_coverage(snapshot: Snapshot, notes: str, setting: str) -> None:
    """Raise AnalysisSkippedError if a stratum of the SQL `notes` has NOTE_NLP rows far less often than the others.

    `setting` names the site.toml key that resolves the ambiguity.
    """
    if snapshot.is_annotated or not snapshot.has_table("processed_note"):
        return
    if snapshot.site.note_coverage.notes_without_rows != "auto" or not is_reference_partition():
        return
    _infer_coverage(snapshot)
    for column, description in _STRATA.items():
        if snapshot.db.execute(f"""
            WITH stratum AS (
                SELECT count(*) AS note_count, count_if(has_rows) AS positive_count,
                       count(DISTINCT person_id) AS person_count
                FROM covered_note SEMI JOIN ({notes}) USING (note_id) GROUP BY {column}
            ), compared AS (
                SELECT *, sum(note_count) OVER () AS total_count,
                       sum(positive_count) OVER () - positive_count AS other_positive_count,
                       other_positive_count / nullif(total_count - note_count, 0) AS other_rate
                FROM stratum)
            FROM compared
            WHERE positive_count < {MIN_RATE_RATIO} * other_rate * note_count
              AND note_count - positive_count >= {MIN_AMBIGUOUS_FRACTION} * total_count
              AND least(person_count, other_rate * note_count / 3, other_positive_count / 3) >= {MIN_EXPECTED_COUNT}
        """).fetchall():
            raise AnalysisSkippedError(
                f"The fraction of notes that have a NOTE_NLP row differs widely {description}. Either the NLP pipeline "
                "skipped some notes or it writes no row for a note with no finding, and the results would differ. In "
                f'site.toml, set {setting} = "missing" if it skipped them, or "negative" if it processed every note.'
            )


def _select_covered_notes(snapshot: Snapshot) -> str:
    gaps = infer_once("note coverage", lambda: _infer_coverage(snapshot))
    if not gaps:
        return select_notes(snapshot)
    if not temporary_table_exists(snapshot.db, "covered_note"):
        _create_note_table(snapshot)
        for gap in gaps:
            _delete_gap(snapshot.db, gap)
    return f"(FROM {select_notes(snapshot)} SEMI JOIN covered_note USING (note_id))"


def _infer_coverage(snapshot: Snapshot) -> list[str]:
    """Create the temporary table covered_note of the notes that have rows or were probably processed.

    Return the gaps: SQL conditions on a note with no row, each of which means that it was skipped.
    """
    db = snapshot.db
    if not temporary_table_exists(db, "coverage_gap"):
        _create_note_table(snapshot)
        # A general-purpose pipeline finds several concepts in nearly every note that it processes.
        general_classes = query_ids(
            db,
            f"""
            SELECT note_class FROM covered_note WHERE has_rows GROUP BY note_class
            HAVING count(*) >= {MIN_EXPECTED_COUNT}
               AND avg((concept_count >= {GENERAL_PIPELINE_MIN_CONCEPTS})::INTEGER) >= {GENERAL_PIPELINE_MIN_FRACTION}
        """,
        )
        gaps = [_delete_gap(db, build_in_condition("note_class", general_classes))] if general_classes else []
        _count_daily_notes(db)
        for stratum in ("0", *_STRATA, "concat(note_class, is_inpatient_day)"):
            if stratum_gaps := _find_gaps(db, stratum):
                gaps += [_delete_gap(db, gap) for gap in stratum_gaps]
                _count_daily_notes(db)
        db.execute("CREATE TEMP TABLE coverage_gap AS SELECT ?::VARCHAR[] AS conditions", [gaps])
    return list(db.execute("FROM coverage_gap").fetchall()[0][0])


def _delete_gap(db: Database, gap: str) -> str:
    db.execute(f"DELETE FROM covered_note WHERE NOT has_rows AND {gap}")
    return gap


def _create_note_table(snapshot: Snapshot) -> None:
    snapshot.require_table("visit_occurrence")
    create_admission_tables(snapshot)
    snapshot.db.execute(f"""
        CREATE TEMP TABLE covered_note AS
        SELECT note_id, n.person_id, coalesce(day, DATE '9999-12-31') AS day, concept_count,
               p.note_id NOT NULL AS has_rows, coalesce(class_concept_id, 0) AS note_class,
               coalesce(day <= a.end_day, false) AS is_inpatient_day, coalesce(visit_type, 0) AS visit_type
        FROM (FROM {select_notes(snapshot)} SEMI JOIN cohort USING (person_id)) AS n
        LEFT JOIN (SELECT note_id, max(concept_count::BIGINT) AS concept_count FROM processed_note GROUP BY ALL) AS p
            USING (note_id)
        LEFT JOIN (SELECT visit_id, min(concept_id) AS visit_type FROM visit_occurrence GROUP BY ALL) USING (visit_id)
        ASOF LEFT JOIN admission AS a ON a.person_id = n.person_id AND n.day >= a.start_day
    """)


def _count_daily_notes(db: Database) -> None:
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE daily_note AS
        SELECT day, {", ".join(_STRATA)}, count(*) AS note_count, count_if(has_rows)::BIGINT AS positive_count
        FROM covered_note GROUP BY ALL
    """)


def _find_gaps(db: Database, stratum: str) -> list[str]:
    """Return each run of days on which no note of a stratum has a row, if it is too large to be a sampling zero.

    A stratum with no row at all is one run, and is compared with all notes. One person's notes are correlated, so
    the expected count is the smallest of the estimates by note and by person.
    """
    # The estimate by note needs only the daily counts, and it usually leaves no gap whose people must be counted.
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE candidate_gap AS
        WITH daily AS (
            SELECT *, count_if(positive_count > 0) OVER (PARTITION BY stratum ORDER BY day) AS gap_index
            FROM (SELECT ({stratum})::VARCHAR AS stratum, day, sum(note_count)::BIGINT AS note_count,
                         sum(positive_count)::BIGINT AS positive_count FROM daily_note GROUP BY 1, 2)
        ), gap AS (
            SELECT stratum, gap_index, sum(note_count) AS gap_note_count,
                   if(stratum IN (SELECT stratum FROM daily WHERE positive_count > 0), stratum, NULL)
                       AS reference_stratum
            FROM daily WHERE positive_count = 0 GROUP BY stratum, gap_index
        ), reference AS (
            SELECT stratum, sum(note_count) AS total_count, sum(positive_count) AS total_positive_count
            FROM daily GROUP BY ROLLUP (stratum) HAVING total_positive_count > 0
        ), bound AS (SELECT stratum, gap_index, day FROM daily WHERE positive_count > 0)
        SELECT gap.stratum, reference_stratum, coalesce(earlier.day, DATE '-infinity') AS earlier_day,
               coalesce(later.day, DATE 'infinity') AS later_day
        FROM gap JOIN reference ON reference.stratum IS NOT DISTINCT FROM reference_stratum
        LEFT JOIN bound AS earlier ON earlier.stratum = gap.stratum AND earlier.gap_index = gap.gap_index
        LEFT JOIN bound AS later ON later.stratum = gap.stratum AND later.gap_index = gap.gap_index + 1
        WHERE total_positive_count * ln(total_count / greatest(total_count - gap_note_count, 1)) >= {MIN_EXPECTED_COUNT}
    """)
    if not db.execute("FROM candidate_gap LIMIT 1").fetchall():
        return []
    rows = db.execute(f"""
        WITH gap AS (
            SELECT candidate_gap.*, count(DISTINCT person_id) AS gap_person_count
            FROM (SELECT person_id, day, ({stratum})::VARCHAR AS stratum FROM covered_note WHERE NOT has_rows) AS n
            JOIN candidate_gap ON n.stratum = candidate_gap.stratum AND day > earlier_day AND day < later_day
            GROUP BY ALL HAVING gap_person_count >= {MIN_EXPECTED_COUNT}
        ), reference AS (
            SELECT stratum, count(DISTINCT person_id) AS person_count,
                   count(DISTINCT person_id) FILTER (has_rows) AS positive_person_count
            FROM (SELECT person_id, ({stratum})::VARCHAR AS stratum, has_rows
                  FROM (SELECT DISTINCT person_id, has_rows, {", ".join(_STRATA)} FROM covered_note))
            GROUP BY ROLLUP (stratum))
        SELECT gap.stratum, earlier_day::VARCHAR, later_day::VARCHAR
        FROM reference JOIN gap ON reference.stratum IS NOT DISTINCT FROM reference_stratum
        WHERE gap_person_count * positive_person_count / person_count >= {MIN_EXPECTED_COUNT}
    """).fetchall()
    return [
        f"({stratum})::VARCHAR = {quote_literal(value)} AND day > DATE '{earlier_day}' AND day < DATE '{later_day}'"
        for value, earlier_day, later_day in rows
    ]
