"""Selection of the exact cohort from the fetched rows. The snapshot has these tables:

cohort(person_index, person_id, sex, year_of_birth, age)
    One row per person. `person_index` numbers a partition's people in order of person_id.
    `age` is at the first qualifying visit or cohort entry.
visit(person_index, person_id, visit_id, concept_id, start_day, end_day, start_time, end_time, is_open,
      provider_id, care_site_id, age, inpatient, emergency, outpatient, ambulatory_surgery, qualifies)
    Every usable visit of those people within the event bounds, once. `is_open` means that the discharge is not known.
cohort_visit
    The visits that qualify.
index_entry(person_index, person_id, index_day, end_day, age)
    One row per person and index date: the OHDSI cohort's entries, or else the qualifying visits of the study's kinds.
    Empty unless `has_index_dates`. An entry with no exit ends on 9999-12-31.
attrition(step, reason, people)
    The number of people that remain after each step.
"""

from itertools import accumulate

from duckdb import DuckDBPyConnection

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.cohort.observation import (
    DEATH_CUTOFFS,
    MAX_DAYS_AFTER_DEATH,
    build_after_death_condition,
    build_observed_condition,
    build_prior_observation_condition,
)
from omop_topics.site.cdm.cohort.visit_kinds import explain_no_visits, list_kind_concepts, resolve_visit_concepts
from omop_topics.site.cdm.dates import (
    MAX_STAY_DAYS,
    build_age_expression,
    build_consistent_time_expression,
    build_valid_date_condition,
)
from omop_topics.study.cohort_settings import CohortDefinition, CohortSettings
from omop_topics.study.settings import SiteSettings, StudySettings

COHORT_TABLES = ("cohort", "visit", "index_entry")
COHORT_VISIT_VIEW = (
    "CREATE OR REPLACE TEMP VIEW cohort_visit AS SELECT * EXCLUDE (qualifies) FROM visit WHERE qualifies"
)
STILL_PATIENT_CONCEPT_ID = 32220
FEMALE_CONCEPT_ID, MALE_CONCEPT_ID = 8532, 8507


class EmptyCohortError(UserError):
    """No person meets the study's [cohort] settings."""


def _create_candidates(db: DuckDBPyConnection, site: SiteSettings, settings: CohortSettings) -> None:
    _clean_people(db)
    _clean_visits(db, site)
    if settings.has_definition:
        _clean_entries(db, settings)
    _create_candidate_view(db, settings)


def build_cohort(db: DuckDBPyConnection, site: SiteSettings, study: StudySettings) -> list[int]:
    """Create the temporary COHORT_TABLES from the person tables and concept_ancestor in `db`.

    Return the numbers of people who were fetched, who were selected, and who remain after each criterion.
    """
    settings = study.cohort
    _create_candidates(db, site, settings)
    cumulative_conditions = accumulate(["true", *_list_criteria(settings).values()], "{} AND {}".format)
    counts_sql = ", ".join(f"count(DISTINCT person_id) FILTER ({condition})" for condition in cumulative_conditions)
    (step_counts,) = db.execute(f"SELECT (SELECT count(*) FROM clean_person), {counts_sql} FROM candidate").fetchall()
    _store_cohort(db, settings)
    db.execute(f"CREATE TEMP TABLE index_entry AS {_select_index_entries(settings)}")
    db.execute("DROP VIEW candidate; DROP TABLE clean_visit")
    return list(step_counts)


def list_attrition_steps(
    settings: CohortSettings, step_counts: list[int], cdm_person_count: int | None
) -> list[tuple[str, int]]:
    """Return each step's reason and number of people, from the `step_counts` of `build_cohort`."""
    fetched_count, selected_count, *remaining_counts = step_counts
    steps = [("In the CDM", cdm_person_count or fetched_count)]
    if settings.sample < 1:
        steps.append(("In the random sample", fetched_count))
    if selection := _describe_selection(settings):
        steps.append((selection, selected_count))
    return [*steps, *zip(_list_criteria(settings), remaining_counts, strict=True)]


