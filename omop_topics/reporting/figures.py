"""Completing charts as Vega-Lite specifications, and rendering them to SVG, offline."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import resources
from typing import Any, cast

import pyarrow as pa
from py_mini_racer import JSPromise, MiniRacer, init_mini_racer

from omop_topics.reporting.text import sanitize_specification
from omop_topics.reporting.theme import CONFIG, Chart
from omop_topics.reporting.vega_bundle import load_vega_bundle

_SCHEMA_URL = "https://vega.github.io/schema/vega-lite/v6.json"


def _convert_to_records(table: pa.Table) -> list[dict[str, Any]]:
    """Return the rows of `table`, with floats rounded to five significant digits and non-finite values as None."""
    columns = [
        [float(f"{value:.5g}") if value is not None and math.isfinite(value) else None for value in column.to_pylist()]
        if pa.types.is_floating(column.type)
        else column.to_pylist()
        for column in table.columns
    ]
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def build_specification(chart: Chart) -> dict[str, Any]:
    """Return `chart` as Vega-Lite, with the theme, and with each Arrow table as one named dataset."""
    tables: dict[int, tuple[str, pa.Table]] = {}

    def replace_tables(node: Any) -> Any:
        if isinstance(node, pa.Table):
            return {"name": tables.setdefault(id(node), (f"table{len(tables)}", node))[0]}
        if isinstance(node, dict):
            return {key: replace_tables(child) for key, child in node.items()}
        return [replace_tables(child) for child in node] if isinstance(node, list | tuple) else node

    specification = replace_tables(chart)
    datasets = {name: _convert_to_records(table) for name, table in tables.values()}
    return sanitize_specification({"$schema": _SCHEMA_URL, **specification, "config": CONFIG, "datasets": datasets})


def encode_specification(chart: Chart) -> str:
    return json.dumps(build_specification(chart), separators=(",", ":"), ensure_ascii=False)


class SvgRenderer:
    """Vega in a V8 isolate. It renders in a background thread, without the GIL."""

    def __init__(self, engine: MiniRacer, executor: ThreadPoolExecutor) -> None:
        self._engine, self._executor = engine, executor
        script = resources.files("omop_topics.reporting").joinpath("scripts/static_svg.js").read_text(encoding="utf-8")
        self._startup = executor.submit(engine.eval, f"{script}\n{load_vega_bundle()}\nnull")

    def _render_svg(self, specification_json: str) -> str:
        self._startup.result()
        return str(cast(JSPromise, self._engine.eval(f"renderSvg({json.dumps(specification_json)})")).get())

    def submit(self, specification_json: str) -> Future[str]:
        return self._executor.submit(self._render_svg, specification_json)


@contextmanager
def open_svg_renderer() -> Iterator[SvgRenderer]:
    # V8's top-tier compiler takes longer than the time that it saves on a report.
    init_mini_racer(flags=["--single-threaded", "--no-turbofan"], ignore_duplicate_init=True)
    # MiniRacer adopts its thread's running event loop, such as a notebook's, which the caller blocks.
    with ThreadPoolExecutor(1) as executor, executor.submit(MiniRacer).result() as engine:
        try:
            yield SvgRenderer(engine, executor)
        finally:
            executor.shutdown(cancel_futures=True)
