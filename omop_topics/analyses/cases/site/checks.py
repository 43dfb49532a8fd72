"""The findings of `site check` for the cases analysis."""

import math

import numpy as np

from omop_topics.analyses.cases.shared.tables import ALL, CONCEPT_SEARCH, STRATA
from omop_topics.analyses.cases.site.admissions import Admissions
from omop_topics.analyses.cases.site.adults import CasesContext, SiteAdults, load_adults
from omop_topics.analyses.cases.site.documents import OTHER_DOCUMENT_TYPE, read_categories
from omop_topics.analyses.cases.site.labels import Labels, MatchedLabels, merge_labels, read_labels
from omop_topics.analyses.cases.site.selection_bias import NONRANDOM_LABELS_MESSAGE
from omop_topics.analyses.cases.site.splitting import TEST_FRACTION, BoolArray
from omop_topics.analyses.cases.site.study_data import Cohort, is_labels_file_missing, merge_partitions
from omop_topics.common.errors import Finding, UserError, format_approximate_count
from omop_topics.site.cdm.checks.concept_sets import check_concept_set
from omop_topics.site.cdm.checks.fractions import WARNING_FRACTION, format_approximate_fraction
from omop_topics.site.cdm.checks.mentions import check_mentions, check_note_coverage
from omop_topics.tabular.user_tables import normalize_name

CLASS_SIZE_FOR_INTERVAL = 35
"""The class size that gives a 95% interval of about ±10 percentage points at a rate of 90%."""
ASSUMED_ERROR_RATE = 0.1
SAMPLE_HINT = "`omop-topics site sample` draws the admissions to review."


def check_data(context: CasesContext) -> list[Finding]:
    snapshot, min_cell_count = context.snapshot, context.policy.min_cell_count
    for table in ("note", "note_nlp", "visit_occurrence"):
        snapshot.require_table(table)
    label_findings, labels = _read_labels(context)
    adults, matched_labels = load_adults(context, labels), None
    if labels:
        label_findings, matched_labels = _check_labels(context, labels, adults)
    cohort = merge_partitions(adults)
    admissions, is_mentioned = cohort.admissions, cohort.rule_predictions[CONCEPT_SEARCH]
    if matched_labels and cohort.has_selection_bias and not context.local_settings.allow_nonrandom_labels:
        label_findings.append(Finding("problem", NONRANDOM_LABELS_MESSAGE))
    if matched_labels and admissions.has_codes:
        is_coded = admissions.is_coded[cohort.labelled_rows]
        if len(is_coded) >= context.policy.min_person_count and np.count_nonzero(
            is_coded != matched_labels.is_case
        ) < min(min_cell_count, len(is_coded) / 20):
            message = "The labels agree with the ICD rule for all or nearly all admissions."
            fix = "Labels made from diagnosis codes make the comparison with codes circular. Use chart review."
            label_findings.append(Finding("warning", message, fix))
    return [
        *check_mentions(snapshot),
        *check_note_coverage(snapshot),
        *check_concept_set(snapshot, context.settings.concepts, "[cases] concepts"),
        *_check_notes(adults, cohort, min_cell_count),
        *_check_titles(context),
        *_check_rules(admissions, is_mentioned, min_cell_count),
        *label_findings,
        # Under differential privacy, forecast_precision gives the sample sizes.
        *([] if context.study.is_private else _estimate_sample_sizes(admissions, is_mentioned, min_cell_count)),
    ]


def _check_notes(adults: SiteAdults, cohort: Cohort, min_cell_count: int) -> list[Finding]:
    findings = []
    mention_count, unmapped_count = np.sum([evidence.mention_counts for evidence in adults.evidence], axis=0).tolist()
    if unmapped_count >= max(min_cell_count, WARNING_FRACTION * mention_count):
        fraction = format_approximate_fraction(unmapped_count, mention_count, min_cell_count)
        message = f"NOTE_NLP: {fraction} of the mentions have no concept that can be a feature."
        fix = "Fill in note_nlp_concept_id, or ask the study lead to list their vocabulary in shared_vocabularies."
        findings.append(Finding("warning", message, fix))
    document_counts = zip(cohort.mentions.documents, cohort.mentions.document_person_counts, strict=True)
    if sum(count >= min_cell_count for term, count in document_counts if term != OTHER_DOCUMENT_TYPE) < 2:
        message = "NOTE: fewer than two document types are common, so the document-concept model adds nothing."
        fix = "Fill in note_class_concept_id, or map titles to categories with document_types in site.toml."
        findings.append(Finding("warning", message, fix))
    return findings


def _check_titles(context: CasesContext) -> list[Finding]:
    """Report unmatched titles in document_types. The notes of a mistyped title would silently use their class."""
    if (path := context.local_settings.document_types) is None:
        return []
    titles = context.snapshot.db.execute("SELECT DISTINCT title FROM note WHERE title NOT NULL").fetchall()
    mapped_titles = read_categories(path).keys()
    matched_count = len(mapped_titles & {normalize_name(title) for (title,) in titles})
    message = f"{path.name} maps {len(mapped_titles)} titles, of which {matched_count} occur in the notes checked."
    if 0 < matched_count == len(mapped_titles):
        return [Finding("ok", message)]
    return [Finding("warning", message, "Unless the others are rare, check them against NOTE.note_title.")]


