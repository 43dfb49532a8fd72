"""`site review`: validate a result file on its own, and show all of it on a page for approval."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from omop_topics.commands.site import review_sections
from omop_topics.common.error_redaction import redact_exceptions
from omop_topics.common.errors import UserError
from omop_topics.common.files import PathLike
from omop_topics.exchange import common_tables, tables
from omop_topics.exchange.archive import Archive, read_archive
from omop_topics.exchange.bins import compute_midpoints, format_bin
from omop_topics.exchange.manifest import PrivacyGuarantee
from omop_topics.exchange.suppression_summary import count_suppressed_values
from omop_topics.registry.specs import SPECS
from omop_topics.reporting.page import write_page
from omop_topics.study.study_file import get_result_tables


@dataclass(frozen=True)
class Review:
    page: Path
    facts: list[tuple[str, str]]
    contents: list[tuple[str, str, int, int, int]]
    """Each table's name, type, and counts of rows, released values and suppressed values."""


def _format_people_per_cell(result: Archive, person_count: float) -> str:
    table_types = tables.TermCounts | tables.TopicTerms
    cell_count = sum(len(rows) for table, rows in result.tables.values() if isinstance(table, table_types))
    min_people_per_cell = result.manifest.rule.min_people_per_cell
    requirement_text = (
        f"this site requires {min_people_per_cell}"
        if min_people_per_cell
        else "min_people_per_cell in site.toml can raise it"
    )
    return f"{person_count / cell_count:,.1f} ({requirement_text})" if cell_count else "no term or cell is released"


def _count_curves(result: Archive) -> int:
    result_tables = result.tables.values()
    return sum(
        len(rows.group_by(list(table.keys)).aggregate([]))
        for table, rows in result_tables
        if isinstance(table, tables.Curves)
    )


def _identify_file(path: Path, result: Archive) -> list[tuple[str, str]]:
    manifest = result.manifest
    return [
        ("File", path.name),
        ("Site and round", f"{manifest.site}, round {manifest.round}"),
        ("Study", f"{manifest.study} ({manifest.fingerprint[:12]})"),
        ("SHA-256 of the file", hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "unpacked"),
        ("SHA-256 of its manifest, which covers every table", result.digest),
    ]


def _describe_release(result: Archive) -> list[tuple[str, str]]:
    manifest = result.manifest
    facts = [
        ("Made by", f"omop-topics {manifest.software_version}"),
        ("Minimum cell count", str(manifest.rule.min_cell_count)),
    ]
    if noisy_size := result.get_rows(common_tables.NOISY_COHORT_SIZE):
        facts.append(("People in the cohort", f"about {noisy_size['people'][0].as_py():,}"))
    if size := result.get_rows(common_tables.COHORT_SIZE):
        facts += [
            ("People in the cohort", format_bin(size["people_low"][0].as_py(), size["people_high"][0].as_py())),
            ("Minimum people for a term or cell", str(manifest.cell_threshold)),
            ("People for each released term or cell", _format_people_per_cell(result, compute_midpoints(size)[0])),
        ]
    if curve_count := _count_curves(result):
        facts.append(("Correlation curves", f"{curve_count:,} (privacy-brief.md gives their risk, by cohort size)"))
    return facts


def _describe_privacy(guarantee: PrivacyGuarantee | None) -> tuple[str, str]:
    if guarantee is None:
        return "Privacy", "thresholds, with no formal guarantee"
    return "Privacy", (
        f"differential, mu = {guarantee.mu:g} (epsilon = {guarantee.epsilon:g}, delta = {guarantee.delta:g}); "
        f"mu = {guarantee.total_mu:g} over all studies"
    )


def site_review(result: PathLike, out: PathLike | None = None) -> Review:
    """Check every checksum and rule in a result file, and write <its name>.review.html beside it, or in `out`."""
    path = Path(result)
    with redact_exceptions():
        archive = read_archive(path)
        if archive.manifest.kind != "result":
            raise UserError(f"{path.name} is a request. Give the result file that `site run` wrote.")
        identity, facts = _identify_file(path, archive), _describe_release(archive)
        contents = [
            (name, type(table).__name__, len(rows), *count_suppressed_values(table, rows))
            for name, (table, rows) in archive.tables.items()
        ]
        sections = [
            review_sections.build_overview_section(archive, facts),
            review_sections.build_approval_section(identity),
            review_sections.build_contents_section(archive),
            review_sections.build_tables_section(archive, {table.name: table for table in get_result_tables(SPECS)}),
        ]
        page = Path(out or path.parent) / f"{path.name.removesuffix('.zip')}.review.html"
        write_page(page, f"Release review: {path.name}", archive.manifest.study, sections)
    return Review(page, [*identity, _describe_privacy(archive.manifest.privacy), *facts], contents)
