"""Comparison of the sparse training code with dense reference implementations."""

import numpy as np
import pytest
from scipy import optimize, special
from sklearn.linear_model import Ridge

from omop_topics.analyses.orders.site import training
from omop_topics.analyses.orders.site.evaluation import select_topic_count
from omop_topics.analyses.orders.site.item_counts import ItemCounts
from omop_topics.analyses.orders.site.timelines import DAY, HOUR, Timelines

ADMISSIONS, EVENTS_PER_ADMISSION, ITEM_COUNT, ORDER_COUNT = np.arange(200), 12, 25, 18
HORIZONS = np.array([HOUR, DAY])


@pytest.fixture(scope="module")
def timelines():
    rng = np.random.default_rng(3)
    time = np.sort(rng.integers(0, 30 * HOUR, (len(ADMISSIONS), EVENTS_PER_ADMISSION)), axis=1).ravel()
    item = rng.integers(1, ITEM_COUNT, len(time), dtype=np.int32)
    item[(time > 20 * HOUR) & (item < 9)] = 0  # Order 0 is common, but never early.
    terms = np.array([f"drug:{index:02}" for index in range(ITEM_COUNT)])
    discharge_times = np.full(len(ADMISSIONS), 9 * DAY)
    return Timelines(
        terms,
        terms,
        ORDER_COUNT,
        ADMISSIONS // 2,
        discharge_times,
        np.arange(0, len(time) + 1, EVENTS_PER_ADMISSION),
        item,
        time,
    )


@pytest.fixture(scope="module")
def model(timelines):
    return training.fit_recommender(
        timelines, ADMISSIONS, training.fit_topics(timelines.count_first_day_items(ADMISSIONS), [3], 1)[3], HORIZONS
    )


def test_score_orders_base_methods_match_dense_definitions(timelines, model):
    has_item = timelines.count_first_day_items(ADMISSIONS).toarray() > 0
    query = timelines.count_items_before(np.array([5]), np.array([12 * HOUR]))
    scores = model.score_orders(query, np.array([12 * HOUR]))
    assert scores["popularity"][0] == pytest.approx(has_item.mean(axis=0)[:ORDER_COUNT])
    confidence = [has_item[has_item[:, item]].mean(axis=0)[:ORDER_COUNT] for item in query.indices]
    assert scores["association"][0] == pytest.approx(np.mean(confidence, axis=0), rel=1e-5)
    probabilities = model.topics / model.topics.sum(axis=1, keepdims=True)
    assert scores["topics"] == pytest.approx(
        (model.topic_ranker.topics.weights(query) @ probabilities)[:, :ORDER_COUNT], rel=1e-5
    )


def test_infer_weights_single_query_matches_the_kernel(timelines, model):
    queries = timelines.count_items_before(ADMISSIONS[:30], np.arange(30) * HOUR)
    single_weights = [model.topic_ranker.infer_weights(queries[[row]]) for row in range(30)]
    assert np.concatenate(single_weights) == pytest.approx(model.topic_ranker.topics.weights(queries), rel=1e-4)


def test_fit_blend_weights_minimize_the_penalized_loss(timelines, model):
    prediction_times = timelines.build_prediction_times(ADMISSIONS, model.phases)
    queries = timelines.count_items_before(prediction_times.admission, prediction_times.time)
    signals = np.array(model.compute_signals(queries, prediction_times.time)[1], np.float64)
    is_next_order = timelines.find_next_orders(prediction_times, DAY).toarray() > 0
    targets = is_next_order / np.sqrt(np.maximum(is_next_order.sum(axis=1, keepdims=True), 1))

    def compute_loss(weights):
        scores = np.where(queries[:, :ORDER_COUNT].toarray(), -1e9, np.tensordot(weights, signals, 1))
        penalty = training.BLEND_PENALTY * np.sum((weights - training.DEFAULT_BLEND_WEIGHTS) ** 2) / 2
        return penalty - np.sum(targets * special.log_softmax(scores, axis=1))

    expected = optimize.minimize(compute_loss, training.DEFAULT_BLEND_WEIGHTS).x
    assert training.fit_blend(model, timelines, prediction_times, DAY) == pytest.approx(expected, abs=0.02)


def test_fit_recommender_sequence_coefficients_match_sklearn_ridge(timelines, model):
    prediction_times = timelines.build_prediction_times(ADMISSIONS, model.phases)
    has_item = timelines.count_items_before(prediction_times.admission, prediction_times.time).toarray() > 0
    is_next_order = timelines.find_next_orders(prediction_times, DAY).toarray() > 0
    residuals = (is_next_order - model.timing[np.searchsorted(model.phases, prediction_times.time)]) * ~has_item[
        :, :ORDER_COUNT
    ]
    design = has_item / np.sqrt(np.maximum(has_item.sum(axis=1, keepdims=True), 1))
    has_next_order = is_next_order.any(axis=1)
    reference = Ridge(training.RIDGE_PENALTY, fit_intercept=False).fit(
        design[has_next_order], residuals[has_next_order]
    )
    assert model.sequence == pytest.approx(reference.coef_.T, abs=1e-4)


def test_score_orders_late_order_gains_most_from_longer_horizon(timelines, model):
    zeros = np.array([0])
    short_horizon_scores, long_horizon_scores = model.score_orders(timelines.count_items_before(zeros, zeros), zeros)[
        "blend"
    ][:, 0]
    assert (long_horizon_scores - short_horizon_scores).argmax() == 0


def test_select_frequent_terms_rare_items_are_excluded_by_both_thresholds(timelines):
    bags = timelines.count_first_day_items(ADMISSIONS).toarray()
    person_counts, instance_counts = (bags.reshape(-1, 2, ITEM_COUNT).sum(axis=1) > 0).sum(axis=0), bags.sum(axis=0)
    item_counts = ItemCounts.from_timelines(timelines, ADMISSIONS)
    selected_items = timelines.terms.searchsorted(item_counts.select_frequent_terms(52, 78, 1000))
    assert (
        0 < len(selected_items) < ITEM_COUNT
        and selected_items.tolist() == np.flatnonzero((person_counts >= 52) & (instance_counts >= 78)).tolist()
    )
    assert (
        sorted(person_counts[timelines.terms.searchsorted(item_counts.select_frequent_terms(1, None, 5))])
        == sorted(person_counts)[-5:]
    )


def test_select_topic_count_similar_auc_returns_smallest_count():
    assert (
        select_topic_count({k: np.full((5, 1, 3), auc) for k, auc in {2: 0.8, 4: 0.899, 8: 0.9, 16: 0.85}.items()}) == 4
    )
