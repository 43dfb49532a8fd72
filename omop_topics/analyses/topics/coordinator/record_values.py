"""The means, statuses and records that the output tables have in common."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from omop_topics.analyses.topics.coordinator.group_aggregates import Record
from omop_topics.exchange.tables import RELEASED, SUPPRESSED
from omop_topics.lda.counts import Float64Array

MIN_NOISE_MULTIPLE = 2
"""A distance or a variance below this multiple of what noise alone gives is mostly noise."""
NOT_APPLIED = "not_applied"
"""The status of a round 2 statistic if the site sent no result or the model was not in the request."""


@np.errstate(invalid="ignore")
def compute_finite_means(values: ArrayLike, axis: int | tuple[int, ...] = -1) -> Float64Array:
    """Return the means of the finite `values` over `axis`, with NaN where there are none."""
    is_finite = np.isfinite(values)
    return np.asarray(np.where(is_finite, values, 0).sum(axis=axis) / is_finite.sum(axis=axis))


def compute_finite_mean(values: Float64Array | list[float]) -> float:
    return float(compute_finite_means(np.asarray(values, np.float64)))


@np.errstate(invalid="ignore")
def compute_finite_sds(values: Float64Array) -> Float64Array:
    """Return the sample SDs of the last axis of `values`, ignoring NaN; NaN for fewer than two values."""
    deviations = values - compute_finite_means(values)[..., None]
    degrees_of_freedom = np.maximum(np.isfinite(values).sum(axis=-1) - 1, 0)
    return np.asarray(np.sqrt(np.fmax(np.square(deviations), 0).sum(axis=-1) / degrees_of_freedom))


def get_status(value: float, was_applied: bool = True) -> str:
    return RELEASED if math.isfinite(value) else SUPPRESSED if was_applied else NOT_APPLIED


def build_records(columns: Mapping[str, ArrayLike]) -> list[Record]:
    """Return one record for each row of `columns`, in which a scalar is repeated."""
    arrays = np.broadcast_arrays(*columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*(array.tolist() for array in arrays), strict=True)]
