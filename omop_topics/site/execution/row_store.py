"""Tables stored as immutable Arrow files, with each file's rows grouped into buckets by a hash of a key.

A range of buckets is one contiguous read per file, and a random sample of the keys. A writer gives each file a new
name and returns it, so the files of a task that failed or ran twice are never read.
"""

import os
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import fs

from omop_topics.common.errors import UserError
from omop_topics.site.execution.engine import map_in_threads
from omop_topics.site.random_keys import compute_random_keys

PEOPLE_PER_BUCKET = 4096
MAX_BUCKET_COUNT = 2048
BYTES_PER_FILE = 32 * 2**20
_WRITER_COUNT = 2
_ROWS_PER_BLOCK = 16_384
_BUCKET_SEED = -1
"""No study has this seed, so buckets are independent of every split."""


def choose_bucket_count(person_count: float) -> int:
    return int(min(max(person_count // PEOPLE_PER_BUCKET, 1), MAX_BUCKET_COUNT))


def assign_buckets(keys: NDArray[np.integer[Any]], bucket_count: int) -> NDArray[np.uint16]:
    # A person's rows are often consecutive, so each run of equal keys is hashed once.
    is_run_start = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_run_start[1:])
    starts = np.flatnonzero(is_run_start)
    buckets = compute_random_keys(keys[starts], _BUCKET_SEED) % np.uint64(bucket_count)
    return np.repeat(buckets.astype(np.uint16), np.diff(starts, append=len(keys)))


class BucketFile(NamedTuple):
    """Consecutive buckets of one file."""

    name: str
    first_bucket: int
    byte_offsets: list[int]
    """Bucket `first_bucket + i` is the bytes from element i to element i + 1."""
    row_offsets: list[int]
    bytes_per_row: float
    """In memory."""

    @property
    def row_count(self) -> int:
        return self.row_offsets[-1] - self.row_offsets[0]

    def select_buckets(self, buckets: range) -> BucketFile:
        last_index = len(self.row_offsets) - 1
        start, stop = (min(max(bucket - self.first_bucket, 0), last_index) for bucket in (buckets.start, buckets.stop))
        return self._replace(
            first_bucket=self.first_bucket + start,
            byte_offsets=self.byte_offsets[start : stop + 1],
            row_offsets=self.row_offsets[start : stop + 1],
        )


@dataclass(frozen=True)
class Dataset:
    """The files of one table."""

    schema: pa.Schema
    files: Sequence[BucketFile] = ()

    @property
    def row_count(self) -> int:
        return sum(file.row_count for file in self.files)

    def select_buckets(self, buckets: range) -> Dataset:
        files = (file.select_buckets(buckets) for file in self.files)
        return replace(self, files=[file for file in files if file.row_count])


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    return Dataset(datasets[0].schema, [file for dataset in datasets for file in dataset.files])


def group_buckets(datasets: Iterable[Dataset], bucket_count: int, max_bytes: int) -> list[range]:
    """Return equal ranges of buckets, in each of which `datasets` take at most about `max_bytes` of memory."""
    total_bytes = sum(file.row_count * file.bytes_per_row for dataset in datasets for file in dataset.files)
    range_count = min(bucket_count, int(total_bytes // max_bytes) + 1)
    boundaries = [-(-bucket_count * index // range_count) for index in range(range_count + 1)]
    return [range(start, stop) for start, stop in pairwise(boundaries)]


def _merge_batches(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the rows of `batches` in tables of at least BYTES_PER_FILE, except for the last."""
    buffered_batches, buffered_bytes = [], 0
    for batch in filter(len, batches):
        buffered_batches.append(batch)
        buffered_bytes += batch.nbytes
        if buffered_bytes >= BYTES_PER_FILE:
            yield pa.concat_tables(buffered_batches)
            buffered_batches, buffered_bytes = [], 0
    if buffered_batches:
        yield pa.concat_tables(buffered_batches)


def _gather_buckets(rows: pa.Table, row_order: NDArray[np.intp], row_offsets: list[int]) -> Iterator[pa.Table]:
    """Yield each bucket's rows. They are gathered in small blocks, which stay in the CPU's cache until written."""
    block, block_start = rows.slice(0, 0), 0
    for start, stop in pairwise(row_offsets):
        if stop > block_start + len(block):
            block_stop = row_offsets[min(bisect_left(row_offsets, start + _ROWS_PER_BLOCK), len(row_offsets) - 1)]
            block, block_start = pc.take(rows, row_order[start:block_stop], boundscheck=False), start
        yield block.slice(start - block_start, stop - start)


@dataclass(frozen=True)
class RowStore:
    location: str
    """A directory's absolute path, or a URI that pyarrow.fs supports."""
    bucket_count: int = 1

    @cached_property
    def _filesystem(self) -> tuple[fs.FileSystem, str]:
        if "://" in self.location:
            return fs.FileSystem.from_uri(self.location)  # type: ignore[no-any-return]
        return fs.LocalFileSystem(), Path(self.location).as_posix()

    def create_directory(self) -> None:
        filesystem, root = self._filesystem
        filesystem.create_dir(root)

    def delete_directory(self) -> None:
        filesystem, root = self._filesystem
        with suppress(FileNotFoundError):
            filesystem.delete_dir(root)

    def delete_other_files(self, datasets: Iterable[Dataset]) -> None:
        """Delete the files that none of `datasets` has."""
        filesystem, root = self._filesystem
        used_names = {file.name for dataset in datasets for file in dataset.files}
        for entry in filesystem.get_file_info(fs.FileSelector(root)):
            if entry.is_file and entry.base_name not in used_names:
                filesystem.delete_file(entry.path)

    def open_output(self, name: str) -> pa.NativeFile:
        filesystem, root = self._filesystem
        return filesystem.open_output_stream(f"{root}/{name}", compression=None, buffer_size=2**20)

    def open_input(self, name: str) -> pa.NativeFile:
        filesystem, root = self._filesystem
        return filesystem.open_input_file(f"{root}/{name}")

    def write_batches(self, schema: pa.Schema, batches: Iterable[pa.Table], key: str = "person_id") -> Dataset:
        """Store `batches`, grouped by the column `key`. Rows with the same key keep their order."""
        write_file = partial(self._write_file, key=key)
        return Dataset(schema, list(map_in_threads(write_file, _merge_batches(batches), _WRITER_COUNT, _WRITER_COUNT)))

    def write_table(self, rows: pa.Table, key: str = "person_id") -> Dataset:
        return Dataset(rows.schema, [self._write_file(rows, key)] if len(rows) else [])

    def _write_file(self, rows: pa.Table, key: str) -> BucketFile:
        first_bucket, row_offsets, bytes_per_row = 0, [0, len(rows)], rows.nbytes / len(rows)
        row_order = None
        if self.bucket_count > 1:
            buckets = assign_buckets(rows[key].fill_null(0).to_numpy(), self.bucket_count)
            first_bucket = int(buckets.min())
            row_offsets = [0, *np.cumsum(np.bincount(buckets)[first_bucket:]).tolist()]
            rows, row_order = rows.combine_chunks(), np.argsort(buckets, kind="stable")
        name, options = f"{uuid4().hex}.arrow", pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with self.open_output(name) as sink, pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
            # The first write also writes the schema, which belongs to no bucket.
            writer.write_batch(pa.RecordBatch.from_pylist([], rows.schema))
            byte_offsets = [sink.tell()]
            for bucket_rows in [rows] if row_order is None else _gather_buckets(rows, row_order, row_offsets):
                if len(bucket_rows):
                    writer.write_table(bucket_rows)
                byte_offsets.append(sink.tell())
        if "://" not in self.location:
            with Path(self.location, name).open("rb+") as file:
                os.fsync(file.fileno())
        return BucketFile(name, first_bucket, byte_offsets, row_offsets, bytes_per_row)

    def read_table(self, dataset: Dataset, columns: Collection[str] | None = None) -> pa.Table:
        """Return the rows of `dataset`, with those of `columns` that it has (default: all)."""
        indices = [index for index, name in enumerate(dataset.schema.names) if columns is None or name in columns]
        options = pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
        header, tables = dataset.schema.serialize().to_pybytes(), [dataset.schema.empty_table().select(indices)]
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            for file in dataset.files:
                start, stop = file.byte_offsets[0], file.byte_offsets[-1]
                with self.open_input(file.name) as source:
                    source.seek(start)
                    content = pa.allocate_buffer(len(header) + stop - start)
                    content_view = memoryview(content).cast("B")
                    content_view[: len(header)] = header
                    byte_count = source.readinto(content_view[len(header) :])
                if byte_count == stop - start:
                    tables.append(pa.ipc.open_stream(content, options=options).read_all())
        rows = pa.concat_tables(tables[1:] or tables)
        if len(rows) != dataset.row_count:
            raise UserError(
                "A file of the study's snapshot is missing or damaged. Restore work_dir, and any snapshot_dir under "
                "[execution], from a backup. On Spark, check that every worker can read snapshot_dir."
            )
        return rows