def _clean_people(db: DuckDBPyConnection) -> None:
    # If a person's duplicate rows disagree on a column, its value is NULL.
    consistent_columns = ", ".join(
        f"CASE WHEN min({column}) = max({column}) THEN min({column}) END AS {column}"
        for column in ("gender_concept_id", "year_of_birth")
    )
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE clean_person AS
        SELECT *, CASE gender_concept_id WHEN {FEMALE_CONCEPT_ID} THEN 'female' WHEN {MALE_CONCEPT_ID} THEN 'male'
                      ELSE 'unknown' END AS sex
        FROM (SELECT person_id, {consistent_columns} FROM person WHERE person_id NOT NULL GROUP BY person_id)
    """)


def _clean_visits(db: DuckDBPyConnection, site: SiteSettings) -> None:
    # Rows with the same visit id are merged into one visit, which has the kinds of all of them.
    kind_columns = ", ".join(
        f"bool_or({build_in_condition('coalesce(concept_id, 0)', ids)}) AS {kind}"
        for kind, ids in resolve_visit_concepts(db, site).items()
    )
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE clean_visit AS
        WITH usable AS (
            SELECT *, coalesce(end_day - start_day BETWEEN 0 AND {MAX_STAY_DAYS}, false) AS has_end
            FROM visit_occurrence AS v
            WHERE visit_id NOT NULL AND {build_valid_date_condition("start_day")}
                AND NOT {build_after_death_condition("v", "start_day")}
        ), merged AS (
            SELECT person_id, visit_id, min(concept_id) AS concept_id, min(start_day) AS start_day,
                   max(if(has_end, end_day, start_day)) AS end_day,
                   min({build_consistent_time_expression("start_time", "start_day")}) AS start_time,
                   max({build_consistent_time_expression("end_time", "end_day")}) FILTER (has_end) AS end_time,
                   bool_and(NOT has_end OR type_concept_id IS NOT DISTINCT FROM {STILL_PATIENT_CONCEPT_ID}) AS is_open,
                   min(provider_id) AS provider_id, min(care_site_id) AS care_site_id, {kind_columns}
            FROM usable GROUP BY person_id, visit_id
        )
        SELECT merged.* REPLACE (
                   least(end_day, cutoff_day) AS end_day,
                   if(end_time < start_time OR end_day > cutoff_day, NULL, end_time) AS end_time,
                   is_open OR coalesce(end_day > cutoff_day, false) AS is_open),
               {build_age_expression("start_day")} AS age, sex,
               {build_observed_condition(db, "merged", "start_day")} AS is_observed
        FROM merged JOIN clean_person USING (person_id) LEFT JOIN {DEATH_CUTOFFS} USING (person_id)
    """)


def select_usable_entries(db: DuckDBPyConnection, rows: str, definition: CohortDefinition) -> str:
    """Return SQL for the (person_id, start_day, end_day) of `rows` that are index events."""
    # An ATLAS definition has its own rules for observation and death, and its cohort must equal Circe's.
    is_usable = (
        "true"
        if definition.atlas
        else f"""{build_observed_condition(db, "entry", "start_day")}
            AND NOT {build_after_death_condition("entry", "start_day")}"""
    )
    return f"""SELECT person_id, start_day, coalesce(end_day, DATE '9999-12-31') AS end_day FROM {rows} AS entry
        WHERE start_day NOT NULL AND {is_usable}"""


def _clean_entries(db: DuckDBPyConnection, settings: CohortSettings) -> None:
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE clean_entry AS
        SELECT entry.*, {build_age_expression("start_day")} AS age, sex,
               {build_prior_observation_condition("entry", settings.prior_observation_days)} AS has_prior_observation
        FROM ({select_usable_entries(db, "cohort_entry", settings)}) AS entry JOIN clean_person USING (person_id)
    """)


def _build_period_condition(settings: CohortSettings) -> str:
    start_condition = f"start_day >= DATE '{settings.start}'" if settings.start else "true"
    return f"{start_condition} AND start_day <= DATE '{settings.end}'" if settings.end else start_condition


def _build_age_condition(settings: CohortSettings) -> str:
    if settings.min_age is None and settings.max_age is None:
        return "true"
    max_age = 150 if settings.max_age is None else settings.max_age
    return f"coalesce(age BETWEEN {settings.min_age or 0} AND {max_age}, false)"


def _list_criteria(settings: CohortSettings) -> dict[str, str]:
    """Return SQL conditions on `candidate` by attrition reason. They depend only on `settings`."""
    criteria = {}
    if ages := _describe_ages(settings):
        criteria[ages] = _build_age_condition(settings)
    if settings.sex:
        criteria[settings.sex.capitalize()] = f"sex = '{settings.sex}'"
    if settings.prior_observation_days:
        criteria[f"With {settings.prior_observation_days} days of prior observation"] = "has_prior_observation"
    return criteria


def _build_eligible_condition(settings: CohortSettings) -> str:
    return " AND ".join(_list_criteria(settings).values()) or "true"


_OVERLAP_CONDITION = """entry.person_id = v.person_id
    AND v.end_day >= entry.start_day AND v.start_day <= greatest(entry.start_day, entry.end_day)"""


def _build_entry_overlap_condition(entries: str) -> str:
    return f"EXISTS (FROM {entries} AS entry WHERE {_OVERLAP_CONDITION})"


def build_kind_condition(settings: CohortSettings) -> str:
    """Return SQL for whether a row of `visit` is of one of the study's kinds."""
    return f"({' OR '.join(settings.visit_kinds) or 'true'})"


