"""Rendering sections as one self-contained page."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from omop_topics.common.files import write_file
from omop_topics.reporting.blocks import Block, CollapsibleBlock, Figure, PanelSelector, Row, Section, TableBlock
from omop_topics.reporting.cells import encode_rows, format_cell, format_rows
from omop_topics.reporting.text import sanitize_text
lazy from omop_topics.reporting.figures import SvgRenderer, encode_specification, open_svg_renderer
lazy from omop_topics.reporting.vega_bundle import load_vega_bundle

TABLE_PAGE_SIZE = 200


class FigureJob(NamedTuple):
    specification: str
    """Vega-Lite, as JSON."""
    svg: Future[str]


type FigureJobs = dict[str, FigureJob]


def _iter_figures(blocks: Sequence[Block]) -> Iterator[Figure]:
    for block in blocks:
        if isinstance(block, Figure):
            yield block
        elif isinstance(block, Row | CollapsibleBlock):
            yield from _iter_figures(block.blocks)
        elif isinstance(block, PanelSelector):
            for panel in block.panels.values():
                yield from _iter_figures(panel)


def _list_figures(section: Section) -> list[Figure]:
    return list(_iter_figures([*filter(None, [section.summary_figure]), *section.blocks]))


def submit_figures(section: Section, renderer: SvgRenderer, jobs: FigureJobs) -> None:
    """Start rendering each figure of `section`, and add it to `jobs` under its name."""
    for figure in _list_figures(section):
        if figure.name in jobs:
            raise ValueError(f"Two figures are named {figure.name}.")
        specification = encode_specification(figure.chart)
        jobs[figure.name] = FigureJob(specification, renderer.submit(specification))


def _escape_json(json_text: str) -> Markup:
    """Return `json_text` for a <script> element, which only "<" can end or turn into a comment."""
    return Markup(json_text.replace("<", r"\u003c"))


def _format_size_attributes(svg: str) -> Markup:
    """Return the width and height of `svg`. Without them, every lazy image would be near the viewport, and load."""
    match = re.search(r'width="[\d.]+" height="[\d.]+"', svg)
    assert match is not None
    return Markup(match[0])


def _mark_up_code(text: str) -> Markup:
    """Return `text` as HTML, with each span between backticks as <code>."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sanitize_text(text)))))


def _render_table_body(table: TableBlock) -> Markup:
    """Return the first page of rows as HTML. One call of `escape` is much faster than one for each cell."""
    text = "".join(f"\r{'\t'.join(row)}\n" for row in format_rows(table.rows, TABLE_PAGE_SIZE))
    return Markup(str(escape(text)).replace("\r", "<tr><td>").replace("\t", "</td><td>").replace("\n", "</td></tr>"))


def render_page(
    title: str,
    subtitle: str,
    sections: Sequence[Section],
    figures: Mapping[str, FigureJob] = frozendict(),
    gzipped_tables: Mapping[str, bytes] = frozendict(),
) -> str:
    environment = Environment(
        loader=PackageLoader("omop_topics.reporting", "."),
        autoescape=True,
        # A Markup value, which subclasses str, is already rendered.
        finalize=lambda value: sanitize_text(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters["cell"] = format_cell
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["encode_rows"] = encode_rows
    environment.filters["escape_json"] = _escape_json
    environment.filters["table_body"] = _render_table_body
    environment.filters["size_attributes"] = _format_size_attributes
    environment.filters["prose"] = _mark_up_code
    id_counts = Counter({"summary": 1, "search": 1, "search-results": 1, "search-terms": 1})

    def create_id(text: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60] or "part"
        id_counts[stem] += 1
        return stem if id_counts[stem] == 1 else f"{stem}--{id_counts[stem]}"

    term_indices: dict[tuple[str, str], int] = {}

    def index_terms(terms: Sequence[tuple[str, str, float]]) -> str:
        """Return JSON of alternating term indices and weights in units of 0.01%. Each name is in the page once."""
        values = []
        for name, code, weight in terms:
            values += [term_indices.setdefault((name, code), len(term_indices)), round(float(weight) * 10_000)]
        return json.dumps(values, separators=(",", ":"))

    environment.filters["sanitize_rows"] = lambda rows: [list(map(sanitize_text, row)) for row in rows]
    environment.globals |= {
        "index_terms": index_terms,
        "term_indices": term_indices,
        "create_id": create_id,
        "page_size": TABLE_PAGE_SIZE,
    }
    return environment.get_template("page.html").render(
        title=title,
        subtitle=subtitle,
        sections=sections,
        figures=figures,
        runtime=load_vega_bundle() if figures else "",
        gzipped_tables=gzipped_tables,
    )


def write_page(path: Path, title: str, subtitle: str, sections: Sequence[Section]) -> Path:
    """Write a page with its figures embedded, and return `path`."""
    figures: FigureJobs = {}
    if not any(map(_list_figures, sections)):
        return write_file(path, render_page(title, subtitle, sections))
    with open_svg_renderer() as renderer:
        for section in sections:
            submit_figures(section, renderer, figures)
        return write_file(path, render_page(title, subtitle, sections, figures))
