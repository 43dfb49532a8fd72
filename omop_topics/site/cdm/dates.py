"""SQL expressions that validate dates and times."""

from datetime import date

MAX_STAY_DAYS = 3650
MIN_UNKNOWN_DAY, MAX_UNKNOWN_DAY = date(1900, 1, 1), date(2999, 1, 1)
"""A known date is strictly between these."""
FALLBACK_SUFFIX = "_fallback_time"
"""Appended to a date column's name for the datetime that is fetched in case the date is unknown."""


def build_valid_date_condition(day: str) -> str:
    """Return SQL that is false if `day` is NULL or a sentinel for "unknown", such as 1900-01-01 or 9999-12-31.

    The current date is not an upper bound, because de-identified data is shifted by centuries.
    """
    return f"coalesce({day} > DATE '{MIN_UNKNOWN_DAY}' AND {day} < DATE '{MAX_UNKNOWN_DAY}', false)"


def build_consistent_time_expression(time: str, day: str) -> str:
    """Return SQL for `time` if it is within one day of `day`, else NULL. The tolerance allows for time zones."""
    return f"CASE WHEN abs({time}::DATE - {day}) <= 1 THEN {time} END"


def build_age_expression(day: str) -> str:
    """Return SQL for the year of `day` minus year_of_birth, which is how the CDM and Circe define age."""
    age = f"year({day}) - year_of_birth"
    # A newborn's admission may begin the day before the birth.
    return f"CASE WHEN {age} BETWEEN -1 AND 150 THEN greatest({age}, 0)::INTEGER END"
