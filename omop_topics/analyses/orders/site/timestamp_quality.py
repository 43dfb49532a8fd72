"""Detection of unreliable timestamps. A doubtful row is deferred, because an early time would leak future data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import time
from typing import Literal, NamedTuple

from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.database import Database

BILLING_TYPES = (
    *(32019, 32821, 32823, 32824),  # EHR billing and discharge records
    *(32810, 32811, 32812, 32816, 32869, 32881, 32886),  # General, dental, pharmacy and vision claims
    *(32844, 32845, 32846, 32853, 32854, 32855),  # Facility and inpatient claims
    *(32859, 32860, 32861, 32871, 32872, 32873),  # Outpatient and professional claims
    *(32814, 32852, 32866, 32867, 32868, 32874, 32875, 32876),  # Cost, payer and financial records
    *(32815, 32879),  # Death certificates and registries, also coded after the stay
    # In older vocabularies:
    *range(38000183, 38000245),  # Diagnosis positions on inpatient and outpatient claims
    *range(44818709, 44818714),  # Inpatient positions 16 to 20
    *range(38000248, 38000275),  # Procedure positions on inpatient and outpatient claims
    *range(45756835, 45756856),  # Positions on carrier claims
    *(44786627, 44786628, 44786629),  # Primary, first and secondary condition
)
DISCHARGE_STATUSES = (
    *(32896, 32903, 32909, 4230359),  # Discharge and final diagnoses
    *(32902, 32908),  # Primary and secondary diagnoses, which coders rank after the stay
    *(32891, 32894, 32895, 32897, 32911),  # Death diagnoses and causes of death
)
MIDNIGHT = "TIME '00:00:00'"
MIN_CONSTANT_TIME_ROWS = 20
MAX_COUNTED_TIMES = 8
"""A partition counts only this many of a record type's times of day. A placeholder is among the most frequent."""


class RowClass(NamedTuple):
    """The properties of a row that detection uses."""

    record_type: int
    time_class: Literal["missing", "midnight", "hour", "other"]
    has_start_time: bool
    has_start_day: bool


@dataclass(frozen=True)
class TimestampProfile:
    """The record types of one table whose times of day are placeholders."""

    midnight_placeholder_types: frozenset[int] | None
    """Record types that store midnight for a missing time. None means all."""
    constant_time_types: frozenset[int]
    """Record types with one time of day for all rows, or two with daylight saving time."""

    @property
    def has_time_sql(self) -> str:
        """A SQL condition on `time` and `record_type`: whether the row has a reliable time of day."""
        is_placeholder = f"time::TIME = {MIDNIGHT}"
        if self.midnight_placeholder_types is not None:
            is_placeholder += f" AND {build_in_condition('record_type', self.midnight_placeholder_types)}"
        is_constant = build_in_condition("record_type", self.constant_time_types)
        return f"(time NOT NULL AND NOT {is_constant} AND NOT ({is_placeholder}))"

    def has_time(self, row: RowClass) -> bool:
        """Return the value of `has_time_sql` for the rows of a class."""
        midnight_types = self.midnight_placeholder_types
        is_placeholder = row.time_class == "midnight" and (midnight_types is None or row.record_type in midnight_types)
        return row.time_class != "missing" and row.record_type not in self.constant_time_types and not is_placeholder


