"""Normal limits for lab results that have no flag or range: declared in site.toml, or estimated as mean ± 2 SD."""

import json
import math

import numpy as np
from numpy.typing import NDArray

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.clinical.lab_results import IS_EXACT
from omop_topics.site.cdm.clinical.units import create_unit_table, normalize_unit, select_with_unit_index
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition
from omop_topics.site.cdm.database import query_ids
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import generate_table_name, store_columns
from omop_topics.site.execution.inferences import infer_once
from omop_topics.study.settings import LabLimits

MIN_RESULTS_FOR_LIMITS = 20
# A range of 0 to 0, or a reversed one, is a common placeholder for a missing range.
HAS_RANGE = "coalesce(range_low < range_high, coalesce(range_low, range_high) NOT NULL)"
_MAX_PROPOSAL_COUNT = 50


def create_limits_table(
    snapshot: Snapshot, limits_table: str, reference_person_indices: NDArray[np.integer] | None
) -> None:
    """Create the temporary `limits_table`(concept_id, unit, low, high). A private study estimates none."""
    db, limits = snapshot.db, dict[tuple[int, str], tuple[float | None, float | None]]()
    if not snapshot.study.is_private:
        # A task makes the same calls in every partition, so a call's number identifies its reference people.
        ((call_number,),) = db.execute(
            "CREATE TEMP SEQUENCE IF NOT EXISTS limits_call; SELECT nextval('limits_call')"
        ).fetchall()
        limits |= infer_once(("lab limits", call_number), lambda: _estimate_limits(snapshot, reference_person_indices))
    limits |= {test: (declared.low, declared.high) for test, declared in _index_declared_limits(snapshot).items()}
    db.execute(
        f"CREATE OR REPLACE TEMP TABLE {limits_table} (concept_id BIGINT, unit INTEGER, low DOUBLE, high DOUBLE)"
    )
    if limits:
        create_unit_table(db)
        db.execute(
            f"""INSERT INTO {limits_table} SELECT concept_id, unit, low, high
            FROM (SELECT unnest(?::BIGINT[]) AS concept_id, unnest(?::VARCHAR[]) AS name,
                         unnest(?::DOUBLE[]) AS low, unnest(?::DOUBLE[]) AS high)
            JOIN (SELECT DISTINCT unit, name FROM unit) USING (name)""",
            list(map(list, zip(*((*test, *bounds) for test, bounds in limits.items()), strict=True))),
        )


def list_tests(snapshot: Snapshot, has_flag: str) -> dict[tuple[int, str], bool]:
    """Return whether results can be classified, for each (concept id, unit name) that `min_cell_count` people have.

    `has_flag` is SQL for whether a row has a flag. The most frequent tests come first.
    """
    exact_rows = f"(FROM measurement SEMI JOIN cohort USING (person_id) WHERE concept_id <> 0 AND {IS_EXACT})"
    rows = snapshot.db.execute(f"""
        SELECT concept_id, name, bool_or({has_flag}) OR 2 * count_if({HAS_RANGE}) >= count(*)
        FROM ({select_with_unit_index(snapshot.db, exact_rows)})
        JOIN (SELECT DISTINCT unit, name FROM unit) USING (unit) GROUP BY concept_id, name
        HAVING count(DISTINCT person_id) >= {snapshot.min_cell_count} ORDER BY count(*) DESC, concept_id, name
    """).fetchall()
    declared_limits = _index_declared_limits(snapshot)
    return {
        (concept_id, name): has_limits or (concept_id, name) in declared_limits for concept_id, name, has_limits in rows
    }


def describe_limits_fix(snapshot: Snapshot, tests: list[tuple[int, str]]) -> str:
    """Return instructions with a `lab_limits` setting for `tests`, each a (concept id, unit name)."""
    estimates = _estimate_limits(snapshot, None)
    entries = []
    for concept_id, name in [test for test in tests if test in estimates][:_MAX_PROPOSAL_COUNT]:
        low, high = estimates[concept_id, name]
        # Rounding to the leading digit of the SD removes most of what the limits say about one person.
        digit_count = -math.floor(math.log10((high - low) / 4)) if high > low else 0
        low, high = round(low, digit_count), round(high, digit_count)
        unit = json.dumps(name, ensure_ascii=False)
        entries.append(f"  {{ concept_id = {concept_id}, unit = {unit}, low = {low}, high = {high} }},\n")
    return (
        "Add their limits to lab_limits at the top of site.toml, or set lab_limits = [] to leave them unclassified. "
        "The laboratory's published ranges are better than these, which are this site's mean ± 2 SD:\n"
        f"lab_limits = [\n{''.join(entries)}]"
    )


def _index_declared_limits(snapshot: Snapshot) -> dict[tuple[int, str], LabLimits]:
    limits_by_test: dict[tuple[int, str], LabLimits] = {}
    for limits in snapshot.site.lab_limits or ():
        if limits_by_test.setdefault((limits.concept_id, normalize_unit(limits.unit)), limits) is not limits:
            raise UserError(
                f"lab_limits in site.toml has concept_id {limits.concept_id} twice in one unit. Remove one."
            )
    return limits_by_test


def _estimate_limits(
    snapshot: Snapshot, reference_person_indices: NDArray[np.integer] | None
) -> dict[tuple[int, str], tuple[float, float]]:
    """Return (low, high) by concept id and unit name, for the tests that have a result with no range."""
    concept_ids = query_ids(snapshot.db, f"SELECT DISTINCT concept_id FROM measurement WHERE NOT {HAS_RANGE}") - {0}
    if not concept_ids:
        return {}
    reference_people, table_name = "cohort", generate_table_name("reference_person")
    if reference_person_indices is not None:
        store_columns(snapshot.db, table_name, person_index=np.asarray(reference_person_indices, dtype=np.int64))
        reference_people = f"(FROM cohort SEMI JOIN {table_name} USING (person_index))"
    exact_rows = f"""(
        FROM measurement SEMI JOIN {reference_people} USING (person_id)
        WHERE {build_in_condition("concept_id", concept_ids)} AND {IS_EXACT})"""
    # ORDER BY makes the floating-point sums deterministic, unlike a parallel sum.
    rows = snapshot.db.execute(f"""
        WITH results AS (SELECT DISTINCT concept_id, unit, person_id, day, time, value
                         FROM ({select_with_unit_index(snapshot.db, exact_rows)})),
        value_counts AS (SELECT concept_id, unit, value, count(*) AS value_count FROM results GROUP BY ALL),
        means AS (
            SELECT concept_id, unit, sum(value_count) AS total, sum(value_count * value ORDER BY value) / total AS mean
            FROM value_counts GROUP BY concept_id, unit
            HAVING total >= {MIN_RESULTS_FOR_LIMITS} AND count(*) > 1
        ), deviations AS (
            SELECT concept_id, unit, mean,
                   sqrt(sum(value_count * (value - mean) ** 2 ORDER BY value) / (total - 1)) AS sd
            FROM value_counts JOIN means USING (concept_id, unit) GROUP BY concept_id, unit, mean, total
        )
        SELECT DISTINCT concept_id, name, mean - 2 * sd, mean + 2 * sd FROM deviations JOIN unit USING (unit)
    """).fetchall()
    return {(concept_id, name): (low, high) for concept_id, name, low, high in rows}
