"""The evaluation protocol: split by person, tune on one split, and score all methods on another."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from threadpoolctl import threadpool_limits

from omop_topics.analyses.orders.shared.protocol import list_horizon_minutes
from omop_topics.analyses.orders.shared.settings import Settings
from omop_topics.analyses.orders.site.ranking import RankingEvaluator, average_by_person, compute_mean_and_error
from omop_topics.analyses.orders.site.recommender import Recommender, TopicRanker
from omop_topics.analyses.orders.site.timelines import (
    HOUR,
    MINUTE,
    FloatArray,
    IntegerArray,
    PredictionTimes,
    Timelines,
    concatenate_timelines,
    expand_ranges,
    sum_by_person,
)
from omop_topics.analyses.orders.site.training import (
    PairCounts,
    fit_blend,
    fit_recommender,
    fit_topics,
    get_default_topic_counts,
    get_phases,
)
from omop_topics.common.progress import track_progress
from omop_topics.site.random_keys import compute_random_keys, mix_bits

FOLD_COUNT = 4
AUC_TOLERANCE = 0.002
TUNING_TRAIN_PERSON_COUNT = 10_000
"""The topic count and blend weights are selected with about as many training people as the paper had."""
MIN_PEOPLE_PER_TOPIC = 50
TUNING_SWEEP_COUNT, MIN_FAST_TUNING_ADMISSIONS = 10, 3000
"""From that many training admissions on, fits with that many sweeps per stage select k as well as full fits do."""
FIT_PERSON_COUNT = 30_000
"""The final topics are fitted to about this many people, or to more if k is large."""
type MetricsByMethod = dict[str, FloatArray]
"""By method: AUC, precision and recall with shape (people, horizons, 3). NaN where a person has no next order."""
type QueryScorer = Callable[[sparse.csr_array, IntegerArray], Iterable[tuple[str, FloatArray]]]
"""Maps queries and their times to each method's name and scores."""


def assign_folds(person_ids: IntegerArray, seed: int) -> IntegerArray:
    """Return each person's fold index. It depends only on the ID and `seed`, so it is the same in every round."""
    return (compute_random_keys(person_ids, seed) >> np.uint64(62)).astype(np.int64)


def is_sampled(person_ids: IntegerArray, seed: int, fraction: float) -> NDArray[np.bool_]:
    """Return whether each person is in a random sample of about `fraction` of all people."""
    # Use the low bits, because `assign_folds` uses the high bits.
    return np.asarray(compute_random_keys(person_ids, seed) % np.uint64(2**32) < fraction * 2**32)


def get_fit_person_count(topic_counts: Sequence[int]) -> int:
    """Return the size of the sample of the training and tuning splits that `tune_model` needs."""
    return max(FIT_PERSON_COUNT, 2 * MIN_PEOPLE_PER_TOPIC * max(topic_counts, default=0))


class Split(NamedTuple):
    """Admission indices, in the paper's proportions: 50%, 25% and 25% of the people."""

    train: IntegerArray
    tune: IntegerArray
    test: IntegerArray

    @classmethod
    def from_person_ids(cls, person_ids: IntegerArray, seed: int, fold: int = 0) -> Split:
        rotated_folds = (assign_folds(person_ids, seed) - fold) % FOLD_COUNT
        return cls(
            np.flatnonzero(rotated_folds > 1), np.flatnonzero(rotated_folds == 1), np.flatnonzero(rotated_folds == 0)
        )

    @property
    def development(self) -> IntegerArray:
        return np.union1d(self.train, self.tune)

    def subsample_people(self, person_ids: IntegerArray, seed: int, train_person_count: int) -> Split:
        """Return the same random fraction of each split's people, with about `train_person_count` in `train`."""
        fraction = train_person_count / max(1, len(np.unique(person_ids[self.train])))
        # `person_ids` may already be a sample, with whose keys these must not be correlated.
        is_selected = is_sampled(mix_bits(person_ids.astype(np.uint64)), seed, fraction)
        return Split(*(admissions[is_selected[admissions]] for admissions in self))


