"""Each person's contributions to the queries of the orders analysis."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np
import pyarrow as pa
from scipy import sparse

from omop_topics.analyses.orders.shared import queries, tables
from omop_topics.analyses.orders.shared.protocol import is_order
from omop_topics.analyses.orders.shared.settings import Settings
from omop_topics.analyses.orders.site.declarations import create_declared_reader, find_contradictions
from omop_topics.analyses.orders.site.evaluation import EvaluationProtocol
from omop_topics.analyses.orders.site.forecast import forecast_precision as forecast_precision
from omop_topics.analyses.orders.site.items import OrdersContext, partition_items
from omop_topics.analyses.orders.site.order_sets import OrderSetContents, OrderSets, UseEvidence, read_order_sets
from omop_topics.analyses.orders.site.private_ranking import NoisyModelRanker, list_context_items, score_task
from omop_topics.analyses.orders.site.timelines import (
    FloatArray,
    IntegerArray,
    PredictionTimes,
    Timelines,
    binarize_counts,
)
from omop_topics.analyses.orders.site.usage import compute_usage_measures
from omop_topics.common.errors import UserError
from omop_topics.common.files import write_file
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.privacy.queries import Query
from omop_topics.privacy.topic_refinement import TermModel
from omop_topics.site.disclosure.contribution_bounds import Contributions, is_in_test_split
from omop_topics.site.disclosure.curator import PartitionContributor
from omop_topics.site.disclosure.topic_contributions import TermBatch, compute_topic_contributions
from omop_topics.site.execution.inferences import is_reference_partition
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.tabular.spreadsheet import encode_csv

PEOPLE_PER_BLOCK = 5000


@dataclass(frozen=True, eq=False, repr=False)
class BagContributions:
    """One partition's first-day items in the training split."""

    batch: TermBatch

    def compute_contributions(self, query: Query, /) -> Iterable[Contributions]:
        match parameters := query.parameters:
            case queries.TopicPeopleParameters():
                return self._compute_topic_membership(parameters.model)
            case queries.RareOrderParameters():
                return self._compute_rare_orders(parameters.excluded_terms)
            case queries.RareOrderTopicParameters():
                return self._compute_rare_order_topics(parameters.model, parameters.orders)
        return compute_topic_contributions(query, [self.batch])

    def _infer_weights(self, model: TermModel) -> Iterator[tuple[IntegerArray, sparse.csr_array, FloatArray]]:
        """Yield person IDs, item counts and topic weights for blocks of the training split."""
        if not model.terms:
            return
        batch = self.batch
        ranker, person_ids = NoisyModelRanker(model, batch.terms), np.asarray(batch.person_ids)
        for start in range(0, len(person_ids), PEOPLE_PER_BLOCK):
            counts = batch.counts[start : start + PEOPLE_PER_BLOCK]
            yield person_ids[start : start + PEOPLE_PER_BLOCK], counts, ranker.infer_weights(counts)

    def _compute_topic_membership(self, model: TermModel) -> Iterator[Contributions]:
        for person_ids, _, weights in self._infer_weights(model):
            yield Contributions(person_ids, (weights > tables.MIN_TOPIC_WEIGHT).astype(np.float64))

    def _compute_rare_orders(self, excluded_terms: Sequence[str]) -> Iterator[Contributions]:
        batch = self.batch
        orders = sorted(set(filter(is_order, batch.terms)) - set(excluded_terms))
        yield Contributions(
            batch.person_ids, binarize_counts(reindex_columns(batch.counts, batch.terms, orders)), orders
        )

    def _compute_rare_order_topics(self, model: TermModel, orders: Sequence[str]) -> Iterator[Contributions]:
        for person_ids, counts, weights in self._infer_weights(model) if orders else ():
            indicators = binarize_counts(reindex_columns(counts, self.batch.terms, orders))
            # Squaring removes the prior's weight from the topics that the person does not have.
            weights = weights**2 / (weights**2).sum(axis=1, keepdims=True)
            blocks = [indicators.multiply(topic_weights[:, None]) for topic_weights in weights.T]
            yield Contributions(person_ids, sparse.hstack(blocks, "csr"))


@dataclass(frozen=True, eq=False, repr=False)
class AccuracyContributions:
    """One partition's metrics for a RankingTask, in the test split."""

    person_ids: IntegerArray
    metrics: FloatArray

    def compute_contributions(self, query: Query, /) -> Iterable[Contributions]:
        parameters = query.parameters
        assert isinstance(parameters, queries.AccuracyParameters)
        yield Contributions(
            self.person_ids, parameters.encoding.encode_values(self.metrics[:, parameters.horizon_index])
        )


