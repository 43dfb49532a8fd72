"""A site's admissions, mentions and labels, aligned by row index."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
from scipy import sparse

from omop_topics.analyses.cases.shared.case_definitions import Definition
from omop_topics.analyses.cases.shared.tables import CONCEPT_SEARCH, ICD
from omop_topics.analyses.cases.site.admissions import Admissions, merge_admissions
from omop_topics.analyses.cases.site.adults import Adults, CasesContext, SiteAdults, load_adults
from omop_topics.analyses.cases.site.documents import read_categories
from omop_topics.analyses.cases.site.features import Mentions
from omop_topics.analyses.cases.site.labels import Labels, MatchedLabels, merge_labels, read_labels
from omop_topics.analyses.cases.site.review import History, Review
from omop_topics.analyses.cases.site.selection_bias import has_selection_bias
from omop_topics.analyses.cases.site.splitting import BoolArray, Int64Array
from omop_topics.analyses.cases.site.surgical_list import SURGICAL_COLUMNS
from omop_topics.common.errors import AnalysisSkippedError, UserError, format_approximate_count
from omop_topics.common.progress import log_warning
from omop_topics.common.version import __version__
from omop_topics.site.disclosure.data_hashes import UInt64Array
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.tabular.user_tables import read_user_table


@dataclass(frozen=True)
class LabelledSample:
    rows: Int64Array
    """Row indices into the admissions."""
    is_case: BoolArray
    in_test: BoolArray
    mentions: Mentions
    """Aligned with `rows`."""


@dataclass(frozen=True, repr=False)
class CohortMentions:
    """The mentions of all admissions, which stay in their partitions. Results are in the order of the admissions."""

    partitions: Partitioned[Adults]
    order: Int64Array
    """The index of each admission in the concatenation of the partitions."""
    documents: dict[str, str]
    """The document types' names by term, sorted."""
    document_person_counts: list[int]
    mention_hashes: UInt64Array
    document_hashes: UInt64Array

    def build_count_matrix(self, features: Sequence[str]) -> sparse.csr_array:
        mentions = self.partitions.convert(attrgetter("mentions"))
        return sparse.vstack(list(mentions.map(methodcaller("build_count_matrix", features))))[self.order]

    def apply_definitions(self, definitions: Sequence[Definition]) -> BoolArray:
        mentions = self.partitions.convert(attrgetter("mentions"))
        return np.concatenate(list(mentions.map(methodcaller("apply_definitions", definitions))))[self.order]


@dataclass(frozen=True, repr=False)
class Cohort:
    """The merged partitions."""

    admissions: Admissions
    mentions: CohortMentions
    rule_predictions: dict[str, BoolArray]
    """The predictions of the concept search and the ICD rule for every admission, by method."""
    labelled_rows: Int64Array
    labelled_mentions: Mentions
    has_selection_bias: bool


@dataclass(frozen=True, repr=False)
class StudyData:
    admissions: Admissions
    mentions: CohortMentions
    rule_predictions: dict[str, BoolArray]
    review: Review | None
    labelled: LabelledSample | None
    uses_previous_labels: bool
    has_selection_bias: bool
    has_missing_notes: bool
    """Whether enough people to report were excluded for having no processed note."""
    input_digest: str


def is_labels_file_missing(context: CasesContext) -> bool:
    """Return whether site.toml names a labels file that does not exist."""
    return context.local_settings.labels is not None and not context.local_settings.labels.exists()


def is_label_source_available(context: CasesContext) -> bool:
    """Return whether site.toml names a labels table or an existing file. In the last round, the file must exist."""
    if is_labels_file_missing(context):
        message = "The labels file named under [cases] in site.toml does not exist."
        if context.round_number >= context.settings.round_count:
            raise UserError(f"{message} Correct its path or, to finish without chart review, remove the setting.")
        log_warning(f"{message} Continuing without labels; those that arrive will be used in the next round.")
        return False
    return bool(context.local_settings.labels or context.local_settings.labels_table)


def _require_concepts(adults: SiteAdults) -> None:
    if not any(evidence.mention_counts.total_count for evidence in adults.evidence):
        raise AnalysisSkippedError(
            "No affirmed mention in NOTE_NLP belongs to an adult's admission. Check visit_occurrence_id and "
            "note_date in NOTE, and that the NLP pipeline was run on inpatient notes."
        )
    if not any(evidence.has_usable_mention for evidence in adults.evidence):
        raise AnalysisSkippedError(
            "No mention in NOTE_NLP has a usable concept. Fill in note_nlp_concept_id or, for a local "
            "vocabulary such as UMLS, ask the study lead to list it in shared_vocabularies."
        )


