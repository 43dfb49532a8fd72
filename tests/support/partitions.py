"""Splitting small cohorts into many partitions, whose tasks are pickled as they are for Spark."""

import pickle
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from pyspark import cloudpickle

from omop_topics.site.cdm.extraction import partitioned_tables
from omop_topics.site.cdm.snapshot import reader, writer
from omop_topics.site.execution import row_store


@dataclass(frozen=True)
class PicklingEngine:
    def run_tasks(self, task, items):
        content = cloudpickle.dumps(task)
        for item in items:
            yield pickle.loads(cloudpickle.dumps(pickle.loads(content)(pickle.loads(pickle.dumps(item)))))


@contextmanager
def use_small_partitions(people_per_partition, *, pickles_tasks=True):
    """Within the block, new snapshots have a partition for every `people_per_partition` people of the CDM."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_store, "PEOPLE_PER_BUCKET", people_per_partition)
        patch.setattr(partitioned_tables, "PARTITION_BYTES", 10)
        if pickles_tasks:
            for module in (reader, writer):
                patch.setattr(module, "create_engine", lambda site: PicklingEngine())
            patch.setattr(reader, "is_external", lambda directory: True)
        yield
