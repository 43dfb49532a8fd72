"""The cosine to expect between two sites' estimates of the same topic, given their token counts and disclosure control.

A cell with the expected count m has the variance m, plus that of any noise. An estimate retains the fraction
g = P(the cell is released) m² / (m² + variance) of its square, so two estimates have the cosine
sum(g_a g_b m²) / sqrt(sum(g_a m²) sum(g_b m²)). Differences between fits, such as local optima, are not included.
"""

from collections.abc import Mapping

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from scipy.special import ndtr

from omop_topics.analyses.topics.shared.models import AlignedModel, AlignedModels
from omop_topics.common.settings_types import NETWORK
from omop_topics.lda.counts import Float64Array
from omop_topics.lda.matching import cosine_matrix

REFERENCE_TERM_COUNT = 100
"""Only a topic's largest cells are read, since they dominate a cosine."""


def _compute_release_probabilities(means: Float64Array, min_counts: Float64Array) -> Float64Array:
    # The square root of a Poisson count is about normal, with an SD of 1/2.
    return np.asarray(ndtr(2 * (np.sqrt(means) - np.sqrt(min_counts))))


def _estimate_token_counts(model: AlignedModel, term_probabilities: Float64Array) -> Float64Array:
    """Return each topic's released count, plus an equal fraction of the model's suppressed count.

    A small site suppresses most terms' totals too, so its token count is the one that explains the released totals.
    """
    min_count, released_counts = model.counts.data.min(), model.counts.sum(axis=1)
    released_total = max(model.totals[model.totals >= min_count].sum(), min_count)

    def compute_residual(token_count: float) -> float:
        means = token_count * term_probabilities
        return float(means @ _compute_release_probabilities(means, min_count) - released_total)

    # At the upper bound, the mean term is far above `min_count`.
    token_count = brentq(compute_residual, 0, 4 * (released_total + min_count * len(term_probabilities)), rtol=1e-3)
    return np.asarray(released_counts + max(token_count - released_counts.sum(), 0) / len(released_counts))


def compute_null_cosines(
    models: AlignedModels, cell_noise_sds: Mapping[str, Float64Array], term_scales: Float64Array
) -> Float64Array:
    """Return a symmetric matrix over all sites' topics, for cosines after each term is multiplied by `term_scales`.

    A topic's true term distribution is taken from its nearest topic in the network model, or else in the largest one.
    """
    site_models = [models[site] for site in models.sites]
    reference_model = models.get(NETWORK) or max(site_models, key=lambda model: model.totals.sum())
    references = reference_model.impute_counts()
    term_probabilities = references.sum(axis=0) / references.sum()
    references /= references.sum(axis=1, keepdims=True)
    scaled_topics = sparse.vstack([model.counts for model in site_models]) @ sparse.diags_array(term_scales)
    nearest_indices = cosine_matrix(scaled_topics, references * term_scales).argmax(axis=1)
    token_counts = np.concatenate([_estimate_token_counts(model, term_probabilities) for model in site_models])[:, None]
    site_indices = np.repeat(np.arange(len(site_models)), [len(model.topics) for model in site_models])
    # The smallest released cell stands for the threshold, which is on people and not on tokens.
    min_counts = np.array([model.counts.data.min() for model in site_models])[site_indices, None]
    noise_variances = np.square([cell_noise_sds[site] for site in models.sites])
    cosines = np.empty((len(site_indices), len(site_indices)))
    for index in np.unique(nearest_indices):
        terms = np.argsort(-references[index] * term_scales, kind="stable")[:REFERENCE_TERM_COUNT]
        means, values = token_counts * references[index, terms], references[index, terms] * term_scales[terms]
        reliabilities = means**2 / (means**2 + means + noise_variances[:, terms][site_indices])
        retained = np.maximum(_compute_release_probabilities(means, min_counts) * reliabilities, 1e-30)
        vectors = retained * values / np.sqrt(retained @ values**2)[:, None]
        cosines[nearest_indices == index] = vectors[nearest_indices == index] @ vectors.T
    return np.asarray((cosines + cosines.T) / 2)
