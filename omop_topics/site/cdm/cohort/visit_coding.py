"""Detection of visit kinds for which the standard concepts are evidently incomplete at a site."""

from omop_topics.common.errors import UserError
from omop_topics.common.settings_types import VisitKind
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition, resolve_concept_set
from omop_topics.site.cdm.cohort.visit_kinds import (
    OTHER_VISIT_CONCEPTS,
    STANDARD_VISIT_CONCEPTS,
    describe_stays,
    find_undeclared_stays,
    resolve_visit_concepts,
)
from omop_topics.site.cdm.database import Database
from omop_topics.study.settings import SiteSettings, VisitConcepts

MIN_MISSED_STAY_FRACTION = 0.05
MIN_UNCLASSIFIED_FRACTIONS: dict[VisitKind, float] = {"outpatient": 0.2, "emergency": 0.5, "ambulatory_surgery": 0.5}
"""Fractions of all visits. Unclassified short visits are usually outpatient, which has the lowest threshold."""


def store_visit_coding_errors(db: Database, errors: dict[VisitKind, str]) -> None:
    """Store visit_coding_error(kind, message), so that every round on this snapshot gets the same result."""
    db.execute(
        """CREATE OR REPLACE TABLE visit_coding_error AS
        SELECT unnest(?::VARCHAR[]) AS kind, unnest(?::VARCHAR[]) AS message""",
        [list(errors), list(errors.values())],
    )


def validate_visit_coding(db: Database, kind: VisitKind) -> None:
    """Raise UserError if the coding of `kind` is incomplete. A format 1 snapshot records no errors."""
    if not db.execute("FROM duckdb_tables() WHERE table_name = 'visit_coding_error'").fetchall():
        return
    if rows := db.execute("SELECT message FROM visit_coding_error WHERE kind = ?", [kind]).fetchall():
        raise UserError(rows[0][0])


def find_visit_coding_errors(db: Database, site: SiteSettings, min_person_count: int) -> dict[VisitKind, str]:
    if site.visit_concepts.inpatient is not None:
        return {}
    ids_by_kind = resolve_visit_concepts(db, site)
    # 9202 is an explicit "outpatient", which sites also give to a series of visits such as dialysis.
    stays = [stay for stay in find_undeclared_stays(db, site, min_person_count) if stay[0] != 9202]
    stay_ids = [concept_id for concept_id, _ in stays]
    errors: dict[VisitKind, str] = {}
    if site.visit_concepts == VisitConcepts():
        classified_ids = {*stay_ids, *resolve_concept_set(db, OTHER_VISIT_CONCEPTS)}.union(*ids_by_kind.values())
        errors |= _find_unclassified_errors(db, classified_ids, min_person_count)
    stay_count = sum(count for _, count in stays)
    for kind in ("inpatient", "outpatient", "ambulatory_surgery"):
        # These stays are missing from inpatient, and misclassified in any other kind that includes them.
        count = sum(count for concept_id, count in stays if concept_id in ids_by_kind[kind])
        count = stay_count if kind == "inpatient" else count
        is_kind = build_in_condition("coalesce(concept_id, 0)", ids_by_kind[kind])
        ((kind_count,),) = db.execute(f"SELECT count(*) FROM visit_occurrence WHERE {is_kind}").fetchall()
        if count and count >= MIN_MISSED_STAY_FRACTION * kind_count and getattr(site.visit_concepts, kind) is None:
            errors[kind] = (
                f"This study depends on {kind.replace('_', ' ')} visits, and the standard concepts miss admissions "
                f"in this CDM: {describe_stays(stays, min_person_count)[0]} but are not inpatient.\n"
                f"Add these lines at the end of site.toml, without any concept that is not an admission:\n"
                f"{_format_declaration('inpatient', stay_ids)}"
            )
    return errors


def _find_unclassified_errors(db: Database, classified_ids: set[int], min_person_count: int) -> dict[VisitKind, str]:
    rows = db.execute(f"""
        SELECT coalesce(concept_id, 0) AS id, count(*) / (SELECT count(*) FROM visit_occurrence) AS fraction
        FROM visit_occurrence GROUP BY id
        HAVING count(DISTINCT person_id) >= {min_person_count} ORDER BY fraction DESC, id
    """).fetchall()
    fractions = {concept_id: fraction for concept_id, fraction in rows if concept_id not in classified_ids}
    return {
        kind: f"This study depends on {kind.replace('_', ' ')} visits, but at least {min_fraction:.0%} of this CDM's "
        f"visits have a concept of no known kind: {', '.join(map(str, fractions))}.\n"
        "Add these lines at the end of site.toml, without any concept that is of another kind:\n"
        f"{_format_declaration(kind, list(fractions))}"
        for kind, min_fraction in MIN_UNCLASSIFIED_FRACTIONS.items()
        if sum(fractions.values()) >= min_fraction
    }


def _format_declaration(kind: VisitKind, additional_ids: list[int]) -> str:
    return f"[visit_concepts]\n{kind} = {[*STANDARD_VISIT_CONCEPTS[kind], *additional_ids]}"
