"""Fitting the two tree models on the training split."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from omop_topics.analyses.cases.shared.tables import DOCUMENT_CONCEPT_MODEL, TREE_MODELS
from omop_topics.analyses.cases.site.adults import CasesContext
from omop_topics.analyses.cases.site.boosting import TreeModel, fit_tree_model
from omop_topics.analyses.cases.site.splitting import BoolArray, assign_validation_folds
from omop_topics.analyses.cases.site.study_data import LabelledSample, StudyData
from omop_topics.common.progress import track_progress


@dataclass(frozen=True)
class FittedModel:
    tree_model: TreeModel
    features: list[str]
    """The stable features, most important first."""
    names: list[str]
    """Parallel to `features`."""
    counts: csr_array
    """The training split's mention counts, of shape (training people, len(features))."""
    is_case: BoolArray

    def predict_cases(self, labelled: LabelledSample) -> BoolArray:
        return self.tree_model.predict_log_odds(labelled.mentions.build_count_matrix(self.features)) > 0


def fit_models(context: CasesContext, data: StudyData) -> dict[str, FittedModel]:
    """Return the models by method, or an empty dict if a class of the training split has too few people."""
    if data.labelled is None:
        return {}
    is_training = ~data.labelled.in_test
    rows, is_case = data.labelled.rows[is_training], data.labelled.is_case[is_training]
    if np.bincount(is_case, minlength=2).min() < context.policy.min_person_count:
        return {}
    fold_indices = assign_validation_folds(
        data.admissions.get_integer_column("person_id")[rows], is_case, context.study.seed
    )
    models, mentions = {}, data.labelled.mentions.select_rows(np.flatnonzero(is_training))
    with track_progress("Fitting case models", len(TREE_MODELS)) as advance:
        for method in TREE_MODELS:
            features = mentions.select_common_features(
                method == DOCUMENT_CONCEPT_MODEL, context.policy.min_person_count
            )
            counts = mentions.build_count_matrix(features)
            tree_model = fit_tree_model(counts, is_case, fold_indices, context.settings.top_features)
            stable_features = [features[column] for column in tree_model.columns]
            names = [mentions.get_feature_name(feature) for feature in stable_features]
            models[method] = FittedModel(tree_model, stable_features, names, counts[:, tree_model.columns], is_case)
            advance(1)
    return models
