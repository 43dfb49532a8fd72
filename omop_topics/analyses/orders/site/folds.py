"""One fold of a site's admissions: its items, and the partition tasks that train and score its model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from omop_topics.analyses.orders.shared.protocol import is_order
from omop_topics.analyses.orders.shared.settings import Settings
from omop_topics.analyses.orders.site.admissions import PartitionAdmissions, SiteAdmissions
from omop_topics.analyses.orders.site.evaluation import (
    EvaluationProtocol,
    MetricsByMethod,
    QueryScorer,
    Split,
    TunedModel,
    concatenate_metrics,
    concatenate_protocols,
    get_fit_person_count,
    is_sampled,
    limit_blas_threads,
    tune_model,
)
from omop_topics.analyses.orders.site.item_counts import ItemCounts, sort_terms
from omop_topics.analyses.orders.site.recommender import Recommender
from omop_topics.analyses.orders.site.timelines import FloatArray, IntegerArray
from omop_topics.analyses.orders.site.training import PairCounts
from omop_topics.common.errors import AnalysisSkippedError
from omop_topics.site.execution.partitions import Partitioned


class FoldPartition(NamedTuple):
    protocol: EvaluationProtocol
    split: Split


@dataclass(frozen=True)
class FoldDefinition:
    """What a task needs to select a fold's items and splits in its partition."""

    index: int
    seed: int
    settings: Settings
    terms: list[str]
    """The items that are frequent outside the test split."""
    names: list[str]
    order_count: int
    contents: sparse.csr_array | None
    """Of the order sets, if predictions are made at their uses."""

    def create_partition(self, admissions: PartitionAdmissions) -> FoldPartition:
        timelines = admissions.timelines[self.index].reindex_items(self.terms, self.order_count, self.names)
        uses = None if self.contents is None else admissions.uses
        return self.split_people(EvaluationProtocol(timelines, self.settings, uses, self.contents))

    def split_people(self, protocol: EvaluationProtocol) -> FoldPartition:
        return FoldPartition(protocol, Split.from_person_ids(protocol.timelines.person, self.seed, self.index))


def _sample_development(seed: int, fraction: float, partition: FoldPartition) -> EvaluationProtocol:
    protocol, admissions = partition.protocol, partition.split.development
    return protocol.select_admissions(admissions[is_sampled(protocol.timelines.person[admissions], seed, fraction)])


def _read_training_data(seed: int, fraction: float, partition: FoldPartition) -> tuple[EvaluationProtocol, PairCounts]:
    pair_counts = PairCounts.from_timelines(partition.protocol.timelines, partition.split.development)
    return _sample_development(seed, fraction, partition), pair_counts


def _score_test_split(score_queries: QueryScorer, partition: FoldPartition) -> MetricsByMethod:
    return partition.protocol.score_methods(partition.split.test, score_queries)


def _score_with_model(
    model: Recommender, queries: sparse.csr_array, times: IntegerArray
) -> list[tuple[str, FloatArray]]:
    return list(model.score_orders(queries, times).items())


@dataclass(frozen=True)
class Fold:
    definition: FoldDefinition
    person_count: int
    """The number of people outside the test split."""
    item_counts: ItemCounts
    """Of all items, outside the test split."""
    admissions: Partitioned[PartitionAdmissions]

    @property
    def partitions(self) -> Partitioned[FoldPartition]:
        return self.admissions.convert(self.definition.create_partition)

    def add_context_items(self, terms: set[str]) -> Fold:
        """Return the fold with those of `terms` that the site has, as context items that are never candidates."""
        definition, names = self.definition, self.item_counts.names
        all_terms = definition.terms + sort_terms((terms & names.keys()) - set(definition.terms))
        return replace(self, definition=replace(definition, terms=all_terms, names=[names[term] for term in all_terms]))

    def sample_development(self, person_count: int) -> EvaluationProtocol:
        """Return the admissions of about `person_count` people outside the test split, whatever the partitioning."""
        task = partial(_sample_development, self.definition.seed, person_count / self.person_count)
        return concatenate_protocols(list(self.partitions.map(task, "Sampling admissions")))

    @limit_blas_threads()
    def fit_model(self, topic_counts: tuple[int, ...] = ()) -> TunedModel:
        """Return the model, tuned and fitted outside the test split. `topic_counts` overrides the setting `k`."""
        definition, samples, pair_counts = self.definition, [], None
        topic_counts = topic_counts or definition.settings.k
        task = partial(_read_training_data, definition.seed, get_fit_person_count(topic_counts) / self.person_count)
        for sample, partition_counts in self.partitions.map(task, "Sampling admissions"):
            samples.append(sample)
            pair_counts = partition_counts if pair_counts is None else pair_counts.merge(partition_counts)
        assert pair_counts is not None
        protocol, split = definition.split_people(concatenate_protocols(samples))
        del samples
        return tune_model(protocol, split, pair_counts, definition.seed, topic_counts)

    @limit_blas_threads()
    def score_methods(self, score_queries: QueryScorer) -> MetricsByMethod:
        """Return the metrics of each person in the test split. `score_queries` must be picklable."""
        task = partial(_score_test_split, score_queries)
        return concatenate_metrics(self.partitions.map(task, "Scoring order predictions"))

    def score_model(self, model: Recommender) -> MetricsByMethod:
        return self.score_methods(partial(_score_with_model, model))


def build_fold(admissions: SiteAdmissions, fold_index: int) -> Fold | None:
    """Return the fold, or None if it has no training admissions or under 2 orders. Fold 0's model is released."""
    context, order_sets, item_counts = admissions.context, admissions.order_sets, admissions.item_counts[fold_index]
    settings = context.settings
    terms = item_counts.select_frequent_terms(context.policy.min_cell_count, settings.min_instances, settings.max_items)
    orders = list(filter(is_order, terms))
    _, tune_count, *train_counts = np.roll(admissions.test_counts, -fold_index).tolist()
    if len(orders) < 2 or not any(train_counts):
        return None
    contents = order_sets.contents.build_matrix(orders) if order_sets and admissions.has_uses else None
    names = [item_counts.names[term] for term in terms]
    definition = FoldDefinition(fold_index, context.study.seed, settings, terms, names, len(orders), contents)
    return Fold(definition, tune_count + sum(train_counts), item_counts, admissions.partitions)


def build_released_fold(admissions: SiteAdmissions) -> Fold:
    """Return fold 0. Raise AnalysisSkippedError if there are too few people or orders."""
    policy = admissions.context.policy
    if admissions.person_count < policy.min_person_count:
        raise AnalysisSkippedError(
            f"Fewer than {policy.min_person_count} people have an admission. Widen [cohort] in study.toml, "
            "or check [visit_concepts] inpatient in site.toml.",
            "too_few_people",
        )
    if (fold := build_fold(admissions, 0)) is None:
        raise AnalysisSkippedError(
            f"Too few orders are shared by {policy.min_cell_count} people in their first day. Widen [cohort] in "
            "study.toml, or lower min_instances.",
            "too_few_people",
        )
    return fold
