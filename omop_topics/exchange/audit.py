"""Validating a table against its disclosure rule, from the file alone."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.exchange import tables
from omop_topics.exchange.bins import (
    CONFUSION_BIN_WIDTH,
    COUNT_BIN_WIDTH,
    bin_cell_counts,
    bin_counts,
    bin_curve_counts,
    compute_midpoints,
    get_float_column,
    round_significant,
)
from omop_topics.exchange.matrices import TopicMatrices, find_matrix_violations, group_by_keys
from omop_topics.exchange.noisy_tables import NOISE_SD_SUFFIX, NoisyTopicTerms, NoisyValues
from omop_topics.exchange.policy import (
    BIN_VARIANCE_RATIOS,
    CURVE_DECIMALS,
    MAX_DECIMALS,
    SIGNIFICANT_FIGURES,
    DisclosurePolicy,
)
from omop_topics.exchange.request_tables import Parameters

MAX_TEXT_LENGTH = 2000
MAX_MAGNITUDE = 1e15


def _has_duplicate_rows(rows: pa.Table) -> bool:
    """Number the combinations of values, and sort them. A hash table of the rows would take far more memory."""
    codes, code_count = np.zeros(len(rows), np.int64), 1
    for column in rows.columns:
        values = column.unique()
        if code_count * len(values) >= 2**63:
            codes, code_count = np.searchsorted(np.sort(codes), codes), len(rows)
        codes = codes * len(values) + pc.index_in(column, values).to_numpy()
        code_count *= len(values)
    return not np.diff(np.sort(codes)).all()


def _find_structure_violations(table: tables.Table, rows: pa.Table) -> Iterator[str]:
    keys = table.key_names
    if any(rows[key].null_count for key in keys):
        yield "a key is empty"
    if keys and _has_duplicate_rows(rows.select(keys)):
        yield "two rows have the same keys"
    for field in rows.schema:
        column = rows[field.name]
        if field.type == pa.string():
            # Bytes are much faster to count than characters, and are never fewer.
            lengths = (measure(column) for measure in (pc.binary_length, pc.utf8_length))
            if all((pc.max(length).as_py() or 0) > MAX_TEXT_LENGTH for length in lengths):
                yield f"a text in {field.name} is over {MAX_TEXT_LENGTH:,} characters"
        elif not np.abs(np.asarray(column.drop_null().to_numpy(), np.float64)).max(initial=0) <= MAX_MAGNITUDE:
            yield f"a number in {field.name} is not finite or is too large"


def _find_bin_violations(rows: pa.Table, column_prefix: str, expected: tuple[np.ndarray, np.ndarray]) -> Iterator[str]:
    for edge, expected_edges in zip(("low", "high"), expected, strict=True):
        if not np.array_equal(get_float_column(rows, f"{column_prefix}_{edge}"), expected_edges, equal_nan=True):
            yield f"a count in {column_prefix}_{edge} is not the edge of a bin that the policy allows"


def _find_count_violations(
    rows: pa.Table, column_prefix: str, policy: DisclosurePolicy, width: int = COUNT_BIN_WIDTH
) -> Iterator[str]:
    return _find_bin_violations(
        rows, column_prefix, bin_counts(compute_midpoints(rows, column_prefix), policy.min_cell_count, width)
    )


def _find_cell_violations(table: tables.TopicTerms, rows: pa.Table, policy: DisclosurePolicy) -> Iterator[str]:
    is_total = pc.field("topic") == tables.TERM_TOTAL
    yield from _find_count_violations(rows.filter(is_total), "count", policy)
    for _, cells in group_by_keys(table, rows.filter(~is_total)):
        edges = np.unique([get_float_column(cells, "count_low"), get_float_column(cells, "count_high")], axis=1)
        if not any(
            np.array_equal(edges, bin_cell_counts(edges.mean(axis=0), policy.min_cell_count, ratio))
            for ratio in BIN_VARIANCE_RATIOS
        ):
            yield "a count in count_low or count_high is not the edge of a bin that the policy allows"


def _find_rounding_violations(
    rows: pa.Table, column: str, decimals: int, digit_count: int | None = None
) -> Iterator[str]:
    values = np.unique(get_float_column(rows, column))
    rounded = np.round(values, decimals)
    if digit_count:
        rounded = round_significant(rounded, digit_count)
    if not np.allclose(values, rounded, rtol=1e-12, atol=0, equal_nan=True):
        yield f"a value in {column} is not rounded"


def _find_status_violations(rows: pa.Table, columns: list[str], *, may_be_empty: bool) -> Iterator[str]:
    is_suppressed, is_released = (
        pc.equal(rows["status"], status).to_numpy() for status in (tables.SUPPRESSED, tables.RELEASED)
    )
    if not np.all(is_suppressed | is_released):
        yield "a status is neither released nor hidden"
    for column in columns:
        is_empty = np.isnan(get_float_column(rows, column))
        if np.any(is_suppressed & ~is_empty) or (not may_be_empty and np.any(is_empty & ~is_suppressed)):
            yield f"a value in {column} disagrees with its status"


def _find_curve_violations(rows: pa.Table, policy: DisclosurePolicy) -> Iterator[str]:
    yield from _find_bin_violations(
        rows, "people", bin_curve_counts(compute_midpoints(rows), policy.min_cell_count, policy.min_curve_person_count)
    )
    yield from _find_count_violations(rows, "event_days", policy)
    if not np.all(get_float_column(rows, "people_high") >= policy.min_curve_person_count):
        yield f"a curve has fewer than {policy.min_curve_person_count} people"
    if np.any(np.abs(get_float_column(rows, "r")) > 1) or not np.all(get_float_column(rows, "pairs") >= 0):
        yield "a correlation or a pair count is out of range"
    for column, decimals in CURVE_DECIMALS.items():
        yield from _find_rounding_violations(rows, column, decimals)
    yield from _find_rounding_violations(rows, "pairs", -1, 3)


def _find_noisy_value_violations(table: NoisyValues, rows: pa.Table, policy: DisclosurePolicy) -> Iterator[str]:
    for name in (*table.counts, *table.estimates):
        values = get_float_column(rows, name)
        if not np.all(np.isnan(values) | (get_float_column(rows, name + NOISE_SD_SUFFIX) >= 0)):
            yield f"a value in {name} has no noise SD"
        if name in table.counts and np.any(values < policy.min_cell_count):
            yield f"a count in {name} is below the minimum cell count"


def find_rule_violations(table: tables.Table, rows: pa.Table, policy: DisclosurePolicy) -> Iterator[str]:
    """Yield a message for each property of `rows` that the gate or the coordinator could not have produced."""
    yield from _find_structure_violations(table, rows)
    if isinstance(table, tables.PeopleCounts | tables.TermCounts):
        yield from _find_count_violations(rows, "people", policy)
        yield from _find_status_violations(rows, ["people_low"], may_be_empty=False)
    elif isinstance(table, tables.TopicTerms):
        yield from list(find_matrix_violations(table, rows)) or _find_cell_violations(table, rows, policy)
    elif isinstance(table, tables.ConfusionMatrices):
        for cell in tables.CONFUSION_CELLS:
            yield from _find_count_violations(rows, cell, policy, CONFUSION_BIN_WIDTH)
    elif isinstance(table, tables.Curves):
        yield from _find_curve_violations(rows, policy)
    elif isinstance(table, tables.Statistics):
        yield from _find_status_violations(rows, list(table.decimals), may_be_empty=True)
        for column in table.decimals:
            yield from _find_rounding_violations(rows, column, MAX_DECIMALS, SIGNIFICANT_FIGURES)
    elif isinstance(table, NoisyValues):
        yield from _find_noisy_value_violations(table, rows, policy)
    elif isinstance(table, TopicMatrices | NoisyTopicTerms):
        yield from find_matrix_violations(table, rows)
    elif isinstance(table, Parameters) and any(column.null_count for column in rows.columns):
        yield "a value is empty"
