"""Findings on which events and variables the site can provide. No message contains an exact or small count."""

from collections.abc import Mapping

import numpy as np

from omop_topics.analyses.process.shared.variables import Variable
from omop_topics.analyses.process.site.records import (
    TABLE_BY_DOMAIN,
    ProcessContext,
    Source,
    build_concept_condition,
    get_site_variables,
    get_variable_table,
    read_events,
    read_variables,
    select_sources,
)
from omop_topics.analyses.process.site.series import EventSeries
from omop_topics.common.errors import AnalysisSkippedError, Finding, format_valid_choices
from omop_topics.common.settings_types import VisitKind
from omop_topics.site.cdm.checks.concept_sets import check_concept_set
from omop_topics.site.cdm.checks.lab_results import check_lab_results
from omop_topics.site.cdm.checks.mentions import check_mentions, check_note_coverage
from omop_topics.site.cdm.checks.visits import check_admissions
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.snapshot import build_missing_tables_error

VISIT_KINDS: dict[str, VisitKind] = {
    "admission": "inpatient",
    "discharge": "inpatient",
    "emergency": "emergency",
    "outpatient": "outpatient",
    "ambulatory_surgery": "ambulatory_surgery",
}
SOURCE_TITLES: dict[Source, str] = {
    "measurement": "Labs",
    "note_nlp": "Note concepts from NOTE_NLP",
    "text": "Note concepts from the built-in annotator",
    **{table: f"Concepts from {table.upper()}" for table in TABLE_BY_DOMAIN.values()},
}
LOCAL_CODES_HINT = "If this site uses other concepts for them, list their IDs under [process.concepts] in site.toml."
_NOTE_SOURCE_HINTS = {
    "text": "Stems are English: the study lead can give others. ",
    "note_nlp": 'If the NLP pipeline does not annotate them, set [process] note_source = "text" in site.toml. ',
}


class _TooFewPeopleError(AnalysisSkippedError):
    """No curve has enough people. Under differential privacy the analysis still runs."""


def _get_min_person_count(context: ProcessContext) -> int:
    """Return the people required per event or variable, which is lower for a sample of the cohort."""
    return context.policy.min_cell_count if context.snapshot.is_sample else context.policy.min_curve_person_count


def select_usable_events(context: ProcessContext, person_counts: Mapping[str, int]) -> list[str]:
    """Return the events that enough people have. Raise AnalysisSkippedError if there is none."""
    events = [event for event, count in person_counts.items() if count >= _get_min_person_count(context)]
    if not events:
        kinds = ", ".join(dict.fromkeys(VISIT_KINDS[event] for event in context.settings.events))
        raise _TooFewPeopleError(
            f"A curve needs {context.policy.min_curve_person_count} people with an event, and no visit kind ({kinds}) "
            "has that many. If this site uses other visit concepts, set [visit_concepts] in site.toml.",
            "too_few_people",
        )
    return events


def read_usable_events(context: ProcessContext) -> dict[str, EventSeries]:
    """Return the series of `select_usable_events`, from a snapshot that is one partition."""
    context.snapshot.require_table("visit_occurrence")
    events = read_events(context)
    person_counts = {event: int(np.count_nonzero(series.event_day_counts)) for event, series in events.items()}
    return {event: events[event] for event in select_usable_events(context, person_counts)}


def build_no_variables_error(context: ProcessContext, *causes: str) -> AnalysisSkippedError:
    tables = dict.fromkeys(map(get_variable_table, get_site_variables(context).values()))
    if not any(map(context.snapshot.has_table, tables)):
        return build_missing_tables_error(*tables)
    return _TooFewPeopleError(
        f"None of the study's labs and concepts was recorded on 3 days, with varying values, for "
        f"{context.policy.min_curve_person_count} people. {' '.join(causes) or LOCAL_CODES_HINT}"
    )


def check_data(context: ProcessContext) -> list[Finding]:
    try:
        return _collect_findings(context)
    except AnalysisSkippedError as error:
        if context.study.is_private and isinstance(error, _TooFewPeopleError):
            return [Finding("warning", f"The curves are likely to be privacy noise alone. {error}")]
        if context.snapshot.is_sample and error.reason != "missing_table":
            return [Finding("warning", f"Based on a sample, this analysis will be skipped. {error}")]
        raise


