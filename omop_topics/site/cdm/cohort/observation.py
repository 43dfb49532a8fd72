"""The THEMIS conventions on observation periods and on events after death."""

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.database import Database, table_exists
from omop_topics.site.cdm.dates import build_valid_date_condition

MAX_DAYS_AFTER_DEATH = 60
DATED_EVENT_TABLES = (
    "condition_occurrence",
    "drug_exposure",
    "procedure_occurrence",
    "measurement",
    "observation",
    "note",
)
DEATH_CUTOFFS = f"""(
    SELECT person_id, max(day) + {MAX_DAYS_AFTER_DEATH} AS cutoff_day
    FROM death WHERE {build_valid_date_condition("day")} GROUP BY person_id)"""
"""SQL for the last included day of each deceased person. Of conflicting death dates, the latest applies."""


def store_observation_flag(db: Database, has_rows: bool) -> None:
    """Record whether the site has any observation period, which one partition cannot tell."""
    db.execute("CREATE OR REPLACE TABLE observation_flag AS SELECT ?::BOOLEAN AS has_rows", [has_rows])


def has_observation_periods(db: Database) -> bool:
    # A format 1 snapshot has no flag, and no partitions.
    rows = "observation_flag WHERE has_rows" if table_exists(db, "observation_flag") else "observation_period"
    return bool(db.execute(f"FROM {rows} LIMIT 1").fetchall())


def build_observed_condition(db: Database, alias: str, day_column: str) -> str:
    """Return SQL for whether `alias`.`day_column` is within an observation period of `alias`.person_id.

    An unknown start or end is unbounded. If observation_period is empty, every day is observed.
    """
    if not has_observation_periods(db):
        return "true"
    return f"""EXISTS (
        FROM (SELECT person_id, if({build_valid_date_condition("start_day")}, start_day, DATE '-infinity') AS first_day,
                     if({build_valid_date_condition("end_day")}, end_day, DATE 'infinity') AS last_day
              FROM observation_period) AS observed
        WHERE observed.person_id = {alias}.person_id
            AND {alias}.{day_column} BETWEEN observed.first_day AND observed.last_day)"""


def build_prior_observation_condition(alias: str, day_count: int) -> str:
    """Return SQL for whether one observation period covers `alias`.start_day and the `day_count` days before it."""
    if day_count == 0:
        return "true"
    return f"""EXISTS (
        FROM observation_period AS observed
        WHERE observed.person_id = {alias}.person_id AND {build_valid_date_condition("observed.start_day")}
            AND observed.start_day + {day_count} <= {alias}.start_day
            AND ({alias}.start_day <= observed.end_day OR NOT {build_valid_date_condition("observed.end_day")}))"""


def count_observed_people(db: Database) -> tuple[int, int]:
    """Return the number of people with an observation period, and the number in PERSON."""
    ((observed_count, person_count),) = db.execute(
        "SELECT count(DISTINCT person_id), (SELECT count(DISTINCT person_id) FROM person) FROM observation_period"
    ).fetchall()
    return observed_count, person_count


def validate_observation_coverage(observed_count: int, person_count: int, min_cell_count: int) -> None:
    """Raise UserError if so few people have an observation period that they decide whether the rule applies at all."""
    if 0 < observed_count < min(min_cell_count, person_count / 2):
        raise UserError("OBSERVATION_PERIOD has rows for almost nobody. Fill it for every person, or empty it.")


def build_after_death_condition(alias: str, day_column: str) -> str:
    """Return SQL for whether `alias`.`day_column` is a known day after the cutoff of `alias`.person_id."""
    day = f"{alias}.{day_column}"
    return f"""({build_valid_date_condition(day)} AND EXISTS (
        FROM {DEATH_CUTOFFS} AS cutoff WHERE cutoff.person_id = {alias}.person_id AND {day} > cutoff.cutoff_day))"""
