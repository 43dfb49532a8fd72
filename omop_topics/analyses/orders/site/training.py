"""Recommender training. Each function reads only the admissions passed to it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from omop_topics.analyses.orders.site.recommender import SIGNALS, Recommender, find_nearest_phase, normalize_rows
from omop_topics.analyses.orders.site.timelines import (
    DAY,
    HOUR,
    FloatArray,
    IntegerArray,
    PredictionTimes,
    Timelines,
    binarize_counts,
)
from omop_topics.site.execution.parallel_fit import FitJob, fit_models

PHASE_HOURS = (0, 1, 2, 4, 8, 16)
RIDGE_PENALTY = 30.0
TIMING_PSEUDOCOUNT = 20
MAX_SEQUENCE_PREDICTIONS = 30_000
MAX_BLEND_PREDICTIONS = 2000
MAX_BLEND_CELLS = 2_000_000
DEFAULT_BLEND_WEIGHTS = np.array([{"topics": 0.3, "timing": 0.2, "sequence": 0.5}.get(name, 0) for name in SIGNALS])
MAX_BLEND_ITERATIONS = 50
BLEND_PENALTY = 10.0
"""The L2 penalty that shrinks the blend weights towards DEFAULT_BLEND_WEIGHTS when tuning data is scarce."""


class PairCounts(NamedTuple):
    """Numbers of admissions, by the items in their first day."""

    admission_count: int
    item_counts: FloatArray
    pairs: FloatArray
    """Shape (items, orders)."""

    @classmethod
    def from_timelines(cls, timelines: Timelines, admissions: IntegerArray) -> PairCounts:
        indicators = binarize_counts(timelines.count_first_day_items(admissions))
        item_counts = np.bincount(indicators.indices, minlength=indicators.shape[1]).astype(np.float32)
        return cls(len(admissions), item_counts, (indicators.T @ indicators[:, : timelines.n_orders]).toarray())

    def merge(self, other: PairCounts) -> PairCounts:
        admission_count = self.admission_count + other.admission_count
        return PairCounts(admission_count, self.item_counts + other.item_counts, self.pairs + other.pairs)


def get_default_topic_counts(admission_count: int) -> tuple[int, ...]:
    """Return the powers of two up to 128 that leave at least 30 admissions per topic, and always 2 and 4."""
    return tuple(k for k in (2, 4, 8, 16, 32, 64, 128) if k <= max(4, admission_count / 30))


def fit_topics(
    bags: sparse.csr_array, topic_counts: Sequence[int], seed: int, max_iter: int | None = None
) -> dict[int, tuple[FloatArray, FloatArray]]:
    """Return, by topic count, the smoothed counts (topics, items) with the largest topic first, and the prior."""
    models = fit_models([FitJob(bags, k, seed, max_iter=max_iter) for k in topic_counts], "Fitting order topics")
    return {model.n_components: (model.components_, model.doc_topic_prior_) for model in models}


def get_phases(timelines: Timelines) -> IntegerArray:
    """Return the times since admission, in seconds, at which order timing is estimated."""
    return np.array([0, DAY]) if timelines.whole_days else np.array(PHASE_HOURS) * HOUR


def _sample_prediction_times(prediction_times: PredictionTimes, max_count: int) -> PredictionTimes:
    """Return a deterministic random sample of up to `max_count` prediction times, in their original order."""
    sampled_indices = np.random.default_rng(0).permutation(len(prediction_times.time))[:max_count]
    return prediction_times.select_rows(np.sort(sampled_indices))


def _build_examples(
    timelines: Timelines, prediction_times: PredictionTimes, horizon: int
) -> tuple[sparse.csr_array, sparse.csr_array, IntegerArray]:
    """Return the queries, next orders and times of the predictions that have an order within `horizon`."""
    next_orders = timelines.find_next_orders(prediction_times, horizon)
    nonempty_rows = np.flatnonzero(np.diff(next_orders.indptr))
    prediction_times = prediction_times.select_rows(nonempty_rows)
    return (
        timelines.count_items_before(prediction_times.admission, prediction_times.time),
        next_orders[nonempty_rows],
        prediction_times.time,
    )


def _fit_timing(
    prior_orders: sparse.csr_array,
    next_orders: sparse.csr_array,
    phase_indices: IntegerArray,
    phase_count: int,
    horizons: IntegerArray,
) -> tuple[FloatArray, FloatArray]:
    """Return `Recommender.timing` and `Recommender.soon`, each shrunk towards its average where counts are small."""

    def sum_by_phase(cells: sparse.csr_array, mask: NDArray[np.bool_] | None = None) -> FloatArray:
        flat_indices = np.repeat(phase_indices, np.diff(cells.indptr)) * cells.shape[1] + cells.indices
        return np.bincount(flat_indices, mask, phase_count * cells.shape[1]).reshape(phase_count, -1).astype(np.float32)

    placed_counts = np.array([sum_by_phase(next_orders, next_orders.data <= horizon) for horizon in horizons])
    candidate_counts = np.bincount(phase_indices, minlength=phase_count).astype(np.float32)[:, None] - sum_by_phase(
        prior_orders
    )
    order_means = (placed_counts[-1].sum(axis=0) + 0.5) / (candidate_counts.sum(axis=0) + 1)
    phase_means = (placed_counts.sum(axis=2, keepdims=True) + 1) / (placed_counts[-1].sum(axis=1, keepdims=True) + 1)
    return (
        (placed_counts[-1] + TIMING_PSEUDOCOUNT * order_means) / (candidate_counts + TIMING_PSEUDOCOUNT),
        (placed_counts + TIMING_PSEUDOCOUNT * phase_means) / (placed_counts[-1] + TIMING_PSEUDOCOUNT),
    )


def _fit_sequence(
    timelines: Timelines, admissions: IntegerArray, horizons: IntegerArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return `timing`, `soon` and the coefficients of a ridge regression of timing's residuals on the query."""
    phases = get_phases(timelines)
    prediction_times = _sample_prediction_times(
        timelines.build_prediction_times(admissions, phases), MAX_SEQUENCE_PREDICTIONS
    )
    queries, next_orders, times = _build_examples(timelines, prediction_times, horizons[-1])
    prior_orders, phase_indices = binarize_counts(queries[:, : timelines.n_orders]), find_nearest_phase(phases, times)
    timing, horizon_probabilities = _fit_timing(prior_orders, next_orders, phase_indices, len(phases), horizons)

    design = normalize_rows(queries, 0.5)
    # Observed minus expected orders among the candidates, without a dense (predictions, orders) matrix.
    prior_orders.data = timing[np.repeat(phase_indices, np.diff(prior_orders.indptr)), prior_orders.indices]
    phase_indicators = np.eye(len(phases), dtype=np.float32)[phase_indices]
    residual_products = (design.T @ (binarize_counts(next_orders) + prior_orders)).toarray() - (
        design.T @ phase_indicators
    ) @ timing
    gram = (design.T @ design).toarray()
    gram[np.diag_indices_from(gram)] += RIDGE_PENALTY
    coefficients = linalg.cho_solve(linalg.cho_factor(gram, overwrite_a=True), residual_products)
    return timing, horizon_probabilities, np.ascontiguousarray(coefficients)


