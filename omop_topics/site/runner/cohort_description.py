"""The exact counts that describe a site's cohort, and the versions of its CDM."""

import re

import numpy as np
from numpy.typing import NDArray

from omop_topics.exchange.common_tables import AGE_GROUPS, SEXES
from omop_topics.exchange.manifest import VERSION_PATTERN, SourceVersions
from omop_topics.site.cdm.snapshot import Snapshot


def read_attrition(snapshot: Snapshot) -> list[tuple[int, str, int]]:
    """Return each step's number, its reason, and the count of people left after it."""
    return snapshot.db.execute("SELECT step, reason, people FROM attrition ORDER BY step").fetchall()


def count_by_sex_and_age(snapshot: Snapshot) -> NDArray[np.int64]:
    """Return the cohort's people by SEXES and AGE_GROUPS, with a last row and column for unknown."""
    counts: NDArray[np.int64] = np.sum(list(snapshot.partition().map(_count_partition)), axis=0)
    return counts


def _count_partition(snapshot: Snapshot) -> NDArray[np.int64]:
    counts = np.zeros((len(SEXES) + 1, len(AGE_GROUPS) + 1), np.int64)
    cells = snapshot.db.execute("""
        SELECT sex, coalesce(age, first_visit_age), count(*) FROM cohort
        LEFT JOIN (SELECT person_index, min(age) AS first_visit_age FROM visit GROUP BY ALL) USING (person_index)
        GROUP BY ALL
    """)
    for sex, age, person_count in cells.fetchall():
        age_index = -1 if age is None else sum(age >= min_age for min_age in AGE_GROUPS.values()) - 1
        counts[SEXES.index(sex) if sex in SEXES else -1, age_index] += person_count
    return counts


def sum_margins[T: np.generic](cells: NDArray[T]) -> NDArray[T]:
    """Return the totals of `cells`, shaped as by `count_by_sex_and_age`, for each known sex and then age group."""
    return np.concatenate([cells.sum(axis=1)[:-1], cells.sum(axis=0)[:-1]])


def read_source_versions(snapshot: Snapshot) -> SourceVersions:
    """Return the versions in CDM_SOURCE. They are free text, so only what looks like a version is kept."""
    (versions,) = snapshot.db.execute("SELECT max(cdm_version), max(vocabulary_version) FROM cdm_source").fetchall()
    cdm, vocabulary = (text if text and re.fullmatch(VERSION_PATTERN, text) else None for text in versions)
    return SourceVersions(cdm=cdm, vocabulary=vocabulary)
