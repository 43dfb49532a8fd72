"""The closed set of table types that a site may release.

An analysis declares its tables as constants. At the site, `TABLE.create_values(...)` wraps exact values for the gate,
which concatenates those of one table. Each key and value is a scalar or has one element per row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa
from numpy.typing import ArrayLike

type ColumnType = type[str] | type[int] | type[float]
ARROW_TYPES = frozendict({str: pa.string(), int: pa.int64(), float: pa.float64()})
RELEASED, SUPPRESSED = "released", "hidden"
TERM_TOTAL = -1
"""The `topic` of the row that holds a term's count over all topics."""
CONFUSION_CELLS = ("tp", "fp", "fn", "tn")


def _declare_bin_columns(*names: str) -> dict[str, ColumnType]:
    return {f"{name}_{edge}": int for name in names for edge in ("low", "high")}


@dataclass(frozen=True, eq=False)
class Table:
    """A table in a result or request file."""

    name: str
    """Unique in the project, so it starts with the analysis's name."""
    description: str
    """One plain sentence for the privacy officer."""
    keys: Mapping[str, ColumnType] = field(default_factory=dict)
    """Columns that identify a row. Their values come from the study or the request, never from
    patient data: a data-dependent key is a term, and requires TermCounts."""

    fixed_keys: ClassVar[Mapping[str, ColumnType]] = {}

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        """The columns after the keys."""
        return {}

    @property
    def key_names(self) -> list[str]:
        return [*self.keys, *self.fixed_keys]

    @cached_property
    def schema(self) -> pa.Schema:
        columns = {**self.keys, **self.fixed_keys, **self.value_columns}
        return pa.schema([(name, ARROW_TYPES[column_type]) for name, column_type in columns.items()])

    def _wrap_values(self, keys: Mapping[str, Any], **exact: Any) -> ExactValues:
        if set(keys) != set(self.keys):
            raise TypeError(f"{self.name} has the keys {sorted(self.keys)}, not {sorted(keys)}")
        return ExactValues(self, keys, exact)


@dataclass(frozen=True, eq=False, repr=False)
class ExactValues:
    """Exact values of one table, before disclosure control."""

    table: Table
    keys: Mapping[str, Any]
    exact: Mapping[str, Any]
    curves: Sequence[ExactValues] | None = None
    is_ranked: bool = False
    evidence: Sequence[StatisticEvidence] = ()
    column_evidence: Mapping[str, StatisticEvidence] = frozendict()

    def add_evidence(self, *evidence: StatisticEvidence, **column_evidence: StatisticEvidence) -> ExactValues:
        """Return these statistics with evidence. If it is insufficient, the gate suppresses its row or column."""
        if not isinstance(self.table, Statistics):
            raise TypeError(f"Only Statistics tables take evidence, and {self.table.name} is not one.")
        return replace(
            self, evidence=(*self.evidence, *evidence), column_evidence={**self.column_evidence, **column_evidence}
        )

    def attach_to_curves(self, *curves: ExactValues) -> ExactValues:
        """Return these values as a description of `curves`. The gate omits them if it suppresses all of those."""
        return replace(self, curves=curves)

    def mark_ranked(self) -> ExactValues:
        """Return these values as rows ranked by `people`. The gate omits small rows, whose presence is informative."""
        return replace(self, is_ranked=True)


@dataclass(frozen=True, eq=False, repr=False)
class Variation:
    """Evidence for a summary of people's values.

    If nearly everyone has one value, a mean and its error disclose how many people do not, and by how much.
    """

    non_modal_counts: ArrayLike
    """For each row, the number of people whose value is not the most common one."""


@dataclass(frozen=True, eq=False, repr=False)
class ClassSizes:
    """Evidence for a classifier's AUC, which is close to its accuracy and so counts the errors in a small class."""

    person_counts: ArrayLike
    """By class."""


type StatisticEvidence = Variation | ClassSizes


class PeopleCounts(Table):
    """Counts of distinct people. Every row is released, with its count binned or suppressed."""

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        return {**_declare_bin_columns("people"), "status": str}

    def create_values(self, *, people: ArrayLike, denominator: ArrayLike | None, **keys: ArrayLike) -> ExactValues:
        """`denominator` is the size of the group that contains `people`, or None for a whole population."""
        return self._wrap_values(keys, people=people, among=denominator)