def fit_recommender(
    timelines: Timelines,
    admissions: IntegerArray,
    topics: tuple[FloatArray, FloatArray],
    horizons: IntegerArray,
    pair_counts: PairCounts | None = None,
) -> Recommender:
    """Return a Recommender fitted to `admissions`, with default weights. `topics` is one value of `fit_topics`.

    If `admissions` are a sample, `pair_counts` may be those of the population.
    """
    admission_count, counts, pairs = pair_counts or PairCounts.from_timelines(timelines, admissions)
    return Recommender(
        timelines.terms,
        timelines.names,
        *topics,
        counts / np.float32(admission_count),
        counts,
        pairs,
        get_phases(timelines),
        *_fit_sequence(timelines, admissions, horizons),
        DEFAULT_BLEND_WEIGHTS,
        timelines.whole_days,
    )


def fit_blend(model: Recommender, timelines: Timelines, prediction_times: PredictionTimes, horizon: int) -> FloatArray:
    """Return the blend weights that maximize the penalized softmax likelihood of the next orders.

    `prediction_times` must be from admissions that `model` was not fitted to.
    """
    prediction_times = _sample_prediction_times(
        prediction_times, min(MAX_BLEND_PREDICTIONS, MAX_BLEND_CELLS // timelines.n_orders)
    )
    queries, next_orders, times = _build_examples(timelines, prediction_times, horizon)
    if not len(times):
        return DEFAULT_BLEND_WEIGHTS
    signals = np.array(model.compute_signals(queries, times)[1], np.float64).reshape(len(SIGNALS), -1)
    candidate_mask = np.where(queries[:, : timelines.n_orders].toarray(), -np.inf, 0)
    # A prediction's weight is the square root of its order count, because orders are placed in correlated groups.
    targets = normalize_rows(next_orders, 0.5).toarray()
    observed, row_weights = signals @ targets.ravel(), targets.sum(axis=1)

    def compute_loss(weights: FloatArray) -> tuple[float, FloatArray]:
        """Return the loss, and each prediction's softmax over the orders."""
        scores = (weights @ signals).reshape(targets.shape) + candidate_mask
        max_scores = scores.max(axis=1)
        odds = np.exp(scores - max_scores[:, None])
        totals, deviation = odds.sum(axis=1), weights - DEFAULT_BLEND_WEIGHTS
        penalty = BLEND_PENALTY * deviation @ deviation / 2
        return row_weights @ (np.log(totals) + max_scores) - weights @ observed + penalty, odds / totals[:, None]

    # The loss is strictly convex, so Newton's method with backtracking converges in a few iterations.
    weights, (loss, probabilities) = DEFAULT_BLEND_WEIGHTS, compute_loss(DEFAULT_BLEND_WEIGHTS)
    for _ in range(MAX_BLEND_ITERATIONS):
        means = np.einsum("spo,po->sp", signals.reshape(-1, *targets.shape), probabilities)
        gradient = means @ row_weights - observed + BLEND_PENALTY * (weights - DEFAULT_BLEND_WEIGHTS)
        cell_weights = (probabilities * row_weights[:, None]).ravel()
        hessian = [signals @ (signal * cell_weights) for signal in signals] - (means * row_weights) @ means.T
        step = np.linalg.solve(hessian + BLEND_PENALTY * np.eye(len(SIGNALS)), gradient)
        if not gradient @ step > 1e-5 * row_weights.sum():
            break
        while (trial := compute_loss(weights - step))[0] > loss:
            step /= 2
        weights, (loss, probabilities) = weights - step, trial
    return weights
