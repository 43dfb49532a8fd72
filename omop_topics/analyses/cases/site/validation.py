"""Validation statistics of a site's own models and rules, and of the definitions in the request."""

from collections.abc import Iterator, Mapping

import numpy as np

from omop_topics.analyses.cases.shared import tables
from omop_topics.analyses.cases.shared.case_definitions import parse_definitions
from omop_topics.analyses.cases.shared.tables import ALL, CONCEPT_MODEL, LABELLED, TEST
from omop_topics.analyses.cases.site.adults import CasesContext
from omop_topics.analyses.cases.site.learning import FittedModel
from omop_topics.analyses.cases.site.logistic import fit_logistic
from omop_topics.analyses.cases.site.splitting import BoolArray
from omop_topics.analyses.cases.site.study_data import LabelledSample, StudyData
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.tables import ClassSizes, ConfusionMatrices, ExactValues


def count_confusion_cells(predictions: BoolArray, reference: BoolArray) -> dict[str, int]:
    """Return the counts tp, fp, fn and tn of `predictions` against `reference`."""
    tn, fn, fp, tp = np.bincount(2 * predictions + reference, minlength=4).tolist()
    return {"tp": tp, "fp": fp, "fn": fn, "tn": tn}


def aggregate_by_stratum(
    table: ConfusionMatrices, predictions: BoolArray, reference: BoolArray, strata: Mapping[str, BoolArray], **keys: str
) -> Iterator[ExactValues]:
    """Yield one confusion matrix of `table` per stratum mask."""
    for stratum, mask in strata.items():
        yield table.create_values(**count_confusion_cells(predictions[mask], reference[mask]), stratum=stratum, **keys)


def _get_labelled_strata(data: StudyData, labelled: LabelledSample, scored_on: str) -> dict[str, BoolArray]:
    """Return masks over the labelled people, by stratum, restricted to the split `scored_on`."""
    is_scored = labelled.in_test | (scored_on == LABELLED)
    return {name: mask[labelled.rows] & is_scored for name, mask in data.admissions.strata.items()}


def run_internal_validation(
    context: CasesContext, data: StudyData, labelled: LabelledSample, models: Mapping[str, FittedModel]
) -> Iterator[ExactValues]:
    """Yield the confusion matrices, age quartiles, cross-validation results and features of the site's algorithms."""
    rule_predictions = {method: predictions[labelled.rows] for method, predictions in data.rule_predictions.items()}
    model_predictions = {method: model.predict_cases(labelled) for method, model in models.items()}
    predictions_by_split = {
        LABELLED: rule_predictions,
        TEST: model_predictions | rule_predictions if model_predictions else {},
    }
    for scored_on, predictions_by_method in predictions_by_split.items():
        strata = _get_labelled_strata(data, labelled, scored_on)
        for method, predictions in predictions_by_method.items():
            keys = {"model_site": context.site.name, "method": method, "scored_on": scored_on}
            yield from aggregate_by_stratum(tables.CONFUSION, predictions, labelled.is_case, strata, **keys)
    ages = data.admissions.get_integer_column("age")[labelled.rows]
    for label, mask in (("case", labelled.is_case), ("non_case", ~labelled.is_case)):
        lower, median, upper = np.percentile(ages[mask], [25, 50, 75])
        quartiles = {"lower_quartile": lower, "median": median, "upper_quartile": upper}
        yield tables.AGES.create_values(people=mask.sum(), label=label, **quartiles)
    for method, model in models.items():
        yield from _aggregate_cross_validation(method, model)
        if model.features:
            yield from _aggregate_features(context, method, model)


def _aggregate_cross_validation(method: str, model: FittedModel) -> Iterator[ExactValues]:
    search = model.tree_model.search
    for fold_number, fold in enumerate(search.folds, 1):
        cells = count_confusion_cells(fold.log_odds[fold.is_validation] > 0, model.is_case[fold.is_validation])
        yield tables.FOLDS.create_values(**cells, method=method, fold=fold_number)
    class_sizes = ClassSizes(np.bincount(model.is_case))
    yield tables.TUNING.create_values(
        people=len(model.is_case),
        method=method,
        depth=search.depth,
        trees=search.tree_count,
        training_auc=search.training_auc,
        validation_auc=search.validation_auc,
    ).add_evidence(training_auc=class_sizes, validation_auc=class_sizes)


def _aggregate_features(context: CasesContext, method: str, model: FittedModel) -> Iterator[ExactValues]:
    presence = model.counts.toarray() > 0
    person_counts, ranks = presence.sum(axis=0), np.arange(1, len(model.features) + 1)
    # Names only: the count of the leading feature is nearly a margin of the concept search.
    yield tables.FEATURES.create_name_values(
        term=model.features, name=model.names, people=person_counts, method=method, rank=ranks
    )
    shap = model.tree_model.compute_shap_values(model.counts).astype(np.float64)
    yield tables.IMPORTANCE.create_values(
        people=person_counts,
        method=method,
        rank=ranks,
        mean_abs_shap=np.abs(shap).mean(axis=0),
        mean_shap_present=(shap * presence).sum(axis=0) / person_counts,
    )
    if method == CONCEPT_MODEL:
        yield tables.COEFFICIENTS.create_values(
            people=len(presence),
            rank=[tables.INTERCEPT_RANK, *ranks],
            coefficient=fit_logistic(presence, model.is_case, context.policy.min_person_count),
        )


def run_external_validation(context: CasesContext, data: StudyData) -> Iterator[ExactValues]:
    """Yield the matrices of the request's definitions against the labels or, without labels, against the ICD rule."""
    definitions = parse_definitions(context.get_request_table(tables.DEFINITIONS).to_pylist())
    labelled, is_coded = data.labelled, data.rule_predictions.get(tables.ICD)
    if not definitions or (labelled is None and is_coded is None):
        return
    all_predictions = (labelled or data).mentions.apply_definitions(list(definitions.values())).T
    contributed_model = any(site == context.site.name for site, _ in definitions)
    for (site, method), predictions in zip(definitions, all_predictions, strict=True):
        keys = {"model_site": site, "method": method}
        if labelled:
            keys["scored_on"] = TEST if contributed_model and site in (context.site.name, NETWORK) else LABELLED
            strata = _get_labelled_strata(data, labelled, keys["scored_on"])
            reported_strata = strata if site == NETWORK else {ALL: strata[ALL]}
            yield from aggregate_by_stratum(tables.CONFUSION, predictions, labelled.is_case, reported_strata, **keys)
        elif is_coded is not None:
            yield tables.AGREEMENT.create_values(**count_confusion_cells(predictions, is_coded), stratum=ALL, **keys)
