"""The sites' released curves, and the network's, which approximate one run over all their people."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.special import stdtrit

from omop_topics.analyses.process.shared.moments import JACKKNIFE_GROUPS, Float64Array, Moments
from omop_topics.analyses.process.shared.tables import CURVES, MEAN_ERRORS
from omop_topics.common.errors import UserError
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.bins import get_float_column
from omop_topics.exchange.policy import CURVE_DECIMALS, MIN_PEOPLE_FOR_CURVES, MIN_PEOPLE_FOR_STATISTICS

CONFIDENCE = 0.95
IMPUTED_ERROR_CORRELATION = 0.9
"""Simulated sites of 20 people have 0.86 to 0.98."""


@dataclass(frozen=True)
class CurveSet:
    """Arrays of shape (site, variable, event, lag), with NaN where there is no curve. The network is site 0."""

    sites: Sequence[str]
    variables: Sequence[str]
    events: Sequence[str]
    lags: NDArray[np.int64]
    r: Float64Array
    se: Float64Array
    degrees_of_freedom: Float64Array
    """Of each curve's standard errors. This, `people_low` and `people_high` have no lag axis."""
    people_low: Float64Array
    people_high: Float64Array
    noise_sd: Float64Array | None = None
    """The privacy noise that `se` includes. This and `unshrunken_r` are None under thresholds."""
    unshrunken_r: Float64Array | None = None

    @property
    def is_private(self) -> bool:
        return self.noise_sd is not None

    @property
    def unbiased_r(self) -> Float64Array:
        """The estimate that `se` describes, which intervals and tests use."""
        return self.r if self.unshrunken_r is None else self.unshrunken_r

    @cached_property
    def is_clustered(self) -> NDArray[np.bool_]:
        """Shape (variable, event). Curves that are shrunk to 0 would all cluster together, so they are omitted."""
        is_clustered: NDArray[np.bool_] = (self.is_significant if self.is_private else self.is_released)[0]
        return is_clustered

    @cached_property
    def is_released(self) -> NDArray[np.bool_]:
        return np.isfinite(self.r[..., 0])

    def compute_margin(self, confidence: float = CONFIDENCE) -> Float64Array:
        """Return the half-width of the pointwise confidence interval at each lag."""
        # The quantile function is slow, and most curves have the same degrees of freedom.
        distinct_values, indices = np.unique(self.degrees_of_freedom, return_inverse=True)
        margin: Float64Array = stdtrit(distinct_values, (1 + confidence) / 2)[indices][..., None] * self.se
        return margin

    def compute_interval(self) -> tuple[Float64Array, Float64Array]:
        """Return the lower and upper pointwise confidence limits, extended where necessary to contain `r`."""
        margin = self.compute_margin()
        return np.minimum(self.unbiased_r - margin, self.r), np.maximum(self.unbiased_r + margin, self.r)

    @cached_property
    def peak_index(self) -> NDArray[np.intp]:
        """The index into `lags` of each curve's largest absolute value. Ties go to the lag nearest 0."""
        lag_order = np.argsort(np.abs(self.lags), kind="stable")
        peak_index: NDArray[np.intp] = lag_order[np.argmax(np.abs(self.r[..., lag_order]).round(9), axis=-1)]
        return peak_index

    @cached_property
    def peak_correlation(self) -> Float64Array:
        return np.take_along_axis(self.r, self.peak_index[..., None], axis=-1)[..., 0]

    @cached_property
    def is_significant(self) -> NDArray[np.bool_]:
        """Whether each curve's peak differs from 0, with a Bonferroni correction over the lags."""
        margin = self.compute_margin(1 - (1 - CONFIDENCE) / len(self.lags))
        return np.take_along_axis(np.abs(self.unbiased_r) > margin, self.peak_index[..., None], axis=-1)[..., 0]


class _SiteErrors(NamedTuple):
    """The arrays of one site that the variance of the pooled curve depends on."""

    scale: Float64Array
    pairs: Float64Array
    event_rate: Float64Array
    se: Float64Array
    mean_se: Float64Array
    error_correlation: Float64Array


def _get_rounding_variance(statistic: str) -> float:
    return 10.0 ** (-2 * CURVE_DECIMALS[statistic]) / 12


def build_mismatch_error(site: str) -> UserError:
    return UserError(
        f"The process curves from {site} do not match this study's variables, events and lags. "
        "Ask that site to run again, and to send its result file unchanged."
    )


def _read_site_statistics(
    site: str, rows: pa.Table, error_rows: pa.Table, axes: Mapping[str, pa.Array]
) -> dict[str, Float64Array]:
    """Return each released statistic as a (variable, event, lag) array. Raise UserError for an incomplete curve."""

    def build_dense_arrays(table: pa.Table, keys: Sequence[str], names: Sequence[str]) -> dict[str, Float64Array]:
        key_indices = [pc.index_in(table[key], axes[key]) for key in keys]
        if any(indices.null_count for indices in key_indices):
            raise build_mismatch_error(site)
        shape = [len(axes[key]) if key in keys else 1 for key in axes]
        flat_indices = np.ravel_multi_index([indices.to_numpy() for indices in key_indices], shape[: len(keys)])
        arrays = {name: np.full(shape, np.nan) for name in names}
        for name, array in arrays.items():
            array.ravel()[flat_indices] = get_float_column(table, name)
        return arrays

    statistics = build_dense_arrays(rows, CURVES.key_names, list(CURVES.value_columns))
    statistics |= build_dense_arrays(error_rows, MEAN_ERRORS.key_names, list(MEAN_ERRORS.decimals))
    statistics |= _impute_mean_errors(statistics)
    is_valid = (statistics["pairs"] > statistics["event_days_high"]) & (statistics["sd"] > 0)
    for values in statistics.values():
        is_valid &= np.isfinite(values)
    if is_valid.all(axis=-1).sum() * len(axes["lag"]) != len(rows):
        raise build_mismatch_error(site)
    return statistics