@dataclass(frozen=True)
class EvaluationProtocol:
    """The index times, horizons and cutoffs at which predictions are evaluated."""

    timelines: Timelines
    settings: Settings
    uses: PredictionTimes | None = None
    """Uses of the site's order sets, which replace `index_hours` if present."""
    contents: sparse.csr_array | None = None
    """Shape (order sets, orders): 1 where the set offers the order."""

    @property
    def horizons(self) -> IntegerArray:
        """The horizons in seconds, rounded up to days if the timelines have no times of day."""
        return MINUTE * np.array(list_horizon_minutes(self.settings, self.timelines.whole_days), np.int64)

    def select_admissions(self, admissions: IntegerArray) -> EvaluationProtocol:
        """Return the protocol of the distinct `admissions`, in their order."""
        uses = self.uses
        if uses is not None:
            bounds = uses.admission.searchsorted(admissions), uses.admission.searchsorted(admissions, "right")
            new_admissions, rows = expand_ranges(*bounds)
            uses = uses.select_rows(rows)._replace(admission=new_admissions)
        return replace(self, timelines=self.timelines.select_admissions(admissions), uses=uses)

    def get_prediction_times(self, admissions: IntegerArray) -> PredictionTimes:
        if self.uses is not None:
            return self.uses.select_rows(np.isin(self.uses.admission, admissions))
        hours = [24] if self.timelines.whole_days else self.settings.index_hours
        return self.timelines.build_prediction_times(admissions, np.rint(np.array(hours) * HOUR).astype(np.int64))

    def _evaluate_block(self, block: PredictionTimes, score_queries: QueryScorer) -> Iterator[tuple[str, FloatArray]]:
        """Yield each method's name and metrics, with shape (predictions, horizons, 3)."""
        timelines = self.timelines
        queries = timelines.count_items_before(block.admission, block.time)
        prior_orders = queries[:, : timelines.n_orders]
        next_orders = timelines.find_next_orders(block, self.horizons[-1])
        if self.contents is None:
            evaluator = RankingEvaluator(
                prior_orders, next_orders, np.full(len(block.time), self.settings.top_n), self.horizons
            )
        else:
            offered = self.contents[block.order_set].toarray()
            offered[prior_orders.nonzero()] = 0
            evaluator = RankingEvaluator(prior_orders, next_orders, np.count_nonzero(offered, axis=1), self.horizons)
            yield "order_sets", evaluator.compute_metrics(offered)
        for method, scores in score_queries(queries, block.time):
            yield method, evaluator.compute_metrics(scores)

    def score_methods(self, admissions: IntegerArray, score_queries: QueryScorer) -> MetricsByMethod:
        """Return the per-person mean metrics of each method on `admissions`."""
        prediction_times = self.get_prediction_times(admissions)
        blocks = [dict(self._evaluate_block(block, score_queries)) for block in prediction_times.iter_blocks()]
        person_ids = self.timelines.person[prediction_times.admission]
        return {method: average_by_person(values, person_ids) for method, values in concatenate_metrics(blocks).items()}


def concatenate_protocols(protocols: Sequence[EvaluationProtocol]) -> EvaluationProtocol:
    """Return one protocol with the admissions of all `protocols`, which have different people, sorted by person."""
    timelines = concatenate_timelines([protocol.timelines for protocol in protocols])
    offsets = np.cumsum([0, *(len(protocol.timelines.person) for protocol in protocols)])
    use_groups = [
        protocol.uses._replace(admission=protocol.uses.admission + offset)
        for protocol, offset in zip(protocols, offsets, strict=False)
        if protocol.uses is not None
    ]
    uses = PredictionTimes(*map(np.concatenate, zip(*use_groups, strict=True))) if use_groups else None
    merged = replace(protocols[0], timelines=timelines, uses=uses)
    return merged.select_admissions(np.argsort(timelines.person, kind="stable"))


