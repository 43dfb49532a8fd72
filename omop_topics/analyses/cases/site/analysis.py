"""The cases analysis at a site."""

from collections.abc import Iterator, Mapping

import numpy as np

from omop_topics.analyses.cases.shared.tables import AGREEMENT, CONCEPT_SEARCH, DOCUMENTS, NOTICES
from omop_topics.analyses.cases.site.adults import CasesContext
from omop_topics.analyses.cases.site.checks import check_data as check_data
from omop_topics.analyses.cases.site.eligibility import get_requirements as get_requirements
from omop_topics.analyses.cases.site.input_hashes import hash_admission_inputs, hash_labelled_inputs
from omop_topics.analyses.cases.site.learning import FittedModel, fit_models
from omop_topics.analyses.cases.site.review import History
from omop_topics.analyses.cases.site.scored_cohort import store_scored_cohort
from omop_topics.analyses.cases.site.selection_bias import NONRANDOM_LABELS_MESSAGE
from omop_topics.analyses.cases.site.study_data import LabelledSample, StudyData, load_study_data
from omop_topics.analyses.cases.site.validation import (
    aggregate_by_stratum,
    run_external_validation,
    run_internal_validation,
)
from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.exchange.tables import ExactValues
from omop_topics.site.disclosure.aggregates import Aggregate, Population, create_aggregates


def run_round(context: CasesContext) -> list[Aggregate]:
    """Return the round's aggregates: the cohort's in round 1 only, and the labels' whenever they have changed."""
    data = load_study_data(context)
    if len(data.admissions) < context.policy.min_person_count:
        raise AnalysisSkippedError(
            f"Fewer than {context.policy.min_person_count} adults have an admission. Widen [cohort] in study.toml.",
            "too_few_people",
        )
    person_ids = data.admissions.get_integer_column("person_id")
    hashes = hash_admission_inputs(data)
    # Late labels may select other admissions, but a later round with labels releases nothing on unlabelled people.
    describes_all_adults = context.round_number == 1 or data.labelled is None
    populations = [Population("adults with an admission", person_ids, hashes if describes_all_adults else ())]
    aggregates = list(_aggregate_cohort(context, data)) if context.round_number == 1 else []
    models: dict[str, FittedModel] | None = None
    if data.labelled is None:
        models = {}
        aggregates.append(NOTICES.create_values("no_labels"))
    else:
        is_case = data.labelled.is_case
        for label, mask in (("labelled cases", is_case), ("labelled non-cases", ~is_case)):
            rows = data.labelled.rows[mask]
            populations.append(
                Population(label, person_ids[rows], hash_labelled_inputs(data, hashes, rows, is_case[mask]))
            )
        if not all(map(context.was_released, populations[1:])):
            if data.has_selection_bias and not context.local_settings.allow_nonrandom_labels:
                raise UserError(NONRANDOM_LABELS_MESSAGE)
            models = fit_models(context, data)
            aggregates += _aggregate_labelled_sample(context, data, data.labelled, models)
    if data.uses_previous_labels:
        aggregates.append(NOTICES.create_values("labels_kept"))
    aggregates += run_external_validation(context, data)
    if data.review:
        History.from_directory(context.directory).append_review(context.directory, data.review)
    if models is not None:
        store_scored_cohort(context, data, models)
    return create_aggregates(aggregates, *populations)


def _aggregate_cohort(context: CasesContext, data: StudyData) -> Iterator[ExactValues]:
    """Yield the values that describe all adults with an admission, labelled or not."""
    admissions, documents = data.admissions, data.mentions.documents
    person_counts = np.array(data.mentions.document_person_counts)
    yield DOCUMENTS.create_values(
        term=list(documents), name=list(documents.values()), people=person_counts, denominator=len(admissions)
    )
    if data.has_missing_notes:
        yield NOTICES.create_values("notes_missing")
    if "surgical" not in admissions.strata:
        yield NOTICES.create_values("no_specialties")
    if not admissions.has_codes:
        yield NOTICES.create_values("no_codes")
    # Without diagnoses the matrix gives only the prevalence by notes, which the no_codes notice states.
    keys = {"model_site": context.site.name, "method": CONCEPT_SEARCH}
    yield from aggregate_by_stratum(
        AGREEMENT, data.rule_predictions[CONCEPT_SEARCH], admissions.is_coded, admissions.strata, **keys
    )


def _aggregate_labelled_sample(
    context: CasesContext, data: StudyData, labelled: LabelledSample, models: Mapping[str, FittedModel]
) -> Iterator[ExactValues]:
    """Yield the values that depend on the labels."""
    if data.has_selection_bias:
        yield NOTICES.create_values("nonrandom_labels")
    if not models:
        yield NOTICES.create_values("few_labels")
    elif not all(model.features for model in models.values()):
        yield NOTICES.create_values("no_stable_features")
    yield from run_internal_validation(context, data, labelled, models)
