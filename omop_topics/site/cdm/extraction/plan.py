"""The source tables, filters and queries of one study at one site."""

from collections.abc import Collection

from omop_topics.site.cdm.cohort.visit_kinds import OTHER_VISIT_CONCEPTS, get_visit_concept_sets, list_kind_concepts
from omop_topics.site.cdm.database import Database, query_ids
from omop_topics.site.cdm.extraction.annotator_inputs import DICTIONARY_EXTRACTORS, NOTE_EXTRACTOR, render_queries
from omop_topics.site.cdm.extraction.atlas_cohort import AtlasCohort
from omop_topics.site.cdm.extraction.extractors import IdFilter, Query, QueryRenderer, load_extractor
from omop_topics.site.cdm.extraction.person_filter import PersonFilter, QualifyingVisit, Sample
from omop_topics.site.cdm.extraction.source_tables import (
    find_cdm_table,
    list_snapshot_tables,
    requires_visits,
)
from omop_topics.site.cdm.requirements import NOTE_TEXT, DataRequirements
from omop_topics.site.cdm.sources.base import Source
from omop_topics.study.settings import SiteSettings, StudySettings

PERSON_TABLES = ("person", "observation_period", "death", "visit_occurrence", "cohort_entry")
MENTION_TABLES = ("note_nlp", "processed_note")
VOCABULARY_TABLES = ("concept", "concept_ancestor", "concept_relationship")