def concatenate_metrics(groups: Iterable[Mapping[str, FloatArray]]) -> MetricsByMethod:
    """Return each method's arrays concatenated along axis 0. Empty groups are skipped."""
    nonempty_groups = [group for group in groups if group]
    return {
        method: np.concatenate([group[method] for group in nonempty_groups]) for method in (nonempty_groups or [{}])[0]
    }


class TunedModel(NamedTuple):
    model: Recommender
    """Fitted to the training and tuning splits."""
    by_k: MetricsByMethod
    """Metrics on the tuning split, by topic count."""
    person_bags: sparse.csr_array
    """The first-day items of each person whom the topics were fitted to."""


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread. Summation order depends on the thread count, and a seed must give identical bytes."""
    with threadpool_limits(1, user_api="blas"):
        yield


def tune_model(
    protocol: EvaluationProtocol, split: Split, pair_counts: PairCounts, seed: int, topic_counts: tuple[int, ...] = ()
) -> TunedModel:
    """Return the tuned and refitted model. `protocol` may be a sample of the people whom `pair_counts` describes."""
    timelines, horizons = protocol.timelines, protocol.horizons
    topic_counts = topic_counts or get_default_topic_counts(len(split.train))
    train, tune, _ = split.subsample_people(
        timelines.person, seed, max(TUNING_TRAIN_PERSON_COUNT, MIN_PEOPLE_PER_TOPIC * max(topic_counts))
    )
    max_iter = TUNING_SWEEP_COUNT if len(train) >= MIN_FAST_TUNING_ADMISSIONS else None
    topic_models = fit_topics(timelines.count_first_day_items(train), topic_counts, seed, max_iter)

    def tune_weights(k: int) -> FloatArray:
        time_groups = protocol.get_prediction_times(tune), timelines.build_prediction_times(tune, get_phases(timelines))
        tuning_times = PredictionTimes(*map(np.concatenate, zip(*time_groups, strict=True)))
        tuning_model = fit_recommender(timelines, train, topic_models[k], horizons)
        return fit_blend(tuning_model, timelines, tuning_times, horizons[-1])

    with track_progress("Tuning order predictions"), ThreadPoolExecutor(1) as executor:
        by_k = _score_topics(protocol, tune, topic_models)
        k = select_topic_count(by_k)
        weights = executor.submit(tune_weights, k)
        bags = timelines.count_first_day_items(split.development)
        refitted_topics = fit_topics(bags, [k], seed)[k]
        model = fit_recommender(timelines, split.development, refitted_topics, horizons, pair_counts)
        model = replace(model, weights=weights.result())
    person_bags = sum_by_person(bags, timelines.person[split.development])
    return TunedModel(model, {str(k): metrics for k, metrics in by_k.items()}, person_bags)


def select_topic_count(by_k: Mapping[int, FloatArray]) -> int:
    """Return the smallest topic count whose AUC at the longest horizon is within AUC_TOLERANCE of the best.

    A larger count would only split topics.
    """
    auc = {k: np.nan_to_num(compute_mean_and_error(metrics[:, -1, 0])[0]) for k, metrics in by_k.items()}
    return min(k for k in auc if auc[k] >= max(auc.values()) - AUC_TOLERANCE)


def _score_topics(
    protocol: EvaluationProtocol, admissions: IntegerArray, topic_models: Mapping[int, tuple[FloatArray, FloatArray]]
) -> dict[int, FloatArray]:
    rankers = {
        str(k): TopicRanker(*topic_model, protocol.timelines.n_orders) for k, topic_model in topic_models.items()
    }
    metrics_by_k = protocol.score_methods(
        admissions, lambda queries, _: ((k, ranker(queries)) for k, ranker in rankers.items())
    )
    return {k: metrics_by_k.get(str(k), np.empty((0, len(protocol.horizons), 3))) for k in topic_models}
