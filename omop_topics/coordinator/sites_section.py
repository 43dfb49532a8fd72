"""The report's first section, which renders a SiteSummary."""

import numpy as np
import pyarrow as pa

from omop_topics.common.text_formatting import format_count
from omop_topics.coordinator.site_summary import SiteSummary
from omop_topics.exchange.bins import format_bin
from omop_topics.exchange.common_tables import AGE_GROUPS, COHORT_NOTES, SEXES, SKIPPED, STRATA
from omop_topics.reporting.blocks import (
    Block,
    Caveat,
    CollapsibleBlock,
    FormattedNumber,
    Heading,
    Section,
    TableBlock,
    Text,
)

_MAX_SUMMARY_CAVEATS, _MAX_VISIBLE_CAVEATS = 3, 6


def _build_attrition_table(summary: SiteSummary) -> TableBlock:
    rows = summary.attrition.sort_by("step").to_pylist()
    rows += [{**site_row, "reason": "The cohort"} for site_row in summary.sites.to_pylist()]
    steps = list(dict.fromkeys(row["reason"] for row in rows))
    bins = {(row["site"], row["reason"]): format_bin(row["people_low"], row["people_high"]) for row in rows}
    return TableBlock(
        ["Site", *steps],
        [[site, *(bins.get((site, step)) for step in steps)] for site in summary.sites["site"].to_pylist()],
        "People remaining after each step, as 95% intervals."
        if summary.is_private
        else "People remaining after each step. A step is suppressed where it removed nobody, or only a few people.",
    )


def _build_characteristics_table(summary: SiteSummary) -> TableBlock:
    cells = {(row["site"], row["stratum"]): row for row in summary.characteristics.to_pylist()}

    def format_fraction(site: str, stratum: str) -> FormattedNumber | None:
        if (row := cells.get((site, stratum))) is None:
            return None
        return FormattedNumber("suppressed" if row["fraction"] is None else f"{row['fraction']:.0%}", row["fraction"])

    rows = [
        [
            site,
            format_bin(cells[site, "all"]["people_low"], cells[site, "all"]["people_high"]),
            *(format_fraction(site, stratum) for stratum in STRATA["stratum"]),
        ]
        for site in summary.sites["site"].to_pylist()
    ]
    return TableBlock(
        ["Site", "People", *(sex.title() for sex in SEXES), *(f"Age {group}" for group in AGE_GROUPS)],
        rows,
        f"The number of people is a {'95% interval' if summary.is_private else 'range'}. Age is at the first "
        "qualifying visit or cohort entry. People of unknown sex or age count only in the total.",
    )


def _format_caveats(summary: SiteSummary) -> list[str]:
    caveats = [
        f"{site} could not run {analysis}: {SKIPPED.messages.get(code, code)}."
        for site, analysis, code in summary.skipped_analyses
    ]
    caveats += [f"{site} {COHORT_NOTES.messages.get(code, code)}." for site, code in summary.cohort_notices]
    for site, round_number in summary.missed_rounds:
        consequence = ", so no other site's model was evaluated on its patients" if round_number == 2 else ""
        caveats.append(f"{site} did not answer round {round_number}{consequence}.")
    caveats += [
        f"{site} joined after round 1, so its models were not evaluated elsewhere." for site in summary.late_sites
    ]
    return list(dict.fromkeys(caveats))


def _build_suppression_table(suppression_counts: pa.Table) -> TableBlock:
    totals = suppression_counts.group_by("site", use_threads=False).aggregate([("released", "sum"), ("hidden", "sum")])
    return TableBlock(
        ["Site", "Values released", "Values suppressed"],
        [[row["site"], row["released_sum"], row["hidden_sum"]] for row in totals.to_pylist()],
        "Most suppressed values are topic-term cells to which few people, or none, contribute. "
        "Terms and curves with too few people are omitted entirely, and so cannot be counted here.",
    )


def _describe_mechanism(summary: SiteSummary) -> str:
    if not summary.is_private:
        return (
            "The study used thresholds, which give no formal guarantee of privacy. Counts were released as bins, and "
            "small ones were suppressed, so every value here is approximate."
        )
    return (
        "Each site added random noise to its results, which hides whether any one person is in them (differential "
        "privacy). The intervals here allow for that noise."
    )


def build_sites_section(summary: SiteSummary) -> Section:
    sites, caveats = summary.sites, _format_caveats(summary)
    rounded_count = float(np.format_float_positional(summary.person_count, precision=3, fractional=False, trim="-"))
    sentences = [
        f"{format_count(len(sites), 'site')} took part, with about {rounded_count:,.0f} people in the cohort.",
        _describe_mechanism(summary),
        *(
            caveats
            if len(caveats) <= _MAX_SUMMARY_CAVEATS
            else ["Some sites skipped an analysis or a round: see below."]
        ),
    ]
    if len(set(sites["software_version"].to_pylist())) > 1:
        caveats.append("The sites ran different versions of omop-topics, whose defaults may differ.")
    columns = {
        "min_cell_count": "Minimum cell count",
        "rounds": "Rounds sent",
        "software_version": "omop-topics",
        "cdm_version": "CDM",
        "vocabulary_version": "Vocabulary",
    }
    columns |= {"mu": "μ", "epsilon": "ε"} if summary.is_private else {"cell_threshold": "Minimum people per term"}
    overview = TableBlock(
        ["Site", *columns.values()],
        [[row["site"], *(row[name] for name in columns)] for row in sites.to_pylist()],
        "A count below the minimum cell count is suppressed. A dash is a version that the site's CDM does not state."
        + (
            f" μ, and ε at δ = 1 in {1 / max(sites['delta'].to_pylist()):,.0f}, measure the privacy loss over all "
            "rounds: smaller is more private."
            if summary.is_private
            else ""
        ),
    )
    blocks: list[Block] = [
        Heading("Table 1. The cohort at each site"),
        _build_characteristics_table(summary),
        Heading("Privacy and versions"),
        overview,
        Heading("Attrition"),
        _build_attrition_table(summary),
        Heading("Omissions and suppression"),
    ]
    blocks += list(map(Caveat, caveats[:_MAX_VISIBLE_CAVEATS])) or [
        Text("Every site ran every analysis in every round.")
    ]
    if collapsed_caveats := caveats[_MAX_VISIBLE_CAVEATS:]:
        blocks.append(CollapsibleBlock(f"{len(collapsed_caveats)} more", list(map(Text, collapsed_caveats))))
    if not summary.is_private:
        blocks.append(_build_suppression_table(summary.suppression_counts))
    return Section("Sites", blocks, sentences)
