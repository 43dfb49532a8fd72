"""Writing a report: its page, and its figures and tables as files."""

import gzip
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.common.files import replace_files
from omop_topics.reporting.blocks import Section
from omop_topics.reporting.data_model import SPECIFICATION_FILE, describe_columns
from omop_topics.reporting.figures import open_svg_renderer
from omop_topics.reporting.page import FigureJobs, render_page, submit_figures
from omop_topics.reporting.text import sanitize_table
from omop_topics.tabular.spreadsheet import encode_csv

MAX_EMBEDDED_TABLE_BYTES = 40 * 2**20
"""Before compression. It keeps the report of a large network quick to open."""


class _EncodedTable(NamedTuple):
    csv: bytes
    gzipped_csv: bytes
    """Empty if `csv` exceeds MAX_EMBEDDED_TABLE_BYTES."""
    column_descriptions: list[dict[str, str]]


def _normalize_floats(table: pa.Table) -> pa.Table:
    """Return `table` with floats rounded to 10 decimals, and non-finite values as null."""
    for index, field in enumerate(table.schema):
        if pa.types.is_floating(field.type):
            column = table.column(index).cast(pa.float64())
            # Digits beyond 10 decimals are floating-point noise that differs between machines.
            finite = pc.if_else(pc.is_finite(column), pc.round(column, 10), None)
            table = table.set_column(index, field.name, finite)
    return table


def _encode_table(name: str, table: pa.Table) -> _EncodedTable:
    content = encode_csv(sanitize_table(_normalize_floats(table)))
    gzipped = gzip.compress(content, compresslevel=1, mtime=0) if len(content) <= MAX_EMBEDDED_TABLE_BYTES else b""
    return _EncodedTable(content, gzipped, describe_columns(name, table))


def _select_embedded_tables(tables: Mapping[str, _EncodedTable]) -> dict[str, bytes]:
    """Return as gzip the tables that fit in the page, smallest first."""
    gzipped_tables, remaining_bytes = {}, MAX_EMBEDDED_TABLE_BYTES
    for name, table in sorted(tables.items(), key=lambda item: len(item[1].csv)):
        if (remaining_bytes := remaining_bytes - len(table.csv)) >= 0:
            gzipped_tables[name] = table.gzipped_csv
    return gzipped_tables


def write_report(directory: Path, title: str, subtitle: str, sections: Iterable[Section]) -> Path:
    """Write figures/, tables/, the sections' files and report.html, whose presence marks completion. Return its path.

    A section's figures and tables are encoded in the background, while `sections` computes the next one.
    """
    section_list, file_jobs = [], []
    table_jobs: dict[str, Future[_EncodedTable]] = {}
    figures: FigureJobs = {}
    with open_svg_renderer() as renderer, ThreadPoolExecutor(2) as executor:
        for section in sections:
            section_list.append(section)
            submit_figures(section, renderer, figures)
            table_jobs |= {name: executor.submit(_encode_table, name, rows) for name, rows in section.tables.items()}
            file_jobs.append(executor.submit(section.encode_files))
        tables = {name: job.result() for name, job in table_jobs.items()}
        page = render_page(title, subtitle, section_list, figures, _select_embedded_tables(tables))
        # A figure that the page does not show at first may still be rendering.
        files = {f"figures/{name}.svg": figure.svg.result().encode() for name, figure in figures.items()}
    files |= {f"figures/{name}.vl.json": figure.specification.encode() for name, figure in figures.items()}
    descriptions = [row for name in sorted(tables) for row in tables[name].column_descriptions]
    files[f"tables/{SPECIFICATION_FILE}"] = encode_csv(pa.Table.from_pylist(descriptions))
    files |= {f"tables/{name}.csv": table.csv for name, table in tables.items()}
    files |= {name: content for job in file_jobs for name, content in job.result().items()}
    replace_files(directory, {**files, "report.html": page.encode()}, ".report-files")
    return directory / "report.html"
