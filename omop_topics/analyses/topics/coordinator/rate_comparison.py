"""Whether two sites' rates differ by more than sampling error and disclosure control explain.

Arguments `a` and `b` have one row for each pair of sites, or a single row that is compared with every row of the other.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from omop_topics.analyses.topics.coordinator.record_values import compute_finite_means, compute_finite_sds
from omop_topics.analyses.topics.coordinator.site_rates import SiteRates
from omop_topics.analyses.topics.coordinator.transferability import fit_rates
from omop_topics.analyses.topics.shared.stability import MIN_POINTS
from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.privacy.intervals import Z_95


class RateComparison(NamedTuple):
    """Each field has one element for each pair of sites."""

    null_distance: Float64Array
    p_value: Float64Array
    rate_ratio: Float64Array
    rate_ratio_ci_low: Float64Array
    rate_ratio_ci_high: Float64Array
    tested_points: IndexArray


class PooledRates(NamedTuple):
    """The estimates under the null hypothesis, of shape (pairs, points). NaN where either rate is not released."""

    rates: Float64Array
    variances_a: Float64Array
    variances_b: Float64Array


def pool_rates(a: SiteRates, b: SiteRates) -> PooledRates:
    """Return the inverse-variance weighted rates, which are uncorrelated with the differences under the null."""
    rates = (a.rates * a.sizes + b.rates * b.sizes) / (a.sizes + b.sizes)
    variances_a, variances_b = a.compute_variances(rates), b.compute_variances(rates)
    rates = (a.rates * variances_b + b.rates * variances_a) / (variances_a + variances_b)
    return PooledRates(rates, a.compute_variances(rates), b.compute_variances(rates))


def _compute_z_scores(
    a: SiteRates, b: SiteRates, pooled: Float64Array, offsets_a: Float64Array, offsets_b: Float64Array
) -> Float64Array:
    """Return the absolute z-scores of rates that are `offsets_a` and `offsets_b` from `pooled`.

    Variances a third of the way to the rate approximate the deviance, whose tail suits small counts.
    """
    deviances_a, deviances_b = (
        np.square(offsets) / site.compute_variances(pooled + offsets / 3)
        for site, offsets in ((a, offsets_a), (b, offsets_b))
    )
    return np.asarray(np.sqrt(deviances_a + deviances_b))


def compute_point_p_values(a: SiteRates, b: SiteRates, pooled: PooledRates) -> Float64Array:
    """Return each point's two-sided p-value, conditional on its release at both sites.

    A difference of the opposite sign is observable only until the site with the higher rate falls to its minimum rate.
    The null distribution is therefore truncated there. Ignoring that would count a tail that cannot be observed.
    """
    z_scores = _compute_z_scores(a, b, pooled.rates, a.rates - pooled.rates, b.rates - pooled.rates)
    # The limit is in units of the difference between the sites' rates, divided by its variance.
    is_a_higher = a.rates > b.rates
    limits = np.where(
        is_a_higher,
        (a.min_rates - pooled.rates) / pooled.variances_a,
        (pooled.rates - b.min_rates) / pooled.variances_b,
    )
    z_limits = _compute_z_scores(a, b, pooled.rates, limits * pooled.variances_a, -limits * pooled.variances_b)
    z_limits = np.copysign(z_limits, np.where(is_a_higher, limits, -limits))
    tails, release_probabilities = ndtr(-z_scores), ndtr(-z_limits)
    opposite_tails = np.maximum(tails - (1 - release_probabilities), 0)
    return np.asarray(np.minimum((tails + opposite_tails) / np.maximum(release_probabilities, np.finfo(float).tiny), 1))


def _compute_simes_p_values(p_values: Float64Array) -> Float64Array:
    """Return each row's p-value for the global null. Unlike a chi-squared sum, it tolerates correlated `p_values`."""
    ratios = np.sort(p_values) / np.arange(1, p_values.shape[1] + 1)
    return np.asarray(np.fmin.reduce(ratios, axis=1, initial=1) * np.isfinite(p_values).sum(axis=1))


def select_ratio_points(a: SiteRates, b: SiteRates, pooled: PooledRates) -> NDArray[np.bool_]:
    """Return the points of the rate ratio: those whose release is nearly certain. Truncation would bias the others."""
    min_rates_a, min_rates_b = (
        site.min_rates + Z_95 * np.sqrt(variances)
        for site, variances in ((a, pooled.variances_a), (b, pooled.variances_b))
    )
    return np.asarray(pooled.rates >= np.maximum(min_rates_a, min_rates_b))


def _estimate_rate_ratios(a: SiteRates, b: SiteRates, pooled: PooledRates) -> Float64Array:
    """Return exp(RMS log ratio beyond its null variance) and its 95% limits, with shape (3, pairs)."""
    is_used = select_ratio_points(a, b, pooled)
    null_variances = (pooled.variances_a + pooled.variances_b) / np.square(pooled.rates)
    excess_squares = np.where(is_used, np.square(np.log(a.rates / b.rates)) - null_variances, np.nan)
    counts = np.where(is_used.sum(axis=1) >= MIN_POINTS, is_used.sum(axis=1), np.nan)
    margins = stdtrit(counts - 1, 0.975) * compute_finite_sds(excess_squares) / np.sqrt(counts)
    estimates = compute_finite_means(excess_squares) + np.outer([0, -1, 1], margins)
    return np.asarray(np.exp(np.sqrt(np.maximum(estimates, 0))))


def _simulate_null_distances(
    a: SiteRates, b: SiteRates, pooled: PooledRates, bin_count: int | None, draw_count: int, rng: np.random.Generator
) -> Float64Array:
    """Return the mean Eq. 6 distance between simulated releases of two sites whose true rates are `pooled.rates`."""
    lowest_rates = np.fmin.reduce(pooled.rates, axis=1, keepdims=True, initial=np.inf)
    draws_a, draws_b = (
        np.maximum(
            pooled.rates + np.sqrt(variances) * rng.standard_normal((draw_count, *variances.shape)),
            np.minimum(site.min_rates, lowest_rates),
        )
        for site, variances in ((a, pooled.variances_a), (b, pooled.variances_b))
    )
    return compute_finite_means(fit_rates(draws_a, draws_b, bin_count).distances, axis=(0, 2))


def compare_rates(
    a: SiteRates, b: SiteRates, rng: np.random.Generator, bin_count: int | None = None, draw_count: int = 20
) -> RateComparison:
    """Return the statistics for the null hypothesis that `a` and `b` are samples of one population.

    The null distance is a mean over `draw_count` simulated pairs, each fitted by `fit_rates` with `bin_count`.
    """
    pooled = pool_rates(a, b)
    point_counts = np.isfinite(pooled.rates).sum(axis=1)
    is_tested = point_counts >= MIN_POINTS
    ratios, low_ratios, high_ratios = _estimate_rate_ratios(a, b, pooled)
    return RateComparison(
        _simulate_null_distances(a, b, pooled, bin_count, draw_count, rng),
        np.where(is_tested, _compute_simes_p_values(compute_point_p_values(a, b, pooled)), np.nan),
        ratios,
        low_ratios,
        high_ratios,
        point_counts * is_tested,
    )


def compute_log_ratio_bounds(a: SiteRates, b: SiteRates) -> Float64Array:
    """Return the far end of the 95% interval of each absolute log rate ratio; NaN where a rate is suppressed."""
    variances = sum(site.compute_variances(site.rates) / np.square(site.rates) for site in (a, b))
    return np.asarray(np.abs(np.log(a.rates / b.rates)) + Z_95 * np.sqrt(variances))
