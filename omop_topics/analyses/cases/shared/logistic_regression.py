"""Unpenalized logistic regression on a few columns, without scikit-learn, whose import takes longer than all fits."""

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]

MAX_ITERATIONS, MAX_HALVINGS, TOLERANCE = 100, 30, 1e-10


def compute_probabilities(log_odds: Float64Array) -> Float64Array:
    return np.exp(-np.logaddexp(0, -log_odds))


def fit_binomial(design: Float64Array, case_counts: Float64Array, non_case_counts: Float64Array) -> Float64Array:
    """Return the maximum-likelihood coefficients of the columns of `design`, by Newton's method.

    The rows at which both counts are positive must have full column rank, so that the maximum exists and is unique.
    """

    def compute_loss(coefficients: Float64Array) -> float:
        log_odds = design @ coefficients
        return float(case_counts @ np.logaddexp(0, -log_odds) + non_case_counts @ np.logaddexp(0, log_odds))

    coefficients, totals = np.zeros(design.shape[1]), case_counts + non_case_counts
    for _ in range(MAX_ITERATIONS):
        probabilities = compute_probabilities(design @ coefficients)
        hessian = (design.T * (totals * probabilities * (1 - probabilities))) @ design
        step = np.linalg.solve(hessian, design.T @ (case_counts - totals * probabilities))
        if np.abs(step).max() < TOLERANCE:
            break
        max_loss = compute_loss(coefficients) * (1 + 1e-12)
        for _ in range(MAX_HALVINGS):
            if compute_loss(coefficients + step) <= max_loss:
                break
            step /= 2
        coefficients += step
    return coefficients
