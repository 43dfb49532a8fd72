"""A snapshot's person-level tables, stored by bucket, and the database in which a task sees one partition of them."""

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from threading import RLock
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa

from omop_topics.site.cdm.cohort.builder import COHORT_VISIT_VIEW
from omop_topics.site.cdm.database import Database, connect_database, create_cursor, quote_identifier, table_exists
from omop_topics.site.cdm.sources.column_types import get_value_type
from omop_topics.site.execution.engine import Engine
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.site.execution.row_store import BucketFile, Dataset, RowStore, group_buckets
lazy from omop_topics.site.execution.worker import get_worker_state

PARTITION_BYTES = 256 * 2**20
"""The size in memory of a partition's tables. Changing it changes results under thresholds slightly."""
_CATALOG = "dataset"
_INDEXED_TABLES = {
    "cohort": ("person_id",),
    "visit": (),
    "index_entry": ("person_id", "index_day"),
    "subcohort_entry": ("name", "person_id", "index_day"),
}
"""The tables that get a person_index when they are loaded, with the columns by which they are sorted."""


class SharedCache:
    """Values that depend only on the shared tables and the settings, computed once per process."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._lock = RLock()

    def get_value[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = compute()
            value: T = self._values[key]
            return value


class SharedTables:
    """The tables that every partition reads, such as the vocabulary. A pickle has a copy of their rows."""

    def __init__(self, db: Database) -> None:
        self.db, self.cache, self._token = db, SharedCache(), uuid4().hex
        self._lock = RLock()

    def connect(self) -> Database:
        with self._lock:
            return create_cursor(self.db)

    @cached_property
    def _contents(self) -> dict[str, bytes]:
        contents, options = {}, pa.ipc.IpcWriteOptions(compression="zstd")
        with closing(self.connect()) as db:
            sql = "SELECT table_name FROM duckdb_tables() WHERE database_name = current_database() AND table_name <> ?"
            for (name,) in db.execute(sql, [_CATALOG]).fetchall():
                rows, sink = db.sql(f"FROM {quote_identifier(name)}").to_arrow_table(), pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
                    writer.write_table(rows)
                contents[name] = sink.getvalue().to_pybytes()
        return contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_shared_tables, (self._token, self._contents)


def _restore_shared_tables(token: str, contents: Mapping[str, bytes]) -> SharedTables:
    """Return the tables in a worker's own database, which is kept for the worker's next task."""
    worker = get_worker_state()
    shared: SharedTables | None = worker.cached_values.get(token)
    if shared is None:
        worker.cached_values.clear()
        db = connect_database(
            work_dir=worker.spill_directory, memory_limit_mb=worker.database_memory_mb, thread_count=1
        )
        for name, content in contents.items():
            db.register("restored_rows", pa.ipc.open_stream(content).read_all())
            db.execute(f"CREATE TABLE {quote_identifier(name)} AS FROM restored_rows")
            db.unregister("restored_rows")
        shared = worker.cached_values[token] = SharedTables(db)
    return shared


@dataclass(frozen=True, repr=False)
class Partition:
    """The rows of some people, and a connection to the shared tables."""

    db: Database
    store: RowStore
    datasets: Mapping[str, Dataset]
    cache: SharedCache = field(default_factory=SharedCache)
    loaded_tables: dict[str, pa.Table] = field(default_factory=dict)

    def read_table(self, name: str, columns: Collection[str] | None = None) -> pa.Table:
        """Return the stored rows of `name`. A column that the CDM lacks is absent."""
        return self.store.read_table(self.datasets[name], columns)

    def load_table(self, name: str, columns: Sequence[str] | None = None) -> None:
        """Create the view `name`, with `columns` (default: those stored). A column that is not stored is NULL."""
        if name not in self.loaded_tables:
            rows = self.read_table(name, columns)
            self.loaded_tables[name] = self._add_person_index(name, rows) if name in _INDEXED_TABLES else rows
        self.register_rows(name, self.loaded_tables[name], columns)
        if name == "visit":
            self.db.execute(COHORT_VISIT_VIEW)

    def register_rows(self, name: str, rows: pa.Table, columns: Sequence[str] | None = None) -> None:
        if columns is None or list(columns) == rows.column_names:
            self.db.register(name, rows)
            return
        expressions = (
            f"{'' if column in rows.column_names else f'NULL::{get_value_type(column)} AS '}{quote_identifier(column)}"
            for column in columns
        )
        self.db.register(f"stored_{name}", rows)
        self.db.execute(f"CREATE OR REPLACE TEMP VIEW {name} AS SELECT {', '.join(expressions)} FROM stored_{name}")

    def _add_person_index(self, name: str, rows: pa.Table) -> pa.Table:
        if sort_columns := _INDEXED_TABLES[name]:
            rows = rows.sort_by([(column, "ascending") for column in sort_columns])
        person_ids = (rows if name == "cohort" else self.loaded_tables["cohort"])["person_id"].to_numpy()
        indices = np.searchsorted(person_ids, rows["person_id"].to_numpy()).astype(np.int32)
        return rows.add_column(rows.column_names.index("person_id"), "person_index", pa.array(indices))

    def write_query(self, sql: str, key: str = "person_id") -> Dataset:
        """Store the rows of `sql`, without person_index, which depends on the partition."""
        rows = self.db.sql(sql).to_arrow_table()
        return self.store.write_table(rows.select([name for name in rows.column_names if name != "person_index"]), key)


@contextmanager
def _open_partition(shared: SharedTables, store: RowStore, datasets: Mapping[str, Dataset]) -> Iterator[Partition]:
    with closing(shared.connect()) as db:
        yield Partition(db, store, datasets, shared.cache)


class PartitionedTables:
    """The datasets of a snapshot. The table `dataset` of `db` lists their files."""

    def __init__(self, db: Database, store: RowStore, engine: Engine) -> None:
        self.db, self.store, self.engine = db, store, engine
        self.scratch = replace(store, location=f"{store.location}/scratch-{uuid4().hex}")
        self.shared = SharedTables(db)
        rows = db.execute(f"FROM {_CATALOG}").fetchall() if table_exists(db, _CATALOG) else []
        self.datasets = {
            name: Dataset(pa.ipc.read_schema(pa.py_buffer(schema)), [BucketFile(*file) for file in json.loads(files)])
            for name, schema, files in rows
        }

    def __contains__(self, name: str) -> bool:
        return name in self.datasets

    def commit_datasets(self, datasets: Mapping[str, Dataset | None]) -> None:
        """Add or replace `datasets`, and remove those that are None, in the caller's transaction or in one step."""
        updated = {name: dataset for name, dataset in (self.datasets | dict(datasets)).items() if dataset is not None}
        self.db.execute(
            f"""CREATE OR REPLACE TABLE {_CATALOG} AS
            SELECT unnest(?::VARCHAR[]) AS name, unnest(?::BLOB[]) AS schema, unnest(?::VARCHAR[]) AS files""",
            [
                list(updated),
                [dataset.schema.serialize().to_pybytes() for dataset in updated.values()],
                [json.dumps(dataset.files) for dataset in updated.values()],
            ],
        )
        self.datasets = updated
        # The shared tables may have changed too, so workers must not reuse their copies.
        self.shared = SharedTables(self.db)

    def split_buckets(self, names: Iterable[str], size_factor: float = 1) -> list[range]:
        datasets = [self.datasets[name] for name in names if name in self]
        return group_buckets(datasets, self.store.bucket_count, round(PARTITION_BYTES * size_factor))

    def partition(
        self, names: Iterable[str], size_factor: float = 1, *, has_reference: bool = False
    ) -> Partitioned[Partition]:
        """Return partitions of those tables in `names` that exist, of about `size_factor` times PARTITION_BYTES."""
        names = [name for name in dict.fromkeys(names) if name in self]
        items = [
            {name: self.datasets[name].select_buckets(buckets) for name in names}
            for buckets in self.split_buckets(names, size_factor)
        ]
        load = partial(_open_partition, self.shared, self.store)
        return Partitioned(items, load, self.engine, self.scratch, has_reference)
