"""Learning a logistic model of the label from noisy sums over the train split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omop_topics.analyses.cases.shared.logistic_regression import Float64Array, compute_probabilities, fit_binomial
from omop_topics.analyses.cases.shared.private_queries import ConceptPresence, LabelContrast, LabelHistogram
from omop_topics.privacy.queries import Curator, KeyQuery, NoisySum, SumQuery

CONCEPT_FRACTION, CONTRAST_FRACTION, HISTOGRAM_FRACTION = 0.25, 0.35, 0.4
"""Of the classifier's budget."""
MAX_TERM_COUNT = 3
"""Each further term doubles the histogram's cells, and so the noise variance of its margins."""
MIN_CONTRAST_Z_SCORE, MIN_TERM_Z_SCORE = 2.5, 3.0


@dataclass(frozen=True)
class NoisyLogisticModel:
    terms: list[str]
    coefficients: Float64Array
    """The intercept, then one for each of `terms`."""
    noise_sds: Float64Array


def _screen_terms(curator: Curator, fraction: float, public_terms: Sequence[str], prevalence: float) -> tuple[str, ...]:
    """Return the best of `public_terms`, and the other terms whose presence differs most between the classes."""
    # Unlabelled adults count here, because the labelled ones alone rarely pass the selection threshold.
    concepts = curator.measure(
        KeyQuery(name="concepts", fraction=fraction * CONCEPT_FRACTION, parameters=ConceptPresence(), split="train")
    )
    terms = tuple(sorted({*concepts.keys, *public_terms}))
    contrast = curator.measure(
        SumQuery(
            name="label_contrast",
            fraction=fraction * CONTRAST_FRACTION,
            parameters=LabelContrast(terms, prevalence),
            split="train",
            size=max(len(terms), 1),
            l2_bound=max(prevalence, 1 - prevalence),
        )
    )
    z_scores = dict(zip(terms, contrast.values / contrast.noise_sd, strict=False))
    best_public_terms = sorted(public_terms, key=lambda term: -z_scores[term])[:1]
    ranked_terms = sorted(terms, key=lambda term: -abs(z_scores[term]))
    associated_terms = [term for term in ranked_terms if abs(z_scores[term]) > MIN_CONTRAST_Z_SCORE]
    return tuple(dict.fromkeys([*best_public_terms, *associated_terms]))[:MAX_TERM_COUNT]


def _build_design(term_count: int) -> NDArray[np.intp]:
    """Return a row for each pattern: 1 for the intercept, then the pattern's bits."""
    patterns = np.arange(2**term_count)
    return np.column_stack([np.ones_like(patterns), patterns[:, None] >> np.arange(term_count) & 1])


def _fit_margin(cells: Float64Array, noise_sd: float, columns: list[int]) -> tuple[Float64Array, Float64Array]:
    """Return the coefficients of the intercept and the terms at `columns`, and their noise SDs (delta method)."""
    design = _build_design(len(columns))
    patterns = (np.arange(len(cells))[:, None] >> np.array(columns, int) & 1) @ 2 ** np.arange(len(columns))
    margin = np.zeros((len(design), 2))
    np.add.at(margin, patterns, cells)
    margin_sd = noise_sd * np.sqrt(len(cells) / len(design))
    # The pseudocount keeps a cell that noise made negative from giving an infinite coefficient.
    counts = np.maximum(margin, 0) + max(0.5, margin_sd / 4)
    coefficients = fit_binomial(design.astype(np.float64), counts[:, 1], counts[:, 0])
    positive = compute_probabilities(design @ coefficients)
    negative = 1 - positive
    influence = np.linalg.solve((design.T * counts.sum(axis=1) * negative * positive) @ design, design.T)
    return coefficients, margin_sd * np.sqrt(influence**2 @ (negative**2 + positive**2))


def _compute_score_statistic(cells: Float64Array, noise_sd: float, columns: list[int], candidate: int) -> float:
    """Return the z-score of adding the term at `candidate` to the model on `columns`, under noise and sampling."""
    design = _build_design(len(cells).bit_length() - 1)
    current, added = design[:, [0, *(column + 1 for column in columns)]], design[:, candidate + 1]
    probabilities = compute_probabilities(current @ _fit_margin(cells, noise_sd, columns)[0])
    weights = np.maximum(cells.sum(axis=1), 1) * probabilities * (1 - probabilities)
    residual = added - current @ np.linalg.solve((current.T * weights) @ current, (current.T * weights) @ added)
    scores = residual[:, None] * (np.array([0, 1]) - probabilities[:, None])
    return float(abs(np.sum(scores * cells)) / np.sqrt(noise_sd**2 * np.sum(scores**2) + weights @ residual**2))


def fit_histogram(terms: Sequence[str], histogram: NoisySum) -> NoisyLogisticModel | None:
    """Return the model from forward selection among `terms`, or None if no term is distinguishable from noise."""
    cells, noise_sd = histogram.values.reshape(-1, 2), histogram.noise_sd
    columns: list[int] = []
    while candidates := [column for column in range(len(terms)) if column not in columns]:
        z_score, column = max(
            (_compute_score_statistic(cells, noise_sd, columns, index), index) for index in candidates
        )
        if z_score < MIN_TERM_Z_SCORE:
            break
        columns.append(column)
    if not columns:
        return None
    return NoisyLogisticModel([terms[column] for column in columns], *_fit_margin(cells, noise_sd, columns))


def learn_classifier(
    curator: Curator, fraction: float, public_terms: Sequence[str], prevalence: float
) -> NoisyLogisticModel | None:
    """Spend `fraction` on the train split. `public_terms` come from the study, so they need no key selection."""
    terms = _screen_terms(curator, fraction, public_terms, prevalence)
    query = LabelHistogram(terms).create_query("label_histogram", fraction * HISTOGRAM_FRACTION, "train")
    return fit_histogram(terms, curator.measure(query))
