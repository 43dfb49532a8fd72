"""The admissions that the analysis can use: adults' completed admissions with processed notes."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from operator import add

from omop_topics.analyses.cases.shared.settings import OBSTETRIC_CODES, Settings, SiteSettings
from omop_topics.common.errors import AnalysisSkippedError
from omop_topics.site.analysis import SitePlan
from omop_topics.site.cdm.clinical.episodes import create_admission_tables, require_admissions, select_events_in_scope
from omop_topics.site.cdm.clinical.mentions import require_mentions, select_notes
from omop_topics.site.cdm.clinical.note_coverage import select_processed_notes
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.terms.term_events import build_term_events
from omop_topics.site.cdm.terms.term_rule import TermRule
from omop_topics.vocabulary.concept_set import ConceptSet

ADULT_AGE = 18
MAX_NOTELESS_COUNT, MAX_NOTELESS_FRACTION = 10, 0.05


@dataclass(frozen=True)
class EligibilityCounts:
    """Exact counts of one partition, or their sum."""

    admission_count: int = 0
    """Before any is excluded for its notes."""
    noteless_count: int = 0
    """The admissions with no note. Under differential privacy they are not counted."""
    excluded_noteless_count: int = 0
    person_count: int = 0
    excluded_person_count: int = 0
    """The people who are excluded only because none of their admissions has a processed note."""

    def __add__(self, other: EligibilityCounts) -> EligibilityCounts:
        return EligibilityCounts(*map(add, astuple(self), astuple(other), strict=True))

    @property
    def is_note_table_incomplete(self) -> bool:
        """A few admissions have no note in reality, and are false negatives. More indicate that NOTE is incomplete."""
        return self.noteless_count > max(MAX_NOTELESS_COUNT, MAX_NOTELESS_FRACTION * self.admission_count)


def _build_diagnosis_rule(codes: ConceptSet) -> TermRule:
    return TermRule("conditions", "member", include=codes)


def build_search_rule(concepts: ConceptSet) -> TermRule:
    return TermRule("notes", "member", include=concepts)


def get_requirements(plan: SitePlan[Settings, SiteSettings]) -> DataRequirements:
    providers = (TableRequirement("visit_occurrence", ("provider_id",)), TableRequirement("provider"))
    titles = TableRequirement("note", ("title",) if plan.local_settings.document_types else ())
    return (
        DataRequirements(tables=providers)
        | _build_diagnosis_rule(plan.settings.codes).requirements
        | _build_diagnosis_rule(OBSTETRIC_CODES).requirements
        | build_search_rule(plan.settings.concepts).requirements
        | DataRequirements(tables=(titles,))
    )


def select_coded_admissions(snapshot: Snapshot, codes: ConceptSet) -> str:
    """Return SQL for the IDs of the admissions with a diagnosis in `codes`."""
    diagnoses = build_term_events(snapshot, _build_diagnosis_rule(codes), scope="admissions")
    return f"SELECT admission_id FROM ({diagnoses.sql})"


def build_random_key(snapshot: Snapshot, column: str) -> str:
    # Unlike hash(), MD5 is stable if DuckDB is upgraded between rounds.
    return f"md5_number('{snapshot.study.seed} {column} ' || {column})"


def require_source_rows(snapshot: Snapshot) -> None:
    """Raise AnalysisSkippedError if the cohort has no mention or no admission."""
    require_mentions(snapshot)
    require_admissions(snapshot)


def create_eligible_admissions(
    snapshot: Snapshot, settings: Settings, excludes_noteless: bool | None = None
) -> EligibilityCounts:
    """Create two temporary tables:

    case_eligible: the eligible admissions, each with a `random_key`.
    case_linked_note(note_id, admission_id, note_class): the admissions' processed notes.

    If `excludes_noteless` is None, the partition's own counts decide whether an admission with no note is eligible.
    """
    db = snapshot.db
    create_admission_tables(snapshot)
    condition = f"qualifies AND NOT is_open AND age >= {ADULT_AGE}"
    if settings.exclude_obstetric:
        condition += f" AND admission_id NOT IN ({select_coded_admissions(snapshot, OBSTETRIC_CODES)})"
    processed_notes = select_processed_notes(snapshot)
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE case_linked_note AS
        SELECT note_id, admission_id, coalesce(class_concept_id, 0) AS note_class
        FROM ({select_events_in_scope(snapshot, processed_notes, "admissions")})
    """)
    # A study that began on a snapshot of format 1 must describe the same people in every round.
    is_processed = "admission_id IN (SELECT admission_id FROM case_linked_note)"
    is_processed = is_processed if snapshot.has_table("processed_note") else "true"
    # Under differential privacy an admission with no note is excluded, whatever other people's rows are.
    has_note = "true" if snapshot.study.is_private else "is_processed"
    if not snapshot.study.is_private and processed_notes != (notes := select_notes(snapshot)):
        linked_notes = select_events_in_scope(snapshot, notes, "admissions")
        has_note = f"admission_id IN (SELECT admission_id FROM ({linked_notes}))"
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE case_eligible AS SELECT *, {has_note} AS has_note FROM (
            SELECT admission_id, person_index, person_id, visit_id, start_day, end_day, age, provider_id,
                   {build_random_key(snapshot, "visit_id")} AS random_key, {is_processed} AS is_processed
            FROM admission WHERE {condition})
    """)
    count_query = "SELECT count(*), count(*) FILTER (NOT has_note), count(DISTINCT person_index) FROM case_eligible"
    ((admission_count, noteless_count, initial_count),) = db.execute(count_query).fetchall()
    if excludes_noteless is None:
        excludes_noteless = EligibilityCounts(admission_count, noteless_count).is_note_table_incomplete
    db.execute(f"DELETE FROM case_eligible WHERE NOT is_processed AND ({excludes_noteless} OR has_note)")
    ((_, _, person_count),) = db.execute(count_query).fetchall()
    return EligibilityCounts(
        admission_count, noteless_count, noteless_count * excludes_noteless, person_count, initial_count - person_count
    )


def apply_site_eligibility[T](
    run_pass: Callable[[bool | None], tuple[T, EligibilityCounts]],
) -> tuple[T, EligibilityCounts]:
    """Return `run_pass(excludes_noteless)` for the decision that the whole cohort's counts give.

    Each partition first decides for itself. The pass is repeated only if one of them decided otherwise.
    """
    result, counts = run_pass(None)
    if counts.excluded_noteless_count == counts.noteless_count * counts.is_note_table_incomplete:
        return result, counts
    del result
    return run_pass(counts.is_note_table_incomplete)


def require_eligible_admissions(counts: EligibilityCounts) -> None:
    """Raise AnalysisSkippedError if `counts`, which are the whole cohort's, have no eligible admission."""
    if counts.person_count:
        return
    if counts.excluded_person_count:
        raise AnalysisSkippedError(
            "No adult's admission has a note that the NLP pipeline processed. Check visit_occurrence_id and "
            "note_date in NOTE, and that the pipeline was run on inpatient notes."
        )
    raise AnalysisSkippedError(
        "No admission is left after excluding paediatric, obstetric and open admissions. "
        "Check year_of_birth and visit_end_date, or widen [cohort] in study.toml.",
        "no_admissions",
    )