@dataclass(frozen=True, eq=False, repr=False)
class AdmissionContributions:
    """One partition's timelines. The last three fields are None if the site has no order sets."""

    timelines: Timelines
    settings: Settings
    seed: int
    contents: OrderSetContents | None = None
    uses: PredictionTimes | None = None
    use_evidence: UseEvidence | None = None

    def count_training_items(self) -> BagContributions:
        admissions = np.flatnonzero(~is_in_test_split(self.timelines.person, self.seed))
        return BagContributions(
            TermBatch(*self.timelines.count_person_items(admissions), self.timelines.terms.tolist())
        )

    def score_test_split(self, task: queries.RankingTask) -> AccuracyContributions:
        protocol = self._create_protocol(task.candidates, list_context_items(task), task.at_set_uses)
        admissions = np.flatnonzero(is_in_test_split(self.timelines.person, self.seed))
        return AccuracyContributions(*score_task(task, protocol, admissions))

    def find_names(self, terms: frozenset[str]) -> dict[str, str]:
        items = zip(self.timelines.terms.tolist(), self.timelines.names.tolist(), strict=True)
        return {term: name for term, name in items if term in terms}

    def _create_protocol(
        self, orders: Sequence[str], context_items: Sequence[str], at_set_uses: bool
    ) -> EvaluationProtocol:
        timelines = self.timelines.reindex_items([*orders, *context_items], len(orders))
        if not at_set_uses or self.contents is None:
            return EvaluationProtocol(timelines, self.settings)
        return EvaluationProtocol(timelines, self.settings, self.uses, self.contents.build_matrix(orders))

    def compute_contributions(self, query: Query, /) -> Iterable[Contributions]:
        match parameters := query.parameters:
            case queries.UsageParameters():
                return self._compute_usage(parameters.orders)
            case queries.SetPeopleParameters():
                return self._compute_set_membership()
        assert isinstance(parameters, queries.AdmittedParameters)
        person_ids = np.unique(self.timelines.person)
        return [Contributions(person_ids, np.ones((len(person_ids), 1)))]

    def _compute_usage(self, orders: Sequence[str]) -> Iterator[Contributions]:
        protocol = self._create_protocol(orders, (), at_set_uses=True)
        assert protocol.contents is not None and self.uses is not None
        if len(self.uses.time):
            measures = compute_usage_measures(protocol.timelines, self.uses, protocol.contents)
            values = np.column_stack([measures[name] / limit for name, limit in queries.USAGE_LIMITS.items()])
            person_ids = np.unique(self.timelines.person[self.uses.admission])
            yield Contributions(person_ids, queries.USAGE_ENCODING.encode_values(values))

    def _compute_set_membership(self) -> Iterator[Contributions]:
        assert self.contents is not None and self.uses is not None
        numbers = range(1, len(self.contents.names) + 1)
        sizes = Counter(set_index + 1 for set_index, _, _ in self.contents.members)
        person_ids, rows = np.unique(self.timelines.person[self.uses.admission], return_inverse=True)
        uses = sparse.csr_array((np.ones(len(rows)), (rows, self.uses.order_set)), (len(person_ids), len(numbers)))
        yield Contributions(person_ids, binarize_counts(uses), [f"{number}:{sizes[number]}" for number in numbers])


def _read_partition(order_sets: OrderSets | None, context: OrdersContext) -> AdmissionContributions:
    with create_declared_reader(context) as reader:
        findings = find_contradictions(context, reader, order_sets) if is_reference_partition() else []
        if problems := [finding for finding in findings if finding.level == "problem"]:
            raise UserError("\n".join(f"{finding.message} {finding.fix}" for finding in problems))
        fields = reader.read_timelines(np.empty(0, np.int64)), context.settings, context.study.seed
        if order_sets is None:
            return AdmissionContributions(*fields)
        return AdmissionContributions(*fields, order_sets.contents, *order_sets.read_uses(context.snapshot, reader))


class OrdersContributor:
    """Reads the admissions at the first query that the ledger does not replay."""

    def __init__(self, context: OrdersContext) -> None:
        context.snapshot.require_table("visit_occurrence")
        self._context, declared = context, context.local_settings
        codes = {queries.WHOLE_DAYS: declared.whole_days, queries.ORDER_SETS: declared.has_order_sets}
        self.declarations = frozenset(code for code, is_declared in codes.items() if is_declared)
        self._metrics: dict[queries.RankingTask, Partitioned[PartitionContributor]] = {}

    @cached_property
    def _admissions(self) -> Partitioned[AdmissionContributions]:
        context, order_sets = self._context, read_order_sets(self._context)
        contexts = partition_items(context)
        admissions = contexts.transform(partial(_read_partition, order_sets), "Reading admissions")
        if order_sets:
            order_sets.validate_uses(context.snapshot, list(admissions.map(operator.attrgetter("use_evidence"))))
            # An order set's name is free text, so only its number is released. This local file maps numbers to names.
            names = order_sets.contents.names
            rows = pa.table({"set_number": range(1, len(names) + 1), "order_set": names})
            write_file(context.directory / "order_set_numbers.csv", encode_csv(rows))
        return admissions

    @cached_property
    def _bags(self) -> Partitioned[PartitionContributor]:
        return self._admissions.transform(AdmissionContributions.count_training_items, "Counting order items")

    def get_partitions(self, query: Query, /) -> Partitioned[PartitionContributor]:
        match query.parameters:
            case queries.AdmittedParameters() | queries.UsageParameters() | queries.SetPeopleParameters():
                return cast(Partitioned[PartitionContributor], self._admissions)
            case queries.AccuracyParameters(task=task):
                if task not in self._metrics:
                    score = partial(AdmissionContributions.score_test_split, task=task)
                    self._metrics[task] = self._admissions.transform(score, "Scoring order predictions")
                return self._metrics[task]
        return self._bags

    def get_names(self, terms: Sequence[str], /) -> list[str]:
        names: dict[str, str] = {}
        for partition_names in self._admissions.map(partial(AdmissionContributions.find_names, terms=frozenset(terms))):
            names |= partition_names
        return [names.get(term, "") for term in terms]


def create_contributor(context: OrdersContext) -> OrdersContributor:
    return OrdersContributor(context)
