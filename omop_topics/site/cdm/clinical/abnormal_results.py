"""Classification of lab results as high, low or abnormal."""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.clinical.lab_limits import HAS_RANGE, create_limits_table, describe_limits_fix, list_tests
from omop_topics.site.cdm.clinical.lab_results import (
    IS_CENSORED,
    IS_LOWER_BOUND,
    IS_NUMBER,
    IS_UPPER_BOUND,
    VALUE_COLUMNS,
)
from omop_topics.site.cdm.clinical.units import select_with_unit_index
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.execution.inferences import is_reference_partition

HIGH, LOW, ABNORMAL = 1, 2, 3
DIRECTIONS = frozendict({HIGH: "high", LOW: "low", ABNORMAL: "abnormal"})
ABNORMAL_COLUMNS = (*VALUE_COLUMNS, "value_concept_id", "range_low", "range_high")
_MAX_UNCLASSIFIED_FRACTION = 0.5
_NORMAL = 0
_FLAG_CONCEPT_IDS = {
    HIGH: (4328749, 45876384),
    LOW: (4267416, 45881666),
    ABNORMAL: (4135493, 45878745),
    _NORMAL: (4069590, 45884153),
}
_HAS_FLAG = build_in_condition("value_concept_id", chain.from_iterable(_FLAG_CONCEPT_IDS.values()))


def select_abnormal_results(
    snapshot: Snapshot, limits_table: str, reference_person_indices: NDArray[np.integer] | None = None
) -> str:
    """Return SQL for the abnormal rows of MEASUREMENT, with a `direction` column.

    The precedence is the row's flag, its reference range, the site's `lab_limits`, and then, except under differential
    privacy, mean ± 2 SD per concept and unit. Those limits are estimated from `reference_person_indices` (default: the
    whole cohort), and stored in the temporary `limits_table`.
    """
    if snapshot.study.is_private and snapshot.site.lab_limits is None and is_reference_partition():
        tests, fraction = find_unclassified_tests(snapshot)
        if fraction > _MAX_UNCLASSIFIED_FRACTION:
            raise UserError(
                "Most tests in MEASUREMENT have no flag or reference range, so none of their results would count as "
                f"abnormal. {describe_limits_fix(snapshot, tests)}"
            )
    create_limits_table(snapshot, limits_table, reference_person_indices)
    bound = r"try_cast(regexp_extract(value_source_value, '^\W*?(-?\d*\.?\d+)(\s|$)', 1) AS DOUBLE)"
    flag_cases = " ".join(
        f"WHEN {build_in_condition('value_concept_id', ids)} THEN {direction}"
        for direction, ids in _FLAG_CONCEPT_IDS.items()
    )
    rows_with_limits = "(SELECT *, NULL::DOUBLE AS low, NULL::DOUBLE AS high FROM measurement)"
    if snapshot.db.execute(f"FROM {limits_table} LIMIT 1").fetchall():
        rows_with_limits = f"""(
            FROM ({select_with_unit_index(snapshot.db, "measurement")})
            LEFT JOIN {limits_table} USING (concept_id, unit))"""
    results_with_limits = f"""
        SELECT * REPLACE (if({HAS_RANGE}, range_low, low) AS low, if({HAS_RANGE}, range_high, high) AS high),
               CASE WHEN {IS_NUMBER} THEN value WHEN {IS_CENSORED} THEN {bound} END AS result
        FROM {rows_with_limits}"""
    return f"""
        SELECT * FROM (
            SELECT *, CASE {flag_cases}
                WHEN {IS_UPPER_BOUND} THEN if(result <= low, {LOW}, NULL)
                WHEN {IS_LOWER_BOUND} THEN if(result >= high, {HIGH}, NULL)
                WHEN result < low THEN {LOW} WHEN result > high THEN {HIGH} END AS direction
            FROM ({results_with_limits})
        ) WHERE direction <> {_NORMAL}"""


def find_unclassified_tests(snapshot: Snapshot) -> tuple[list[tuple[int, str]], float]:
    """Return the (concept id, unit name) pairs with no flag, range or declared limits, and their fraction of all."""
    tests = list_tests(snapshot, _HAS_FLAG)
    unclassified_tests = [test for test, is_classified in tests.items() if not is_classified]
    return unclassified_tests, len(unclassified_tests) / max(len(tests), 1)
