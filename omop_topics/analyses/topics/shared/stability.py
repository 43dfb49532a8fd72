"""Stability of matched topics in one population: the paper's Eq. 4 and 7, and Eq. 4 for multiple sites."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from omop_topics.lda.counts import Float64Array

MIN_POINTS = 3
OUTLIER_SDS = 3
POINTS_PER_OUTLIER = 8
POINTS_PER_PREDICTOR = 5
MAD_TO_SD = 1.4826
OUTLIER_RULE = (
    f"An outlier lies more than {OUTLIER_SDS} robust standard deviations (from the median absolute deviation) "
    f"from the median difference. At most one topic in {POINTS_PER_OUTLIER} is removed, the farthest first."
)


def compute_range(values: Float64Array) -> Float64Array:
    """Return the maximum minus the minimum of the last axis, ignoring NaN; -inf if there is no other value."""
    return np.asarray(np.fmax.reduce(values, -1, initial=-np.inf) - np.fmin.reduce(values, -1, initial=np.inf))


@np.errstate(invalid="ignore")
def compute_correlations(a: Float64Array, b: Float64Array) -> Float64Array:
    """Return Eq. 4 over the finite pairs of the last axis; NaN for under MIN_POINTS pairs or a constant `a` or `b`."""
    is_finite = np.isfinite(a + b)
    point_counts = is_finite.sum(axis=-1)
    pairs = np.where(is_finite, np.array(np.broadcast_arrays(a, b)), np.nan)
    x, y = np.where(is_finite, pairs - (np.nansum(pairs, axis=-1) / point_counts)[..., None], 0)
    correlations = np.vecdot(x, y) / np.sqrt(np.vecdot(x, x) * np.vecdot(y, y))
    is_defined = (point_counts >= MIN_POINTS) & (compute_range(pairs) > 0).all(axis=0)
    return np.where(is_defined, np.clip(correlations, -1, 1), np.nan)


def compute_pearson(a: Float64Array, b: Float64Array) -> float:
    """Return `compute_correlations` of two vectors."""
    return float(compute_correlations(a, b))


def _compute_medians(values: Float64Array) -> Float64Array:
    """Return np.nanmedian of the last axis with keepdims, which is slow and warns of a row of NaN."""
    counts = np.isfinite(values).sum(axis=-1, keepdims=True)
    return np.asarray(
        np.take_along_axis(np.sort(values), np.concat([counts - 1, counts], -1) // 2, -1).mean(-1, keepdims=True)
    )


def find_outliers(differences: Float64Array) -> NDArray[np.bool_]:
    """Return a mask of the outliers in the last axis of `differences`, as defined by OUTLIER_RULE."""
    deviations = np.abs(differences - _compute_medians(differences))
    ranks = np.argsort(np.argsort(-deviations, kind="stable"))
    max_counts = np.isfinite(differences).sum(axis=-1, keepdims=True) // POINTS_PER_OUTLIER
    return np.asarray((ranks < max_counts) & (deviations > OUTLIER_SDS * MAD_TO_SD * _compute_medians(deviations)))


def compute_jaccard(size_a: ArrayLike, size_b: ArrayLike, intersection_size: ArrayLike) -> Float64Array:
    """Return the Jaccard index (Eq. 7) from the sizes of two sets and of their intersection."""
    jaccard: Float64Array = np.divide(intersection_size, np.add(size_a, size_b) - np.asarray(intersection_size))
    return jaccard


class MultipleCorrelation(NamedTuple):
    r: float
    adjusted_r: float
    predictors: int


def compute_multiple_correlation(own_sizes: Float64Array, matched_sizes: Float64Array) -> MultipleCorrelation:
    """Return the multiple correlation of `own_sizes` (topics,) with `matched_sizes` (topics, other sites).

    With as many sites as topics the fit would always be perfect, so the predictors are the leading principal
    components, one per POINTS_PER_PREDICTOR topics. A NaN in `matched_sizes` is imputed with the mean of its row.
    """
    is_usable = np.isfinite(own_sizes) & np.isfinite(matched_sizes).any(axis=1)
    sizes, columns = own_sizes[is_usable], matched_sizes[is_usable]
    if len(sizes) < MIN_POINTS or np.ptp(sizes) == 0:
        return MultipleCorrelation(np.nan, np.nan, 0)
    columns = np.where(np.isfinite(columns), columns, np.nanmean(columns, axis=1, keepdims=True))
    components, singular_values, _ = np.linalg.svd(columns - columns.mean(axis=0), full_matrices=False)
    predictor_count = min(
        int((singular_values > 1e-9 * columns.max()).sum()), max(1, len(sizes) // POINTS_PER_PREDICTOR)
    )
    centered = sizes - sizes.mean()
    r_squared = min(np.square(centered @ components[:, :predictor_count]).sum() / np.square(centered).sum(), 1)
    adjusted = 1 - (1 - r_squared) * (len(sizes) - 1) / (len(sizes) - 1 - predictor_count)
    return MultipleCorrelation(float(np.sqrt(r_squared)), float(np.sqrt(max(adjusted, 0))), predictor_count)