class ExtractionPlan:
    """Looks up the required tables in `source`, and builds the queries that read them."""

    def __init__(
        self, source: Source, site: SiteSettings, study: StudySettings, requirements: DataRequirements
    ) -> None:
        self.source, self.site, self.study, self.requirements = source, site, study, requirements
        self.table_names = list_snapshot_tables(study, requirements)
        self.tables = {
            table: source_table
            for table in dict.fromkeys([*self.table_names, *["cohort_entry"] * bool(self.subcohort_ids)])
            if not (table == "cohort_entry" and site.cohort.file)
            and (source_table := find_cdm_table(source, site, study, table))
        }
        self.lacks_note_nlp = not self._has_any_mention() if requirements.depends_on_note_nlp else None
        if self.lacks_note_nlp and requirements.text_without_note_nlp:
            self.requirements |= NOTE_TEXT
        has_note_text = "note" in self.tables and "note_text" in self.tables["note"].columns
        self.is_annotated = bool(self.lacks_note_nlp and requirements.allows_annotator and has_note_text)
        # The lookups also add these tables to a file source's stamp.
        self.dictionary_queries = {
            name: render_queries(source, site, name) for name in DICTIONARY_EXTRACTORS if self.is_annotated
        }
        self.atlas_cohorts = {
            definition.atlas: AtlasCohort(source, site, definition.atlas)
            for definition in (study.cohort, *study.cohort.subcohorts.values())
            if definition.atlas
        }
        for atlas_cohort in self.atlas_cohorts.values():
            self.tables |= atlas_cohort.tables
        self.renderer = QueryRenderer(source, self.tables)
        self.sample = Sample(study.seed, study.cohort.sample) if study.cohort.sample < 1 else None

    def _has_any_mention(self) -> bool:
        if "note_nlp" not in self.tables:
            return False
        query = QueryRenderer(self.source, self.tables).render_mention_probe()
        return sum(map(len, self.source.read_batches(query.sql, query.subject))) > 0

    @property
    def definition_id(self) -> int | None:
        site_id, study_id = self.site.cohort.definition_id, self.study.cohort.definition_id
        return study_id if study_id is None or site_id is None else site_id

    @property
    def subcohort_ids(self) -> dict[str, int]:
        """The site's cohort_definition_id of each sub-cohort that is not an ATLAS file."""
        return {
            name: self.site.cohort.subcohorts.get(name, definition.definition_id)
            for name, definition in self.study.cohort.subcohorts.items()
            if definition.definition_id is not None
        }

    @property
    def has_local_entries(self) -> bool:
        """Whether the cohort's entries are not in the CDM's database, so its people are sent as ids."""
        return self.study.cohort.atlas is not None or (self.definition_id is not None and bool(self.site.cohort.file))

    @property
    def derives_processed_notes(self) -> bool:
        """Whether all of NOTE_NLP is fetched, so that the database need not scan it again for processed_note."""
        return self.requirements.get_concept_ids("note_nlp") is None

    @property
    def event_tables(self) -> list[str]:
        non_event_tables = ("cdm_source", *PERSON_TABLES, *VOCABULARY_TABLES)
        return [table for table in self.table_names if table not in non_event_tables]

    @property
    def named_ids(self) -> set[int]:
        concept_sets = (
            *self.requirements.all_concept_sets,
            *get_visit_concept_sets(self.site).values(),
            OTHER_VISIT_CONCEPTS,
        )
        return {concept_id for concept_set in concept_sets for concept_id in concept_set.named_ids}

    @property
    def coded_tables(self) -> list[str]:
        return [table for table in self.event_tables if "source_value" in self.requirements.get_columns(table)]

    def get_available_columns(self, table: str) -> list[str] | None:
        """Return the snapshot names of the columns of `table` that the CDM has, or None if it lacks the table."""
        columns = load_extractor(table).cdm_columns
        if self.is_annotated and table in MENTION_TABLES:
            return list(columns)
        if table not in self.tables:
            return list(columns) if table == "cohort_entry" else None
        return [column for column in columns if self.renderer.resolve_column(table, column)]

    def build_person_filter(self, db: Database) -> PersonFilter:
        """Return the person filter for event tables. `db` must contain the descendants of the visit concepts."""
        cohort = self.study.cohort
        visit = None
        if requires_visits(self.study):
            concept_ids = tuple(list_kind_concepts(db, self.site, cohort.visit_kinds)) if cohort.visits else None
            visit = QualifyingVisit(concept_ids, cohort.start, cohort.end)
        return PersonFilter(self.sample, visit, self.definition_id if "cohort_entry" in self.tables else None)

    def build_concept_filter(self, db: Database, table: str) -> IdFilter | None:
        """Return the filter for the required concepts of `table`, or None if all its rows are required."""
        named_ids = self.requirements.get_concept_ids(table)
        if named_ids is None:
            return None
        ids = _add_descendants(db, named_ids)
        if self.requirements.mapped_ids:
            ids |= query_ids(db, "SELECT source_id FROM concept_relationship WHERE target_id IN ?", sorted(ids))
        return IdFilter(ids)

    def get_mapping_targets(self, db: Database) -> IdFilter:
        return IdFilter(_add_descendants(db, self.requirements.mapped_ids))

    def build_queries(self, table: str, person_filter: PersonFilter, id_filter: IdFilter | None) -> list[Query]:
        if table not in self.tables or (table in MENTION_TABLES and "note" not in self.tables):
            return []
        if table == "processed_note" and self.derives_processed_notes:
            return []
        if table == "cohort_entry" and id_filter is None:
            if self.definition_id is None:
                return []
            id_filter = IdFilter([self.definition_id])
        if not self.get_available_columns(table):
            return []
        columns = self.renderer.add_fallback_columns(table, self.requirements.get_columns(table))
        return list(self.renderer.render_queries(table, columns, person_filter, id_filter))

    def build_note_text_queries(self, person_filter: PersonFilter) -> list[Query]:
        return render_queries(self.source, self.site, NOTE_EXTRACTOR, None, person_filter, self.tables)

    def build_annotator_steps(self, person_filter: PersonFilter) -> dict[str, list[Query]]:
        """Return the built-in annotator's queries by extractor name."""
        return self.dictionary_queries | {NOTE_EXTRACTOR: self.build_note_text_queries(person_filter)}

    def build_vocabulary_queries(self) -> list[Query]:
        if not self.study.shared_vocabularies or "vocabulary_id" not in (self.get_available_columns("concept") or ()):
            return []
        return [
            self.renderer.render_vocabularies(self.requirements.get_columns("concept"), self.study.shared_vocabularies)
        ]


def _add_descendants(db: Database, ids: Collection[int]) -> set[int]:
    return {*ids, *query_ids(db, "SELECT descendant_id FROM concept_ancestor WHERE ancestor_id IN ?", sorted(ids))}