def _collect_findings(context: ProcessContext) -> list[Finding]:
    snapshot, settings = context.snapshot, context.settings
    variables, sources = get_site_variables(context), select_sources(context)
    events = read_usable_events(context)
    person_counts = {name: len(series.person_indices) for name, series in read_variables(context, sources)}
    usable_names = [name for name in variables if person_counts.get(name, 0) >= _get_min_person_count(context)]
    domain_findings = _check_domains(context, {name: variables[name] for name in variables if name not in usable_names})
    if not usable_names:
        raise build_no_variables_error(context, *(f"{finding.message} {finding.fix}" for finding in domain_findings))
    population_label = "the checked sample" if snapshot.is_sample else "this cohort"

    findings = [Finding("ok", f"Events: {', '.join(events)}.")]
    if rare_events := [event for event in settings.events if event not in events]:
        kinds = ", ".join(dict.fromkeys(map(VISIT_KINDS.__getitem__, rare_events)))
        fix = f"If this site uses other visit concepts, set [visit_concepts] {kinds} in site.toml."
        findings.append(
            Finding(
                "warning", f"Too few people in {population_label} have these events: {', '.join(rare_events)}.", fix
            )
        )
    findings += check_admissions(snapshot)

    for source, title in SOURCE_TITLES.items():
        if names := [name for name in usable_names if sources[name] == source]:
            findings.append(Finding("ok", f"{title}: {', '.join(names)}."))
    for domain in dict.fromkeys(variable.domain for variable in variables.values()):
        names = [name for name in variables if variables[name].domain == domain and name not in usable_names]
        findings += _explain_unusable_variables(context, domain, names, sources, population_label)
    findings += domain_findings
    for name, variable in settings.variables.items():
        if variable.concepts and sources.get(name) in TABLE_BY_DOMAIN.values():
            findings += check_concept_set(snapshot, variable.concepts, name)
    if lab_names := [name for name in sources if sources[name] == "measurement"]:
        findings += check_lab_results(
            snapshot, " OR ".join(build_concept_condition(context, variables[name]) for name in lab_names)
        )
    if "note_nlp" in map(sources.get, usable_names):
        findings += check_mentions(snapshot) + check_note_coverage(snapshot, context.local_settings.notes_without_rows)
    if "text" in sources.values() and snapshot.has_table("note", "text") and _has_rows(context, "note"):
        findings.append(
            Finding(
                "ok",
                "The text of the cohort's notes is copied into work_dir, to be searched there. None of it is released. "
                'To copy none, set [process] note_source = "note_nlp" in site.toml.',
            )
        )
    findings += [
        Finding(
            "warning",
            f"[process.concepts] {name} is not a variable of this study.",
            format_valid_choices(name, variables),
        )
        for name in context.local_settings.concepts
        if name not in variables
    ]
    return findings


def _has_rows(context: ProcessContext, table: str) -> bool:
    return bool(context.snapshot.db.execute(f"FROM {table} LIMIT 1").fetchall())


def _explain_unusable_variables(
    context: ProcessContext, domain: str, names: list[str], sources: dict[str, Source], population_label: str
) -> list[Finding]:
    table = TABLE_BY_DOMAIN.get(domain, domain)
    if names and not context.snapshot.has_table(table):
        return [Finding("warning", f"There is no {table.upper()} table, so its variables will be missing.")]
    if names and not _has_rows(context, table):
        fix = LOCAL_CODES_HINT if domain == "measurement" else ""
        return [
            Finding("warning", f"{table.upper()} has no rows for the study's variables in {population_label}.", fix)
        ]
    findings = []
    if unreadable_names := [name for name in names if name not in sources]:
        message = (
            f"note_source allows no source for {', '.join(unreadable_names)}: "
            "NOTE_NLP needs concepts, and text needs stems."
        )
        findings.append(Finding("warning", message, 'Set note_source = "auto", or have the study give both.'))
    if rare_names := [name for name in names if name in sources]:
        message = f"Too few people in {population_label} have 3 days, with varying values, of: {', '.join(rare_names)}."
        fix = "".join(
            hint for source, hint in _NOTE_SOURCE_HINTS.items() if source in [sources[name] for name in rare_names]
        )
        findings.append(Finding("warning", message, fix + LOCAL_CODES_HINT))
    return findings


def _check_domains(context: ProcessContext, unusable_variables: dict[str, Variable]) -> list[Finding]:
    """Warn of variables whose concepts are in another domain. The default, measurement, is easily overlooked."""
    findings = []
    for name, variable in unusable_variables.items():
        if variable.domain != "note" and variable.concepts:
            id_condition = build_in_condition("concept_id", variable.concepts.named_ids)
            rows = context.snapshot.db.execute(
                f"SELECT DISTINCT lower(domain_id) FROM concept WHERE {id_condition}"
            ).fetchall()
            if (
                len(rows) == 1
                and (domain := rows[0][0]) != variable.domain
                and domain in ("measurement", *TABLE_BY_DOMAIN)
            ):
                message = f"{name} is searched in the {variable.domain} domain, but its concepts are in {domain}."
                findings.append(Finding("warning", message, f'Ask the study lead to give it domain = "{domain}".'))
    return findings
