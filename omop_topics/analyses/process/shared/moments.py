"""The sufficient statistics of a Pearson correlation, which are additive across people and sites."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
JACKKNIFE_GROUPS = 200
"""The maximum number of groups of people in the delete-a-group jackknife."""


class Moments(NamedTuple):
    """Sums over pairs of a variable x and an event series y. The last axis is the lag.

    y is 0 or 1, so its sum equals its sum of squares.
    """

    pairs: Float64Array
    x: Float64Array
    xx: Float64Array
    y: Float64Array
    xy: Float64Array

    @classmethod
    def from_statistics(
        cls, r: Float64Array, mean: Float64Array, sd: Float64Array, pairs: Float64Array, event_days: Float64Array
    ) -> Self:
        """Return the sums that give correlation `r`, and `mean` and `sd` of x."""
        event_rate = event_days / pairs
        covariance = r * sd * np.sqrt(event_rate * (1 - event_rate))
        xy = pairs * covariance + mean * event_days
        return cls(pairs, pairs * mean, pairs * (sd**2 + mean**2), event_days, xy)

    def sum_groups(self) -> Self:
        """Return the sums over axis 0."""
        return type(self)(*(sums.sum(axis=0) for sums in self))

    @property
    def mean(self) -> Float64Array:
        return self.x / self.pairs

    @property
    def sd(self) -> Float64Array:
        return np.sqrt(self.xx / self.pairs - self.mean**2)

    @property
    def event_rate(self) -> Float64Array:
        return self.y / self.pairs

    @property
    def scale(self) -> Float64Array:
        """The correlation's denominator: the square root of the product of the centered sums of squares."""
        return np.sqrt((self.xx - self.x * self.mean) * self.y * (1 - self.event_rate))

    @property
    def correlation(self) -> Float64Array:
        return (self.xy - self.mean * self.y) / self.scale
