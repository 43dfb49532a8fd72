"""Reading the annotator's dictionary and notes from a CDM source."""

from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import closing

import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.common.progress import track_progress
from omop_topics.site.cdm.database import connect_database
from omop_topics.site.cdm.extraction.extractors import IdFilter, Query, QueryRenderer, load_extractor
from omop_topics.site.cdm.extraction.person_filter import PersonFilter
from omop_topics.site.cdm.extraction.row_transfer import RowTransfer
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS
from omop_topics.site.cdm.sources.base import Source, SourceTable, split_name
from omop_topics.study.settings import SiteSettings
from omop_topics.tabular.values import ValueType
lazy from omop_topics.site.nlp.annotator import Annotator
lazy from omop_topics.site.nlp.dictionary import NAMES_PER_BATCH, Dictionary, build_dictionary
lazy from omop_topics.site.nlp.rule_files import load_rules

DICTIONARY_EXTRACTORS = ("annotator_concept", "annotator_synonym", "annotator_mapping")
NOTE_EXTRACTOR = "annotator_note"
_OPTIONAL_COLUMNS = {"language_concept_id", "invalid_reason", "vocabulary_id", "concept_code"}
_ID_COLUMNS = {"concept_id", "language_concept_id", "source_id", "target_id"}
# In order of precedence, for a phrase that several domains have.
_DOMAINS = ["Condition", "Drug", "Procedure", "Measurement", "Device", "Observation"]
# Their names are common words or parts of other terms.
_EXCLUDED_CLASSES = [
    *("Qualifier Value", "Attribute", "Unit", "Answer", "Question", "Value", "Variable", "Module", "Topic", "Survey"),
    *("Location", "Social Context", "Physical Force", "Record Artifact", "Linkage Concept", "Model Comp"),
    *("Namespace Concept", "Navi Concept", "Special Concept", "Admin Concept", "CPT4 Modifier", "HCPCS Modifier"),
    *("LOINC Component", "LOINC System", "LOINC Method", "LOINC Property", "LOINC Scale", "LOINC Time"),
]
_NAMES_QUERY = """
    WITH usable AS (
        SELECT *, coalesce(standard_concept = 'S', false) AS is_standard FROM annotator_concept
        WHERE concept_id <> 0 AND NOT list_contains($excluded_classes, coalesce(concept_class_id, ''))
    ), mapped AS (
        SELECT source.concept_id AS source_concept_id, target.concept_id, target.domain_id, false AS is_own
        FROM usable source
        JOIN annotator_mapping mapping ON source_id = source.concept_id AND coalesce(invalid_reason, '') = ''
        JOIN usable target ON target.concept_id = target_id AND target.is_standard
        WHERE NOT source.is_standard
    ), targets AS (
        FROM mapped
        UNION ALL
        SELECT concept_id, concept_id, domain_id, true FROM usable
        WHERE is_standard OR (concept_id >= 2000000000 AND concept_id NOT IN (SELECT source_concept_id FROM mapped))
    ), ranked AS (
        -- One rank per source concept keeps all its targets together.
        SELECT *, min(list_position($domains, domain_id)) OVER (PARTITION BY source_concept_id) AS rank FROM targets
    ), names AS (
        SELECT concept_id AS source_concept_id, name, false AS is_synonym FROM usable
        UNION ALL
        SELECT concept_id, name, true FROM annotator_synonym
        WHERE list_contains($languages, coalesce(language_concept_id, 0))
    )
    SELECT name, concept_id, source_concept_id, is_synonym OR NOT is_own AS is_synonym,
        rank + 10 * (NOT is_own)::INT AS rank
    FROM names JOIN ranked USING (source_concept_id)
    WHERE length(name) <= 150
"""


class EmptyDictionaryError(UserError):
    """The vocabulary has no concept that the annotator can match."""


