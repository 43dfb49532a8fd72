"""Checking whether a CDM can run a study, on a bounded sample."""

import math
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from omop_topics.common.errors import AnalysisSkippedError, Finding, UserError, format_approximate_count
from omop_topics.common.files import create_private_directory
from omop_topics.common.text_formatting import format_list
from omop_topics.privacy.budget import compute_min_cohort_size, compute_weights
from omop_topics.site.cdm.checks.index_entries import check_index_entries
from omop_topics.site.cdm.checks.observation import check_observation
from omop_topics.site.cdm.checks.preflight import open_sample_snapshot
from omop_topics.site.cdm.checks.source import check_source
from omop_topics.site.cdm.checks.visits import check_admissions, check_visits
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.disclosure.accountant import compute_total_mu, validate_total
from omop_topics.site.disclosure.ledger import Ledger
from omop_topics.site.plan import StudyPlan
from omop_topics.site.runner.concurrent_analyses import map_analyses


class SkippedAnalysisFinding(Finding):
    """A problem that skips one analysis and does not stop the run."""


def _has_problem(findings: list[Finding]) -> bool:
    return any(finding.level == "problem" for finding in findings)


def _check_size(plan: StudyPlan, snapshot: Snapshot) -> Finding:
    min_cell_count = snapshot.site.min_cell_count
    person_count = snapshot.cohort_size
    subject = "A sample of the cohort, used for the checks below," if snapshot.is_sample else "The cohort"
    count_text = format_approximate_count(person_count, min_cell_count)
    message = f"{subject} has {count_text} people. The minimum cell count is {min_cell_count}."
    min_size = min_cell_count
    if plan.study.settings.is_private:
        min_size = compute_min_cohort_size(plan.study.specs, plan.mu, min_cell_count)
        message += f" A release needs {min_size} people after privacy noise is added."
    if person_count >= min_size:
        return Finding("ok", message)
    fix = "Ask the study lead to widen [cohort], or check [visit_concepts] in site.toml."
    return Finding("warning" if snapshot.is_sample or person_count >= min_cell_count else "problem", message, fix)


def _check_cohort(plan: StudyPlan, snapshot: Snapshot) -> list[Finding]:
    admissions = check_admissions(snapshot) if "inpatient" in snapshot.study.cohort.visit_kinds else []
    return [
        _check_size(plan, snapshot),
        *check_visits(snapshot),
        *check_observation(snapshot),
        *check_index_entries(snapshot),
        *admissions,
    ]


def check_privacy(plan: StudyPlan, ledger: Ledger) -> list[Finding]:
    """Return whether the site allows the study's mechanism, and has the budget for it."""
    try:
        plan.validate_mechanism()
        if not plan.study.settings.is_private:
            return [Finding("ok", "The study uses thresholds, which give no formal guarantee of privacy.")]
        charges = [charge for charge in ledger.read_charges() if not charge.run.is_exempt]
        has_begun = any(charge.run.fingerprint == plan.study.fingerprint for charge in charges)
        total_mu = math.hypot(compute_total_mu(charges), 0 if has_begun else plan.mu)
        validate_total(charges, total_mu, plan.site.privacy)
    except UserError as error:
        return [Finding("problem", str(error))]
    shares = ", ".join(f"{name} {weight:.0%}" for name, weight in compute_weights(plan.study.specs).items())
    message = (
        f"Differential privacy at mu = {plan.mu:g}, divided in mu squared as: {shares}. With this study, the site's "
        f"total is mu = {total_mu:.2f} of max_total_mu = {plan.site.privacy.max_total_mu:g}."
    )
    return [Finding("ok", message)]


def _check_analysis(plan: StudyPlan, name: str, snapshot: Snapshot) -> list[Finding]:
    with TemporaryDirectory(dir=create_private_directory(plan.site.work_dir)) as directory:
        try:
            registration, context = plan.registry[name], plan.create_context(name, snapshot, Path(directory))
            findings = registration.load_analysis().check_data(context)
            if plan.study.settings.is_private:
                cohort_size = snapshot.cohort_size * snapshot.contents.get("sample_scale", 1.0)
                mu = plan.mu * math.sqrt(compute_weights(plan.study.specs)[name])
                findings += registration.load_contributions().forecast_precision(context, cohort_size, mu)
            return findings
        except AnalysisSkippedError as error:
            # A skip that depends on patients' rows would disclose them, so a private run stops instead.
            if plan.study.settings.is_private and error.reason != "missing_table":
                return [Finding("problem", str(error))]
            return [SkippedAnalysisFinding("problem", f"Cannot run, and will be skipped. {error}")]
        except UserError as error:
            return [Finding("problem", str(error))]


def summarize_findings(findings: dict[str, list[Finding]]) -> tuple[bool, str]:
    """Return whether `site run` can produce a result, and a summary of which analyses will run."""
    analyses = {
        name: subject_findings
        for name, subject_findings in findings.items()
        if name not in ("privacy", "CDM", "cohort")
    }
    skipped_names = [
        name
        for name, subject_findings in analyses.items()
        if any(isinstance(finding, SkippedAnalysisFinding) for finding in subject_findings)
    ]
    if blocking_subjects := [
        name
        for name, subject_findings in findings.items()
        if _has_problem(subject_findings) and name not in skipped_names
    ]:
        return False, f"Nothing can run until the problems under {format_list(blocking_subjects)} are fixed."
    runnable_names = [
        name
        for name, subject_findings in analyses.items()
        if any(finding.level == "ok" for finding in subject_findings)
    ]
    uncertain_names = [name for name in analyses if name not in runnable_names + skipped_names]
    if not runnable_names + uncertain_names:
        return False, "None of the study's analyses can run on this CDM."
    groups = {"Can run": runnable_names, "Uncertain": uncertain_names, "Will be skipped": skipped_names}
    return True, " ".join(f"{title}: {format_list(names)}." for title, names in groups.items() if names)


def check_study(plan: StudyPlan) -> dict[str, list[Finding]]:
    """Return the findings by subject: "CDM", "cohort", and each analysis."""
    study_settings = plan.study.settings
    findings = {"CDM": check_source(plan.site, study_settings, plan.requirements)}
    if _has_problem(findings["CDM"]):
        return findings
    try:
        with open_sample_snapshot(plan.site, study_settings, plan.requirements) as snapshot:
            findings["cohort"] = _check_cohort(plan, snapshot)
            if _has_problem(findings["cohort"]):
                return findings
            names = list(plan.plans)
            results = list(map_analyses(snapshot, names, partial(_check_analysis, plan), "Checking the analyses"))
            for name, subject_findings in zip(names, results, strict=True):
                reported_warnings = {
                    finding
                    for earlier_findings in findings.values()
                    for finding in earlier_findings
                    if finding.level == "warning"
                }
                new_findings = [
                    finding for finding in dict.fromkeys(subject_findings) if finding not in reported_warnings
                ]
                findings[name] = new_findings or [Finding("ok", "Can run.")]
    except UserError as error:
        findings["cohort"] = [Finding("problem", str(error))]
    return findings
