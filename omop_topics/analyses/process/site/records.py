"""Reading a study's events and variables from the snapshot, as series."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Self, cast

import numpy as np

from omop_topics.analyses.process.shared.settings import Settings, SiteSettings
from omop_topics.analyses.process.shared.variables import Variable
from omop_topics.analyses.process.site.daily_records import (
    DAY_KEY_BITS,
    DAY_KEY_SQL,
    IndicatorRecords,
    LabRecords,
    Records,
    split_day_keys,
)
from omop_topics.analyses.process.site.note_phrases import PhraseSearch
from omop_topics.analyses.process.site.series import EventSeries, IndexArray, VariableSeries
from omop_topics.common.errors import UserError
from omop_topics.common.settings_types import Event
from omop_topics.site.analysis import SiteContext, SitePlan
from omop_topics.site.cdm.clinical.concept_membership import build_membership_join
from omop_topics.site.cdm.clinical.episodes import select_event_days
from omop_topics.site.cdm.clinical.lab_results import compute_daily_means, get_lab_requirements
from omop_topics.site.cdm.clinical.mentions import get_mention_requirements, select_affirmed_rows
from omop_topics.site.cdm.clinical.note_coverage import require_unambiguous_coverage, select_processed_notes
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition, build_membership_condition
from omop_topics.site.cdm.database import Database
from omop_topics.site.cdm.dates import build_valid_date_condition
from omop_topics.site.cdm.extraction.source_tables import ignores_note_nlp
from omop_topics.site.cdm.requirements import ANNOTATOR_FALLBACK, NOTE_TEXT, DataRequirements
from omop_topics.site.cdm.terms.term_events import build_term_events
from omop_topics.site.cdm.terms.term_rule import Domain, TermRule
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.vocabulary.concept_set import ConceptSet

type ProcessPlan = SitePlan[Settings, SiteSettings]
type ProcessContext = SiteContext[Settings, SiteSettings]
type Source = Literal[
    "measurement", "note_nlp", "text", "condition_occurrence", "drug_exposure", "procedure_occurrence"
]
TABLE_BY_DOMAIN: dict[str, Source] = {
    "condition": "condition_occurrence",
    "drug": "drug_exposure",
    "procedure": "procedure_occurrence",
}
_TERM_DOMAINS: dict[str, Domain] = {"condition": "conditions", "drug": "drugs", "procedure": "procedures"}


def get_site_variables(plan: ProcessPlan) -> dict[str, Variable]:
    """Return the study's variables by name, with the site's [process.concepts] added."""
    variables = plan.settings.all_variables
    for name, concept_ids in plan.local_settings.concepts.items():
        if name in variables and concept_ids:
            study_concepts = variables[name].concepts or ConceptSet.model_construct()
            # Unlike a study, a site may name local concepts by ID, so this set skips validation.
            concepts = ConceptSet.model_construct(
                **{**dict(study_concepts), "include": (*study_concepts.include, *concept_ids)}
            )
            variables[name] = variables[name].model_copy(update={"concepts": concepts})
    return variables


def _get_note_source(plan: ProcessPlan) -> str:
    note_source = plan.local_settings.note_source or plan.settings.note_source
    if plan.study.require_annotator and note_source != plan.settings.note_source:
        raise UserError(
            "This study has require_annotator = true, so that all sites read notes alike. Remove note_source under "
            "[process] in site.toml."
        )
    return note_source


def _list_candidate_sources(plan: ProcessPlan, variable: Variable) -> list[Source]:
    """Return the sources that the settings allow for `variable`, in order of preference."""
    if variable.domain != "note":
        return [TABLE_BY_DOMAIN.get(variable.domain, "measurement")]
    requested_source = _get_note_source(plan)
    is_supported: dict[Source, bool] = {"note_nlp": variable.concepts is not None, "text": variable.is_searchable}
    return [source for source in is_supported if is_supported[source] and requested_source in ("auto", source)]


def get_variable_table(variable: Variable) -> str:
    return TABLE_BY_DOMAIN.get(variable.domain, variable.domain)


def _build_term_rule(variable: Variable) -> TermRule:
    return TermRule(_TERM_DOMAINS[variable.domain], "member", include=variable.concepts)


def get_requirements(plan: ProcessPlan) -> DataRequirements:
    requirements = DataRequirements()
    for variable in get_site_variables(plan).values():
        concepts = (variable.concepts,) if variable.concepts else ()
        sources = _list_candidate_sources(plan, variable)
        for source in sources:
            if source == "measurement":
                requirements |= get_lab_requirements(concepts)
            elif source == "note_nlp":
                requirements |= get_mention_requirements(concepts)
                if _get_note_source(plan) == "auto" or ignores_note_nlp(plan.site, plan.study):
                    requirements |= ANNOTATOR_FALLBACK
            elif source == "text":
                requirements |= NOTE_TEXT if sources == ["text"] else DataRequirements(text_without_note_nlp=True)
            else:
                requirements |= _build_term_rule(variable).requirements
    return requirements


def partition_context(context: ProcessContext) -> Partitioned[ProcessContext]:
    # Computing daily means takes as much memory again as the rows of MEASUREMENT.
    return context.partition(get_requirements(context), size_factor=0.7)


def select_sources(context: ProcessContext) -> dict[str, Source]:
    """Return the source of each variable that has one. NOTE_NLP is preferred to text unless it has no rows."""
    source_index = -1 if context.snapshot.lacks_note_nlp else 0
    candidates = {
        name: _list_candidate_sources(context, variable) for name, variable in get_site_variables(context).items()
    }
    return {
        name: "text" if context.snapshot.is_annotated and "note_nlp" in sources else sources[source_index]
        for name, sources in candidates.items()
        if sources
    }


def read_events(context: ProcessContext) -> dict[str, EventSeries]:
    db, cohort_size = context.snapshot.db, context.snapshot.cohort_size
    return {
        event: EventSeries.from_events(
            *split_day_keys(_read_day_keys(db, select_event_days(context.snapshot, cast(Event, event)))), cohort_size
        )
        for event in context.settings.events
    }


@dataclass(frozen=True)
class VariableReader:
    """Reads variables in any partition. It is created on the driver, which has the site's rule files."""

    sources: Mapping[str, Source]
    phrase_search: PhraseSearch | None

    @classmethod
    def from_sources(cls, context: ProcessContext, sources: Mapping[str, Source]) -> Self:
        if "text" not in sources.values():
            return cls(sources, None)
        # Several partitions already use all cores.
        n_jobs = -1 if context.snapshot.unloaded_tables is None else 1
        return cls(sources, PhraseSearch.from_settings(context.site.annotator, n_jobs))

    def read_records(self, context: ProcessContext) -> Iterator[tuple[str, Records]]:
        """Yield (name, records) for each variable in `sources`."""
        variables = get_site_variables(context)
        for source in dict.fromkeys(self.sources.values()):
            source_variables = {name: variables[name] for name in self.sources if self.sources[name] == source}
            records: Iterable[Records]
            if source == "measurement":
                daily_means = compute_daily_means(context.snapshot, _list_concept_sets(source_variables))
                records = map(LabRecords, daily_means)
            else:
                if source == "text":
                    assert self.phrase_search is not None
                    record_keys, match_keys = _read_text_keys(context, source_variables, self.phrase_search)
                else:
                    record_keys, match_keys = _read_concept_keys(context, source, source_variables)
                records = IndicatorRecords.from_keys(record_keys, match_keys, context.snapshot.cohort_size)
            yield from zip(source_variables, records, strict=True)

    def read_series(self, context: ProcessContext) -> Iterator[tuple[str, VariableSeries]]:
        """Yield (name, series) for each variable in `sources`, so that only one series is in memory at a time."""
        person_indices = range(context.snapshot.cohort_size)
        return ((name, records.build_series(person_indices)) for name, records in self.read_records(context))


