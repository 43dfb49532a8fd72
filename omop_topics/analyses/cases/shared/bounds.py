"""Bounds, point estimates and confidence intervals of proportions, from binned and suppressed counts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from omop_topics.exchange.tables import CONFUSION_CELLS, RELEASED, SUPPRESSED

METRICS = {"sensitivity": ("tp", "fn"), "specificity": ("tn", "fp"), "ppv": ("tp", "fp"), "npv": ("tn", "fn")}
"""Each metric is the first cell divided by the sum of both."""
_Z_95 = NormalDist().inv_cdf(0.975)
METRIC_NAMES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}


@dataclass(frozen=True)
class CountBounds:
    """Inclusive bounds on a count."""

    low: int
    high: int
    is_suppressed: bool = False
    """Whether the count includes a suppressed cell."""

    def __add__(self, other: CountBounds) -> CountBounds:
        return CountBounds(self.low + other.low, self.high + other.high, self.is_suppressed or other.is_suppressed)

    @property
    def midpoint(self) -> float:
        return (self.low + self.high) / 2

    def create_proportion(self, failures: CountBounds) -> Proportion:
        return Proportion(self, failures)

    def to_columns(self, name: str) -> dict[str, float]:
        return {f"{name}_low": self.low, f"{name}_high": self.high}

    def format_bounds(self) -> str:
        return f"{self.low:,}\N{EN DASH}{self.high:,}"


type Matrix = Mapping[str, CountBounds]


def read_matrix(row: Mapping[str, Any], min_cell_count: int) -> Matrix:
    """Return the bounds of the four cells of a released `row`. A suppressed cell is below `min_cell_count`."""
    suppressed_cell = CountBounds(0, min_cell_count - 1, is_suppressed=True)
    return {
        cell: suppressed_cell if row[f"{cell}_low"] is None else CountBounds(row[f"{cell}_low"], row[f"{cell}_high"])
        for cell in CONFUSION_CELLS
    }


def add_matrices(matrices: Iterable[Matrix]) -> Matrix:
    first, *others = matrices
    return {cell: sum((matrix[cell] for matrix in others), first[cell]) for cell in CONFUSION_CELLS}


def compute_wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the Wilson 95% confidence interval, or (0, 1) if `trials` is 0."""
    if trials == 0:
        return 0.0, 1.0
    # scipy.stats takes 0.4 s to import, and binomtest a millisecond for each of a report's thousands of intervals.
    center, denominator = successes + _Z_95**2 / 2, trials + _Z_95**2
    margin = _Z_95 * math.sqrt(successes * (trials - successes) / trials + _Z_95**2 / 4)
    return (center - margin) / denominator if successes else 0.0, (
        center + margin
    ) / denominator if successes < trials else 1.0


@dataclass(frozen=True)
class Proportion:
    """The proportion successes / (successes + failures)."""

    successes: CountBounds
    failures: CountBounds

    @property
    def value(self) -> float | None:
        """The estimate at the bin midpoints, or None if either count includes a suppressed cell."""
        if self.successes.is_suppressed or self.failures.is_suppressed:
            return None
        return self.successes.midpoint / (self.successes.midpoint + self.failures.midpoint)

    @property
    def low(self) -> float:
        return self.successes.low / (self.successes.low + self.failures.high)

    @property
    def high(self) -> float:
        return self.successes.high / (self.successes.high + self.failures.low)

    @property
    def interval(self) -> tuple[float, float]:
        """The union of the 95% confidence intervals of all counts within the bounds."""
        return (
            compute_wilson_interval(self.successes.low, self.successes.low + self.failures.high)[0],
            compute_wilson_interval(self.successes.high, self.successes.high + self.failures.low)[1],
        )

    def to_columns(self, name: str) -> dict[str, float | None]:
        ci_low, ci_high = self.interval
        edges = {"low": self.low, "high": self.high, "ci_low": ci_low, "ci_high": ci_high}
        return {name: self.value, **{f"{name}_{edge}": value for edge, value in edges.items()}}

    def format_percent(self, placeholder: str = "suppressed") -> str:
        """Return the value or, without one, the bounds rounded outwards. Return `placeholder` for 0 to 100%."""
        if self.value is not None:
            return f"{self.value:.0%}"
        if self.low == 0 and self.high == 1:
            return placeholder
        return f"{math.floor(100 * self.low)}\N{EN DASH}{math.ceil(100 * self.high)}%"

    def format_with_interval(self) -> str:
        """Return the value, or its bounds, followed by the 95% interval that the charts draw."""
        low, high = self.interval
        if self.value is None and (self.low, self.high) == (0, 1):
            return self.format_percent()
        return f"{self.format_percent()} ({math.floor(100 * low)}\N{EN DASH}{math.ceil(100 * high)})"


def compute_metrics(matrix: Matrix) -> dict[str, Proportion]:
    return {
        name: matrix[success_cell].create_proportion(matrix[failure_cell])
        for name, (success_cell, failure_cell) in METRICS.items()
    }


def compute_agreement(matrix: Matrix) -> dict[str, Proportion]:
    """Return the prevalences and agreement proportions of a matrix of notes against codes."""
    both, notes_only, codes_only, neither = (matrix[cell] for cell in CONFUSION_CELLS)
    return {
        "prevalence_by_notes": (both + notes_only).create_proportion(codes_only + neither),
        "prevalence_by_codes": (both + codes_only).create_proportion(notes_only + neither),
        "agreement": (both + neither).create_proportion(notes_only + codes_only),
        "coded_among_noted": both.create_proportion(notes_only),
        "noted_among_coded": both.create_proportion(codes_only),
    }


def compute_uncoded_prevalence(matrix: Matrix) -> Proportion:
    """Return the prevalence by notes at a site without codes, where the cells tp and fn are empty."""
    return matrix["fp"].create_proportion(matrix["tn"])


def compute_kappa(matrix: Matrix) -> float | None:
    """Return Cohen's kappa at the bin midpoints, or None if a proportion of agreement has no value."""
    if any(proportion.value is None for proportion in compute_agreement(matrix).values()):
        return None
    tp, fp, fn, tn = (matrix[cell].midpoint for cell in CONFUSION_CELLS)
    return 2 * (tp * tn - fp * fn) / ((tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))


def build_proportion_columns(proportions: Mapping[str, Proportion], matrix: Matrix) -> dict[str, Any]:
    """Return one output row: each proportion with its bounds, the cells of `matrix`, and the suppression status."""
    columns: dict[str, Any] = {}
    for name, proportion in proportions.items():
        columns |= proportion.to_columns(name)
    for cell, count in matrix.items():
        columns |= count.to_columns(cell)
    is_incomplete = any(proportion.value is None for proportion in proportions.values())
    return {**columns, "status": SUPPRESSED if is_incomplete else RELEASED}
