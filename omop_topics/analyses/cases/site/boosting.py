"""Gradient-boosted trees: grid search, stability selection across folds, refit and TreeSHAP.

All inputs are from the training split. Each fit is single-threaded, so results do not depend on the thread count.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, csr_matrix

from omop_topics.analyses.cases.site.splitting import FOLD_COUNT, BoolArray, Int64Array
from omop_topics.analyses.cases.site.xgboost_loader import import_xgboost
from omop_topics.lda.parallel import run_blocks

if TYPE_CHECKING:
    import xgboost

type Float64Array = NDArray[np.float64]

DEPTHS = (2, 3)
TREE_COUNTS = (15, 30, 60)
LEARNING_RATE = 0.2


@dataclass(frozen=True)
class FoldResult:
    """The output of one fold's model at one grid point."""

    is_validation: BoolArray
    log_odds: Float64Array
    """Shape (training people,), including the rows of the validation fold."""
    gains: dict[int, float]
    """The mean gain of the splits on each column that the trees use."""


@dataclass(frozen=True)
class GridSearchResult:
    depth: int
    tree_count: int
    folds: list[FoldResult]
    training_auc: float
    validation_auc: float


@dataclass(frozen=True)
class TreeModel:
    search: GridSearchResult
    """The cross-validation on all features."""
    columns: Int64Array
    """The column indices of the stable features, most important first."""
    booster: xgboost.Booster | None
    """None if no feature is stable. Every prediction is then `base_log_odds`."""
    base_log_odds: float

    def predict_log_odds(self, counts: csr_array) -> Float64Array:
        """Return the log odds of each row of `counts`, which has shape (people, len(columns))."""
        if self.booster is None:
            return np.full(counts.shape[0], self.base_log_odds)
        return self.booster.predict(_build_dmatrix(counts), output_margin=True).astype(np.float64)

    def compute_shap_values(self, counts: csr_array) -> NDArray[np.float32]:
        """Return each feature's contribution to each row's log odds, with the shape of `counts`."""
        if self.booster is None:
            return np.zeros(counts.shape, np.float32)
        return self.booster.predict(_build_dmatrix(counts), pred_contribs=True)[:, :-1]


def _build_dmatrix(counts: csr_array, labels: BoolArray | None = None) -> xgboost.DMatrix:
    matrix: xgboost.DMatrix = import_xgboost().DMatrix(csr_matrix(counts), label=labels, nthread=1)
    return matrix


def load_booster(content: NDArray[np.uint8]) -> xgboost.Booster:
    """Return the booster whose `save_raw` gave `content`."""
    booster: xgboost.Booster = import_xgboost().Booster({"nthread": 1}, model_file=bytearray(content))
    return booster


def _train_booster(training_matrix: xgboost.DMatrix, depth: int, tree_count: int) -> xgboost.Booster:
    parameters = {"objective": "binary:logistic", "tree_method": "hist", "max_bin": 32, "nthread": 1}
    parameters |= {"max_depth": depth, "eta": LEARNING_RATE}
    # xgboost.train spends longer on its callbacks than on a tree of a few features.
    booster: xgboost.Booster = import_xgboost().Booster(parameters, [training_matrix])
    for iteration in range(tree_count):
        booster.update(training_matrix, iteration)
    return booster


def compute_auc(labels: BoolArray, scores: Float64Array) -> float:
    """Return the probability that a case's score exceeds a non-case's, with a tie counted as one half."""
    non_case_scores, case_scores = np.sort(scores[~labels]), scores[labels]
    lower_counts = np.searchsorted(non_case_scores, case_scores, "left").sum()
    lower_or_tied_counts = np.searchsorted(non_case_scores, case_scores, "right").sum()
    return float(lower_counts + lower_or_tied_counts) / (2 * len(case_scores) * len(non_case_scores))


@dataclass(frozen=True)
class _FoldFit:
    is_validation: BoolArray
    boosters: dict[int, xgboost.Booster]
    """By depth. A model with fewer trees is a prefix of a larger one, so one fit serves all tree counts."""
    validation_aucs: dict[tuple[int, int], float]
    """By (depth, tree count)."""


