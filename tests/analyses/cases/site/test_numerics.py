import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from omop_topics.analyses.cases.report.charts import get_point_fields
from omop_topics.analyses.cases.shared.bounds import CountBounds, Proportion, compute_kappa, compute_wilson_interval
from omop_topics.analyses.cases.shared.case_definitions import (
    Definition,
    StableFeature,
    derive_definitions,
    parse_definitions,
    pool_definitions,
    serialize_definitions,
)
from omop_topics.analyses.cases.shared.logistic_regression import fit_binomial
from omop_topics.analyses.cases.site import xgboost_loader
from omop_topics.analyses.cases.site.boosting import FoldResult, compute_auc, fit_tree_model, select_stable_columns
from omop_topics.analyses.cases.site.logistic import fit_logistic
from omop_topics.analyses.cases.site.splitting import assign_validation_folds, draw_test_mask
from omop_topics.common.errors import UserError


def simulate_training_split(person_count=400, noise_feature_count=15):
    rng = np.random.default_rng(0)
    labels = rng.random(person_count) < 0.5
    counts = rng.poisson(0.3, (person_count, noise_feature_count + 1))
    counts[:, 3] = rng.poisson(np.where(labels, 2.5, 0.05))
    return csr_array(counts.astype(np.float32)), labels, assign_validation_folds(np.arange(person_count), labels, 1)


def test_draw_test_mask_any_row_order_is_stratified_and_identical():
    ids, labels = np.arange(3040) * 7 - 500, np.arange(3040) < 1475
    in_test, order = draw_test_mask(ids, labels, 1), np.random.default_rng(0).permutation(3040)
    assert abs(in_test[labels].sum() - 295) <= 4 and abs(in_test[~labels].sum() - 313) <= 4
    assert (draw_test_mask(ids[order], labels[order], 1) == in_test[order]).all()
    assert (draw_test_mask(ids, labels, 2) != in_test).any()


def test_draw_test_mask_different_ids_vary_the_size():
    labels = np.arange(1000) < 500
    assert {draw_test_mask(np.arange(1000) + shift, labels, 1)[labels].sum() for shift in range(80)} == set(
        range(96, 105)
    )


@pytest.mark.parametrize("class_size", [20, 29, 30, 45, 60])
def test_assign_validation_folds_small_sample_has_both_classes_in_each_fold(class_size):
    labels = np.arange(2 * class_size) < class_size
    for seed in range(60):
        folds = assign_validation_folds(np.arange(len(labels)), labels, seed)
        assert set(folds[labels]) == set(folds[~labels]) == set(range(5))


def test_select_stable_columns_top_in_every_fold_is_selected():
    gains = [{0: 9, 1: 5, 2: 4}, {0: 1, 1: 5, 2: 4, 3: 0.5}, {1: 2, 2: 1, 0: 7}]
    folds = [FoldResult(None, None, fold_gains) for fold_gains in gains]
    assert select_stable_columns(folds, top_count=2).tolist() == [1]
    assert select_stable_columns(folds, top_count=4).tolist() == [0, 1, 2]


def test_fit_tree_model_any_thread_count_finds_the_same_signal():
    counts, labels, folds = simulate_training_split()
    serial, parallel = (fit_tree_model(counts, labels, folds, 5, n_jobs) for n_jobs in (1, 4))
    assert serial.columns[0] == 3 and serial.search.validation_auc > 0.9
    assert serial.booster.save_raw() == parallel.booster.save_raw()
    stable = counts[:, serial.columns]
    assert np.ptp(serial.predict_log_odds(stable) - serial.compute_shap_values(stable).sum(axis=1)) < 1e-4


def test_fit_tree_model_no_features_predicts_the_base_rate():
    _, labels, folds = simulate_training_split()
    model = fit_tree_model(csr_array((400, 0), dtype=np.float32), labels, folds, 5)
    assert model.predict_log_odds(csr_array((2, 0))) == pytest.approx([np.log(labels.sum() / (~labels).sum())] * 2)


def test_fit_logistic_pseudocounts_equal_synthetic_rows():
    counts, labels, _ = simulate_training_split(noise_feature_count=4)
    presence, synthetic_rows = counts.toarray() > 0, np.repeat(np.eye(6, 5), 40, axis=0)
    reference = LogisticRegression(alpha=0, tol=1e-10).fit(
        np.vstack([presence, synthetic_rows]), [*labels, *[0, 1] * 120]
    )
    assert fit_logistic(presence, labels, 20) == pytest.approx([*reference.intercept_, *reference.coef_[0]], abs=1e-3)


def test_fit_logistic_few_false_negatives_are_not_determined_by_the_intercept():
    def fit_rounded_intercept(false_negatives, true_negatives):
        sizes = [200, 12, false_negatives, true_negatives]
        return round(
            fit_logistic(np.repeat([1, 1, 0, 0], sizes)[:, None] > 0, np.repeat([1, 0, 1, 0], sizes) > 0, 20)[0], 1
        )

    for true_negatives in (25, 240):
        released = [fit_rounded_intercept(false_negatives, true_negatives) for false_negatives in range(12)]
        assert all(released.count(released[false_negatives]) > 1 for false_negatives in range(1, 11))


