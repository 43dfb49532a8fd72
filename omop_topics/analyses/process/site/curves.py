"""One variable's curves at a site, with their sampling errors, from sums that merge across partitions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from omop_topics.analyses.process.shared.moments import JACKKNIFE_GROUPS, Float64Array, Moments
from omop_topics.analyses.process.site.lagged_sums import PAIRS, XX, XY, X, Y, compute_lagged_sums
from omop_topics.analyses.process.site.series import EventTable, IndexArray, VariableSeries
from omop_topics.lda.parallel import compile_kernel


@dataclass(frozen=True)
class SiteCurve:
    sums: Moments
    person_count: int
    max_person_fraction: float
    """An upper bound on one person's fraction of the pairs, at any lag."""
    se: Float64Array
    """The standard error of the correlation. Shape (lag,)."""
    mean_se: float
    """The standard error of the variable's mean, over all lags."""
    error_correlation: float
    """The correlation between the errors of the curve and of the mean, over all lags."""


@compile_kernel
def _sum_jackknife_deviations(totals: Float64Array, groups: NDArray[np.floating], sums: Float64Array) -> None:
    """Add to `sums` (5, lag), over delete-a-group replicates: r, m, r², m² and r m.

    r and m are the deviations of a replicate's correlation and mean from those of `totals` (moment, lag).
    """
    statistics = np.zeros((4, totals.shape[1]))
    # Group -1 deletes nothing, and its statistics are the reference.
    for group in range(-1, len(groups)):
        weight, output_row = (0.0, 0) if group < 0 else (1.0, 2)
        for lag in range(totals.shape[1]):
            pairs = totals[PAIRS, lag] - weight * groups[group, PAIRS, lag]
            x, xx = totals[X, lag] - weight * groups[group, X, lag], totals[XX, lag] - weight * groups[group, XX, lag]
            y, xy = totals[Y, lag] - weight * groups[group, Y, lag], totals[XY, lag] - weight * groups[group, XY, lag]
            statistics[output_row, lag] = (pairs * xy - x * y) / np.sqrt((pairs * xx - x * x) * y * (pairs - y))
            statistics[output_row + 1, lag] = x / pairs
        for lag in range(totals.shape[1] * (group >= 0)):
            r, m = statistics[2, lag] - statistics[0, lag], statistics[3, lag] - statistics[1, lag]
            sums[0, lag] += r
            sums[1, lag] += m
            sums[2, lag] += r * r
            sums[3, lag] += m * m
            sums[4, lag] += r * m


def _compute_jackknife_covariances(totals: Float64Array, groups: NDArray[np.floating]) -> Float64Array:
    """Return, by lag, the variance of the correlation, that of the mean, and their covariance."""
    sums = np.zeros((5, totals.shape[1]))
    _sum_jackknife_deviations(totals, groups, sums)
    covariances: Float64Array = (sums[2:] - sums[[0, 1, 0]] * sums[[0, 1, 1]] / len(groups)) * (1 - 1 / len(groups))
    covariances[:2] = np.maximum(covariances[:2], 0)
    return covariances


@dataclass
class CurveSums:
    """One variable's sums with every event."""

    totals: Float64Array
    """Shape (event, moment, lag)."""
    groups: list[NDArray[np.floating]]
    """The same for each of at most JACKKNIFE_GROUPS random groups of people."""
    added_group_count: int
    person_counts: IndexArray
    """Shape (event,)."""
    max_pair_counts: IndexArray
    """Shape (event,). An upper bound on one person's pairs."""

    @classmethod
    def from_series(
        cls,
        variable: VariableSeries,
        events: EventTable,
        max_lag: int,
        seed: int,
        max_group_count: int = JACKKNIFE_GROUPS,
        group_dtype: DTypeLike = np.float64,
    ) -> Self:
        event_day_counts = events.day_counts.take(variable.person_indices, axis=1)
        has_event = event_day_counts > 0
        series_indices = np.random.default_rng(seed).permutation(np.flatnonzero(has_event.any(axis=0)))
        group_count = min(len(series_indices), max_group_count)
        sums = compute_lagged_sums(variable, events, series_indices, group_count, max_lag)
        return cls(
            sums.sum(axis=0),
            list(sums.astype(group_dtype, copy=False)),
            group_count,
            np.count_nonzero(has_event, axis=1),
            ((variable.stops - variable.starts + event_day_counts) * has_event).max(axis=1, initial=0),
        )

    def merge(self, other: CurveSums) -> None:
        """Add the sums of another partition. It is a random sample of people, so its groups are random too."""
        self.totals += other.totals
        self.person_counts += other.person_counts
        self.max_pair_counts = np.maximum(self.max_pair_counts, other.max_pair_counts)
        for group in other.groups:
            if len(self.groups) < JACKKNIFE_GROUPS:
                self.groups.append(group)
            else:
                self.groups[self.added_group_count % JACKKNIFE_GROUPS] += group
            self.added_group_count += 1

    def compute_curve(self, event_index: int) -> SiteCurve | None:
        """Return the curve with delete-a-group jackknife errors, or None if under two groups have the event."""
        groups = [group[event_index] for group in self.groups if group[event_index, Y, 0]]
        if len(groups) < 2:
            return None
        sums = Moments(*self.totals[event_index])
        variances, mean_variances, covariances = _compute_jackknife_covariances(
            self.totals[event_index], np.array(groups)
        )
        return SiteCurve(
            sums,
            int(self.person_counts[event_index]),
            max_person_fraction=self.max_pair_counts[event_index] / sums.pairs.min(),
            se=np.sqrt(variances),
            mean_se=np.sqrt(mean_variances.mean()),
            error_correlation=covariances.sum() / (np.sqrt(variances.sum() * mean_variances.sum()) or 1),
        )