def read_variables(context: ProcessContext, sources: Mapping[str, Source]) -> Iterator[tuple[str, VariableSeries]]:
    """Yield (name, series) for each variable in `sources`, from a snapshot that is one partition."""
    return VariableReader.from_sources(context, sources).read_series(context)


def _list_concept_sets(variables: Mapping[str, Variable]) -> list[ConceptSet]:
    return [cast(ConceptSet, variable.concepts) for variable in variables.values()]


def _read_concept_keys(
    context: ProcessContext, source: Source, variables: Mapping[str, Variable]
) -> tuple[IndexArray, list[IndexArray]]:
    """Return the day keys of all records of `source`, and those of each variable's matching records."""
    snapshot, db, records_sql = context.snapshot, context.snapshot.db, _select_records(context, source)
    if source != "note_nlp":
        events = (build_term_events(snapshot, _build_term_rule(value), scope="record") for value in variables.values())
        is_valid_date = build_valid_date_condition("day")
        match_keys = [_read_day_keys(db, f"FROM ({matches.sql}) WHERE {is_valid_date}") for matches in events]
        return _read_day_keys(db, records_sql), match_keys
    db.execute(f"CREATE OR REPLACE TEMP TABLE process_note AS SELECT note_id, person_index, day FROM ({records_sql})")
    if context.local_settings.notes_without_rows == "auto":
        require_unambiguous_coverage(snapshot, "FROM process_note", "[process] notes_without_rows")
    membership_join = build_membership_join(snapshot, "note_nlp", _list_concept_sets(variables))
    matches_sql = f"FROM ({select_affirmed_rows(snapshot)}) {membership_join} JOIN process_note USING (note_id)"
    return _read_day_keys(db, "FROM process_note"), _read_day_keys_by_set(db, matches_sql, len(variables))


