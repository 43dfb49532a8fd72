"""The fitted next-order model: the paper's topic model, two baselines, and a blend of them."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from omop_topics.analyses.orders.shared.protocol import QUERY_PSEUDOCOUNT
from omop_topics.analyses.orders.site.timelines import FloatArray, IntegerArray, binarize_counts
lazy from omop_topics.lda.inference import Topics

SIGNALS = ("topics", "popularity", "association", "lift", "timing", "sequence")
MAX_ITERATIONS = 100
LIFT_PSEUDOCOUNT = 10
"""Admissions with a lift of 1 added to each item's count, which shrinks the lift of rare items."""


class TopicRanker:
    """P(order | patient): the sum over topics of P(order | topic) P(topic | patient)."""

    def __init__(
        self, topics: FloatArray, prior: FloatArray, n_orders: int, pseudocount: float = QUERY_PSEUDOCOUNT
    ) -> None:
        """`pseudocount` items of the average patient are added to `prior`."""
        self._probabilities = topics / topics.sum(axis=1, keepdims=True)
        self._prior = prior + pseudocount * topics.sum(axis=1) / topics.sum()
        self.order_probabilities = self._probabilities[:, :n_orders].astype(np.float32)

    @cached_property
    def topics(self) -> Topics:
        return Topics(self._probabilities, self._prior)

    def __getstate__(self) -> dict[str, object]:
        # The arrays of `topics` would lose their alignment.
        return {name: value for name, value in vars(self).items() if name != "topics"}

    def infer_weights(self, queries: sparse.csr_array) -> FloatArray:
        """Return P(topic | patient), with shape (queries, topics)."""
        return self._infer_query_weights(queries)[None] if queries.shape[0] == 1 else self.topics.weights(queries, 1)

    def _infer_query_weights(self, query: sparse.csr_array) -> FloatArray:
        """Return `Topics.weights` of one row. Loading that kernel would double the time of `site suggest`."""
        probabilities, counts = self._probabilities[:, query.indices], query.data.astype(np.float64)
        prior = self._prior[:, None]
        posterior, responsibilities = prior, np.zeros_like(probabilities)
        for _ in range(min(MAX_ITERATIONS, ceil(sqrt(2 * counts.sum())))):
            responsibilities = probabilities * np.maximum(posterior - np.minimum(counts, 1) * responsibilities, prior)
            responsibilities /= responsibilities.sum(axis=0) + 1e-25
            posterior = prior + responsibilities @ counts[:, None]
        weights: FloatArray = posterior[:, 0] / posterior.sum()
        return weights

    def __call__(self, queries: sparse.csr_array) -> FloatArray:
        probabilities: FloatArray = self.infer_weights(queries).astype(np.float32) @ self.order_probabilities
        return probabilities


def normalize_rows(queries: sparse.csr_array, power: float) -> sparse.csr_array:
    """Return binarized `queries`, with each row divided by its number of distinct items raised to `power`."""
    lengths = np.diff(queries.indptr)
    normalized = binarize_counts(queries)
    normalized.data /= np.repeat(lengths, lengths).astype(np.float32) ** power
    return normalized


def find_nearest_phase(phases: IntegerArray, times: IntegerArray) -> IntegerArray:
    """Return the index of the nearest of the sorted `phases` for each of `times`."""
    return np.searchsorted((phases[1:] + phases[:-1]) / 2, times)


@dataclass(frozen=True)
class Recommender:
    """The field names are the keys of order_model.npz."""

    terms: NDArray[np.str_]
    names: NDArray[np.str_]
    topics: FloatArray
    """Smoothed counts, with shape (topics, items)."""
    prior: FloatArray
    shares: FloatArray
    """The fraction of admissions with each item in their first day."""
    counts: FloatArray
    """The number of admissions with each item in their first day."""
    pairs: FloatArray
    """Shape (items, orders): the number of admissions with both in their first day."""
    phases: IntegerArray
    """Seconds since admission."""
    timing: FloatArray
    """Shape (phases, orders): the probability that a candidate order is placed within the longest horizon."""
    soon: FloatArray
    """Shape (horizons, phases, orders): P(placed within the horizon | placed within the longest horizon)."""
    sequence: FloatArray
    """Shape (items, orders): ridge coefficients, which a query's items add to `timing`."""
    weights: FloatArray
    """The blend weight of each of SIGNALS."""
    whole_days: bool

    @property
    def n_orders(self) -> int:
        return int(self.pairs.shape[1])

    @cached_property
    def topic_ranker(self) -> TopicRanker:
        return TopicRanker(self.topics, self.prior, self.n_orders)

    @cached_property
    def _confidence(self) -> FloatArray:
        return np.ascontiguousarray(self.pairs / np.maximum(self.counts, 1)[:, None], np.float32)

    @cached_property
    def _log_lift(self) -> FloatArray:
        expected = self.shares[: self.n_orders] + 1e-6
        smoothed_confidence = (self.pairs + LIFT_PSEUDOCOUNT * expected) / (self.counts[:, None] + LIFT_PSEUDOCOUNT)
        return np.ascontiguousarray(np.log(smoothed_confidence / expected), np.float32)

    def _compute_base_scores(self, queries: sparse.csr_array) -> dict[str, FloatArray]:
        return {
            "topics": self.topic_ranker(queries),
            "popularity": np.broadcast_to(self.shares[: self.n_orders], (queries.shape[0], self.n_orders)),
            "association": normalize_rows(queries, 1) @ self._confidence,
        }

    def compute_signals(
        self, queries: sparse.csr_array, times: IntegerArray
    ) -> tuple[dict[str, FloatArray], list[FloatArray]]:
        """Return the scores of the base methods, and SIGNALS on a log scale. Each has shape (queries, orders)."""
        base_scores = self._compute_base_scores(queries)
        features = normalize_rows(queries, 0.5)
        timing = self.timing[find_nearest_phase(self.phases, times)]
        return base_scores, [
            np.log(base_scores["topics"] + 1e-6),
            np.log(base_scores["popularity"] + 1e-4),
            np.log(base_scores["association"] + 1e-3),
            features @ self._log_lift,
            np.log(timing),
            np.log(np.maximum(timing + features @ self.sequence, 0) + 1e-2),
        ]

    def score_orders(self, queries: sparse.csr_array, times: IntegerArray) -> dict[str, FloatArray]:
        """Return each method's scores, with shape (queries, orders). The blend's are (horizons, queries, orders)."""
        base_scores, signals = self.compute_signals(queries, times)
        blend = sum(np.float32(weight) * signal for weight, signal in zip(self.weights, signals, strict=True))
        return {"blend": blend + np.log(self.soon[:, find_nearest_phase(self.phases, times)]), **base_scores}
