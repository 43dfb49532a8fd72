"""Each person's contributions to the queries of the cases analysis."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.sparse import csr_array

from omop_topics.analyses.cases.shared.case_definitions import Definition
from omop_topics.analyses.cases.shared.private_queries import (
    HAS_LABEL_SOURCE,
    NONRANDOM_LABELS,
    ConceptPresence,
    ConfusionCells,
    DocumentPresence,
    LabelContrast,
    LabelHistogram,
    MentionPresence,
)
from omop_topics.analyses.cases.shared.tables import ICD
from omop_topics.analyses.cases.site.adults import Adults, CasesContext, load_adults
from omop_topics.analyses.cases.site.forecast import forecast_precision as forecast_precision
from omop_topics.analyses.cases.site.labels import Labels, merge_labels, read_labels
from omop_topics.analyses.cases.site.selection_bias import NONRANDOM_LABELS_MESSAGE, has_selection_bias
from omop_topics.analyses.cases.site.study_data import is_label_source_available
from omop_topics.common.errors import UserError
from omop_topics.privacy.queries import Query
from omop_topics.site.disclosure.contribution_bounds import Contributions, is_in_test_split
from omop_topics.site.disclosure.curator import Contributor, PartitionContributor
from omop_topics.site.execution.partitions import Partitioned

MAX_BATCH_CELLS = 2**19


@dataclass(frozen=True, repr=False)
class _PartitionContributor:
    seed: int
    adults: Adults

    def compute_contributions(self, query: Query, /) -> Iterable[Contributions]:
        mentions, person_ids, is_case = self.adults.mentions, self.adults.person_ids, self.adults.is_case
        match query.parameters:
            case MentionPresence():
                return [Contributions(person_ids, mentions.has_usable_mention()[:, None].astype(np.float64))]
            case DocumentPresence():
                return [Contributions(person_ids, mentions.document_presence, list(mentions.documents))]
            case ConceptPresence():
                return [Contributions(person_ids, mentions.build_count_matrix(mentions.terms).sign(), mentions.terms)]
            case LabelContrast(terms, prevalence):
                presence = mentions.build_count_matrix(terms or ("",)).sign()
                weights = (is_case - prevalence) / np.sqrt(np.maximum(presence.sum(axis=1), 1))
                return [Contributions(person_ids, csr_array(presence.multiply(weights[:, None])))]
            case LabelHistogram(terms):
                patterns = (mentions.build_count_matrix(terms).toarray() > 0) @ 2 ** np.arange(len(terms))
                return [Contributions(person_ids, np.eye(2 ** (len(terms) + 1))[2 * patterns + is_case])]
            case ConfusionCells() as parameters:
                return self._build_confusion_batches(parameters)
        raise TypeError(f"The cases analysis has no contribution for the query {query.name!r}.")

    def _build_confusion_batches(self, parameters: ConfusionCells) -> Iterator[Contributions]:
        adults = self.adults
        reference = adults.is_case if parameters.uses_labels else adults.rule_predictions[ICD]
        in_test = is_in_test_split(adults.person_ids, self.seed)
        definitions = [predictor.rule for predictor in parameters.predictors if isinstance(predictor.rule, Definition)]
        definition_predictions = iter(adults.mentions.apply_definitions(definitions).T if definitions else ())
        in_stratum = np.column_stack([adults.admissions.strata[stratum] for stratum in parameters.strata])
        predictions = np.column_stack(
            [
                adults.rule_predictions[rule] if isinstance(rule, str) else next(definition_predictions)
                for rule in (predictor.rule for predictor in parameters.predictors)
            ]
        )
        is_test_only = np.array([predictor.is_test_only for predictor in parameters.predictors])
        batch_size = max(MAX_BATCH_CELLS // (len(parameters.predictors) * len(parameters.strata)), 1)
        for start in range(0, len(reference), batch_size):
            rows = slice(start, start + batch_size)
            cells = 2 * ~predictions[rows] + ~reference[rows, None]  # The index in CONFUSION_CELLS.
            is_scored = in_test[rows, None] | ~is_test_only
            people, predictors, strata = np.nonzero(is_scored[:, :, None] & in_stratum[rows, None, :])
            columns = np.ravel_multi_index((predictors, strata, cells[people, predictors]), parameters.shape)
            shape = len(cells), np.prod(parameters.shape)
            yield Contributions(adults.person_ids[rows], csr_array((np.ones(len(people)), (people, columns)), shape))


@dataclass(frozen=True)
class CasesContributor:
    context: CasesContext
    declarations: frozenset[str]

    @cached_property
    def _labels(self) -> Labels | None:
        if HAS_LABEL_SOURCE not in self.declarations:
            return None
        return read_labels(self.context.snapshot, self.context.local_settings, requires_both_classes=False)

    def hash_live_inputs(self) -> str:
        """Return a digest of the labels in `labels_table`, which is read from the database in every run."""
        if not self.context.local_settings.labels_table or (labels := self._labels) is None:
            return ""
        rows = sorted(zip(labels.visit_ids.tolist(), labels.is_case.tolist(), strict=True))
        return hashlib.sha256(repr(rows).encode()).hexdigest()

    @cached_property
    def _adults(self) -> Partitioned[Adults]:
        adults = load_adults(self.context, self._labels, requires_rows=False)
        if self._labels:
            merge_labels(self.context.snapshot, self._labels, adults.label_evidence, requires_both_classes=False)
        is_biased = has_selection_bias(evidence.rule_counts for evidence in adults.evidence)
        if is_biased and not self.context.local_settings.allow_nonrandom_labels:
            raise UserError(NONRANDOM_LABELS_MESSAGE)
        return adults.partitions

    @cached_property
    def _labelled_adults(self) -> Partitioned[Adults]:
        return self._adults.transform(Adults.select_labelled)

    def get_partitions(self, query: Query, /) -> Partitioned[PartitionContributor]:
        parameters = query.parameters
        uses_labels = isinstance(parameters, LabelContrast | LabelHistogram) or (
            isinstance(parameters, ConfusionCells) and parameters.uses_labels
        )
        adults = self._labelled_adults if uses_labels else self._adults
        return adults.convert(partial(_PartitionContributor, self.context.study.seed))

    def get_names(self, terms: Sequence[str], /) -> list[str]:
        concepts = self.context.snapshot.concepts

        def get_name(term: str) -> str:
            if term.isdecimal():
                return concepts[int(term)].name or "" if int(term) in concepts else ""
            return term.removeprefix("category:").capitalize() if term.startswith("category:") else ""

        return [get_name(term) for term in terms]


def create_contributor(context: CasesContext) -> Contributor:
    for table in ("visit_occurrence", "note", "note_nlp"):
        context.snapshot.require_table(table)
    declarations = {
        HAS_LABEL_SOURCE: is_label_source_available(context),
        NONRANDOM_LABELS: context.local_settings.allow_nonrandom_labels,
    }
    return CasesContributor(context, frozenset(code for code, is_declared in declarations.items() if is_declared))
