"""The logistic regression model that is released instead of the tree models."""

import numpy as np

from omop_topics.analyses.cases.shared.logistic_regression import Float64Array, fit_binomial
from omop_topics.analyses.cases.site.splitting import BoolArray


def fit_logistic(presence: BoolArray, labels: BoolArray, pseudocount: int) -> Float64Array:
    """Return the intercept, then one coefficient per column of `presence`, which has shape (people, features).

    With few features, an unregularized fit discloses counts: the intercept of a one-feature model is the log ratio of
    false to true negatives. So `pseudocount` synthetic cases and as many non-cases are added to the all-zero pattern
    and to each single-feature pattern. One person then changes a log odds by less than its rounding step.
    """
    feature_count = presence.shape[1]
    patterns = np.eye(feature_count + 1, feature_count, dtype=bool)
    # The synthetic rows give the design matrix full rank and prevent separation, so no penalty is needed.
    design = np.insert(np.vstack([presence, patterns], dtype=np.float64), 0, 1, axis=1)
    pseudocounts = np.full(len(patterns), float(pseudocount))
    return fit_binomial(design, np.concatenate([labels, pseudocounts]), np.concatenate([~labels, pseudocounts]))
