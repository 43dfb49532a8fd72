"""Linking events to visits or admissions: by visit id if it resolves, and otherwise by date."""

from typing import Literal

from omop_topics.site.cdm.database import Database
from omop_topics.site.cdm.temporary_tables import generate_table_name, temporary_table_exists

type Scope = Literal["cohort", "record", "admissions"]
"""The events of the cohort's visits (all events, when [cohort] names no kind of visit), a person's whole
record, or the events of the admissions that qualify."""


def link_events(db: Database, events: str, visits: str, key: str, source_table: str | None = None) -> str:
    """Return SQL for the `events` that belong to one of `visits`, with that visit's person_index and `key`.

    `events` has person_id, visit_id and day. `visits` has one row per visit, with person_index, person_id, visit_id,
    start_day, end_day and `key`. Each is a table name or a parenthesized query. If `events` are rows of the stored
    table `source_table`, the links by date are cached for later calls.
    """
    link_table = f"{source_table}_{key}_by_date" if source_table else generate_table_name("by_date")
    if not temporary_table_exists(db, link_table):
        _create_date_links(db, source_table or events, visits, key, link_table)
    columns = "e.* EXCLUDE (visit_id)" if key == "visit_id" else "e.*"
    if not db.execute(f"FROM {link_table} LIMIT 1").fetchall():
        return f"""
            SELECT m.person_index, m.{key}, {columns}
            FROM {events} AS e JOIN {visits} AS m ON e.person_id = m.person_id AND e.visit_id = m.visit_id"""
    return f"""
        SELECT coalesce(m.person_index, d.person_index) AS person_index,
               coalesce(m.{key}, d.linked_key) AS {key}, {columns}
        FROM {events} AS e
        LEFT JOIN {visits} AS m ON e.person_id = m.person_id AND e.visit_id = m.visit_id
        LEFT JOIN {link_table} AS d
            ON e.person_id = d.person_id AND e.day = d.day AND e.visit_id IS NOT DISTINCT FROM d.visit_id
        WHERE m.person_index NOT NULL OR d.person_index NOT NULL"""


def _create_date_links(db: Database, events: str, visits: str, key: str, link_table: str) -> None:
    # In two statements, so that their hash tables are not in memory together.
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE unlinked AS SELECT DISTINCT person_id, visit_id, day
        FROM {events} ANTI JOIN visit USING (person_id, visit_id) WHERE day NOT NULL
    """)
    # Once nested visits are removed, only the last visit that starts by a given day can contain that day.
    db.execute(f"""
        CREATE TEMP TABLE {link_table} AS
        WITH outermost AS (
            SELECT person_index, person_id, {key} AS linked_key, start_day, end_day
            FROM {visits} SEMI JOIN unlinked USING (person_id)
            QUALIFY coalesce(end_day > max(end_day) OVER (
                PARTITION BY person_id ORDER BY start_day, end_day DESC, visit_id
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), true)
        )
        SELECT e.*, person_index, linked_key
        FROM unlinked AS e ASOF JOIN outermost AS m ON e.person_id = m.person_id AND e.day >= m.start_day
        WHERE e.day <= m.end_day;

        DROP TABLE unlinked
    """)