def _build_qualifying_condition(settings: CohortSettings) -> str:
    """Return SQL for whether the visit `v` qualifies, ignoring `_list_criteria`."""
    in_entry = _build_entry_overlap_condition("clean_entry") if settings.has_definition else "true"
    return f"{build_kind_condition(settings)} AND is_observed AND {_build_period_condition(settings)} AND {in_entry}"


def _is_indexed_on_entry(settings: CohortSettings) -> bool:
    return settings.has_definition and settings.visits is None


def _select_visits(settings: CohortSettings) -> str:
    """Return SQL for clean_visit, with whether the visit's index date has the required prior observation."""
    has_prior_observation = (
        _build_entry_overlap_condition("(FROM clean_entry WHERE has_prior_observation)")
        if settings.has_definition and settings.prior_observation_days
        else build_prior_observation_condition("v", settings.prior_observation_days)
    )
    return f"(SELECT *, {has_prior_observation} AS has_prior_observation FROM clean_visit AS v)"


def _create_candidate_view(db: DuckDBPyConnection, settings: CohortSettings) -> None:
    """Create the view `candidate`: the visits or entries by which a person can enter, before `_list_criteria`."""
    if _is_indexed_on_entry(settings):
        rows = f"FROM clean_entry WHERE {_build_period_condition(settings)}"
    else:
        rows = f"""SELECT person_id, age, sex, has_prior_observation FROM {_select_visits(settings)} AS v
            WHERE {_build_qualifying_condition(settings)}"""
        if not _describe_selection(settings):
            rows += " UNION ALL SELECT person_id, NULL, sex, true FROM clean_person"
    db.execute(f"CREATE OR REPLACE TEMP VIEW candidate AS {rows}")


def _store_cohort(db: DuckDBPyConnection, settings: CohortSettings) -> None:
    is_eligible = _build_eligible_condition(settings)
    if _is_indexed_on_entry(settings):
        qualifies = "is_observed AND " + _build_entry_overlap_condition(f"(FROM candidate WHERE {is_eligible})")
    else:
        qualifies = f"{_build_qualifying_condition(settings)} AND {is_eligible}"
    db.execute(f"""
        CREATE TEMP TABLE cohort AS
        SELECT (row_number() OVER (ORDER BY person_id) - 1)::INTEGER AS person_index, person_id, sex, year_of_birth, age
        FROM (SELECT person_id, min(age) AS age FROM candidate WHERE {is_eligible} GROUP BY person_id)
        JOIN clean_person USING (person_id) ORDER BY person_id;

        CREATE TEMP TABLE visit AS
        SELECT person_index, flagged.* EXCLUDE (sex, is_observed, has_prior_observation)
        FROM (SELECT *, {qualifies} AS qualifies
              FROM (FROM {_select_visits(settings)} SEMI JOIN cohort USING (person_id)) AS v) AS flagged
        JOIN cohort USING (person_id);

        {COHORT_VISIT_VIEW}
    """)


def _select_index_entries(settings: CohortSettings) -> str:
    if _is_indexed_on_entry(settings):
        rows = f"candidate WHERE {_build_eligible_condition(settings)}"
    elif settings.has_definition:
        rows = f"""clean_entry AS entry
            WHERE has_prior_observation AND EXISTS (FROM cohort_visit AS v WHERE {_OVERLAP_CONDITION})"""
    else:
        rows = f"cohort_visit WHERE {settings.has_index_dates}"
    return f"""
        SELECT person_index, entry.*
        FROM (SELECT person_id, start_day AS index_day, max(end_day) AS end_day, min(age) AS age
              FROM {rows} GROUP BY person_id, start_day) AS entry
        JOIN cohort USING (person_id) ORDER BY person_index, index_day
    """


def derive_index_entries(db: DuckDBPyConnection, settings: CohortSettings) -> None:
    """Create index_entry as a temporary table, for a format 1 snapshot, which does not store it."""
    if settings.has_definition:
        _clean_people(db)
        _clean_entries(db, settings)
    if _is_indexed_on_entry(settings):
        _create_candidate_view(db, settings)
    db.execute(f"CREATE OR REPLACE TEMP TABLE index_entry AS {_select_index_entries(settings)}")