class TermCounts(Table):
    """Counts of distinct people by a data-dependent key. The row of a rare term is omitted."""

    fixed_keys: ClassVar[Mapping[str, ColumnType]] = {"term": str}

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        return {"name": str, **_declare_bin_columns("people"), "status": str}

    def create_values(
        self, *, term: ArrayLike, name: ArrayLike, people: ArrayLike, denominator: ArrayLike, **keys: ArrayLike
    ) -> ExactValues:
        return self._wrap_values(keys, term=term, name=name, people=people, among=denominator)

    def create_name_values(
        self, *, term: ArrayLike, name: ArrayLike, people: ArrayLike, **keys: ArrayLike
    ) -> ExactValues:
        """Return terms to be released by name only. The gate omits the rare ones, and suppresses every count."""
        return self._wrap_values(keys, term=term, name=name, people=people)


class TopicTerms(Table):
    """One topic-term count matrix for each key. A suppressed cell has no row. See `matrices.py`."""

    fixed_keys: ClassVar[Mapping[str, ColumnType]] = {"topic": int, "term": str}

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        return _declare_bin_columns("count")

    def create_values(self, *, bags: Any, topics: ArrayLike, terms: Sequence[str], **keys: str | int) -> ExactValues:
        """Return the inputs from which the gate computes each cell's count and contributors.

        `topics`, of shape (topics, terms), was fitted to the sparse counts `bags`, of shape (people, terms).
        """
        return self._wrap_values(keys, bags=bags, topics=topics, terms=terms)


class ConfusionMatrices(Table):
    """The four cells of a classification against labels, each a count of distinct people."""

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        return _declare_bin_columns(*CONFUSION_CELLS)

    def create_values(
        self, *, tp: ArrayLike, fp: ArrayLike, fn: ArrayLike, tn: ArrayLike, **keys: ArrayLike
    ) -> ExactValues:
        return self._wrap_values(keys, tp=tp, fp=fp, fn=fn, tn=tn)


class Curves(Table):
    """Lagged correlation curves, with one row per lag. A suppressed curve has no rows."""

    fixed_keys: ClassVar[Mapping[str, ColumnType]] = {"lag": int}

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        per_lag: dict[str, ColumnType] = {"r": float, "se": float, "mean": float, "sd": float, "pairs": int}
        return {**per_lag, **_declare_bin_columns("people", "event_days")}

    def create_values(
        self,
        *,
        people: int,
        event_days: int,
        max_person_fraction: float,
        lag: ArrayLike,
        r: ArrayLike,
        se: ArrayLike,
        mean: ArrayLike,
        sd: ArrayLike,
        pairs: ArrayLike,
        **keys: str | int,
    ) -> ExactValues:
        """Return one curve. `max_person_fraction` is the largest fraction of any lag's pairs from one person."""
        curve = {"people": people, "event_days": event_days, "max_person_fraction": max_person_fraction}
        return self._wrap_values(keys, **curve, lag=lag, r=r, se=se, mean=mean, sd=sd, pairs=pairs)


@dataclass(frozen=True, eq=False)
class Statistics(Table):
    """Means, medians, quartiles, standard errors and coefficients. Never a fraction of people or an extreme value."""

    decimals: Mapping[str, int] = field(default_factory=dict)
    """The number of decimals of each statistic's column, at most 4."""

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        return {**dict.fromkeys(self.decimals, float), "status": str}

    @property
    def has_quantiles(self) -> bool:
        return "median" in self.decimals

    def create_values(self, *, people: ArrayLike, **columns: ArrayLike) -> ExactValues:
        """`people` is the number who contribute to each row, and is not released. A statistic may be NaN."""
        statistics = {name: columns.pop(name) for name in self.decimals}
        return self._wrap_values(columns, people=people, statistics=statistics)


@dataclass(frozen=True, eq=False)
class Notices(Table):
    """Facts about a site's run, as codes from a fixed list. No free text is released."""

    messages: Mapping[str, str] = field(default_factory=dict)
    """The report's text for each code."""

    fixed_keys: ClassVar[Mapping[str, ColumnType]] = {"code": str}

    def create_values(self, code: str, **keys: str | int) -> ExactValues:
        return self._wrap_values(keys, code=code)
