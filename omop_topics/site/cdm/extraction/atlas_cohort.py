"""Evaluation of an ATLAS definition. Its rows are fetched with SELECTs, and Circe's SQL runs in a local database."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.common.text_formatting import format_list
from omop_topics.site.cdm.database import Database, connect_database, query_ids
from omop_topics.site.cdm.extraction.extractors import IdFilter, Query, QueryRenderer, load_extractor
from omop_topics.site.cdm.extraction.person_filter import PersonFilter
from omop_topics.site.cdm.extraction.row_transfer import RowTransfer
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS
from omop_topics.site.cdm.sources.base import Source, SourceTable, split_name
from omop_topics.site.cdm.sources.column_types import get_value_type
from omop_topics.study.atlas_definition import read_atlas_definition
from omop_topics.study.settings import SiteSettings
lazy from omop_topics.site.cdm.cohort.atlas_sql import CohortScript, build_cohort_script

# If the CDM lacks one of these columns and no attribute tests it, it is read as NULL.
_OPTIONAL_COLUMNS = {"condition_end_date", "device_exposure_end_date", "days_supply", "invalid_reason"}


def get_extractor_name(table: str) -> str:
    return f"atlas/{table}"


class AtlasCohort:
    """The definition in the file at `path`, bound to the tables of `source`. A missing table raises UserError."""

    def __init__(self, source: Source, site: SiteSettings, path: Path) -> None:
        self._source, self._site, self._name = source, site, path.name
        self._definition = read_atlas_definition(path)
        self._columns = self._list_columns()
        self.tables = {get_extractor_name(table): self._find_table(table) for table in self._columns}
        self._renderer = QueryRenderer(source, self.tables)

    @cached_property
    def _script(self) -> CohortScript:
        return build_cohort_script(self._definition)

    def _list_columns(self) -> dict[str, list[str]]:
        """Return the columns to fetch, by table."""
        definition = self._definition
        is_table_used = {
            "concept_ancestor": definition.list_concept_ids("includeDescendants"),
            "concept": definition.list_concept_ids() | definition.local_concepts.keys(),
            "concept_relationship": definition.list_concept_ids("includeMapped"),
        }
        columns = {table: _list_template_columns(table) for table, is_used in is_table_used.items() if is_used}
        for table, names in sorted(definition.columns.items()):
            key, *other_columns = _list_template_columns(table)
            is_visit_used = definition.matches_visits or table == "visit_occurrence"
            requested_columns = {*names, *["visit_occurrence_id"] * is_visit_used}
            columns[table] = [key, *(column for column in other_columns if column in requested_columns)]
        return columns

    def _find_table(self, table: str) -> SourceTable:
        extractor, site = load_extractor(get_extractor_name(table)), self._site
        schema = (site.vocabulary_schema if extractor.schema == "vocabulary" else None) or site.cdm_schema
        # A file source has one view per table, which this lookup replaces, so it keeps the snapshot's columns.
        snapshot_columns = load_extractor(table).referenced_columns if table in DEFAULT_COLUMNS else []
        columns = list(dict.fromkeys([*snapshot_columns, *extractor.referenced_columns]))
        source_table = self._source.find_table(split_name(schema), table, columns)
        if source_table is None:
            raise UserError(
                f"The cohort definition {self._name} reads {table.upper()}, but this account sees no such table. "
                "Check cdm_schema and vocabulary_schema in site.toml, and the account's privileges."
            )
        optional_columns = _OPTIONAL_COLUMNS - self._definition.tested_columns
        for column in self._columns[table]:
            if column not in optional_columns and not {column, f"{column}time"} & source_table.columns.keys():
                raise UserError(
                    f"The cohort definition {self._name} reads {table.upper()}.{column}, but the table has no such "
                    "column. Add it to the CDM or its export."
                )
        return source_table

    def _connect_local_database(self) -> Database:
        db = connect_database(work_dir=self._site.work_dir, memory_limit_mb=self._site.database_memory_mb)
        db.execute("SET enable_external_access = false")
        return db

    def _fetch_table(
        self, db: Database, table: str, person_filter: PersonFilter, id_filter: IdFilter | None
    ) -> list[Query]:
        """Create `table` in `db`, with NULL in the columns that are not read, and return the queries sent."""
        name, queries = get_extractor_name(table), []
        if table in self._columns:
            queries = list(self._renderer.render_queries(name, self._columns[table], person_filter, id_filter))
        RowTransfer(
            self._source,
            {column: get_value_type(column) for column in _list_template_columns(table)},
            queries,
            date_order=self._site.date_order,
            time_zone=self._site.time_zone,
            build_full_query=lambda columns: next(self._renderer.render_queries(name, columns, PersonFilter())),
        ).store_table(db, table)
        return queries

    def _fetch_vocabulary(self, db: Database) -> Iterator[tuple[str, list[Query]]]:
        """Fetch the vocabulary rows and resolve the concept sets. Yield each table with the queries sent."""
        definition = self._definition

        def fetch_rows(table: str, column: str, ids: set[int]) -> tuple[str, list[Query]]:
            return table, self._fetch_table(db, table, PersonFilter(), IdFilter(ids, column))

        def list_members(*flags: str) -> set[int]:
            ancestor_ids = sorted(definition.list_concept_ids("includeDescendants", *flags))
            sql = "SELECT descendant_concept_id FROM concept_ancestor WHERE ancestor_concept_id IN ?"
            return definition.list_concept_ids(*flags) | query_ids(db, sql, ancestor_ids)

        yield fetch_rows("concept_ancestor", "ancestor_concept_id", definition.list_concept_ids("includeDescendants"))
        yield fetch_rows("concept", "concept_id", list_members() | definition.local_concepts.keys())
        yield fetch_rows("concept_relationship", "concept_id_2", list_members("includeMapped"))
        self._validate_local_concepts(db)
        # D and U are the only reasons in the CDM. Exports may mark a valid row with other text, such as NULL.
        for table in ("concept", "concept_relationship"):
            db.execute(f"UPDATE {table} SET invalid_reason = NULL WHERE upper(invalid_reason) NOT IN ('D', 'U')")
        for statement in self._script.concept_set_statements:
            db.execute(statement)

    def _validate_local_concepts(self, db: Database) -> None:
        codes = self._definition.local_concepts
        sql = "SELECT concept_id, vocabulary_id, concept_code FROM concept WHERE concept_id IN ? ORDER BY ALL"
        for concept_id, *code in db.execute(sql, [sorted(codes)]).fetchall():
            if tuple(code) != codes[concept_id]:
                raise UserError(
                    f"The cohort definition {self._name} uses the site-defined concept {concept_id}, which has another "
                    "vocabulary or code in this CDM. Ask the study lead to replace it with a standard concept."
                )

    def _build_concept_filter(self, db: Database, table: str) -> IdFilter | None:
        row_filters = self._definition.row_filters[table]
        if None in row_filters:
            return None
        columns, concept_set_ids = map(set, zip(*filter(None, row_filters), strict=True))
        ids = query_ids(db, "SELECT concept_id FROM codesets WHERE codeset_id IN ?", sorted(concept_set_ids))
        return IdFilter(ids, columns.pop() if len(columns) == 1 else None)

    def list_queries(self, person_filter: PersonFilter) -> list[tuple[str, list[Query]]]:
        """Return each table's comment and the queries that `compute_entries` sends. Only the vocabulary is read."""
        with closing(self._connect_local_database()) as db:
            steps = list(self._fetch_vocabulary(db))
            for table in sorted(self._definition.columns):
                id_filter = self._build_concept_filter(db, table)
                if id_filter is not None and not id_filter.ids:
                    # Without a connection there is no CONCEPT, so the concept sets are empty.
                    id_filter = IdFilter(self._definition.list_concept_ids(), id_filter.column)
                name = get_extractor_name(table)
                queries = self._renderer.render_queries(name, self._columns[table], person_filter, id_filter)
                steps.append((table, list(queries)))
        return [(load_extractor(get_extractor_name(table)).comment, queries) for table, queries in steps]

    def compute_entries(self, person_filter: PersonFilter) -> tuple[pa.Table, list[str]]:
        """Return the entries (person_id, start_day, end_day) of the people in `person_filter`, and any warnings."""
        with closing(self._connect_local_database()) as db:
            list(self._fetch_vocabulary(db))
            for table in sorted(self._definition.columns):
                self._fetch_table(db, table, person_filter, self._build_concept_filter(db, table))
            warnings = list(self._find_vocabulary_gaps(db))
            for statement in self._script.cohort_statements:
                db.execute(statement)
            sql = "SELECT subject_id AS person_id, cohort_start_date AS start_day, cohort_end_date AS end_day"
            return db.sql(f"{sql} FROM target ORDER BY ALL").to_arrow_table(), warnings

    def _find_vocabulary_gaps(self, db: Database) -> Iterator[str]:
        if "concept_ancestor" in self._columns and not db.execute("FROM concept_ancestor LIMIT 1").fetchall():
            yield f"CONCEPT_ANCESTOR has no row for the concepts of {self._name}, so they match without descendants."
        used_ids = {item[1] for items in self._definition.row_filters.values() for item in items if item}
        if empty_ids := sorted(used_ids - query_ids(db, "SELECT DISTINCT codeset_id FROM codesets")):
            names = format_list(list(map(str, empty_ids)))
            yield f"In {self._name}, the concept sets with these ids have no concept in CONCEPT: {names}."


def _list_template_columns(table: str) -> list[str]:
    return list(load_extractor(get_extractor_name(table)).cdm_columns)
