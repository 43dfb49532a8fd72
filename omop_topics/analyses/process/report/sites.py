"""The report's subsections on differences between sites, and on missing curves."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np

from omop_topics.analyses.process.coordinator.analysis import ProcessResults
from omop_topics.analyses.process.coordinator.output_tables import EVENT_MISSING, TOO_NOISY, VARIABLE_MISSING
from omop_topics.analyses.process.coordinator.pooling import CurveSet
from omop_topics.analyses.process.coordinator.site_differences import MIN_HETEROGENEITY, SiteDifference
from omop_topics.analyses.process.report import charts
from omop_topics.analyses.process.shared.tables import NOTE_SOURCES
from omop_topics.common.text_formatting import format_truncated_list
from omop_topics.exchange.tables import SUPPRESSED
from omop_topics.reporting.blocks import Block, Caveat, CollapsibleBlock, Figure, Heading, Section, TableBlock, Text

MAX_OVERLAY_POINTS = 650_000
"""About 2 MB of the page."""


def _build_overlay_figure(curves: CurveSet, names_by_heterogeneity: Sequence[str]) -> Figure:
    point_counts = dict(zip(curves.variables, curves.is_released.sum(axis=(0, 2)) * len(curves.lags), strict=True))
    ranked_names = [name for name in dict.fromkeys([*names_by_heterogeneity, *curves.variables]) if point_counts[name]]
    shown_count = max(1, int(np.sum(np.cumsum([point_counts[name] for name in ranked_names]) <= MAX_OVERLAY_POINTS)))
    caption = "Each site's curves, with the network's dashed. Highlight a site to see it alone."
    if shown_count < len(ranked_names):
        caption += f" The menu has the {shown_count} variables that differ most; process_curves.csv has all."
    return Figure("process_sites", charts.build_site_overlay_chart(curves, ranked_names[:shown_count]), caption)


def _format_difference(difference: SiteDifference | None) -> str | None:
    if difference is None or difference.verdict == "unclear":
        return difference.verdict if difference else None
    outlier = f", most at {difference.most_unlike_site}" if difference.most_unlike_site else ""
    return f"{difference.verdict} ({difference.site_share:.0%}{outlier})"


def build_difference_subsection(curves: CurveSet, differences: Sequence[SiteDifference]) -> Section:
    heading = Heading("Differences between sites")
    if not differences:
        blocks: list[Block] = [heading, Text("No curve comes from more than one site, so sites cannot be compared.")]
        return Section("", blocks)
    by_variable: dict[str, dict[str, SiteDifference]] = defaultdict(dict)
    for difference in sorted(
        differences,
        key=lambda difference: (
            difference.verdict != "different",
            difference.verdict != "alike",
            -np.nan_to_num(difference.site_share),
        ),
    ):
        by_variable[difference.variable][difference.event] = difference
    verdicts = {name: next(iter(events.values())).verdict for name, events in by_variable.items()}
    different, alike, unclear = (
        [name for name in verdicts if verdicts[name] == kind] for kind in ("different", "alike", "unclear")
    )
    summary = (
        f"Of the variables that several sites have, {len(alike)} behave alike across sites and {len(different)} "
        f"differently{f' ({format_truncated_list(different)})' if different else ''}"
        + (f"; for {len(unclear)} the data is inconclusive." if unclear else ".")
    )
    table = TableBlock(
        ["Variable", *map(charts.format_label, curves.events)],
        [
            [name, *(_format_difference(events.get(event)) for event in curves.events)]
            for name, events in by_variable.items()
        ],
        "In brackets, the between-site fraction of the signal. Different: beyond chance, and "
        f"{MIN_HETEROGENEITY:.0%} or more. Alike: under that, with a significant peak at two sites or more. "
        "A dash: fewer than two sites have the curve.",
    )
    caveat = Caveat(
        "A curve's amplitude also depends on how often a site tests and records. A difference between sites may "
        "lie in their practice as well as in their patients."
    )
    blocks = [
        heading,
        Text(summary),
        _build_overlay_figure(curves, list(by_variable)),
        caveat,
        CollapsibleBlock("Every variable and event", [table]),
    ]
    return Section("", blocks, [summary])


def _format_missing_names(names: Sequence[str], kind: str, missing_names: Collection[str]) -> str | None:
    matched_names = [name for name in names if name in missing_names]
    return f"all {kind}" if len(matched_names) == len(names) > 1 else ", ".join(matched_names) or None


def build_missing_subsection(results: ProcessResults) -> Section:
    curves, variables, status = results.curves, results.variables, results.status
    note_sources, skipped_sites = results.note_sources, results.skipped_sites
    labs = [name for name in variables if name in results.lab_names]
    concepts = [name for name in variables if name not in results.lab_names]
    kind = "note concepts" if all(variables[name].domain == "note" for name in concepts) else "concepts"
    rows, incomplete_sites = [], list(skipped_sites)
    for site_index, site in enumerate(curves.sites[1:], start=1):
        events = ", ".join(
            map(charts.format_label, compress(curves.events, (status[site_index] == EVENT_MISSING).any(axis=0)))
        )
        missing_names = set(compress(curves.variables, (status[site_index] == VARIABLE_MISSING).any(axis=1)))
        codes = note_sources[site]["code"].to_pylist()
        sources = [f"{text} ({codes.count(code)})" for code, text in NOTE_SOURCES.messages.items() if code in codes]
        rows.append(
            [
                site,
                int(curves.is_released[site_index].sum()),
                int(np.isin(status[site_index], [SUPPRESSED, TOO_NOISY]).sum()),
                events or None,
                _format_missing_names(labs, "labs", missing_names),
                _format_missing_names(concepts, kind, missing_names),
                "; ".join(sources) or None,
            ]
        )
        incomplete_sites += [site] * (not curves.is_released[site_index].all())
    columns = [
        "Site",
        "Curves",
        "Too noisy" if curves.is_private else "Suppressed",
        "Events missing",
        "Labs missing",
        "Concepts missing",
        "Note concepts from",
    ]
    caption = (
        "Missing: the site has no table or source for the variable. Too noisy: too few people, or none, have both the "
        "variable and the event for the curve to be estimated through the privacy noise. process_peaks.csv lists each."
        if curves.is_private
        else "Missing: too few people at the site, or none, have the event, or a series of the variable that varies. "
        "Suppressed: too few have both, one person has over a quarter of the pairs, or the site has released the "
        "variable before for nearly the same people. process_peaks.csv lists each."
    )
    omission = "too noisy" if curves.is_private else "suppressed"
    blocks: list[Block] = [Heading("Missing curves" if curves.is_private else "Missing and suppressed curves")]
    if incomplete_rows := [row for row in rows if row[0] in incomplete_sites]:
        blocks.append(TableBlock(columns, incomplete_rows, caption))
    if complete_rows := [row for row in rows if row[0] not in incomplete_sites]:
        blocks.append(
            CollapsibleBlock(
                f"Nothing is missing at {format_truncated_list([str(row[0]) for row in complete_rows])}",
                [TableBlock(columns, complete_rows)],
            )
        )
    if skipped_sites:
        blocks.append(Text(f"No curves came from {', '.join(skipped_sites)}. The section on sites says why."))
    if (curves.is_released[1:] != curves.is_released[0]).any():
        blocks.append(
            Caveat("A network curve pools only the sites that released it, so curves may be based on different sites.")
        )
    if len({code for rows in note_sources.values() for code in rows["code"].to_pylist()}) > 1:
        blocks.append(
            Caveat(
                "Some note concepts come from a site's own NOTE_NLP, and some from the text of notes. Set "
                "`require_annotator = true` in the study to use one source only."
            )
        )
    summary = (
        [f"Some curves are missing or {omission} at {format_truncated_list(sorted(incomplete_sites))}."]
        if incomplete_sites
        else []
    )
    return Section("", blocks, summary)
