"""The pass over the snapshot that reduces each partition to one admission per adult, with its mentions and label."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter

import numpy as np
import pyarrow as pa

from omop_topics.analyses.cases.shared.settings import Settings, SiteSettings
from omop_topics.analyses.cases.shared.tables import CONCEPT_SEARCH, ICD
from omop_topics.analyses.cases.site.admissions import Admissions, read_admissions
from omop_topics.analyses.cases.site.documents import read_categories
from omop_topics.analyses.cases.site.eligibility import (
    EligibilityCounts,
    apply_site_eligibility,
    create_eligible_admissions,
    get_requirements,
    require_eligible_admissions,
    require_source_rows,
)
from omop_topics.analyses.cases.site.features import Mentions
from omop_topics.analyses.cases.site.labels import NO_LABELS, LabelEvidence, Labels, MatchedLabels, match_labels
from omop_topics.analyses.cases.site.mention_reader import MentionCounts, read_mentions
from omop_topics.analyses.cases.site.selection_bias import RuleCounts, count_predictions
from omop_topics.analyses.cases.site.splitting import BoolArray, Int64Array
from omop_topics.analyses.cases.site.surgical_list import read_surgical_list, validate_surgical_list
from omop_topics.site.analysis import SiteContext
from omop_topics.site.cdm.clinical.visit_references import find_visit_candidates
from omop_topics.site.execution.partitions import Partitioned

type CasesContext = SiteContext[Settings, SiteSettings]


@dataclass(frozen=True, repr=False)
class Evidence:
    """What the driver needs from one partition to validate the inputs. Its size is bounded by the site's files."""

    eligibility: EligibilityCounts
    mention_counts: MentionCounts
    has_usable_mention: bool
    rule_counts: RuleCounts
    labels: LabelEvidence | None
    surgical_candidates: pa.Table | None


@dataclass(frozen=True, repr=False)
class Adults:
    """One admission of each adult in a partition. All members are aligned by row index."""

    admissions: Admissions
    mentions: Mentions
    is_labelled: BoolArray
    is_case: BoolArray

    @cached_property
    def person_ids(self) -> Int64Array:
        return self.admissions.get_integer_column("person_id")

    @property
    def rule_predictions(self) -> dict[str, BoolArray]:
        return {CONCEPT_SEARCH: self.mentions.has_study_concept, ICD: self.admissions.is_coded}

    def select_labelled(self) -> Adults:
        rows = np.flatnonzero(self.is_labelled)
        admissions, mentions = self.admissions.select_rows(rows), self.mentions.select_rows(rows)
        return Adults(admissions, mentions, self.is_labelled[rows], self.is_case[rows])


@dataclass(frozen=True, repr=False)
class SiteAdults:
    partitions: Partitioned[Adults]
    evidence: list[Evidence]
    eligibility: EligibilityCounts

    @property
    def label_evidence(self) -> list[LabelEvidence]:
        return [evidence.labels for evidence in self.evidence if evidence.labels]


@dataclass(frozen=True, repr=False)
class _TaskInputs:
    """The contents of the site's files, which a task cannot read."""

    labels: pa.Table | MatchedLabels
    surgical_references: pa.Table | None
    categories: dict[str, str]
    requires_rows: bool
    excludes_noteless: bool | None = None


@dataclass(frozen=True, repr=False)
class _PartitionResult:
    adults: Adults
    evidence: Evidence


def _read_partition(inputs: _TaskInputs, context: CasesContext) -> _PartitionResult:
    snapshot, settings = context.snapshot, context.settings
    if inputs.requires_rows:
        require_source_rows(snapshot)
    eligibility = create_eligible_admissions(snapshot, settings, inputs.excludes_noteless)
    label_evidence, labels, surgical_candidates = None, inputs.labels, None
    if not isinstance(labels, MatchedLabels):
        label_evidence = match_labels(snapshot, labels)
        labels = label_evidence.matched
    if inputs.surgical_references is not None:
        surgical_candidates = find_visit_candidates(snapshot, inputs.surgical_references)
    admissions = read_admissions(snapshot, settings, context.local_settings, labels, surgical_candidates)
    mentions, mention_counts = read_mentions(snapshot, settings.concepts, inputs.categories, len(admissions))
    person_ids = admissions.get_integer_column("person_id")
    is_labelled = np.isin(person_ids, labels.person_ids)
    adults = Adults(admissions, mentions, is_labelled, np.isin(person_ids, labels.person_ids[labels.is_case]))
    has_usable_mention = bool(mentions.has_usable_mention().any())
    rule_counts = count_predictions(adults.rule_predictions, is_labelled)
    return _PartitionResult(
        adults,
        Evidence(eligibility, mention_counts, has_usable_mention, rule_counts, label_evidence, surgical_candidates),
    )


def load_adults(
    context: CasesContext, labels: Labels | MatchedLabels | None, *, requires_rows: bool = True
) -> SiteAdults:
    """Return the adults of every partition. The caller must pass their `label_evidence` to `merge_labels`.

    With `requires_rows`, raise AnalysisSkippedError if the cohort has no mention or no admission.
    """
    local_settings = context.local_settings
    surgical_list = read_surgical_list(path) if (path := local_settings.surgical_visits) else None
    inputs = _TaskInputs(
        labels.references if isinstance(labels, Labels) else labels or NO_LABELS,
        surgical_list.references if surgical_list else None,
        read_categories(path) if (path := local_settings.document_types) else {},
        requires_rows,
    )

    def run_pass(excludes_noteless: bool | None) -> tuple[SiteAdults, EligibilityCounts]:
        task = partial(_read_partition, replace(inputs, excludes_noteless=excludes_noteless))
        results = context.partition(get_requirements(context)).transform(task, "Reading admissions and mentions")
        evidence = list(results.map(attrgetter("evidence")))
        counts = sum((partition.eligibility for partition in evidence), EligibilityCounts())
        return SiteAdults(results.convert(attrgetter("adults")), evidence, counts), counts

    adults, counts = apply_site_eligibility(run_pass)
    if requires_rows:
        require_eligible_admissions(counts)
    if surgical_list:
        candidates = (evidence.surgical_candidates for evidence in adults.evidence)
        validate_surgical_list(context.snapshot, surgical_list, candidates)
    return adults
