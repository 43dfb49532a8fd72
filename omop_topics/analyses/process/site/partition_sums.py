"""The partition task of the process analysis under thresholds, and its mergeable result."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from omop_topics.analyses.process.shared.moments import JACKKNIFE_GROUPS, Moments
from omop_topics.analyses.process.site.curves import CurveSums
from omop_topics.analyses.process.site.ledger_hashes import (
    CompactHashes,
    PersonSet,
    hash_event_days,
    hash_variable_series,
)
from omop_topics.analyses.process.site.records import (
    ProcessContext,
    Source,
    VariableReader,
    partition_context,
    read_events,
)
from omop_topics.analyses.process.site.series import EventTable

MAX_GROUP_SUM_BYTES = 200 * 2**20
"""The limit on the jackknife's sums in one pass. The default study needs one pass."""


@dataclass(frozen=True, repr=False)
class PartitionSums:
    event_people: dict[str, PersonSet]
    event_hashes: dict[str, CompactHashes]
    variable_sums: dict[str, CurveSums]
    variable_hashes: dict[str, CompactHashes]

    def merge(self, other: PartitionSums) -> None:
        for field_name, values in vars(self).items():
            for name, value in values.items():
                value.merge(getattr(other, field_name)[name])


def _sum_partition(reader: VariableReader, group_count: int, context: ProcessContext) -> PartitionSums:
    events, person_ids = read_events(context), context.snapshot.get_person_ids()
    result = PartitionSums({}, {}, {}, {})
    for event, event_series in events.items():
        result.event_people[event] = PersonSet.from_indices(person_ids, np.flatnonzero(event_series.event_day_counts))
        hashes = hash_event_days(event, event_series, person_ids)
        result.event_hashes[event] = CompactHashes.from_hashes(hashes, person_ids, np.arange(len(person_ids)))
    event_table = EventTable.from_series(events.values())
    for name, series in reader.read_series(context):
        # Single precision is ample for a standard error. The curves come from the totals.
        result.variable_sums[name] = CurveSums.from_series(
            series, event_table, context.settings.max_lag, context.study.seed, group_count, np.float32
        )
        hashes = hash_variable_series(series, person_ids)
        result.variable_hashes[name] = CompactHashes.from_hashes(hashes, person_ids, series.person_indices)
    return result


def iter_site_sums(context: ProcessContext, sources: Mapping[str, Source]) -> Iterator[PartitionSums]:
    """Yield the merged sums of all partitions for each batch of the variables in `sources`, and at least once."""
    settings, partitions = context.settings, partition_context(context)
    group_count = -(-JACKKNIFE_GROUPS // len(partitions))
    bytes_per_variable = 4 * JACKKNIFE_GROUPS * len(settings.events) * len(Moments._fields) * (2 * settings.max_lag + 1)
    for batch in list(batched(sources.items(), MAX_GROUP_SUM_BYTES // bytes_per_variable, strict=False)) or [()]:
        task = partial(_sum_partition, VariableReader.from_sources(context, dict(batch)), group_count)
        results = partitions.map(task, "Correlating variables with events")
        site_sums = next(results)
        for partition_sums in results:
            site_sums.merge(partition_sums)
        yield site_sums
