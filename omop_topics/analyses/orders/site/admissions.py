"""A site's admissions under the exact method: each partition's timelines, and the merged summaries of them."""

import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from omop_topics.analyses.orders.shared.protocol import ORDER_KINDS
from omop_topics.analyses.orders.shared.settings import Settings
from omop_topics.analyses.orders.site.conventions import ADMISSION, ConventionEvidence, Conventions
from omop_topics.analyses.orders.site.evaluation import FOLD_COUNT, Split, assign_folds
from omop_topics.analyses.orders.site.input_hashes import hash_admissions, hash_order_set_uses
from omop_topics.analyses.orders.site.item_counts import ItemCounts
from omop_topics.analyses.orders.site.items import OrdersContext, TimelineReader, partition_items
from omop_topics.analyses.orders.site.order_sets import OrderSets, UseEvidence, read_order_sets
from omop_topics.analyses.orders.site.timelines import IntegerArray, PredictionTimes, Timelines
from omop_topics.common.errors import AnalysisSkippedError
from omop_topics.exchange.bins import COUNT_BIN_WIDTH
from omop_topics.site.cdm.clinical.episodes import require_admissions
from omop_topics.site.disclosure.data_hashes import DataHashes
from omop_topics.site.execution.inferences import infer_once
from omop_topics.site.execution.partitions import Partitioned
lazy from omop_topics.site.cdm.checks.terms import explain_no_terms


class PartitionSummary(NamedTuple):
    """What the driver needs from a partition before it trains."""

    conventions: Conventions
    evidence: ConventionEvidence
    test_counts: IntegerArray
    """The number of people in each fold's test split."""
    item_counts: list[ItemCounts]
    """By fold, outside its test split."""
    hashes: list[DataHashes]
    use_hashes: list[DataHashes]
    """One element if the site has order sets."""
    use_evidence: list[UseEvidence]
    """Likewise."""


class PartitionAdmissions(NamedTuple):
    summary: PartitionSummary
    timelines: list[Timelines]
    """By fold, since normal ranges are estimated outside the test split. They have every item."""
    uses: PredictionTimes | None
    visit_ids: IntegerArray
    visit_admissions: IntegerArray
    """The admission index of each of `visit_ids`."""


def _is_cross_validated(person_count: int, settings: Settings) -> bool:
    # This flag is released, so it depends only on the count's bin. Each threshold starts a bin.
    return person_count - (person_count - 1) % COUNT_BIN_WIDTH < settings.cross_validate_below


def create_reader(
    context: OrdersContext, order_sets: OrderSets | None, conventions: Conventions | None = None
) -> TimelineReader:
    """Return the reader of one partition. Without `conventions`, it uses those detected in the first partition."""
    return TimelineReader(
        context.snapshot,
        context.settings,
        conventions,
        context.local_settings.visit_provider_is_admitting,
        force_whole_days=order_sets is not None and order_sets.is_date_only,
    )


def read_partition(
    context: OrdersContext, reader: TimelineReader, order_sets: OrderSets | None, *, for_release: bool
) -> PartitionAdmissions:
    """Return one partition's admissions. Unless `for_release`, they have only fold 0, and no hashes of items."""
    evidence, person_ids = reader.evidence, np.unique(reader.person)
    test_counts = np.bincount(assign_folds(person_ids, context.study.seed), minlength=FOLD_COUNT)
    # The site cross-validates only if its first partition alone would.
    may_cross_validate = infer_once("cross-validation", lambda: _is_cross_validated(len(person_ids), context.settings))
    timelines, item_counts = [], []
    for fold_index in range(FOLD_COUNT if may_cross_validate and for_release and context.round_number == 1 else 1):
        admissions = Split.from_person_ids(reader.person, context.study.seed, fold_index).development
        timelines.append(reader.read_timelines(admissions))
        item_counts.append(ItemCounts.from_timelines(timelines[-1], admissions))
    hashes = hash_admissions(context, reader, timelines[0]) if for_release else []
    summary, uses = PartitionSummary(reader.conventions, evidence, test_counts, item_counts, hashes, [], []), None
    if order_sets:
        uses, use_evidence = order_sets.read_uses(context.snapshot, reader)
        use_hashes = hash_order_set_uses(reader, uses, order_sets.contents.names)
        summary = summary._replace(use_hashes=[use_hashes], use_evidence=[use_evidence])
    return PartitionAdmissions(summary, timelines, uses, *reader.read_visit_admissions())


