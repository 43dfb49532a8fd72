"""Regression of one site's topic or code rates on another's: the paper's Eq. 5 and 6."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from omop_topics.analyses.topics.shared.stability import MIN_POINTS, compute_range
from omop_topics.lda.counts import Float64Array

CODE_BIN_COUNT = 50


class RateFit(NamedTuple):
    """The line log10 r_A = intercept + slope log10 r_B, and each point's distance from it.

    `slope` and `intercept` have the shape of `distances` without its last axis.
    """

    slope: Float64Array
    intercept: Float64Array
    distances: Float64Array
    """NaN for a point whose rate is zero or suppressed at either site."""

    def predict_rates(self, rates_b: Float64Array) -> Float64Array:
        predicted: Float64Array = 10 ** self.intercept[..., None] * rates_b ** self.slope[..., None]
        return predicted


def compute_distances(observed: Float64Array, predicted: Float64Array) -> Float64Array:
    """Return the elementwise distance of Eq. 6."""
    ratio = np.maximum(observed, predicted) / np.minimum(observed, predicted)
    scaled: Float64Array = ratio * np.log10(1 + np.abs(observed - predicted))
    return scaled


def compute_noise_distances(rates_a: Float64Array, rates_b: Float64Array, noise_sds: ArrayLike) -> Float64Array:
    """Return the Eq. 6 distances to expect from noise alone. `noise_sds` are those of `rates_a - rates_b`."""
    half_gaps, means = np.sqrt(2 / np.pi) * np.asarray(noise_sds) / 2, (rates_a + rates_b) / 2
    return compute_distances(means + half_gaps, means - half_gaps)


def _compute_bin_means(
    x: Float64Array, y: Float64Array, positions: Float64Array, bin_count: int
) -> tuple[Float64Array, Float64Array, NDArray[np.bool_]]:
    """Return the means of `x` and `y` in equal bins of `positions`, from 0 to 1 or NaN, and which bins are nonempty."""
    shape = (*x.shape[:-1], bin_count + 1)
    # NaN goes to an extra bin. Each row has its own range of indices, so that one np.bincount serves all rows.
    indices = np.fmin(np.minimum(positions * bin_count, bin_count - 1), bin_count).astype(np.int64)
    indices += np.arange(0, math.prod(shape), shape[-1]).reshape(*shape[:-1], 1)
    sizes, x_sums, y_sums = (
        np.bincount(indices.ravel(), weights, math.prod(shape)).reshape(shape)[..., :-1]
        for weights in (None, x.ravel(), y.ravel())
    )
    return x_sums / np.maximum(sizes, 1), y_sums / np.maximum(sizes, 1), sizes > 0


@np.errstate(invalid="ignore", divide="ignore")
def fit_rates(rates_a: Float64Array, rates_b: Float64Array, bin_count: int | None = None) -> RateFit:
    """Return the least-squares fits of log10 `rates_a` on log10 `rates_b`, over the last axis.

    With `bin_count`, the line is fitted to the means of bins of log10 `rates_b`, so that rare codes do not dominate.
    """
    is_positive = (rates_a > 0) & (rates_b > 0)
    x, y = (np.log10(np.where(is_positive, rates, 1)) for rates in (rates_b, rates_a))
    masked_x = np.where(is_positive, x, np.nan)
    x_ranges = compute_range(masked_x)
    fit_x, fit_y, is_used = x, y, is_positive
    if bin_count:
        positions = (masked_x - np.fmin.reduce(masked_x, -1, keepdims=True, initial=np.inf)) / x_ranges[..., None]
        fit_x, fit_y, is_used = _compute_bin_means(x, y, positions, bin_count)
    mean_x, mean_y = (values.sum(axis=-1) / is_used.sum(axis=-1) for values in (fit_x, fit_y))
    centered_x = (fit_x - mean_x[..., None]) * is_used
    is_defined = (is_positive.sum(axis=-1) >= MIN_POINTS) & (x_ranges > 0)
    slope = np.where(is_defined, np.vecdot(centered_x, fit_y) / np.vecdot(centered_x, centered_x), np.nan)[()]
    intercept = mean_y - slope * mean_x
    predicted = np.exp(np.log(10) * (intercept[..., None] + slope[..., None] * x))
    distances = compute_distances(np.where(is_positive, rates_a, 1), predicted)
    return RateFit(slope, intercept, np.where(is_positive, distances, np.nan))


def draw_random_group_rates(
    rates: Float64Array, group_count: int, mean_rate: float, rng: np.random.Generator
) -> Float64Array:
    """Return the summed `rates` (sites, terms) of a random partition of the terms, with shape (sites, group_count).

    Eq. 6 increases with the rates, so the sums are scaled by a common factor to have the mean `mean_rate`.
    """
    group_indices = rng.permutation(rates.shape[1]) % group_count
    sums = np.array([np.bincount(group_indices, site_rates, group_count) for site_rates in np.fmax(rates, 0)])
    scaled: Float64Array = sums * mean_rate / sums[sums > 0].mean()
    return scaled