def _fit_fold(counts: csr_array, labels: BoolArray, is_validation: BoolArray) -> _FoldFit:
    training_matrix = _build_dmatrix(counts[~is_validation], labels[~is_validation])
    validation_matrix = _build_dmatrix(counts[is_validation])
    boosters = {depth: _train_booster(training_matrix, depth, max(TREE_COUNTS)) for depth in DEPTHS}
    aucs = {
        (depth, tree_count): compute_auc(
            labels[is_validation],
            boosters[depth].predict(validation_matrix, output_margin=True, iteration_range=(0, tree_count)),
        )
        for depth, tree_count in product(DEPTHS, TREE_COUNTS)
    }
    return _FoldFit(is_validation, boosters, aucs)


def _search_grid(counts: csr_array, labels: BoolArray, fold_indices: Int64Array, n_jobs: int = -1) -> GridSearchResult:
    """Return the grid point with the highest mean validation AUC. Ties select the simplest model."""
    # Built first, because it imports XGBoost, which two threads must not do at once.
    full_matrix = _build_dmatrix(counts)
    fits = run_blocks(partial(_fit_fold, counts, labels), (fold_indices == fold for fold in range(FOLD_COUNT)), n_jobs)
    aucs = {point: float(np.mean([fit.validation_aucs[point] for fit in fits])) for point in fits[0].validation_aucs}
    # Rounded so that floating-point error does not break a tie.
    depth, tree_count = max(aucs, key=lambda point: round(aucs[point], 12))
    folds = []
    for fit in fits:
        booster = fit.boosters[depth][:tree_count]
        scores = booster.get_score(importance_type="gain")
        gains = {int(name[1:]): float(np.sum(gain)) for name, gain in scores.items()}
        log_odds = booster.predict(full_matrix, output_margin=True).astype(np.float64)
        folds.append(FoldResult(fit.is_validation, log_odds, gains))
    training_aucs = [compute_auc(labels[~fold.is_validation], fold.log_odds[~fold.is_validation]) for fold in folds]
    return GridSearchResult(depth, tree_count, folds, float(np.mean(training_aucs)), aucs[depth, tree_count])


def select_stable_columns(folds: list[FoldResult], top_count: int) -> Int64Array:
    """Return the column indices that are among the `top_count` by gain in every fold."""
    top_columns = [sorted(fold.gains, key=lambda column: (-fold.gains[column], column))[:top_count] for fold in folds]
    return np.array(sorted(set(top_columns[0]).intersection(*top_columns)), np.int64)


def fit_tree_model(
    counts: csr_array, labels: BoolArray, fold_indices: Int64Array, top_count: int, n_jobs: int = -1
) -> TreeModel:
    """Return a model refitted on the stable columns of `counts`, which has shape (people, features).

    `labels` and `fold_indices` have shape (people,). `top_count` is the rank threshold for stability.
    """
    base_log_odds = float(np.log(labels.sum() / (~labels).sum()))
    # XGBoost rejects a matrix with no columns, so substitute one all-zero column.
    search = _search_grid(counts if counts.shape[1] else csr_array((len(labels), 1)), labels, fold_indices, n_jobs)
    columns = select_stable_columns(search.folds, top_count)
    if len(columns) == 0:
        return TreeModel(search, columns, None, base_log_odds)
    stable_search = _search_grid(counts[:, columns], labels, fold_indices, n_jobs)

    def refit_model(columns: Int64Array) -> TreeModel:
        booster = _train_booster(
            _build_dmatrix(counts[:, columns], labels), stable_search.depth, stable_search.tree_count
        )
        return TreeModel(search, columns, booster, base_log_odds)

    importance = np.abs(refit_model(columns).compute_shap_values(counts[:, columns])).mean(axis=0, dtype=np.float64)
    return refit_model(columns[np.argsort(-importance, kind="stable")])
