import logging
from dataclasses import replace
from threading import Event

import numpy as np
import pyarrow as pa
import pytest

from omop_topics.common.errors import UserError
from omop_topics.common.progress import log_warning
from omop_topics.site.execution import row_store
from omop_topics.site.execution.engine import LocalEngine
from omop_topics.site.execution.inferences import infer_once, is_reference_partition
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.site.execution.row_store import RowStore, group_buckets


@pytest.fixture
def partitions(tmp_path):
    return Partitioned(range(7), engine=LocalEngine(3), scratch=RowStore(str(tmp_path)), has_reference=True)


def test_map_infer_once_gives_first_partitions_value_in_index_order(partitions):
    results = partitions.map(lambda index: (index, infer_once("key", lambda: index + 10), is_reference_partition()))
    assert list(results) == [(index, 10, index == 0) for index in range(7)]


def test_map_other_partitions_start_before_first_infers_and_wait_for_its_value(partitions):
    second_has_started = Event()

    def run_task(index):
        if index == 0:
            assert second_has_started.wait(10)
        second_has_started.set()
        return infer_once("key", lambda: index + 10), infer_once("not in first", lambda: index) if index else None

    assert list(partitions.map(run_task)) == [(10, index or None) for index in range(7)]


def test_map_first_partition_fails_raises_its_error_without_blocking_others(partitions):
    def infer(index):
        raise UserError(f"partition {index}")

    with pytest.raises(UserError, match="partition 0"):
        list(partitions.map(lambda index: infer_once("key", lambda: infer(index))))


def test_map_repeated_warning_is_logged_once(partitions, caplog):
    list(partitions.map(lambda index: log_warning(f"parity {index % 2}")))
    assert caplog.record_tuples == [("omop_topics", logging.WARNING, f"parity {parity}") for parity in (0, 1)]


def test_transform_changed_file_is_not_unpickled(partitions, tmp_path):
    squares = partitions.transform(lambda index: index**2)
    assert list(squares.map(str)) == [str(index**2) for index in range(7)]
    first_path, second_path, *_ = tmp_path.iterdir()
    first_path.write_bytes(second_path.read_bytes())
    with pytest.raises(UserError, match="changed by another program"):
        list(squares.map(str))


@pytest.mark.parametrize("max_bytes", [100, 5000, 10**9])
def test_write_batches_each_key_is_in_one_range_in_order(tmp_path, monkeypatch, max_bytes):
    monkeypatch.setattr(row_store, "BYTES_PER_FILE", 3000)
    keys = np.random.default_rng(0).integers(-20, 20, 1000)
    rows = pa.table({"person_id": keys, "text": [f"{index:04}" for index in range(len(keys))]})
    store = replace(RowStore(str(tmp_path)), bucket_count=16)
    dataset = store.write_batches(rows.schema, (rows.slice(start, 70) for start in range(0, len(rows), 70)))
    parts = [store.read_table(dataset.select_buckets(buckets)) for buckets in group_buckets([dataset], 16, max_bytes)]
    assert len(dataset.files) > 3 and sum(len(part["person_id"].unique()) for part in parts) == 40
    assert pa.concat_tables(parts).sort_by("person_id").equals(rows.sort_by("person_id"))
