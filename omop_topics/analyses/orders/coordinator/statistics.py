"""The sites' released statistics as rows, pooled over sites that share an evaluation protocol."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from omop_topics.analyses.orders.coordinator.network_model import get_model_person_count
from omop_topics.analyses.orders.shared import tables
from omop_topics.analyses.orders.shared.settings import Settings
from omop_topics.common.settings_types import NETWORK
from omop_topics.coordinator.analysis import CoordinatorContext
from omop_topics.exchange.bins import compute_midpoints
from omop_topics.exchange.tables import RELEASED, Table

type Row = dict[str, Any]
HOURS, WHOLE_DAYS = "hours", "whole days"
FIXED_TIMES, ORDER_SET_USES = "fixed times", "order set uses"
ERROR_COLUMNS = [f"{measure}_se" for measure in tables.MEASURES]


def compute_paired_test(row: Row, measure: str) -> Row:
    """Return `row` with the 95% interval and p value of a two-sided paired t test of `measure`, if it is released."""
    difference, standard_error = row[measure], row[f"{measure}_se"]
    test_row = {**row, "measure": measure, "difference": difference, "se": standard_error}
    if difference is None or standard_error is None or not row["people"]:
        return test_row
    degrees_of_freedom = row["people"] - 1
    # A standard error that was rounded to 0 can be up to half a unit of the last decimal.
    standard_error = max(standard_error, 5e-5)
    margin = special.stdtrit(degrees_of_freedom, 0.975) * standard_error
    p_value = 2 * special.stdtr(degrees_of_freedom, -abs(difference) / standard_error)
    # Round to significant digits, so that no limit becomes 0 and contradicts the p value.
    lower, upper = (float(f"{limit:.4g}") for limit in (difference - margin, difference + margin))
    return {**test_row, "lower": lower, "upper": upper, "p_value": p_value}


def read_notices(context: CoordinatorContext[Settings]) -> dict[str, set[str]]:
    """Return the sites that released each notice code, in any round."""
    sites_by_code: dict[str, set[str]] = {code: set() for code in tables.NOTICES.messages}
    for round_number in context.results:
        for site, rows in context.get_site_tables(tables.NOTICES, round_number).items():
            for code in rows["code"].to_pylist():
                sites_by_code.setdefault(code, set()).add(site)
    return sites_by_code


def read_rows(context: CoordinatorContext[Settings], table: Table, round_number: int = 1) -> list[Row]:
    """Return all sites' rows of `table` with `clock`, `index_times` and, if defined, `people` and `horizon_hours`."""
    site_rows, notices = context.concat_site_tables(table, round_number), read_notices(context)
    if "people_low" in site_rows.column_names:
        site_rows = site_rows.append_column("people", pa.array(compute_midpoints(site_rows), from_pandas=True))
    rows: list[Row] = site_rows.to_pylist()
    for row in rows:
        row["clock"] = WHOLE_DAYS if row["site"] in notices["whole_days"] else HOURS
        row["index_times"] = ORDER_SET_USES if row["site"] in notices["order_set_uses"] else FIXED_TIMES
        if "horizon_minutes" in row:
            row["horizon_hours"] = round(row["horizon_minutes"] / 60, 4)
    return rows


def _read_scored_rows(context: CoordinatorContext[Settings], table: Table) -> list[Row]:
    """Return the rows of `table`, with the number of people scored at each horizon as `people`."""
    person_counts = {(row["site"], row["horizon_minutes"]): row["people"] for row in read_rows(context, tables.SCORED)}
    return [
        {**row, "people": person_counts.get((row["site"], row["horizon_minutes"]))} for row in read_rows(context, table)
    ]


def compute_metrics(context: CoordinatorContext[Settings]) -> list[Row]:
    """Return the round 1 accuracy rows of each site, then the pooled rows."""
    site_rows = [{**row, "model_site": row["site"]} for row in _read_scored_rows(context, tables.METRICS)]
    return [{"model_site": "own", **row, "round": 1} for row in site_rows + _pool_rows(site_rows, ("method",))]


def compute_differences(context: CoordinatorContext[Settings]) -> list[Row]:
    """Return a paired test for each pair of methods, horizon and measure, by site and then pooled."""
    rows = _read_scored_rows(context, tables.DIFFERENCES)
    rows += _pool_rows(rows, ("method", "versus"))
    return [compute_paired_test(row, measure) for row in rows for measure in tables.MEASURES]


def compute_order_set_ranks(context: CoordinatorContext[Settings]) -> list[Row]:
    """Return the `size` and `use_rate` of each site's most used order sets."""
    admitted_counts = {row["site"]: row["people"] for row in read_rows(context, tables.ADMITTED)}
    sizes = {(row["site"], row["rank"]): row["size"] for row in read_rows(context, tables.SET_SIZES)}
    return [
        {
            **row,
            "size": sizes.get((row["site"], row["rank"])),
            "use_rate": _compute_ratio(row["people"], admitted_counts.get(row["site"])),
        }
        for row in read_rows(context, tables.SET_PEOPLE)
    ]


def _compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return round(numerator / denominator, 4) if numerator and denominator else None


def _pool_rows(rows: Sequence[Row], keys: tuple[str, ...]) -> list[Row]:
    """Return person-weighted means by `keys` and horizon, over the sites with the same `clock` and `index_times`."""
    keys = (*keys, "clock", "index_times", "horizon_hours")
    groups = defaultdict(list)
    for row in rows:
        if row["people"] and all(row[column] is not None for column in (*tables.MEASURES, *ERROR_COLUMNS)):
            groups[tuple(row[key] for key in keys)].append(row)
    pooled_rows = []
    for values, group in sorted(groups.items()):
        person_counts = np.array([row["people"] for row in group])
        weights = person_counts / person_counts.sum()
        pooled_rows.append(
            {
                **dict(zip(keys, values, strict=True)),
                **{name: round(float(weights @ [row[name] for row in group]), 4) for name in tables.MEASURES},
                **{
                    name: round(float(np.linalg.norm(weights * [row[name] for row in group])), 5)
                    for name in ERROR_COLUMNS
                },
                "site": NETWORK,
                "people": float(person_counts.sum()),
                "status": RELEASED,
            }
        )
    return pooled_rows


def compute_topic_prevalence(context: CoordinatorContext[Settings]) -> dict[str, dict[int, float]]:
    """Return, by site and topic index, the fraction of people in the topic. Suppressed counts are omitted."""
    person_counts = {site: get_model_person_count(context, site) for site in context.sites}
    prevalence: dict[str, dict[int, float]] = {}
    for row in read_rows(context, tables.TOPIC_PEOPLE):
        if row["people"]:
            prevalence.setdefault(row["site"], {})[row["topic"]] = row["people"] / person_counts[row["site"]]
    return prevalence


def filter_longest_horizon(rows: Sequence[Row]) -> list[Row]:
    """Return the rows at the longest horizon of each `clock`, which is the horizon used for tuning."""
    max_horizons: dict[str, float] = {}
    for row in rows:
        max_horizons[row["clock"]] = max(max_horizons.get(row["clock"], 0), row["horizon_hours"])
    return [row for row in rows if row["horizon_hours"] == max_horizons[row["clock"]]]
