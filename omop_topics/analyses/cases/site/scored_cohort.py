"""What `site cases` reports. It is stored, so that unchanged inputs need no pass over the snapshot and no fit."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from omop_topics.analyses.cases.site.admissions import Admissions
from omop_topics.analyses.cases.site.adults import CasesContext
from omop_topics.analyses.cases.site.boosting import FoldResult, GridSearchResult, TreeModel, load_booster
from omop_topics.analyses.cases.site.learning import FittedModel, fit_models
from omop_topics.analyses.cases.site.review import History
from omop_topics.analyses.cases.site.splitting import BoolArray
from omop_topics.analyses.cases.site.study_data import StudyData, build_study_data, hash_inputs, read_available_labels
from omop_topics.site.workspace.stored_arrays import load_arrays, store_arrays

COHORT_FILE = "scored_cohort.npz"


@dataclass(frozen=True, repr=False)
class ScoredCohort:
    """The arrays are aligned with `admissions`."""

    admissions: Admissions
    rule_predictions: dict[str, BoolArray]
    is_labelled: BoolArray
    is_case: BoolArray
    in_test: BoolArray
    models: Mapping[str, FittedModel]
    feature_counts: dict[str, csr_array]
    """By method, the mention counts of the model's features."""


def _build_scored_cohort(data: StudyData, models: Mapping[str, FittedModel]) -> ScoredCohort:
    is_labelled, is_case, in_test = np.zeros((3, len(data.admissions)), bool)
    if labelled := data.labelled:
        is_labelled[labelled.rows], is_case[labelled.rows] = True, labelled.is_case
        in_test[labelled.rows] = labelled.in_test
    counts = {method: data.mentions.build_count_matrix(model.features) for method, model in models.items()}
    return ScoredCohort(data.admissions, data.rule_predictions, is_labelled, is_case, in_test, models, counts)


def _compute_key(context: CasesContext, input_digest: str) -> str:
    """Earlier label sets determine which labels are used, and their test split."""
    history = History.from_directory(context.directory).model_dump_json()
    return hashlib.sha256((input_digest + history).encode()).hexdigest()


def _encode_model(model: FittedModel, counts: csr_array) -> dict[str, Any]:
    tree_model, search = model.tree_model, model.tree_model.search
    return {
        "features": np.array([model.features, model.names], str),
        "columns": tree_model.columns,
        "booster": np.frombuffer(tree_model.booster.save_raw() if tree_model.booster else b"", np.uint8),
        "base_log_odds": tree_model.base_log_odds,
        "grid_point": [search.depth, search.tree_count],
        "aucs": [search.training_auc, search.validation_auc],
        "is_validation": [fold.is_validation for fold in search.folds],
        "log_odds": [fold.log_odds for fold in search.folds],
        "data": counts.data,
        "indices": counts.indices,
        "indptr": counts.indptr,
    }


def _load_model(path: Path, method: str, is_training: BoolArray, is_case: BoolArray) -> tuple[FittedModel, csr_array]:
    def load_fields(*names: str) -> list[Any]:
        return load_arrays(path, *(f"{method}.{name}" for name in names))

    grid_point, aucs, *fold_arrays = load_fields("grid_point", "aucs", "is_validation", "log_odds")
    folds = [FoldResult(is_validation, log_odds, {}) for is_validation, log_odds in zip(*fold_arrays, strict=True)]
    (depth, tree_count), (training_auc, validation_auc) = grid_point.tolist(), aucs.tolist()
    search = GridSearchResult(depth, tree_count, folds, training_auc, validation_auc)
    (features, names), columns, booster, base_log_odds = load_fields("features", "columns", "booster", "base_log_odds")
    tree_model = TreeModel(search, columns, load_booster(booster) if len(booster) else None, float(base_log_odds))
    counts = csr_array(tuple(load_fields("data", "indices", "indptr")), shape=(len(is_case), len(features)))
    return FittedModel(tree_model, features.tolist(), names.tolist(), counts[is_training], is_case[is_training]), counts


def store_scored_cohort(context: CasesContext, data: StudyData, models: Mapping[str, FittedModel]) -> ScoredCohort:
    cohort, admissions = _build_scored_cohort(data, models), data.admissions
    arrays: dict[str, Any] = {
        "key": _compute_key(context, data.input_digest),
        "flags": [admissions.is_coded, cohort.is_labelled, cohort.is_case, cohort.in_test],
        "has_codes": admissions.has_codes,
        "methods": np.array(list(models), str),
    }
    groups = {
        "columns": {name: admissions.table[name].to_numpy() for name in admissions.table.column_names},
        "strata": admissions.strata,
        "rules": cohort.rule_predictions,
        **{method: _encode_model(model, cohort.feature_counts[method]) for method, model in models.items()},
    }
    for group, members in groups.items():
        arrays |= {group: list(members)} | {f"{group}.{name}": values for name, values in members.items()}
    store_arrays(context.directory / COHORT_FILE, **arrays)
    return cohort


def _load_scored_cohort(path: Path) -> ScoredCohort:
    def load_group(group: str) -> dict[str, Any]:
        names = load_arrays(path, group)[0].tolist()
        return dict(zip(names, load_arrays(path, *(f"{group}.{name}" for name in names)), strict=True))

    (is_coded, is_labelled, is_case, in_test), has_codes, methods = load_arrays(path, "flags", "has_codes", "methods")
    admissions = Admissions(pa.table(load_group("columns")), load_group("strata"), is_coded, bool(has_codes))
    models, counts = {}, {}
    for method in methods.tolist():
        models[method], counts[method] = _load_model(path, method, is_labelled & ~in_test, is_case)
    return ScoredCohort(admissions, load_group("rules"), is_labelled, is_case, in_test, models, counts)


def get_scored_cohort(context: CasesContext) -> ScoredCohort:
    """Return the stored cohort if the settings, the labels and the site's files are unchanged, or else a new one."""
    labels, path = read_available_labels(context), context.directory / COHORT_FILE
    if path.exists() and load_arrays(path, "key") == [_compute_key(context, hash_inputs(context, labels))]:
        return _load_scored_cohort(path)
    data = build_study_data(context, labels)
    return store_scored_cohort(context, data, fit_models(context, data))