def _check_rules(admissions: Admissions, is_mentioned: BoolArray, min_cell_count: int) -> list[Finding]:
    rules = {
        "concept search": (is_mentioned, "Check that the NLP pipeline gives the concepts of [cases] in study.toml."),
        "ICD rule": (
            admissions.is_coded,
            "It reads ICD codes from condition_source_concept_id or condition_source_value, as the exclusion of "
            "obstetric admissions does. Fill those in, or ask the study lead to add concept ids to codes.",
        ),
    }
    findings = []
    for name, (predictions, fix) in rules.items():
        count = int(predictions.sum())
        fraction = format_approximate_fraction(count, len(admissions), min_cell_count)
        message = f"The {name} finds {fraction} of the adults with an admission."
        findings.append(Finding("warning", message, fix) if count < min_cell_count else Finding("ok", message))
    if "surgical" not in admissions.strata:
        message = "Most admissions have no provider with a specialty, so there will be no surgical strata."
        findings.append(Finding("warning", message, "List the surgical visits with surgical_visits in site.toml."))
    return findings


def _read_labels(context: CasesContext) -> tuple[list[Finding], Labels | None]:
    """Return the labels, or the finding that explains why there are none."""
    if is_labels_file_missing(context):
        message = "The labels file named in site.toml does not exist. Round 1 can run without it."
        return [Finding("warning", message, f"Correct its path, or wait for the review. {SAMPLE_HINT}")], None
    try:
        labels = read_labels(context.snapshot, context.local_settings)
    except UserError as error:
        return [Finding("problem", str(error))], None
    message = f"No chart-review labels yet, so only notes and codes are compared. {SAMPLE_HINT}"
    return [] if labels else [Finding("ok", message)], labels


def _check_labels(
    context: CasesContext, labels: Labels, adults: SiteAdults
) -> tuple[list[Finding], MatchedLabels | None]:
    """Return the findings on the labels, and the matched labels if they are valid."""
    min_cell_count = context.policy.min_cell_count
    try:
        matched_labels = merge_labels(context.snapshot, labels, adults.label_evidence)
    except UserError as error:
        return [Finding("problem", str(error))], None
    visit_count, case_count = len(np.unique(labels.visit_ids)), int(labels.is_case.sum())
    case_fraction = format_approximate_fraction(case_count, len(labels.rows), min_cell_count)
    label_count = format_approximate_count(visit_count, min_cell_count)
    summary = f"Chart review has {label_count} labels, {case_fraction} of them cases."
    findings = [Finding("ok", summary)]
    min_class_size = math.ceil(context.policy.min_person_count / (1 - TEST_FRACTION))
    if min(case_count, len(labels.rows) - case_count) < min_class_size:
        message = f"Models need about {min_class_size} cases and as many non-cases, so only fixed rules will be scored."
        findings.append(Finding("warning", message, f"Label more charts. {SAMPLE_HINT}"))
    unused_count = visit_count - len(matched_labels.visit_ids)
    if context.snapshot.is_sample and len(matched_labels.visit_ids) == 0:
        message = (
            "No label matches a visit of the people sampled for this check. In a large CDM that can occur by chance."
        )
        findings.append(Finding("warning", message, "Check that visit_occurrence_id holds this CDM's visit ids."))
    elif unused_count and not context.snapshot.is_sample:
        message = f"Of the labelled visits, {format_approximate_count(unused_count, min_cell_count)} will not be used."
        findings.append(Finding("warning", message, f"Only one eligible admission of each adult counts. {SAMPLE_HINT}"))
    return findings, matched_labels


def _estimate_sample_sizes(admissions: Admissions, is_mentioned: BoolArray, min_cell_count: int) -> list[Finding]:
    """Return the random sample size that each stratum requires, with the concept search as the reference standard."""
    minority_counts = {
        stratum: min(int((mask & is_mentioned).sum()), int((mask & ~is_mentioned).sum()))
        for stratum, mask in admissions.strata.items()
    }
    if minority_counts[ALL] < min_cell_count:
        return []

    def format_sample_sizes(test_class_size: float) -> str:
        def format_sample_size(person_count: int) -> str:
            if person_count < min_cell_count:
                return "too rare to estimate"
            # Rounded up to a multiple of 5, so that the sample size discloses no exact count.
            binned_count = 5 * math.ceil(person_count / 5)
            return format_approximate_count(
                round(test_class_size / TEST_FRACTION * len(admissions) / binned_count), min_cell_count
            ).removeprefix("about ")

        return "; ".join(
            f"{STRATA[stratum].lower()}: {format_sample_size(person_count)}"
            for stratum, person_count in minority_counts.items()
        )

    return [
        Finding(
            "ok",
            "Labels needed, in a random sample, for the models' sensitivity and specificity to within 10 points. "
            f"By stratum, {format_sample_sizes(CLASS_SIZE_FOR_INTERVAL)}. The fixed rules need a fifth of that.",
        ),
        Finding(
            "ok",
            f"Labels needed for unsuppressed metrics, if a model's error rate is {ASSUMED_ERROR_RATE:.0%}. By stratum, "
            f"{format_sample_sizes(min_cell_count / ASSUMED_ERROR_RATE)}.",
        ),
    ]