def _summarize_partition(adults: Adults) -> tuple[Admissions, Mentions, dict[str, int], list[Any]]:
    """Return the admissions, the labelled ones' mentions, the people by document type, and per-admission columns."""
    mentions = adults.mentions
    columns = [mentions.has_study_concept, adults.is_labelled, mentions.hash_mentions(), mentions.hash_documents()]
    return adults.admissions, adults.select_labelled().mentions, mentions.count_people_by_document(), columns


def merge_partitions(adults: SiteAdults) -> Cohort:
    """Return the site's admissions. Raise AnalysisSkippedError if none has a usable mention."""
    _require_concepts(adults)
    partition_admissions, partition_columns, document_counts = [], [], Counter[str]()
    labelled_mentions: Mentions | None = None
    for admissions, mentions, person_counts, columns in adults.partitions.map(_summarize_partition):
        partition_admissions.append(admissions)
        partition_columns.append(columns)
        document_counts.update(person_counts)
        labelled_mentions = labelled_mentions.append_rows(mentions) if labelled_mentions else mentions
    assert labelled_mentions is not None
    admissions, order = merge_admissions(partition_admissions)
    has_study_concept, is_labelled, *hashes = (
        np.concatenate(arrays)[order] for arrays in zip(*partition_columns, strict=True)
    )
    documents, labelled_rows = labelled_mentions.documents, np.flatnonzero(is_labelled)
    return Cohort(
        admissions,
        CohortMentions(adults.partitions, order, documents, [document_counts[term] for term in documents], *hashes),
        # A CDM without ICD source codes would otherwise give the rule a sensitivity of 0.
        {CONCEPT_SEARCH: has_study_concept} | ({ICD: admissions.is_coded} if admissions.has_codes else {}),
        labelled_rows,
        labelled_mentions.select_rows(np.argsort(np.argsort(order[labelled_rows]))),
        has_selection_bias(evidence.rule_counts for evidence in adults.evidence),
    )


def read_available_labels(context: CasesContext) -> Labels | None:
    for table in ("note", "note_nlp", "visit_occurrence"):
        context.snapshot.require_table(table)
    if not is_label_source_available(context):
        return None
    labels = read_labels(context.snapshot, context.local_settings)
    if labels is None:
        log_warning("No chart-review label is filled in yet. Continuing without labels.")
    return labels


def _select_review(context: CasesContext, labels: Labels, matched: MatchedLabels) -> tuple[Review, bool]:
    """Return the label set to use, and whether it is an earlier one that differs from the site's current labels."""
    min_cell_count = context.policy.min_cell_count
    if unused_count := len(np.unique(labels.visit_ids)) - len(matched.visit_ids):
        log_warning(
            f"Of the labelled visits, {format_approximate_count(unused_count, min_cell_count)} are not used: they "
            "match no admission of the study with a processed note, or their person has another labelled visit."
        )
    review = History.from_directory(context.directory).select_review(matched, context.study.seed, min_cell_count)
    uses_previous_labels = any(review.count_changes(matched))
    if uses_previous_labels:
        log_warning(
            f"The labels differ from those of an earlier run by fewer than {min_cell_count} cases or non-cases. "
            "Releasing both would disclose those people, so the earlier labels are used. Add more labels to use the "
            "new ones."
        )
    return review, uses_previous_labels


def hash_inputs(context: CasesContext, labels: Labels | None) -> str:
    """Return a digest of all that `build_study_data` reads, other than the snapshot and the earlier label sets."""
    local_settings = context.local_settings
    inputs = (
        __version__,
        context.site.remove_connection_settings().model_dump_json(),
        [settings.model_dump_json() for settings in (context.study, context.settings, local_settings)],
        labels and labels.table.columns,
        local_settings.surgical_visits and read_user_table(local_settings.surgical_visits, SURGICAL_COLUMNS).columns,
        local_settings.document_types and read_categories(local_settings.document_types),
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def load_study_data(context: CasesContext) -> StudyData:
    return build_study_data(context, read_available_labels(context))


def build_study_data(context: CasesContext, labels: Labels | None) -> StudyData:
    # Hashed first, so that a file that is edited meanwhile does not match the digest.
    input_digest = hash_inputs(context, labels)
    adults, review, uses_previous_labels = load_adults(context, labels), None, False
    if labels:
        matched = merge_labels(context.snapshot, labels, adults.label_evidence)
        review, uses_previous_labels = _select_review(context, labels, matched)
        if uses_previous_labels:
            # The earlier labels may select other admissions.
            adults = load_adults(context, review.get_labels())
    cohort, labelled = merge_partitions(adults), None
    if review:
        is_case, in_test = np.array(review.is_case), np.array(review.in_test)
        labelled = LabelledSample(cohort.labelled_rows, is_case, in_test, cohort.labelled_mentions)
    return StudyData(
        cohort.admissions,
        cohort.mentions,
        cohort.rule_predictions,
        review,
        labelled,
        uses_previous_labels,
        cohort.has_selection_bias,
        adults.eligibility.excluded_person_count >= context.policy.min_person_count,
        input_digest,
    )
