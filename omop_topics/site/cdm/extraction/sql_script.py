"""The statements that a study sends to a site's database, as a script for its DBA to read."""

from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

import pyarrow as pa

from omop_topics.common.errors import UserError, format_valid_choices
from omop_topics.site.cdm.database import Database, connect_database
from omop_topics.site.cdm.extraction.extractors import IdFilter, Query, load_extractor
from omop_topics.site.cdm.extraction.person_filter import PersonFilter
from omop_topics.site.cdm.extraction.pipeline import Extraction
from omop_topics.site.cdm.extraction.plan import PERSON_TABLES
from omop_topics.site.cdm.extraction.source_tables import build_site_table_query
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.sources import SQLGLOT_DIALECTS, get_engine_name, open_source
from omop_topics.site.cdm.sources.base import Source, SourceColumn, SourceTable
from omop_topics.study.settings import SiteSettings, StudySettings

_ENGINE_ALIASES = {"sqlserver": "mssql", "sql server": "mssql", "tsql": "mssql"}
_MENTION_PROBE_COMMENT = (
    "-- If this returns a row, note_text is not read, unless the study searches for words with no concept."
)
_CONCEPT_IDS_COMMENT = "-- 0 is a placeholder for the concept ids seen in the rows above, in lists of at most 1,000."


class OfflineSource(Source):
    """A source without a connection. It has every table and column, and no rows."""

    quotes_names = False

    def __init__(self, dialect: str) -> None:
        self.dialect = dialect

    def get_description(self) -> str:
        return "not connected"

    def find_table(self, schema: Sequence[str], name: str, columns: Sequence[str]) -> SourceTable:
        has_dates = self.dialect != "sqlite"
        return SourceTable.from_columns(
            [*schema, name],
            [
                SourceColumn(column, "date" if has_dates and column.endswith("_date") else "number")
                for column in columns
            ],
        )

    def read_batches(self, sql: str, subject: str) -> Generator[pa.Table]:
        yield from ()

    def close(self) -> None:
        pass


def render_study_sql(
    site: SiteSettings,
    study: StudySettings,
    requirements: DataRequirements,
    *,
    connected: bool = False,
    engine: str | None = None,
) -> str:
    """Return every SELECT that creating the snapshot sends, in order. The script contains no patient data.

    If `connected`, it has the database's spelling of names, only the tables and columns that exist, and the descendants
    of the study's concepts; no patient row is read. Otherwise `engine` can override the site's engine.
    """
    if connected and engine is not None:
        raise UserError("Give either an engine or a connection: the SQL for a connection is in its own dialect.")
    engine = _ENGINE_ALIASES.get(engine.lower(), engine.lower()) if engine else get_engine_name(site)
    if engine not in SQLGLOT_DIALECTS:
        raise UserError(f"There is no engine {engine!r}. {format_valid_choices(engine, SQLGLOT_DIALECTS)}")
    source_context = open_source(site) if connected else nullcontext(OfflineSource(SQLGLOT_DIALECTS[engine]))
    with source_context as source, closing(connect_database(work_dir=site.work_dir)) as db:
        extraction = Extraction(source, site, study, requirements)
        extraction.fetch_descendants(db)
        statements = [
            "\n".join([*comments, ";\n".join(query.sql for query in queries) + ";"])
            for comments, queries in _generate_steps(extraction, db)
            if queries
        ]
    heading = "-- Every statement only reads. Tables and columns are also looked up in the catalog."
    if not connected:
        heading += (
            "\n-- Written without a connection. In a run, columns that the CDM lacks are left out, names are"
            "\n-- quoted as the CDM spells them, and concept lists include their descendants."
        )
    return "\n\n".join([heading, *statements]) + "\n"


def _generate_atlas_steps(
    extraction: Extraction, path: Path, person_filter: PersonFilter
) -> Generator[tuple[list[str], list[Query]]]:
    for comment, queries in extraction.atlas_cohorts[path].list_queries(person_filter):
        yield [comment], queries


def _generate_steps(extraction: Extraction, db: Database) -> Generator[tuple[list[str], list[Query]]]:
    """Yield the comment lines and the queries of each extraction step, in order."""

    def build_step(
        table: str, person_filter: PersonFilter, id_filter: IdFilter | None = None, *comments: str
    ) -> tuple[list[str], list[Query]]:
        return [load_extractor(table).comment, *comments], extraction.build_queries(table, person_filter, id_filter)

    empty_filter = PersonFilter()
    if extraction.requirements.depends_on_note_nlp and "note_nlp" in extraction.tables:
        yield [_MENTION_PROBE_COMMENT], [extraction.renderer.render_mention_probe()]
    yield [load_extractor("person_count").comment], [extraction.renderer.render_person_count()]
    yield build_step("cdm_source", empty_filter)
    yield build_step("concept_ancestor", empty_filter, IdFilter(extraction.named_ids, "ancestor_concept_id"))
    if extraction.requirements.mapped_ids:
        yield build_step("concept_relationship", empty_filter, extraction.get_mapping_targets(db))
    for table in PERSON_TABLES:
        yield build_step(table, PersonFilter(extraction.sample))
    if path := extraction.study.cohort.atlas:
        yield from _generate_atlas_steps(extraction, path, PersonFilter(extraction.sample))
    person_filter, comments = extraction.build_person_filter(db), []
    if extraction.has_local_entries:
        person_filter, comments = (
            PersonFilter(ids=(0,)),
            ["-- 0 is a placeholder for the ids of the people in the cohort."],
        )
    for name, definition in sorted(extraction.study.cohort.subcohorts.items()):
        if definition.atlas:
            yield from _generate_atlas_steps(extraction, definition.atlas, person_filter)
        else:
            yield build_step("cohort_entry", empty_filter, IdFilter([extraction.subcohort_ids[name]]))
    for table in extraction.event_tables:
        if table == "note_nlp" and extraction.is_annotated:
            condition = ["-- Sent only if NOTE_NLP has no row, in place of its queries."] * (table in extraction.tables)
            for name, queries in extraction.build_annotator_steps(person_filter).items():
                extractor = load_extractor(name)
                yield [extractor.comment, *condition, *comments * extractor.has_person_filter], queries
        yield build_step(
            table,
            person_filter,
            extraction.build_concept_filter(db, table),
            *comments * load_extractor(table).has_person_filter,
        )
    if extraction.requirements.rollup_tables:
        yield (
            [_CONCEPT_IDS_COMMENT],
            extraction.build_queries("concept_ancestor", empty_filter, IdFilter([0], "descendant_concept_id")),
        )
    yield build_step("concept", empty_filter, IdFilter([0], "concept_id"), _CONCEPT_IDS_COMMENT)
    if extraction.coded_tables:
        condition = [] if extraction.study.is_private else ["-- Sent only if some row has a source value."]
        yield condition, extraction.build_vocabulary_queries()
    for site_table in extraction.requirements.site_tables:
        yield (
            ["-- A table that site.toml names."],
            [build_site_table_query(extraction.source, extraction.site, site_table)],
        )
