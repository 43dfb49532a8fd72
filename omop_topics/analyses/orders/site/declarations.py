"""Checks of what site.toml declares under differential privacy, and is otherwise detected from a site's rows.

Detection only proposes settings, or stops the run. It never changes a person's timeline.
"""

from dataclasses import replace

import tomlkit

from omop_topics.analyses.orders.shared.settings import SiteSettings
from omop_topics.analyses.orders.site.conventions import ADMISSION, EVENT_KINDS, Conventions
from omop_topics.analyses.orders.site.items import ADMISSIONS_SQL, OrdersContext, TimelineReader
from omop_topics.analyses.orders.site.order_sets import OrderSets
from omop_topics.analyses.orders.site.timestamp_quality import MIDNIGHT, build_copied_timestamp_sql
from omop_topics.common.errors import Finding
from omop_topics.site.cdm.database import Database

MIN_CONTRADICTING_ADMISSIONS = 50
MIN_TIMED_FRACTION = 0.4
_REASONS = {
    "whole_days": "Most admissions, orders or order set uses have no time of day.",
    "diagnosis_level": "Few diagnoses have a shared source code.",
    "midnight_is_valid": "Midnight is a placeholder for a missing time.",
    "constant_time_types": "Some record types have a constant time of day.",
    "copied_time_types": "Some record types have the admission's timestamp, which would leak later data into queries.",
}


def _format_setting(name: str, value: object) -> str:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        value = table
    return tomlkit.dumps({name: value}).strip()


def create_declared_reader(context: OrdersContext) -> TimelineReader:
    declared = context.local_settings
    conventions = Conventions.from_settings(declared)
    return TimelineReader(context.snapshot, context.settings, conventions, declared.visit_provider_is_admitting)


def _is_frequent(db: Database, relation: str, condition: str) -> bool:
    query = f"SELECT count(DISTINCT admission_id) FROM {relation} WHERE {condition}"
    return bool(db.execute(query).fetchall()[0][0] >= MIN_CONTRADICTING_ADMISSIONS)


def _correct_record_types(db: Database, reader: TimelineReader, declared: SiteSettings) -> dict[str, object]:
    """Return the required value of each list of record types that the rows contradict."""
    corrections: dict[str, object] = {}
    types_by_setting = declared.model_dump(mode="json", include={"constant_time_types", "copied_time_types"})
    for kind in EVENT_KINDS:
        evidence, profile = reader.evidence.timestamps[kind], reader.conventions.profiles[kind]
        constant_types = evidence.infer_profile().constant_time_types
        copied_types = evidence.detect_copied_types(profile, kind == "diagnosis")
        has_detected_time = replace(profile, constant_time_types=constant_types).has_time_sql
        is_declared, is_detected = (
            build_copied_timestamp_sql(types, profile, kind == "diagnosis")
            for types in (reader.conventions.copied_types[kind], copied_types)
        )
        for name, record_types, is_misread in (
            ("constant_time_types", constant_types, f"{profile.has_time_sql} AND NOT {has_detected_time}"),
            ("copied_time_types", copied_types, f"{is_detected} AND NOT {is_declared}"),
        ):
            if record_types and _is_frequent(db, reader.linked_events[kind], f"NOT is_final AND {is_misread}"):
                types_by_kind = corrections[name] = types_by_setting[name]
                types_by_kind[kind] = sorted({*types_by_kind.get(kind, ()), *record_types})
    return corrections


def find_contradictions(context: OrdersContext, reader: TimelineReader, order_sets: OrderSets | None) -> list[Finding]:
    """Return a problem for each declaration that the rows contradict, and a warning for a possible improvement."""
    db, declared, evidence = context.snapshot.db, context.local_settings, reader.evidence
    detected, coverage = evidence.infer_conventions(), evidence.diagnosis_coverage

    def has_frequent_midnight(is_valid: bool) -> bool:
        for kind, relation in {**reader.linked_events, ADMISSION: ADMISSIONS_SQL}.items():
            has_time = replace(detected.profiles[kind], constant_time_types=frozenset()).has_time_sql
            if _is_frequent(db, relation, f"time::TIME = {MIDNIGHT} AND {has_time} = {is_valid}"):
                return True
        return False

    corrections, has_placeholder_midnight = _correct_record_types(db, reader, declared), has_frequent_midnight(False)
    if declared.midnight_is_valid and has_placeholder_midnight:
        corrections["midnight_is_valid"] = False
    lacks_times = (
        bool(detected.profiles[ADMISSION].constant_time_types)
        or (order_sets is not None and order_sets.is_date_only)
        or evidence.compute_timed_fraction(reader.conventions.profiles) < MIN_TIMED_FRACTION
    )
    if lacks_times and not declared.whole_days and _is_frequent(db, ADMISSIONS_SQL, "true"):
        corrections["whole_days"] = True
    lacks_codes = coverage["standard"] >= max(3 * coverage["source"], MIN_CONTRADICTING_ADMISSIONS)
    if lacks_codes and declared.diagnosis_level == "source":
        corrections["diagnosis_level"] = "standard"
    findings = [
        Finding("problem", _REASONS[name], f"Under [orders] in site.toml, set: {_format_setting(name, value)}")
        for name, value in corrections.items()
    ]
    if not (has_placeholder_midnight or declared.midnight_is_valid) and has_frequent_midnight(True):
        message = "Midnight appears to be a valid time, but is treated as a missing one."
        findings.append(Finding("warning", message, "Under [orders] in site.toml, set: midnight_is_valid = true"))
    return findings + (_check_drug_products(db, order_sets) if order_sets else [])


def _check_drug_products(db: Database, order_sets: OrderSets) -> list[Finding]:
    """A product resolves to ingredients only if someone has it, so one person could change a set's contents."""
    product_rows = db.execute(
        """SELECT descendant_id, list(DISTINCT ancestor_id ORDER BY ancestor_id) FROM concept_ancestor
        JOIN concept ON concept_id = ancestor_id WHERE concept_class_id = 'Ingredient'
        AND ancestor_id <> descendant_id AND descendant_id IN ?::BIGINT[] GROUP BY ALL ORDER BY 1""",
        [sorted({concept_id for _, concept_id, _ in order_sets.contents.members})],
    ).fetchall()
    if not product_rows:
        return []
    replacements = "; ".join(f"{product} with {ingredients}" for product, ingredients in product_rows)
    message = "Under differential privacy, an order set lists a drug by its ingredients, not as a product."
    return [Finding("problem", message, f"In the order sets' contents, replace concept_id {replacements}.")]


def check_declarations(context: OrdersContext, order_sets: OrderSets | None = None) -> list[Finding]:
    with create_declared_reader(context) as reader:
        return find_contradictions(context, reader, order_sets)