@dataclass(frozen=True)
class TimestampEvidence:
    """Row counts of one table, which add up over partitions."""

    class_counts: Counter[RowClass]
    time_counts: Counter[tuple[int, time]]
    """By record type and time of day."""

    @classmethod
    def from_relation(cls, db: Database, relation: str) -> TimestampEvidence:
        """Count `relation`, which has the columns `time`, `record_type`, `day`, `start_day` and `start_time`."""
        ((class_rows, time_rows),) = db.execute(f"""
            WITH groups AS MATERIALIZED (
                SELECT record_type, time::TIME AS time_of_day, coalesce(time = start_time, false) AS has_start_time,
                       coalesce(day = start_day, false) AS has_start_day, count(*) AS row_count
                FROM {relation} GROUP BY ALL
            ), classes AS (
                SELECT record_type, CASE WHEN time_of_day IS NULL THEN 'missing' WHEN time_of_day = {MIDNIGHT}
                                         THEN 'midnight' WHEN minute(time_of_day) = 0 THEN 'hour' ELSE 'other' END,
                       has_start_time, has_start_day, sum(row_count)
                FROM groups GROUP BY ALL
            ), frequent_times AS (
                SELECT record_type, unnest(max((row_count, time_of_day), {MAX_COUNTED_TIMES}))
                FROM (SELECT record_type, time_of_day, sum(row_count) AS row_count FROM groups
                      WHERE time_of_day NOT NULL GROUP BY ALL) GROUP BY record_type
            )
            SELECT (SELECT list(row(*COLUMNS(*))) FROM classes), (SELECT list(row(*COLUMNS(*))) FROM frequent_times)
        """).fetchall()
        return cls(
            Counter({RowClass(*properties): row_count for *properties, row_count in class_rows or ()}),
            Counter({(record_type, time_of_day): count for record_type, (count, time_of_day) in time_rows or ()}),
        )

    def __add__(self, other: TimestampEvidence) -> TimestampEvidence:
        return TimestampEvidence(self.class_counts + other.class_counts, self.time_counts + other.time_counts)

    def _count_by_type(self, predicate: Callable[[RowClass], bool]) -> Counter[int]:
        type_counts: Counter[int] = Counter()
        for row, row_count in self.class_counts.items():
            type_counts[row.record_type] += row_count * predicate(row)
        return type_counts

    def infer_profile(self, min_midnight_fraction: float = 0.0) -> TimestampProfile:
        """Midnight is not a placeholder for a record type with at most `min_midnight_fraction` of its rows then."""
        totals = self._count_by_type(lambda row: row.time_class != "missing")
        midnight_counts = self._count_by_type(lambda row: row.time_class == "midnight")
        hour_counts = self._count_by_type(lambda row: row.time_class == "hour")
        descending_counts = defaultdict(list)
        for (record_type, _), row_count in self.time_counts.most_common():
            descending_counts[record_type].append(row_count)
        return TimestampProfile(
            # If times are rounded to the hour, midnight is valid when it is about as frequent as the other 23 hours.
            frozenset(
                record_type
                for record_type, total in totals.items()
                if midnight_counts[record_type] > max(3 * hour_counts[record_type] / 23, min_midnight_fraction * total)
            ),
            frozenset(
                record_type
                for record_type, total in totals.items()
                if total >= MIN_CONSTANT_TIME_ROWS and sum(descending_counts[record_type][:2]) >= 0.9 * total
            ),
        )

    def count_timed_rows(self, profile: TimestampProfile) -> tuple[int, int]:
        """Return the number of rows with a reliable time of day, and the total."""
        return self._count_by_type(profile.has_time).total(), self.class_counts.total()

    def detect_copied_types(self, profile: TimestampProfile, is_diagnosis: bool) -> frozenset[int]:
        """Return the record types that have the admission's timestamp on at least 80% of their rows."""

        def is_copied(row: RowClass) -> bool:
            if profile.has_time(row):
                return row.has_start_time
            return row.has_start_day and (is_diagnosis or row.record_type in BILLING_TYPES)

        copied_counts, totals = self._count_by_type(is_copied), self._count_by_type(lambda _: True)
        return frozenset(
            record_type for record_type in totals if copied_counts[record_type] / totals[record_type] >= 0.8
        )


def build_copied_timestamp_sql(copied_types: Iterable[int], profile: TimestampProfile, is_diagnosis: bool) -> str:
    """Return a SQL condition for rows timestamped with the admission or a diagnosis's onset, not their entry time."""
    same_time = f"coalesce({profile.has_time_sql} AND time = start_time, false)"
    same_day = f"(NOT {profile.has_time_sql} AND day = start_day)"
    if not is_diagnosis:
        # Orders are legitimately concentrated on the first day, so only billing dates are suspect.
        same_day = f"({same_day} AND {build_in_condition('record_type', BILLING_TYPES)})"
    is_copied_by_type = f"{build_in_condition('record_type', copied_types)} AND ({same_time} OR {same_day})"
    # A date before admission is the onset, not the entry date. A timed row may be from the emergency department.
    is_backdated = f"day < start_day - {profile.has_time_sql}::INTEGER"
    return f"({is_copied_by_type} OR {same_time} OR {is_backdated})" if is_diagnosis else f"({is_copied_by_type})"
