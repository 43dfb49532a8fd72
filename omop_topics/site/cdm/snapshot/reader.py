"""Opening a finished snapshot and querying its contents."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.common.text_formatting import format_list
from omop_topics.site.cdm.cohort.event_bounds import describe_event_bounds
from omop_topics.site.cdm.cohort.visit_kinds import get_min_cell_count
from omop_topics.site.cdm.database import Database, connect_database, quote_identifier
from omop_topics.site.cdm.extraction.batch_conversion import ARROW_TYPES
from omop_topics.site.cdm.extraction.cohort_selection import SELECTED_TABLES
from omop_topics.site.cdm.extraction.event_cleaning import DELETED_AFTER_DEATH
from omop_topics.site.cdm.extraction.note_routing import SHARED_NOTES
from omop_topics.site.cdm.extraction.partitioned_tables import Partition, PartitionedTables, SharedCache
from omop_topics.site.cdm.extraction.plan import PERSON_TABLES
from omop_topics.site.cdm.extraction.snapshot_upgrade import upgrade_format_1
from omop_topics.site.cdm.extraction.source_tables import ignores_note_nlp
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS, NOTE_TEXT, DataRequirements
from omop_topics.site.cdm.snapshot.storage import get_location, is_external
from omop_topics.site.cdm.sources.column_types import get_value_type
from omop_topics.site.execution.engine import LocalEngine, create_engine
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.site.execution.row_store import RowStore
from omop_topics.study.settings import SiteSettings, StudySettings
from omop_topics.vocabulary.source_codes import Concept

FORMAT_VERSION = 2
SNAPSHOT_FILE = "snapshot.duckdb"
_ALWAYS_LOADED = (*SELECTED_TABLES, "subcohort_entry", *PERSON_TABLES, DELETED_AFTER_DEATH, SHARED_NOTES)
_NO_SHARED_NOTES = f"CREATE TEMP VIEW {SHARED_NOTES} AS SELECT NULL::BIGINT AS note_id WHERE false"
type Columns = Mapping[str, Sequence[str] | None]
"""The columns to load, by table. None means those that are stored."""


@dataclass(frozen=True, repr=False)
class Snapshot:
    """A whole snapshot, or one partition of it.

    `db` always has the shared tables, such as the vocabulary. It has people's rows only in a partition, or if the whole
    cohort fits in one. Code that reads them must therefore be a task of `partition`.
    """

    db: Database
    """Stored tables are read-only. TEMP tables and views can be created."""
    site: SiteSettings
    study: StudySettings
    contents: dict[str, Any]
    is_sample: bool = False
    arrow_tables: Mapping[str, pa.Table] = frozendict()
    """The rows behind the views in `db`. A format 1 snapshot has none."""
    unloaded_tables: PartitionedTables | None = None
    """The people's rows, if they are not in `db`."""
    open_copy: Callable[[], AbstractContextManager[Snapshot]] | None = None
    """Opens the same rows on another connection, for another thread. Only a whole cohort in memory has it."""
    _cache: SharedCache = field(default_factory=SharedCache, init=False)

    def partition(
        self, requirements: DataRequirements | None = None, size_factor: float = 1, *, on_driver: bool = False
    ) -> Partitioned[Snapshot]:
        """Return the partitions, each with the cohort's tables and those tables and columns that are required.

        `size_factor` scales their size, for tasks that need more or less memory per row than most. With `on_driver`,
        tasks run in this process on any engine, so they can use local files.
        """
        if (tables := self.unloaded_tables) is None:
            return Partitioned.from_value(self)
        requirements = requirements or DataRequirements()
        if requirements.text_without_note_nlp and self.lacks_note_nlp:
            requirements |= NOTE_TEXT
        names = [*requirements.table_names, *["processed_note"] * ("note_nlp" in requirements.table_names)]
        columns = _list_columns({name: requirements.get_columns(name) for name in names})
        site = self.site.remove_connection_settings()
        partitions = tables.partition(columns, size_factor, has_reference=True).convert(
            partial(_load_partition, site, self.study, self.contents, self.is_sample, columns)
        )
        return replace(partitions, engine=LocalEngine.from_site(self.site)) if on_driver else partitions

    def get_columns(self, table: str, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of a partition's `table`, without a copy. The rows have the same order in every call."""
        if (rows := self.arrow_tables.get(table)) is None:
            return self.db.sql(f"SELECT {', '.join(map(quote_identifier, columns))} FROM {table}").to_arrow_table()
        return pa.table(
            {
                name: rows[name]
                if name in rows.column_names
                else pa.nulls(len(rows), ARROW_TYPES[get_value_type(name)])
                for name in columns
            }
        )

    def get_shared[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which a process calls once for all partitions. It must read only the shared tables."""
        return self._cache.get_value(key, compute)

    @property
    def min_cell_count(self) -> int:
        return get_min_cell_count(self.site, self.study)

    @property
    def cohort_size(self) -> int:
        if self.unloaded_tables is not None:
            return self.unloaded_tables.datasets["cohort"].row_count
        return int(self.db.execute("SELECT count(*) FROM cohort").fetchall()[0][0])

    def free_memory(self) -> None:
        """Evict DuckDB's cache of a format 1 snapshot's rows, which otherwise grows to the memory limit."""
        if self.contents["format"] == 1:
            with suppress(duckdb.OutOfMemoryException):  # DuckDB has evicted all that it can.
                self.db.execute("SET memory_limit = '100MB'")
            self.db.execute(f"SET memory_limit = '{self.site.database_memory_mb}MB'")

    def get_person_ids(self) -> NDArray[np.int64]:
        """Return the cohort's person ids, shape (cohort_size,), in ascending order, which is that of person_index."""
        if (tables := self.unloaded_tables) is not None:
            return np.sort(np.asarray(tables.store.read_table(tables.datasets["cohort"], ["person_id"])[0], np.int64))
        return np.asarray(
            self.db.execute("SELECT person_id FROM cohort ORDER BY person_index").fetchnumpy()["person_id"]
        )

    @cached_property
    def concepts(self) -> dict[int, Concept]:
        """The CONCEPT rows by id. Of rows with a duplicate id, the first in sort order is used."""
        return self.get_shared("concepts", self._read_concepts)

    def _read_concepts(self) -> dict[int, Concept]:
        ids, *fields = (
            self.db.sql("""
            SELECT concept_id, trim(coalesce(name, '')), trim(coalesce(vocabulary_id, '')),
                   trim(coalesce(code, '')), coalesce(concept_class_id, ''), coalesce(domain_id, '')
            FROM concept WHERE concept_id <> 0 ORDER BY ALL DESC
        """)
            .fetchnumpy()
            .values()
        )
        return dict(zip(ids.tolist(), map(Concept, *fields, strict=False), strict=True))

    def has_table(self, table: str, column: str | None = None) -> bool:
        """Return whether `table` was requested and exists in the CDM, with `column` if that is given."""
        available_columns = self.contents["tables"].get(table, {}).get("found")
        return available_columns is not None and (column is None or column in available_columns)

    def require_table(self, table: str) -> None:
        """Raise AnalysisSkippedError if the CDM lacks `table`."""
        if not self.has_table(table):
            raise build_missing_tables_error(table)

    @property
    def lacks_note_nlp(self) -> bool | None:
        """Whether the CDM's NOTE_NLP was absent, empty or ignored. None if the study did not require the check."""
        return self.contents.get("lacks_note_nlp")

    @property
    def is_annotated(self) -> bool:
        """Whether note_nlp and processed_note come from the built-in annotator."""
        return bool(self.contents.get("is_annotated"))

    def _has_mention_source(self, requirements: DataRequirements) -> bool:
        """Return whether note_nlp has the source that `requirements` and the settings select."""
        if "note_nlp" not in requirements.table_names:
            return True
        if self.contents.get("ignores_note_nlp", False) != ignores_note_nlp(self.site, self.study):
            return False
        # A format 1 snapshot has no such key, and its study finishes without the annotator.
        was_allowed = self.contents.get("allows_annotator", True)
        return was_allowed or not requirements.allows_annotator or self.lacks_note_nlp is False

    def satisfies_requirements(self, requirements: DataRequirements) -> bool:
        """Return whether the snapshot contains all the data that `requirements` would fetch."""
        # A snapshot for a private study also serves one under thresholds.
        if any(
            (self.contents.get(key) or None) != (value or None)
            for key, value in describe_study(self.study).items()
            if key != "is_private" or value
        ):
            return False
        if not self._has_mention_source(requirements):
            return False
        if requirements.text_without_note_nlp and self.lacks_note_nlp is None:
            return False
        if requirements.text_without_note_nlp and self.lacks_note_nlp:
            requirements |= NOTE_TEXT

        def covers_table(table: str) -> bool:
            table_contents, concept_ids = self.contents["tables"].get(table), requirements.get_concept_ids(table)
            if table_contents is None or not requirements.get_requested_columns(table) <= set(
                table_contents["columns"]
            ):
                return False
            return table_contents["concepts"] is None or (
                concept_ids is not None and concept_ids <= set(table_contents["concepts"])
            )

        named_ids = {
            concept_id for concept_set in requirements.all_concept_sets for concept_id in concept_set.named_ids
        }
        return (
            all(covers_table(table) for table in requirements.table_names)
            and named_ids <= set(self.contents["named_ids"])
            and set(requirements.rollup_tables) <= set(self.contents["ancestors_of"])
            and all(table.stored_name in self.contents["site_tables"] for table in requirements.site_tables)
        )

    def read_site_table(self, name: str) -> pa.Table:
        """Return the rows of the site-specific table `name`, sorted, with text columns."""
        stored_name = next(stored_name for stored_name, table in self.contents["site_tables"].items() if table == name)
        return self.db.sql(f"FROM {quote_identifier(stored_name)} ORDER BY ALL").to_arrow_table()


def _list_columns(event_columns: Columns) -> Columns:
    return {table: DEFAULT_COLUMNS.get(table) for table in _ALWAYS_LOADED} | dict(event_columns)


def _load_partition(
    site: SiteSettings,
    study: StudySettings,
    contents: dict[str, Any],
    is_sample: bool,
    columns: Columns,
    partition: Partition,
    open_copy: Callable[[], AbstractContextManager[Snapshot]] | None = None,
) -> Snapshot:
    for table, table_columns in columns.items():
        if table in partition.datasets:
            partition.load_table(table, table_columns)
    if SHARED_NOTES not in partition.datasets:
        partition.db.execute(_NO_SHARED_NOTES)
    snapshot = Snapshot(partition.db, site, study, contents, is_sample, partition.loaded_tables, open_copy=open_copy)
    object.__setattr__(snapshot, "_cache", partition.cache)
    return snapshot


@contextmanager
def load_snapshot(
    tables: PartitionedTables, site: SiteSettings, study: StudySettings, contents: dict[str, Any], is_sample: bool
) -> Iterator[Snapshot]:
    """Yield the snapshot of `tables`. Its people's rows are loaded if they are local and fit in one partition."""
    if isinstance(tables.engine, LocalEngine) and len(tables.split_buckets(tables.datasets)) == 1:
        columns = _list_columns({table: stored["columns"] for table, stored in contents["tables"].items()})
        partition = Partition(tables.db, tables.store, tables.datasets)
        load = partial(_load_partition, site, study, contents, is_sample, columns)

        @contextmanager
        def open_copy() -> Iterator[Snapshot]:
            with closing(tables.shared.connect()) as db:
                yield load(replace(partition, db=db))

        yield load(partition, open_copy)
        return
    try:
        yield Snapshot(tables.db, site, study, contents, is_sample, unloaded_tables=tables)
    finally:
        tables.scratch.delete_directory()


def describe_study(study: StudySettings) -> dict[str, Any]:
    """Return the settings, other than the selection of people, that determine a snapshot's rows."""
    return {
        "event_bounds": describe_event_bounds(study.cohort),
        "subcohorts": study.cohort.model_dump(mode="json", include={"subcohorts"})["subcohorts"],
        "is_private": study.is_private,
    }


def build_missing_tables_error(*tables: str) -> AnalysisSkippedError:
    return AnalysisSkippedError(
        f"This CDM has no {format_list([table.upper() for table in tables], 'or')} table. If it should, check "
        "cdm_schema in site.toml, and this account's privileges.",
        reason="missing_table",
    )


def snapshot_exists(directory: Path) -> bool:
    return (directory / SNAPSHOT_FILE).is_file()


@contextmanager
def open_snapshot(
    directory: Path, site: SiteSettings, study: StudySettings, *, shared_only: bool = False
) -> Iterator[Snapshot]:
    """Yield the snapshot in `directory`, read-only. Raise UserError if it is absent or unreadable.

    With `shared_only`, only its contents and shared tables can be read, and it opens faster.
    """
    if not snapshot_exists(directory):
        raise UserError("work_dir contains no finished snapshot for this study. Run `site run` first.")
    try:
        db = connect_snapshot(directory / SNAPSHOT_FILE, site, read_only=True)
        contents = json.loads(db.execute("FROM contents").fetchall()[0][0])
    except duckdb.Error:
        raise UserError(
            "The study's snapshot in work_dir cannot be read: it is damaged, or open in another program. Close "
            "that program, or restore work_dir from a backup."
        ) from None
    with closing(db):
        if contents["format"] == 1:
            contents = upgrade_format_1(db, contents)
            db.execute(_NO_SHARED_NOTES)
        elif contents["format"] != FORMAT_VERSION:
            raise UserError(
                f"The study's snapshot has format {contents['format']}, and this version of omop-topics reads "
                f"formats 1 to {FORMAT_VERSION}. Finish the study with the version that began it."
            )
        if shared_only or contents["format"] == 1:
            yield Snapshot(db, site, study, contents)
            return
        ((bucket_count,),) = db.execute("SELECT bucket_count FROM extraction").fetchall()
        # Workers cannot read a snapshot that is in work_dir.
        engine = create_engine(site) if is_external(directory) else LocalEngine.from_site(site)
        tables = PartitionedTables(db, RowStore(get_location(directory), bucket_count), engine)
        with load_snapshot(tables, site, study, contents, is_sample=False) as snapshot:
            yield snapshot


def connect_snapshot(path: Path | None, site: SiteSettings, read_only: bool = False) -> Database:
    return connect_database(path, work_dir=site.work_dir, memory_limit_mb=site.database_memory_mb, read_only=read_only)
