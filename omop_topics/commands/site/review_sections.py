"""The sections of the page on which a privacy officer approves a result."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import pyarrow as pa

from omop_topics.exchange import tables
from omop_topics.exchange.archive import Archive
from omop_topics.exchange.manifest import PrivacyGuarantee
from omop_topics.exchange.policy_text import EXCLUDED_DATA_TEXT, describe_rule
from omop_topics.exchange.suppression_summary import count_suppressed_values
from omop_topics.reporting.blocks import (
    Block,
    Caveat,
    CollapsibleBlock,
    Definitions,
    Heading,
    Section,
    TableBlock,
    Text,
)

MAX_ROWS_ON_PAGE = 200_000
SUPPRESSED_SYMBOL = "\N{EN DASH}"
_BLANK_LINE = "_" * 44
_COLUMN_DEFINITIONS = frozendict(
    {
        "term": "A code, such as a diagnosis or an order. Its name is in the same row, if the file has one.",
        "stratum": "A subgroup of the people, such as an age group.",
        "model_site": "The site whose model was applied to this site's people.",
        "lag": "The number of days before or after a kind of visit. It is not a date.",
        "tp, fp, fn, tn": (
            "People found by both a method and its reference (chart review or codes), by the method only, by the "
            "reference only, and by neither."
        ),
    }
)
_THRESHOLDS_TEXT = (
    "No formal guarantee. Small counts are suppressed, other counts are given as ranges, and statistics are rounded. "
    "Someone who already holds a patient's record may still guess, better than by chance, whether that patient is in "
    "the cohort. The risk is highest for a small cohort with many correlation curves: privacy-brief.md gives it."
)


def _compute_detection_percent(mu: float) -> int:
    """Return the highest power, in percent and rounded up, of a membership test with 1% false positives."""
    normal = NormalDist()
    return math.ceil(100 * normal.cdf(normal.inv_cdf(0.01) + mu))


def _describe_guarantee(guarantee: PrivacyGuarantee) -> str:
    return (
        "Differential privacy. Random noise makes all that this site sends for this study nearly the same whether or "
        "not any one person is in the data. Even someone who holds a patient's whole record, and whose test wrongly "
        f"flags 1% of outsiders, can detect at most about {_compute_detection_percent(guarantee.mu)}% of the people "
        f"who took part. Formally, the privacy loss is μ = {guarantee.mu:g}, or ε = {guarantee.epsilon:g} at δ = 1 in "
        f"{1 / guarantee.delta:,.0f}, for all rounds together. Facts about groups of people remain visible."
    )


def build_overview_section(result: Archive, facts: Sequence[tuple[str, str]]) -> Section:
    """`facts` are the labelled lines that are not in the approval section."""
    guarantee, value_count = result.manifest.privacy, 0
    for table, rows in result.tables.values():
        value_count += count_suppressed_values(table, rows).released_count
    entries = {
        "What is released": (
            f"{len(result.tables)} tables with {value_count:,} summary values, such as how many people have a "
            "diagnosis, which terms occur together, and how accurate a model is. Each describes a group of people."
        ),
        "What never is": f"Any row about one person. {EXCLUDED_DATA_TEXT}",
        "The guarantee": _describe_guarantee(guarantee) if guarantee else _THRESHOLDS_TEXT,
        "Budget spent so far": (
            f"μ = {guarantee.total_mu:g} over all this site's differentially private studies, this one included. "
            "With all their results, the same test detects at most about "
            f"{_compute_detection_percent(guarantee.total_mu)}%. `max_total_mu` in site.toml limits this total."
            if guarantee
            else "This release is outside the site's privacy budget, since it has no formal guarantee."
        ),
        "Checks": "The file has only the tables listed below. Every checksum matches, and every table meets its rule.",
    }
    return Section("Overview", [Definitions(entries | dict(facts))])


def build_approval_section(identity: Sequence[tuple[str, str]]) -> Section:
    """`identity` names the file, its site, round and SHA-256."""
    signature = dict.fromkeys(["Name", "Signature", "Date"], _BLANK_LINE)
    blocks: list[Block] = [
        Definitions(dict(identity)),
        Text("I approve the release of this file."),
        Definitions(signature),
    ]
    return Section("Approval", blocks, print_mode="one-sheet")


def build_contents_section(result: Archive) -> Section:
    rows = [
        [table.description, f"{name}.csv", len(table_rows), *count_suppressed_values(table, table_rows)]
        for name, (table, table_rows) in result.tables.items()
    ]
    caption = "Values are counts and statistics about people. The page on screen also shows each table's rows."
    return Section("Contents", [TableBlock(["Table", "File", "Rows", "Values", "Suppressed"], rows, caption)])


def _collect_term_names(result: Archive) -> dict[str, str]:
    named_tables = [rows for _, rows in result.tables.values() if {"term", "name"} <= set(rows.column_names)]
    pairs = (zip(rows["term"].to_pylist(), rows["name"].to_pylist(), strict=True) for rows in named_tables)
    return {term: name for table_pairs in pairs for term, name in table_pairs if name}


def _build_rows_table(rows: pa.Table, term_names: Mapping[str, str]) -> TableBlock:
    # As text, so that the page shows each value exactly as in the file.
    columns = {name: rows[name].cast(pa.string()).fill_null(SUPPRESSED_SYMBOL) for name in rows.column_names}
    if "term" in columns and "name" not in columns and term_names:
        columns["(the term's name)"] = pa.array(
            [term_names.get(term, "") for term in columns["term"].to_pylist()], pa.string()
        )
    return TableBlock(list(columns), pa.table(columns))


def build_tables_section(result: Archive, declared_tables: Mapping[str, tables.Table]) -> Section:
    key = {
        SUPPRESSED_SYMBOL: 'A suppressed or empty value. Where a row has a status, it is then "hidden".',
        "…_noise_sd" if result.manifest.privacy else "…_low, …_high": (
            "The standard deviation of the random noise in the value beside it."
            if result.manifest.privacy
            else "The ends of the range that holds a count."
        ),
    }
    column_names = {name for _, rows in result.tables.values() for name in rows.column_names}
    key |= {
        label: text
        for label, text in _COLUMN_DEFINITIONS.items()
        if {label.split(",")[0], f"{label.split(',')[0]}_low"} & column_names
    }
    blocks: list[Block] = [Definitions(key)]
    term_names = _collect_term_names(result)
    for name, (table, rows) in result.tables.items():
        declared = declared_tables.get(name)
        blocks += [Heading(table.description.partition(". ")[0].rstrip("."))]
        if declared is None or declared.schema != table.schema:
            blocks.append(Caveat("This version of omop-topics does not declare this table. Read it with extra care."))
        if isinstance(declared, tables.Notices):
            codes = dict.fromkeys(rows["code"].to_pylist())
            blocks += [Text(f"{code}: {declared.messages[code]}") for code in codes if code in declared.messages]
        blocks.append(Text(f"Rule: {describe_rule(table, result.manifest)}"))
        displayed_rows = rows.slice(0, MAX_ROWS_ON_PAGE)
        extent = "every row" if len(displayed_rows) == len(rows) else f"the first {len(displayed_rows):,} rows"
        blocks.append(
            CollapsibleBlock(f"{name}.csv: {extent} ({len(rows):,})", [_build_rows_table(displayed_rows, term_names)])
        )
    return Section("Every table", blocks, print_mode="screen-only")