def test_proportion_any_count_within_bounds_is_covered():
    proportion = Proportion(CountBounds(41, 50), CountBounds(0, 10, is_suppressed=True))
    assert proportion.value is None and proportion.format_percent() == "80\N{EN DASH}100%"
    for successes, failures in product(range(41, 51), range(11)):
        expected = binomtest(successes, successes + failures).proportion_ci(method="wilson")
        assert compute_wilson_interval(successes, successes + failures) == pytest.approx(expected, abs=1e-6)
        assert proportion.low <= successes / (successes + failures) <= proportion.high
        assert proportion.interval[0] <= expected.low + 1e-6 and expected.high - 1e-6 <= proportion.interval[1]


def test_format_with_interval_suppressed_cell_shows_the_chart_interval():
    proportion = Proportion(CountBounds(71, 80), CountBounds(0, 10, is_suppressed=True))
    assert get_point_fields(proportion) == {
        "value": None,
        "low": pytest.approx(0.7874, abs=1e-4),
        "high": pytest.approx(1),
    }
    assert proportion.format_with_interval() == "87\N{EN DASH}100% (78\N{EN DASH}100)"


def test_import_xgboost_without_openmp_names_libomp(tmp_path, monkeypatch):
    (package := tmp_path / "xgboost").mkdir()
    (package / "__init__.py").write_text("raise ValueError('XGBoost Library could not be loaded')")
    (package / "compat.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xgboost", raising=False)
    monkeypatch.setattr(xgboost_loader, "_PRIVATE_NAME", "broken_xgboost")
    with pytest.raises(UserError, match="brew install libomp"):
        xgboost_loader.import_xgboost.__wrapped__()


def test_import_xgboost_new_process_skips_sklearn_and_leaves_the_public_package_complete():
    script = f"""
import sys
from {xgboost_loader.__name__} import import_xgboost
assert import_xgboost().Booster and "sklearn" not in sys.modules
import xgboost
assert xgboost.XGBClassifier(n_estimators=1).fit([[0], [1]], [0, 1]).predict([[0]]).shape == (1,)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compute_auc_tied_scores_matches_scikit_learn():
    counts, labels, _ = simulate_training_split()
    scores = counts.toarray()[:, 3]
    assert compute_auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)


def test_fit_binomial_nearly_separated_classes_gives_the_exact_log_odds():
    coefficients = fit_binomial(np.array([[1.0, 0], [1, 1]]), np.array([0.5, 1e7]), np.array([1e7, 0.5]))
    assert coefficients == pytest.approx(np.log(2e7) * np.array([-1, 2]))


def test_compute_kappa_exact_counts_matches_scikit_learn():
    sizes = {"tp": 30, "fp": 25, "fn": 12, "tn": 70}
    notes, codes = (np.repeat(predictions, list(sizes.values())) for predictions in ([1, 1, 0, 0], [1, 0, 1, 0]))
    assert compute_kappa({cell: CountBounds(count, count) for cell, count in sizes.items()}) == pytest.approx(
        cohen_kappa_score(notes, codes)
    )


def test_derive_definitions_mixed_features_selects_strong_positive_concepts():
    features = [
        StableFeature("concept_model", 1, "1", "strong", 3.0, 4.0),
        StableFeature("concept_model", 2, "2", "against", 2.0, -2.0),
        StableFeature("concept_model", 3, "3", "weak", 0.2, 1.0),
        StableFeature("document_concept_model", 1, "9|1", "", 1.0, 2.0),
        StableFeature("document_concept_model", 2, "9|3", "", 1.0, 2.0),
    ]
    derived = derive_definitions(features, {1: 4.0, 2: -1.0, 3: 0.0}, -2.0)
    assert derived == {
        "derived_search": Definition(-0.5, {"1": 1}),
        "derived_document_search": Definition(-0.5, {"9|1": 1}),
        "logistic_model": Definition(-2.0, {"1": 4.0, "2": -1.0}),
    }
    assert parse_definitions(serialize_definitions({"west": derived})) == {
        ("west", method): definition for method, definition in derived.items()
    }


def test_pool_definitions_any_site_order_gives_majorities_and_means():
    sites = [
        {
            "derived_search": Definition.create_search(terms),
            "logistic_model": Definition(-size, dict.fromkeys(terms, size)),
        }
        for terms, size in ((["a", "b"], 3.0), (["a"], 2.0), (["a", "c"], 0.6), (["a", "b"], 1.0))
    ]
    assert pool_definitions(sites) == pool_definitions(sites[::-1])
    assert pool_definitions(sites)["derived_search"].weights == {"a": 1, "b": 1}
    assert pool_definitions(sites)["logistic_model"] == Definition(-1.65, {"a": 1.65, "b": 1.0, "c": 0.15})
    assert pool_definitions(sites[:1]) == {}
