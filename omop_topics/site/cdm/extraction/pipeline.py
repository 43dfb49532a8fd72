"""Extraction from a source into a snapshot: the cohort, then its events, then their vocabulary."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.common.progress import log_warning, track_progress
from omop_topics.site.cdm.cohort.observation import store_observation_flag
from omop_topics.site.cdm.database import Database, query_ids, quote_literal, table_exists
from omop_topics.site.cdm.extraction.cohort_selection import SUBCOHORT_SOURCE, select_cohort, select_subcohort_entries
from omop_topics.site.cdm.extraction.event_cleaning import DELETED_AFTER_DEATH, clean_events
from omop_topics.site.cdm.extraction.extractors import IdFilter, Query, QueryRenderer, load_extractor
from omop_topics.site.cdm.extraction.input_digests import COHORT_ENTRY, compute_digest, store_digest
from omop_topics.site.cdm.extraction.note_annotation import store_annotations
from omop_topics.site.cdm.extraction.note_routing import SHARED_NOTES, derive_processed_notes, route_note_rows
from omop_topics.site.cdm.extraction.partitioned_tables import PartitionedTables
from omop_topics.site.cdm.extraction.person_filter import PersonFilter
from omop_topics.site.cdm.extraction.plan import MENTION_TABLES, PERSON_TABLES, ExtractionPlan
from omop_topics.site.cdm.extraction.row_transfer import RowTransfer
from omop_topics.site.cdm.extraction.source_tables import build_site_table_query, require_columns
from omop_topics.site.cdm.requirements import SiteTable
from omop_topics.site.cdm.sources.base import Source
from omop_topics.site.cdm.sources.column_types import get_value_type
from omop_topics.site.cdm.sources.directory import DirectorySource
from omop_topics.site.execution.row_store import Dataset, RowStore, concatenate_datasets
from omop_topics.study.settings import SiteSettings
from omop_topics.tabular.values import ValueType

MAX_PERSON_ID_COUNT = 200_000
"""For a larger cohort, filtering locally is cheaper than sending id lists."""
MAX_COHORT_SIZES = frozendict({"local": 20_000_000, "spark": 200_000_000})
COPIED_COHORT = "copied_cohort"
_SUBCOHORT_SCHEMA = pa.schema(
    {"name": pa.string(), "person_id": pa.int64(), "index_day": pa.date32(), "end_day": pa.date32()}
)


class Extraction(ExtractionPlan):
    """Executes the plan. Each step commits its tables atomically and skips existing ones, so a rerun resumes.

    The vocabulary and other shared tables go in a DuckDB database, and people's rows in datasets.
    """

    @cached_property
    def cdm_person_count(self) -> int:
        query = self.renderer.render_person_count()
        return sum(
            int(count) for batch in self.source.read_batches(query.sql, query.subject) for count in batch[0].to_pylist()
        )

    def validate_cohort_size(self, person_count: float) -> None:
        """Raise UserError if the site's engine is not meant for a cohort of `person_count` people."""
        engine = self.site.execution.engine
        if person_count > MAX_COHORT_SIZES[engine]:
            spark_hint = ', or set engine = "spark" under [execution] in site.toml' if engine == "local" else ""
            raise UserError(
                f"The cohort has over {MAX_COHORT_SIZES[engine]:,} people, which is the limit of the {engine} engine. "
                f"Ask the study lead to set sample under [cohort]{spark_hint}."
            )

    def fetch_all_tables(self, tables: PartitionedTables, *, person_ids: Sequence[int] | None = None) -> None:
        """Fetch all required tables, for the study's people or only for `person_ids`."""
        db = tables.db
        initial_filter = PersonFilter(self.sample) if person_ids is None else PersonFilter(ids=tuple(person_ids))
        with track_progress("Reading the CDM", 1 + len(self.event_tables)) as advance:
            self.fetch_cohort(tables, initial_filter)
            self.validate_cohort_size(tables.datasets["cohort"].row_count)
            person_filter = self.build_cohort_filter(tables) if person_ids is None else initial_filter
            self._fetch_subcohorts(tables, person_filter)
            advance(1)
            for table in self.event_tables:
                self._fetch_events(tables, table, person_filter)
                advance(1)
            if "note" in tables and SHARED_NOTES not in tables and tables.store.bucket_count > 1:
                route_note_rows(tables, [name for name in MENTION_TABLES if name in tables and not self.is_annotated])
            if DELETED_AFTER_DEATH not in tables:
                clean_events(tables, self.event_tables)
            self._fetch_vocabulary(db)
            for site_table in self.requirements.site_tables:
                store_site_table(db, self.source, self.site, site_table)

    def fetch_cohort(self, tables: PartitionedTables, person_filter: PersonFilter) -> None:
        """Fetch the person tables for `person_filter`, and build the cohort from them."""
        db = tables.db
        self.fetch_table(db, "cdm_source")
        self.fetch_descendants(db)
        for table in PERSON_TABLES:
            if table not in tables and table != COHORT_ENTRY:
                tables.commit_datasets({table: self.fetch_dataset(tables.store, table, person_filter)})
        if self.study.cohort.has_definition and COHORT_ENTRY not in tables:
            self.fetch_entries(db, person_filter)
            store_digest(db, compute_digest(db, COHORT_ENTRY))
            tables.commit_datasets({COHORT_ENTRY: _move_entries(tables, "*")})
        if not table_exists(db, "observation_flag"):
            store_observation_flag(db, tables.datasets["observation_period"].row_count > 0)
        if not table_exists(db, "visit_coding_error"):
            select_cohort(tables, self.site, self.study, self.cdm_person_count if person_filter.sample else None)

    def _fetch_events(self, tables: PartitionedTables, table: str, person_filter: PersonFilter) -> None:
        if table == "provider":
            self.fetch_table(tables.db, table)
        elif table not in tables:
            concept_filter = self.build_concept_filter(tables.db, table)
            if table == "note_nlp" and self.is_annotated:
                note_queries = self.build_note_text_queries(person_filter)
                store_annotations(tables, self.source, self.site, note_queries, concept_filter)
            elif table == "processed_note" and self.derives_processed_notes:
                derive_processed_notes(tables)
            else:
                tables.commit_datasets({table: self.fetch_dataset(tables.store, table, person_filter, concept_filter)})

    def _fetch_subcohorts(self, tables: PartitionedTables, person_filter: PersonFilter) -> None:
        if "subcohort_entry" in tables:
            return
        datasets = []
        for name, definition in sorted(self.study.cohort.subcohorts.items()):
            if definition.atlas:
                self._store_atlas_entries(tables.db, definition.atlas, person_filter)
            else:
                self.fetch_entries(tables.db, PersonFilter(), self.subcohort_ids[name])
            datasets.append(_move_entries(tables, f"{quote_literal(name)} AS name, *"))
            if not (definition.atlas or datasets[-1].row_count):
                raise UserError(
                    f"The sub-cohort {name!r} is cohort definition {self.subcohort_ids[name]}, which has no entry. "
                    "Generate it on this CDM, or set its id under [cohort.subcohorts] in site.toml."
                )
        if datasets:
            tables.commit_datasets({SUBCOHORT_SOURCE: concatenate_datasets(datasets)})
            select_subcohort_entries(tables, self.study)
        else:
            tables.commit_datasets({"subcohort_entry": Dataset(_SUBCOHORT_SCHEMA)})

    def fetch_entries(self, db: Database, person_filter: PersonFilter, definition_id: int | None = None) -> None:
        """Create the table cohort_entry in `db`, for `definition_id` or by default the study's definition."""
        if definition_id is None and self.study.cohort.atlas:
            self._store_atlas_entries(db, self.study.cohort.atlas, person_filter)
            return
        id_filter = IdFilter([(self.definition_id or 0) if definition_id is None else definition_id])
        if self.site.cohort.file:
            self._read_cohort_file(db, self.site.cohort.file, person_filter, id_filter)
        else:
            queries = self.build_queries(COHORT_ENTRY, person_filter, id_filter)
            self._create_transfer(self.renderer, COHORT_ENTRY, queries).store_table(db, COHORT_ENTRY)

    def _store_atlas_entries(self, db: Database, path: Path, person_filter: PersonFilter) -> None:
        with track_progress("Evaluating the ATLAS definition"):
            entries, warnings = self.atlas_cohorts[path].compute_entries(person_filter)
        for warning in warnings:
            log_warning(warning)
        db.execute(f"DROP TABLE IF EXISTS {COHORT_ENTRY}")
        db.from_arrow(entries).create(COHORT_ENTRY)

    def fetch_dataset(
        self, store: RowStore, table: str, person_filter: PersonFilter, id_filter: IdFilter | None = None
    ) -> Dataset:
        with track_progress(f"Reading {table.upper()}"):
            transfer = self._create_transfer(self.renderer, table, self.build_queries(table, person_filter, id_filter))
            return transfer.store_dataset(store, "note_id" if table in MENTION_TABLES else "person_id")

    def fetch_table(self, db: Database, table: str, id_filter: IdFilter | None = None, destination: str = "") -> None:
        """Fetch the shared `table` into `db` under the name `destination`, by default its own, unless that exists."""
        if not table_exists(db, destination or table):
            queries = self.build_queries(table, PersonFilter(), id_filter)
            with track_progress(f"Reading {table.upper()}"):
                self._create_transfer(self.renderer, table, queries).store_table(db, destination or table)

    def fetch_descendants(self, db: Database) -> None:
        self.fetch_table(db, "concept_ancestor", id_filter=IdFilter(self.named_ids, "ancestor_concept_id"))
        if self.requirements.mapped_ids:
            self.fetch_table(db, "concept_relationship", id_filter=self.get_mapping_targets(db))
            db.execute("DELETE FROM concept_relationship WHERE invalid_reason IN ('D', 'U')")

    def _create_transfer(self, renderer: QueryRenderer, table: str, queries: list[Query]) -> RowTransfer:
        columns = renderer.add_fallback_columns(table, self.requirements.get_columns(table))
        return RowTransfer(
            renderer.source,
            {column: get_value_type(column) for column in columns},
            queries,
            self.site.date_order,
            self.site.time_zone,
            lambda columns: next(renderer.render_queries(table, columns, PersonFilter())),
        )

    def _read_cohort_file(self, db: Database, file: Path, person_filter: PersonFilter, id_filter: IdFilter) -> None:
        if not file.is_file():
            raise UserError(f"There is no cohort file {file.name}. Correct file under [cohort] in site.toml.")
        with closing(DirectorySource(file.parent, self.site)) as source:
            source_table = source.read_files("cohort", [file], load_extractor("cohort_entry").referenced_columns)
            require_columns(source_table, "cohort_entry")
            renderer = QueryRenderer(source, {"cohort_entry": source_table})
            columns = renderer.add_fallback_columns("cohort_entry", self.requirements.get_columns("cohort_entry"))
            queries = renderer.render_queries("cohort_entry", columns, person_filter, id_filter)
            self._create_transfer(renderer, "cohort_entry", list(queries)).store_table(db, "cohort_entry")

    def build_cohort_filter(self, tables: PartitionedTables) -> PersonFilter:
        """Return the filter for the cohort's events. A local or copied cohort is sent as ids."""
        is_copied, cohort = table_exists(tables.db, COPIED_COHORT), tables.datasets["cohort"]
        if (is_copied or self.has_local_entries) and cohort.row_count <= MAX_PERSON_ID_COUNT:
            person_ids = tables.store.read_table(cohort, ["person_id"])["person_id"]
            return PersonFilter(ids=tuple(sorted(person_ids.to_pylist())))
        return PersonFilter() if is_copied else self.build_person_filter(tables.db)

    def _fetch_vocabulary(self, db: Database) -> None:
        if table_exists(db, "concept"):
            return
        if self.requirements.rollup_tables:
            ancestor_ids = self._fetch_ancestors(db, _query_concept_ids(db, self.requirements.rollup_tables))
            if self.study.is_private:
                # Otherwise an ingredient's own ancestors would depend on whether anyone has a row of that concept.
                self._fetch_ancestors(db, ancestor_ids)
        related_ids = query_ids(db, "SELECT DISTINCT unnest([ancestor_id, descendant_id]) FROM concept_ancestor")
        referenced_ids = _query_concept_ids(db, self.table_names)
        if "provider" in self.table_names:
            referenced_ids |= query_ids(db, "SELECT DISTINCT specialty_concept_id FROM provider")
        queries = self.build_queries(
            "concept", PersonFilter(), IdFilter(self.named_ids | related_ids | referenced_ids, "concept_id")
        )
        # Under differential privacy, one person's source value must not decide whether other codes have names.
        has_source_value = db.execute("FROM table_summary WHERE has_source_value").fetchall()
        if self.coded_tables and (self.study.is_private or has_source_value):
            queries += self.build_vocabulary_queries()
        with track_progress("Reading CONCEPT"):
            self._create_transfer(self.renderer, "concept", queries).store_table(db, "fetched_concepts")
        db.execute(
            """BEGIN; CREATE TABLE concept AS SELECT DISTINCT * FROM fetched_concepts;
            DROP TABLE fetched_concepts; COMMIT"""
        )

    def _fetch_ancestors(self, db: Database, concept_ids: set[int]) -> set[int]:
        """Add the ancestors of `concept_ids` to concept_ancestor, and return their ids."""
        db.execute("DROP TABLE IF EXISTS ancestors")
        self.fetch_table(db, "concept_ancestor", IdFilter(concept_ids, "descendant_concept_id"), "ancestors")
        ancestor_ids = query_ids(db, "SELECT DISTINCT ancestor_id FROM ancestors")
        db.execute("""BEGIN; INSERT INTO concept_ancestor FROM ancestors EXCEPT FROM concept_ancestor;
            DROP TABLE ancestors; COMMIT""")
        return ancestor_ids


def _query_concept_ids(db: Database, tables: Sequence[str]) -> set[int]:
    return query_ids(db, "SELECT unnest(concept_ids) FROM table_summary WHERE table_name IN ?", list(tables))


def _move_entries(tables: PartitionedTables, columns: str) -> Dataset:
    """Return `columns` of the table cohort_entry as a dataset, and drop that table."""
    dataset = tables.store.write_table(tables.db.sql(f"SELECT {columns} FROM {COHORT_ENTRY}").to_arrow_table())
    tables.db.execute(f"DROP TABLE {COHORT_ENTRY}")
    return dataset


def store_site_table(db: Database, source: Source, site: SiteSettings, table: SiteTable) -> None:
    types: dict[str, ValueType] = dict.fromkeys(table.columns, "VARCHAR")
    RowTransfer(source, types, [build_site_table_query(source, site, table)]).store_table(db, table.stored_name)
