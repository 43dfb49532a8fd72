"""The study's `window`, `start` and `end`, applied once to the snapshot so that every analysis respects them.

event_period(person_id, start_day, end_day)
    The disjoint, inclusive periods whose events are kept. Absent if the study has no bounds.
out_of_bounds_visit(person_id, visit_id)
    The visits that were removed from `visit` because they start outside those periods.
"""

from typing import Any

from omop_topics.site.cdm.cohort.builder import build_kind_condition
from omop_topics.site.cdm.cohort.observation import build_observed_condition
from omop_topics.site.cdm.database import Database, table_exists
from omop_topics.site.cdm.dates import build_valid_date_condition
from omop_topics.study.cohort_settings import CohortSettings

BOUNDS_TABLES = ("event_period", "out_of_bounds_visit")


def _build_in_period_condition(day: str) -> str:
    return f"""EXISTS (FROM event_period AS period
        WHERE period.person_id = event.person_id AND event.{day} BETWEEN period.start_day AND period.end_day)"""


def describe_event_bounds(settings: CohortSettings) -> dict[str, Any] | None:
    """Return the settings that bound the events, for the snapshot's contents, or None if there are no bounds."""
    return settings.model_dump(mode="json", include={"window", "start", "end"}) if settings.bounds_events else None


def store_event_bounds(db: Database, settings: CohortSettings) -> None:
    """Create event_period and restrict `visit` to it, unless that is done or the study has no bounds."""
    if not settings.bounds_events or table_exists(db, "event_period"):
        return
    _store_event_periods(db, settings)
    _bound_visits(db)
    if settings.window:
        # The window replaces the entry's own span, which may lie wholly outside it.
        is_observed = build_observed_condition(db, "visit", "start_day")
        db.execute(f"UPDATE visit SET qualifies = {build_kind_condition(settings)} AND {is_observed}")


def _store_event_periods(db: Database, settings: CohortSettings) -> None:
    start, end = f"DATE '{settings.start or '0001-01-01'}'", f"DATE '{settings.end or '9999-12-31'}'"
    if settings.window is None:
        periods = f"SELECT person_id, {start} AS start_day, {end} AS end_day FROM cohort"
    else:
        first_offset, last_offset = settings.window
        # All windows have the same length, so each can only extend the one before it.
        periods = f"""
            SELECT person_id, greatest(min(index_day) + {first_offset}, {start}) AS start_day,
                   least(max(index_day) + {last_offset}, {end}) AS end_day
            FROM (SELECT *, count(*) FILTER (gap_days > {last_offset - first_offset + 1})
                                OVER (PARTITION BY person_id ORDER BY index_day) AS period_index
                  FROM (SELECT person_id, index_day,
                               index_day - lag(index_day) OVER (PARTITION BY person_id ORDER BY index_day) AS gap_days
                        FROM index_entry))
            GROUP BY person_id, period_index"""
    db.execute(f"CREATE OR REPLACE TEMP TABLE event_period AS FROM ({periods}) WHERE start_day <= end_day")


def _bound_visits(db: Database) -> None:
    """Remove the visits that start outside event_period. One that outlasts its period ends there, undischarged."""
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE out_of_bounds_visit AS
        SELECT person_id, visit_id FROM visit AS event WHERE NOT {_build_in_period_condition("start_day")};

        CREATE OR REPLACE TEMP TABLE visit AS
        SELECT v.* REPLACE (least(v.end_day, period.end_day) AS end_day,
                            if(v.end_day > period.end_day, NULL, end_time) AS end_time,
                            is_open OR v.end_day > period.end_day AS is_open)
        FROM visit AS v JOIN event_period AS period
            ON v.person_id = period.person_id AND v.start_day BETWEEN period.start_day AND period.end_day
    """)


def build_out_of_bounds_condition() -> str:
    """Return SQL for whether the row `event` is undated or outside event_period."""
    return f"NOT ({build_valid_date_condition('event.day')} AND {_build_in_period_condition('day')})"
