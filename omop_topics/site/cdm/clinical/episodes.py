"""Episodes of care: visits that overlap, nest or share a day are merged into one episode."""

from omop_topics.common.errors import AnalysisSkippedError
from omop_topics.common.settings_types import Event
from omop_topics.site.cdm.clinical.event_links import Scope, link_events
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.cohort.observation import build_observed_condition
from omop_topics.site.cdm.cohort.visit_coding import validate_visit_coding
from omop_topics.site.cdm.cohort.visit_kinds import (
    explain_no_visits,
    resolve_visit_concepts,
)
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import temporary_table_exists
from omop_topics.site.execution.inferences import is_reference_partition


def _select_with_episode_start(visit_condition: str) -> str:
    """Return SQL for the visits that meet `visit_condition`, with `episode_start` and `is_episode_start`."""
    return f"""
        SELECT *, max(start_day) FILTER (is_episode_start) OVER preceding_visits AS episode_start
        FROM (SELECT *, coalesce(start_day > max(end_day) OVER (
                  PARTITION BY person_index ORDER BY start_day, visit_id
                  ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), true) AS is_episode_start
              FROM visit WHERE {visit_condition})
        WINDOW preceding_visits AS (PARTITION BY person_index ORDER BY start_day, visit_id ROWS UNBOUNDED PRECEDING)"""


def _build_observed_condition(snapshot: Snapshot, alias: str, day_column: str) -> str:
    return (
        build_observed_condition(snapshot.db, alias, day_column) if snapshot.has_table("observation_period") else "true"
    )


def create_admission_tables(snapshot: Snapshot) -> None:
    """Create two temporary tables from the inpatient visits, unless they exist:

    admission(admission_id, person_index, person_id, visit_id, start_day, end_day, start_time, end_time,
              is_open, age, provider_id, care_site_id, qualifies)
        Numbered from 0 by person and day. visit_id, provider and care site are the first visit's. It
        qualifies if one of its visits does and it starts within an observation period. An open one has no known
        discharge.
    admission_visit(admission_id, person_index, person_id, visit_id, start_day, end_day, qualifies)
        Each admission's visits, with the admission's days and `qualifies`.
    """
    if temporary_table_exists(snapshot.db, "admission"):
        return
    validate_visit_coding(snapshot.db, "inpatient")
    visit_order = "{day: start_day, time: start_time, id: visit_id}"
    snapshot.db.execute(f"""
        CREATE OR REPLACE TEMP TABLE stay AS {_select_with_episode_start("inpatient")};

        CREATE TEMP TABLE admission AS
        WITH merged AS (
            SELECT person_index, person_id, episode_start AS start_day, max(end_day) AS end_day,
                   min({visit_order}).id AS visit_id, min(start_time) FILTER (start_day = episode_start) AS start_time,
                   max(end_day) FILTER (is_open) AS open_day, max(end_time) AS end_time,
                   max(end_day) FILTER (end_time NOT NULL) AS timed_day, bool_or(qualifies) AS qualifies
            FROM stay GROUP BY person_index, person_id, episode_start
        )
        SELECT (row_number() OVER (ORDER BY m.person_index, m.start_day) - 1)::INTEGER AS admission_id,
               m.person_index, m.person_id, m.visit_id, m.start_day, m.end_day, m.start_time,
               if(timed_day = m.end_day, m.end_time, NULL) AS end_time,
               coalesce(open_day = m.end_day, false) AS is_open, age, provider_id, care_site_id,
               m.qualifies AND {_build_observed_condition(snapshot, "m", "start_day")} AS qualifies
        FROM merged AS m JOIN stay USING (person_index, visit_id) ORDER BY admission_id;

        CREATE OR REPLACE TEMP TABLE admission_visit AS
        SELECT admission_id, a.person_index, a.person_id, s.visit_id, a.start_day, a.end_day, a.qualifies
        FROM stay AS s JOIN admission AS a ON s.person_index = a.person_index AND episode_start = a.start_day;

        DROP TABLE stay
    """)


def require_admissions(snapshot: Snapshot) -> None:
    """Create the admission tables. Raise AnalysisSkippedError if no admission qualifies."""
    snapshot.require_table("visit_occurrence")
    create_admission_tables(snapshot)
    if not is_reference_partition() or snapshot.db.execute("FROM admission WHERE qualifies LIMIT 1").fetchall():
        return
    inpatient = build_in_condition(
        "coalesce(concept_id, 0)", resolve_visit_concepts(snapshot.db, snapshot.site)["inpatient"]
    )
    if snapshot.db.execute(f"FROM visit_occurrence WHERE {inpatient} LIMIT 1").fetchall():
        raise AnalysisSkippedError(
            "None of the cohort's visits is an admission within an observation period. Widen [cohort] in study.toml, "
            "or check the dates in OBSERVATION_PERIOD and DEATH.",
            "no_admissions",
        )
    raise AnalysisSkippedError(
        explain_no_visits(snapshot.db, snapshot.site, snapshot.study, "inpatient"), "no_admissions"
    )


def select_event_days(snapshot: Snapshot, event: Event) -> str:
    """Return SQL for the distinct (person_index, day) of `event`, in all of a person's observation periods."""
    if event == "admission" or event == "discharge":
        create_admission_tables(snapshot)
        rows_sql = "admission" if event == "admission" else "(FROM admission WHERE NOT is_open)"
    else:
        validate_visit_coding(snapshot.db, event)
        is_merged = event == "emergency"
        rows_sql = (
            f"(FROM ({_select_with_episode_start(event)}) WHERE is_episode_start)"
            if is_merged
            else f"(FROM visit WHERE {event})"
        )
    day_column = "end_day" if event == "discharge" else "start_day"
    is_observed = _build_observed_condition(snapshot, "event", day_column)
    return f"SELECT DISTINCT person_index, {day_column} AS day FROM {rows_sql} AS event WHERE {is_observed}"


def is_visit_scope(snapshot: Snapshot, scope: Scope) -> bool:
    """Return whether `scope` includes only events that belong to a visit."""
    cohort = snapshot.study.cohort
    return scope == "admissions" or (scope == "cohort" and cohort.visits is not None and cohort.window is None)


def select_events_in_scope(snapshot: Snapshot, events: str, scope: Scope, source_table: str | None = None) -> str:
    """Return SQL for the cohort's `events` in `scope`, with person_index and, for admissions, admission_id.

    See `link_events` for `events` and `source_table`.
    """
    if scope == "admissions":
        create_admission_tables(snapshot)
        return link_events(snapshot.db, events, "(FROM admission_visit WHERE qualifies)", "admission_id", source_table)
    if is_visit_scope(snapshot, scope):
        return link_events(snapshot.db, events, "cohort_visit", "visit_id", source_table)
    return f"SELECT person_index, e.* FROM {events} AS e JOIN cohort USING (person_id)"