def _impute_mean_errors(statistics: Mapping[str, Float64Array]) -> dict[str, Float64Array]:
    """Estimate MEAN_ERRORS where it is suppressed: a curve needs 20 people, and a statistic 21.

    Standardized values sum to 0, so the mean and the covariance both vary with the values on the 3 days around each
    event. The mean's error is therefore proportional to the curve's, and at most sd / sqrt(people).
    """
    is_suppressed = np.isnan(statistics["mean_se"]) & (statistics["people_low"] < MIN_PEOPLE_FOR_STATISTICS)
    if not is_suppressed.any():
        return {}
    with np.errstate(divide="ignore", invalid="ignore"):  # The caller rejects invalid curves.
        sums = _reconstruct_moments(statistics)
        estimate = 3 * statistics["se"] * sums.scale / (sums.pairs * np.abs(1 - 3 * sums.event_rate))
    mean_se = np.fmin(estimate, statistics["sd"] / np.sqrt(MIN_PEOPLE_FOR_CURVES))
    return {
        "mean_se": np.where(is_suppressed, mean_se, statistics["mean_se"]),
        "error_correlation": np.where(is_suppressed, IMPUTED_ERROR_CORRELATION, statistics["error_correlation"]),
    }


def _reconstruct_moments(statistics: Mapping[str, Float64Array]) -> Moments:
    # Each contributing person has an event day, which can raise the lower edge of the bin.
    event_days = (np.maximum(statistics["event_days_low"], MIN_PEOPLE_FOR_CURVES) + statistics["event_days_high"]) / 2
    return Moments.from_statistics(
        statistics["r"], statistics["mean"], statistics["sd"], statistics["pairs"], event_days
    )


def pool_curves(
    curves: Mapping[str, pa.Table],
    mean_errors: Mapping[str, pa.Table],
    variables: Sequence[str],
    events: Sequence[str],
    max_lag: int,
) -> CurveSet:
    """Return the sites' curves and the network's, from each site's CURVES and MEAN_ERRORS."""
    lags = np.arange(-max_lag, max_lag + 1)
    axes = {"variable": pa.array(variables), "event": pa.array(events), "lag": pa.array(lags)}
    shape = 1 + len(curves), len(variables), len(events)
    r, se = np.full((2, *shape, len(lags)), np.nan)
    people_low, people_high, degrees_of_freedom = np.full((3, *shape), np.nan)

    totals, site_errors = np.zeros((5, *r.shape[1:])), []
    for site_index, site in enumerate(curves, 1):
        statistics = _read_site_statistics(site, curves[site], mean_errors[site], axes)
        sums = _reconstruct_moments(statistics)
        for total, values in zip(totals, sums, strict=True):
            np.add(total, values, out=total, where=~np.isnan(values))
        errors = (statistics[name] for name in ("se", "mean_se", "error_correlation"))
        site_errors.append(_SiteErrors(sums.scale, sums.pairs, sums.event_rate, *errors))
        r[site_index], se[site_index] = statistics["r"], np.sqrt(statistics["se"] ** 2 + _get_rounding_variance("r"))
        people_low[site_index], people_high[site_index] = (
            statistics["people_low"][..., 0],
            statistics["people_high"][..., 0],
        )
        degrees_of_freedom[site_index] = np.clip(people_low[site_index], MIN_PEOPLE_FOR_CURVES, JACKKNIFE_GROUPS) - 1

    pooled = Moments(*totals)
    pooled = pooled._replace(pairs=np.where(pooled.pairs > 0, pooled.pairs, np.nan))
    variance, satterthwaite_denominator = np.zeros(r.shape[1:]), np.zeros(shape[1:])
    pooled_scale, pooled_event_rate = pooled.scale, pooled.event_rate
    for site_index, site_error in enumerate(site_errors, 1):
        contribution = _compute_variance_contribution(site_error, pooled_scale, pooled_event_rate)
        variance += np.nan_to_num(contribution)
        satterthwaite_denominator += np.nan_to_num(contribution.mean(axis=-1) ** 2 / degrees_of_freedom[site_index])

    r[0] = pooled.correlation
    se[0] = np.where(np.isnan(r[0]), np.nan, np.sqrt(variance))
    # The Welch-Satterthwaite equation for a sum of estimated variances.
    degrees_of_freedom[0] = np.mean(se[0] ** 2, axis=-1) ** 2 / satterthwaite_denominator
    for bin_edge in people_low, people_high:
        bin_edge[0] = np.where(np.isnan(r[0, ..., 0]), np.nan, np.nansum(bin_edge[1:], axis=0))
    return CurveSet([NETWORK, *curves], variables, events, lags, r, se, degrees_of_freedom, people_low, people_high)


def _compute_variance_contribution(
    site: _SiteErrors, pooled_scale: Float64Array, pooled_event_rate: Float64Array
) -> Float64Array:
    """Return the variance that one site's sampling and rounding errors add to the pooled curve (delta method).

    A site affects it through its own curve and, where its event rate differs from the network's, through its
    variable's mean. With heterogeneous sites, intervals that omit the mean are much too narrow.
    """
    se, mean_se = site.se, site.mean_se
    curve_gradient = site.scale / pooled_scale
    mean_gradient = site.pairs * (site.event_rate - pooled_event_rate) / pooled_scale
    return (
        curve_gradient**2 * (se**2 + _get_rounding_variance("r"))
        + mean_gradient**2 * (mean_se**2 + _get_rounding_variance("mean"))
        + 2 * curve_gradient * mean_gradient * se * mean_se * np.clip(site.error_correlation, -1, 1)
    )