def render_queries(
    source: Source,
    site: SiteSettings,
    extractor_name: str,
    id_filter: IdFilter | None = None,
    person_filter: PersonFilter | None = None,
    filter_tables: Mapping[str, SourceTable] = frozendict(),
) -> list[Query]:
    """Return the queries of an extractor, or none if the source lacks its table.

    `filter_tables` has the tables that `person_filter` refers to.
    """
    extractor = load_extractor(extractor_name)
    table_name = extractor.select.args["from_"].this.name
    schema = (site.vocabulary_schema if extractor.schema == "vocabulary" else None) or site.cdm_schema
    # A file source has one view per table, which this lookup replaces, so it keeps the snapshot's columns.
    snapshot_columns = load_extractor(table_name).referenced_columns if table_name in DEFAULT_COLUMNS else []
    columns = list(dict.fromkeys([*snapshot_columns, *extractor.referenced_columns]))
    table = source.find_table(split_name(schema), table_name, columns)
    if table is None:
        return []
    if missing_columns := sorted(set(extractor.referenced_columns) - _OPTIONAL_COLUMNS - table.columns.keys()):
        raise UserError(f"{table_name.upper()} has no column {missing_columns[0]}, which the annotator needs. Add it.")
    renderer = QueryRenderer(source, {**filter_tables, extractor_name: table})
    return list(
        renderer.render_queries(extractor_name, list(extractor.cdm_columns), person_filter or PersonFilter(), id_filter)
    )


def read_dictionary(source: Source, site: SiteSettings, language_concept_ids: Collection[int]) -> Dictionary:
    """Return the dictionary of the source's vocabulary, with the synonyms in `language_concept_ids`."""
    memory_limit_mb = max(200, site.memory_limit_mb // 3)
    with (
        track_progress("Building the dictionary"),
        closing(connect_database(work_dir=site.work_dir, memory_limit_mb=memory_limit_mb)) as db,
    ):
        for name in DICTIONARY_EXTRACTORS:
            types: dict[str, ValueType] = {
                column: "BIGINT" if column in _ID_COLUMNS else "VARCHAR" for column in load_extractor(name).cdm_columns
            }
            RowTransfer(source, types, render_queries(source, site, name)).store_table(db, name)
        parameters = {
            "excluded_classes": _EXCLUDED_CLASSES,
            "domains": _DOMAINS,
            "languages": [0, *language_concept_ids],
        }
        return build_dictionary(db.sql(_NAMES_QUERY, params=parameters).to_arrow_reader(NAMES_PER_BATCH))


def read_concept_names(source: Source, site: SiteSettings, concept_ids: Collection[int]) -> dict[int, str]:
    return {
        int(row["concept_id"]): row["name"] or ""
        for query in render_queries(source, site, "concept", IdFilter(concept_ids, "concept_id"))
        for batch in source.read_batches(query.sql, query.subject)
        for row in batch.rename_columns(list(query.columns)).to_pylist()
    }


def load_annotator(source: Source, site: SiteSettings, extra_entries: Iterable[tuple[int, str]] = ()) -> Annotator:
    """Return the annotator for the source's vocabulary, the site's rule files and `extra_entries`."""
    rules = load_rules(site.annotator.rules)
    language_ids = [value for files in rules.values() for file in files for value in file.language_concept_ids]
    dictionary, extra_entries = read_dictionary(source, site, language_ids), list(extra_entries)
    if not (len(dictionary.concept_ids) or extra_entries):
        raise EmptyDictionaryError(
            "The annotator found no standard clinical concepts in CONCEPT. Load the vocabulary, or set "
            "vocabulary_schema in site.toml."
        )
    return Annotator(dictionary, rules, extra_entries=extra_entries, default_language=site.annotator.language)


def read_notes(source: Source, queries: Iterable[Query]) -> Generator[pa.Table]:
    """Yield the rows of the queries of annotator_note, with the types that `Annotator.annotate_notes` takes."""
    for query in queries:
        with closing(source.read_batches(query.sql, query.subject)) as batches:
            for batch in batches:
                yield normalize_notes(batch.rename_columns(list(query.columns)))


def normalize_notes(notes: pa.Table) -> pa.Table:
    texts = notes["text"]
    try:
        texts = texts.cast(pa.large_string())
    except pa.ArrowInvalid:
        # The annotator counts a note with many replacement characters as binary.
        texts = pa.array([text and text.decode(errors="replace") for text in texts.to_pylist()], pa.large_string())
    try:
        ids = {name: notes[name].cast(pa.int64()) for name in notes.column_names if name != "text"}
    except pa.ArrowInvalid:
        raise UserError("An id column of NOTE has a value that is not an integer.") from None
    # A mention with no note_id could not be linked to a person.
    return pa.table({**ids, "text": texts}).filter(ids["note_id"].is_valid())