def _describe_selection(settings: CohortSettings) -> str:
    period = (f" from {settings.start}" if settings.start else "") + (f" until {settings.end}" if settings.end else "")
    if _is_indexed_on_entry(settings):
        return f"In the OHDSI cohort{period}"
    visit = f"an {' or '.join(settings.visit_kinds).replace('_', ' ')} visit" if settings.visits else "a visit"
    if settings.has_definition:
        return f"In the OHDSI cohort, with {visit}{period}"
    return f"With {visit}{period}" if settings.visits or period else ""


def _describe_ages(settings: CohortSettings) -> str:
    if settings.max_age is not None:
        return f"Aged {settings.min_age or 0} to {settings.max_age}"
    return "" if settings.min_age is None else f"Aged {settings.min_age} or over"


def _explain_excluded_index_events(db: DuckDBPyConnection, site: SiteSettings, settings: CohortSettings) -> str | None:
    """Return an error message if the observation and death rules exclude every cohort entry or every visit."""
    sources = {} if settings.definition_id is None else {"cohort entry": "cohort_entry"}
    if not _is_indexed_on_entry(settings):
        is_kind = (
            build_in_condition("coalesce(concept_id, 0)", list_kind_concepts(db, site, settings.visit_kinds))
            if settings.visits
            else "true"
        )
        sources["visit that could qualify"] = (
            f"(FROM visit_occurrence WHERE {is_kind} AND {_build_period_condition(settings)})"
        )
    for noun, source in sources.items():
        ((is_any_usable,),) = db.execute(f"""
            SELECT bool_or({build_observed_condition(db, "event", "start_day")}
                           AND NOT {build_after_death_condition("event", "start_day")})
            FROM {source} AS event WHERE {build_valid_date_condition("start_day")}
        """).fetchall()
        if is_any_usable is False:
            return (
                f"The cohort is empty: every {noun} starts outside its person's observation periods or over "
                f"{MAX_DAYS_AFTER_DEATH} days after death. Check the dates in OBSERVATION_PERIOD and DEATH."
            )
    return None


def explain_empty_cohort(
    db: DuckDBPyConnection, site: SiteSettings, study: StudySettings, steps: list[tuple[str, int]]
) -> str:
    """Return an error message with the cause of an empty cohort and its fix. `db` has the person tables."""
    settings, person_count = study.cohort, steps[0][1]
    _create_candidates(db, site, settings)
    unmet_criterion = next((reason for reason, count in steps[1:] if count == 0), "In the random sample")
    if (_describe_selection(settings), 0) in steps:
        unmet_criterion = _describe_selection(settings)

    def has_rows(rows: str) -> bool:
        return bool(db.execute(f"FROM {rows} LIMIT 1").fetchall())

    if person_count == 0 and settings.sample == 1 and not _describe_selection(settings):
        return "The cohort is empty, because PERSON has no rows. Check cdm and cdm_schema in site.toml."
    if settings.definition_id is not None and not has_rows("cohort_entry SEMI JOIN clean_person USING (person_id)"):
        return (
            f"The cohort is empty: cohort definition {site.cohort.definition_id or settings.definition_id} has no "
            "entry for anyone in PERSON. Generate it on this CDM, or correct [cohort] in site.toml."
        )
    if settings.atlas and not has_rows("clean_entry"):
        return (
            f"The cohort is empty: nobody meets the definition {settings.atlas.name}. Check that CONCEPT and "
            "CONCEPT_ANCESTOR have its concepts, and that OBSERVATION_PERIOD is filled."
        )
    if cause := _explain_excluded_index_events(db, site, settings):
        return cause
    if (
        settings.visits
        and has_rows("clean_visit")
        and not has_rows(f"clean_visit WHERE {build_kind_condition(settings)}")
    ):
        return explain_no_visits(db, site, study, settings.visit_kinds[0])
    if settings.prior_observation_days and not has_rows("observation_period"):
        return "The cohort is empty: prior_observation_days requires OBSERVATION_PERIOD, which has no rows. Fill it."
    if unmet_criterion == _describe_ages(settings) and not has_rows("candidate WHERE age NOT NULL"):
        return (
            "The cohort is empty, because nobody's age is known: it requires year_of_birth and a dated visit. "
            "Fill those in, or remove min_age and max_age from [cohort] in study.toml."
        )
    sample_hint = ", or raise its sample" if settings.sample < 1 else ""
    return f'The cohort is empty: nobody meets "{unmet_criterion}". Widen [cohort] in study.toml{sample_hint}.'
