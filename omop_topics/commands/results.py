"""`load_results`: a finished study's tables, models and charts, for a notebook."""

import csv
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy import altair as alt
lazy import pandas as pd

from omop_topics.common.errors import UserError, format_valid_choices
from omop_topics.common.files import PathLike
from omop_topics.exchange.model_file import load_model
from omop_topics.reporting.data_model import ARROW_TYPES, SPECIFICATION_FILE
from omop_topics.tabular.spreadsheet import decode_csv


class LazyFiles[T](Mapping[str, T]):
    """The files of a directory by name. Each is read on first use."""

    def __init__(self, directory: Path, suffix: str, read_file: Callable[[Path], T]) -> None:
        paths = (path for path in sorted(directory.glob(f"*{suffix}")) if path.name != SPECIFICATION_FILE)
        self._paths = {path.name.removesuffix(suffix): path for path in paths}
        self._read_file = read_file
        self._values: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        if name not in self._paths:
            raise KeyError(f"There is no {name!r}. {format_valid_choices(str(name), self._paths)}")
        if name not in self._values:
            self._values[name] = self._read_file(self._paths[name])
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<{', '.join(self) or 'none'}>"


@dataclass(frozen=True)
class Chart:
    """One of the report's charts. A notebook shows it as SVG."""

    path: Path

    def to_altair(self) -> Any:
        """Return the chart with its data, to restyle or save."""
        specification_path = self.path.with_suffix(".vl.json")
        if not specification_path.exists():
            raise UserError(f"{specification_path} is missing. Run `coordinator run` again to write it.")
        return alt.Chart.from_dict(json.loads(specification_path.read_bytes()))

    def _repr_svg_(self) -> str:
        return self.path.read_text(encoding="utf-8")


@dataclass(frozen=True)
class StudyResults:
    directory: Path
    tables: Mapping[str, Any]
    """pandas DataFrames, by the names of the files in tables/."""
    charts: Mapping[str, Chart]
    models: Mapping[str, Any]
    """What `load_model` returns, by the names of the files in models/."""

    @property
    def report(self) -> Path:
        return self.directory / "report.html"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>.{field}</th><td style="text-align:left">{escape(", ".join(names))}</td></tr>'
            for field, names in vars(self).items()
            if isinstance(names, LazyFiles)
        )
        return f"<p><b>Study results</b> in <code>{escape(str(self.directory))}</code></p><table>{rows}</table>"


def _read_schemas(directory: Path) -> dict[str, dict[str, pa.DataType]]:
    """Return the column types by table. A report of format 1 has no specification, so its types are inferred."""
    schemas: dict[str, dict[str, pa.DataType]] = {}
    if (directory / SPECIFICATION_FILE).exists():
        with (directory / SPECIFICATION_FILE).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                schemas.setdefault(row["table_name"], {})[row["column_name"]] = ARROW_TYPES[row["data_type"]]
    return schemas


def load_results(directory: PathLike) -> StudyResults:
    """Return what `coordinator run`, `rehearse` or `demo` wrote. `directory` may also be the path of its report."""
    root = Path(directory).parent if Path(directory).is_file() else Path(directory)
    if not (root / "report.html").is_file():
        raise UserError(f"{root} has no report.html. Give the --out directory of a study's last `coordinator run`.")
    schemas = _read_schemas(root / "tables")

    def read_table(path: Path) -> pd.DataFrame:
        schema = pa.schema(schemas.get(path.stem, {"site": pa.string(), "term": pa.string()}))
        try:
            return decode_csv(path.read_bytes(), schema).to_pandas()
        except pa.ArrowInvalid:
            raise UserError(f"{path} was changed or damaged. Run `coordinator run` again to write it.") from None

    return StudyResults(
        root,
        LazyFiles(root / "tables", ".csv", read_table),
        LazyFiles(root / "figures", ".svg", Chart),
        LazyFiles(root / "models", ".zip", load_model),
    )
