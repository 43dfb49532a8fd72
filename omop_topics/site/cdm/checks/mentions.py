"""Findings about NOTE_NLP."""

from omop_topics.common.errors import Finding
from omop_topics.site.cdm.checks.fractions import format_approximate_fraction
from omop_topics.site.cdm.clinical.assertions import Assertion
from omop_topics.site.cdm.clinical.mentions import count_assertions, describe_flag_fix, select_notes
from omop_topics.site.cdm.clinical.note_coverage import NotesWithoutRows, select_processed_notes
from omop_topics.site.cdm.snapshot import Snapshot

_ASSERTION_LABELS = {
    Assertion.NEGATED: "negated",
    Assertion.SOMEONE_ELSE: "about someone else",
    Assertion.HYPOTHETICAL: "hypothetical",
    Assertion.UNCERTAIN: "uncertain",
}


def check_mentions(snapshot: Snapshot) -> list[Finding]:
    """Return the fraction of NOTE_NLP rows with each excluded assertion, and warn of unrecognized flags."""
    counts = count_assertions(snapshot)
    row_count = sum(counts.values())
    if row_count == 0:
        return []
    fractions = {
        assertion: format_approximate_fraction(count, row_count, snapshot.min_cell_count)
        for assertion, count in counts.items()
    }
    exclusions = ", ".join(f"{fractions[assertion]} {label}" for assertion, label in _ASSERTION_LABELS.items())
    source = "The built-in annotator" if snapshot.is_annotated else "NOTE_NLP"
    findings = [Finding("ok", f"{source}: of the mentions, {exclusions}. Those are excluded.")]
    fix = describe_flag_fix(snapshot)
    for assertion, outcome in (
        (Assertion.UNRECOGNIZED, "an unrecognized flag that could negate them, and are excluded"),
        (Assertion.PARTLY_RECOGNIZED, "an unrecognized modifier, and count as affirmed"),
    ):
        if counts[assertion]:
            message = f"NOTE_NLP: {fractions[assertion]} of the mentions have {outcome}."
            findings.append(Finding("warning", message, fix))
    return findings


def check_note_coverage(snapshot: Snapshot, notes_without_rows: NotesWithoutRows = "auto") -> list[Finding]:
    """Return the fraction of the cohort's notes that the NLP pipeline did not process."""
    note_count, processed_count = (
        snapshot.db.execute(f"SELECT count(*) FROM {notes} SEMI JOIN cohort USING (person_id)").fetchall()[0][0]
        for notes in (select_notes(snapshot), select_processed_notes(snapshot, notes_without_rows))
    )
    if processed_count == note_count:
        return []
    fraction = format_approximate_fraction(note_count - processed_count, note_count, snapshot.min_cell_count)
    if snapshot.is_annotated:
        message = f"The built-in annotator skipped {fraction} of the notes, which count as missing."
        return [Finding("warning", message, "`site annotate` gives the reasons.")]
    message = f"NOTE_NLP: {fraction} of the notes were not processed by the NLP pipeline, and count as missing."
    return [Finding("warning", message, "To use them, run the pipeline on them.")]