def _run_read_task(
    order_sets: OrderSets | None, conventions: Conventions | None, for_release: bool, context: OrdersContext
) -> PartitionAdmissions:
    with create_reader(context, order_sets, conventions) as reader:
        return read_partition(context, reader, order_sets, for_release=for_release)


def _explain_no_orders(context: OrdersContext) -> str:
    with create_reader(context, None) as reader:
        return explain_no_terms(context.snapshot, *(reader.events[kind] for kind in ORDER_KINDS))


def _require_admissions(context: OrdersContext) -> None:
    require_admissions(context.snapshot)


def _concatenate_hashes(groups: Iterable[Sequence[DataHashes]]) -> list[DataHashes]:
    """Return one DataHashes for each input, given each partition's hashes of all inputs."""
    return [
        DataHashes(
            splits[0].name,
            np.concatenate([split.person_ids for split in splits]),
            np.concatenate([split.hashes for split in splits]),
        )
        for splits in zip(*groups, strict=True)
    ]


class SiteAdmissions:
    """The stored partitions, and the totals of their summaries."""

    def __init__(
        self, context: OrdersContext, order_sets: OrderSets | None, partitions: Partitioned[PartitionAdmissions]
    ) -> None:
        self.context, self.order_sets, self.partitions = context, order_sets, partitions
        self.test_counts = np.zeros(FOLD_COUNT, np.int64)
        self.item_counts = [ItemCounts() for _ in range(FOLD_COUNT)]
        evidence, hashes, use_hashes, use_evidence = [], [], [], []
        for summary in partitions.map(operator.attrgetter("summary"), "Counting order items"):
            self.conventions = summary.conventions
            self.test_counts += summary.test_counts
            for total, item_counts in zip(self.item_counts, summary.item_counts, strict=False):
                total.update(item_counts)
            evidence.append(summary.evidence)
            hashes.append(summary.hashes)
            use_hashes.append(summary.use_hashes)
            use_evidence += summary.use_evidence
        self.person_count = int(self.test_counts.sum())
        self.evidence: ConventionEvidence = reduce(operator.add, evidence)
        self.hashes, self.use_hashes = _concatenate_hashes(hashes), _concatenate_hashes(use_hashes)
        self.timed_counts = self.evidence.count_timed_rows(self.conventions.profiles)
        self._require_orders()
        self.cross_validates = _is_cross_validated(self.person_count, context.settings)
        self.min_order_set_people = context.policy.min_person_count * (1 if self.cross_validates else FOLD_COUNT + 2)
        """Below this count all statistics would be suppressed, so `index_hours` is used instead of order set uses."""
        self.has_uses = any(len(hashes.person_ids) >= self.min_order_set_people for hashes in self.use_hashes)
        if order_sets:
            order_sets.validate_uses(context.snapshot, use_evidence)

    def _require_orders(self) -> None:
        """Raise AnalysisSkippedError if the site has no admission or no order. Its first partition shows the cause."""
        first_partition = partition_items(self.context).head(1)
        if not self.timed_counts[ADMISSION][1]:
            list(first_partition.map(_require_admissions))
        if not any(self.timed_counts[kind][1] for kind in ORDER_KINDS):
            (causes,) = first_partition.map(_explain_no_orders)
            raise AnalysisSkippedError(f"The admissions have no usable order. {causes}")


def read_admissions(context: OrdersContext, *, for_release: bool = True) -> SiteAdmissions:
    """Return the site's admissions, under the conventions that all of its rows show."""
    order_sets, conventions = read_order_sets(context), None
    contexts = partition_items(context)
    while True:
        task = partial(_run_read_task, order_sets, conventions, for_release)
        admissions = SiteAdmissions(context, order_sets, contexts.transform(task, "Reading admissions"))
        conventions = admissions.evidence.infer_conventions(order_sets is not None and order_sets.is_date_only)
        # The first partition can misjudge a rare record type. The evidence depends on no convention but the diagnosis
        # level, so there are at most three passes.
        if conventions == admissions.conventions:
            return admissions