def _read_text_keys(
    context: ProcessContext, variables: Mapping[str, Variable], phrase_search: PhraseSearch
) -> tuple[IndexArray, list[IndexArray]]:
    """Return the day keys of the annotated notes, and of the mentions of each variable's concepts, stems or words."""
    db, record_keys = context.snapshot.db, np.empty(0, np.int64)
    match_keys = dict.fromkeys(variables, record_keys)

    def select_variables(source: Source) -> dict[str, Variable]:
        return {name: value for name, value in variables.items() if source in _list_candidate_sources(context, value)}

    if context.snapshot.is_annotated and (concept_variables := select_variables("note_nlp")):
        record_keys, concept_keys = _read_concept_keys(context, "note_nlp", concept_variables)
        match_keys.update(zip(concept_variables, concept_keys, strict=True))
    if phrase_variables := select_variables("text"):
        phrase_search.store_matches(db, _select_records(context, "text"), phrase_variables)
        record_keys = np.union1d(record_keys, _read_day_keys(db, "FROM phrase_note"))
        phrase_keys = _read_day_keys_by_set(db, "FROM phrase_match", len(phrase_variables))
        for name, keys in zip(phrase_variables, phrase_keys, strict=True):
            match_keys[name] = np.union1d(match_keys[name], keys)
    return record_keys, list(match_keys.values())


def build_concept_condition(context: ProcessContext, variable: Variable) -> str:
    return build_membership_condition(context.snapshot.db, cast(ConceptSet, variable.concepts))


def _select_records(context: ProcessContext, source: Source) -> str:
    """Return SQL for the cohort's rows of `source` in which a concept could have been recorded."""
    rows_sql, conditions = str(source), [build_valid_date_condition("day")]
    if source in ("note_nlp", "text"):
        rows_sql = "(FROM note WHERE text NOT NULL)"
        if source == "note_nlp":
            rows_sql = select_processed_notes(context.snapshot, context.local_settings.notes_without_rows)
        if context.settings.note_classes:
            conditions.append(build_in_condition("class_concept_id", context.settings.note_classes))
    return (
        f"SELECT person_index, r.* FROM {rows_sql} AS r JOIN cohort USING (person_id) WHERE {' AND '.join(conditions)}"
    )


def _read_day_keys(db: Database, rows_sql: str, key_sql: str = DAY_KEY_SQL) -> IndexArray:
    """Return the sorted, distinct packed (person_index, day) keys of `rows_sql`."""
    keys = np.sort(np.asarray(db.execute(f"SELECT {key_sql} AS key FROM ({rows_sql})").fetchnumpy()["key"], np.int64))
    return keys[np.diff(keys, prepend=-1) > 0]


def _read_day_keys_by_set(db: Database, rows_sql: str, set_count: int) -> list[IndexArray]:
    """Return the day keys of `rows_sql` for each value of its column set_index."""
    keys = _read_day_keys(db, rows_sql, f"(set_index::BIGINT << {DAY_KEY_BITS}) + {DAY_KEY_SQL}")
    return np.split(keys & (2**DAY_KEY_BITS - 1), np.searchsorted(keys, np.arange(1, set_count) << DAY_KEY_BITS))
