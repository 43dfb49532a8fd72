"""Latent Dirichlet allocation as a scikit-learn transformer."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from omop_topics.lda.counts import Float64Array, Matrix, validate_counts
from omop_topics.lda.inference import infer_weights
from omop_topics.lda.priors import MAX_PRIOR, MIN_PRIOR
from omop_topics.lda.scoring import held_out_likelihood
from omop_topics.lda.simd import MAX_TOPICS
from omop_topics.lda.training import fit_model


class TopicModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Latent Dirichlet allocation of a patient-by-term count matrix, fitted by Gibbs sampling.

    Parameters
    ----------
    n_components : the number of topics, up to 4,096.
    doc_topic_prior : the Dirichlet prior on a patient's weights. None learns one value for each topic.
    topic_word_prior : the Dirichlet prior on a topic's terms. None learns it per term-frequency group.
    max_iter : the maximum number of sweeps per stage. None runs each stage until the likelihood converges.
    random_state : the seed. The result does not depend on `n_jobs`.
    n_jobs : the number of threads; -1 uses all cores.

    Attributes
    ----------
    components_ : counts plus the term prior, shape (topics, terms), in descending order of topic size.
    doc_topic_prior_ : the fitted or fixed prior, shape (topics,).
    topic_word_prior_ : the fitted or fixed prior, shape (terms,).
    n_iter_ : the number of sweeps, including those over a sample of the patients.
    """

    def __init__(
        self,
        n_components: int = 25,
        *,
        doc_topic_prior: float | None = None,
        topic_word_prior: float | None = None,
        max_iter: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_components = n_components
        self.doc_topic_prior = doc_topic_prior
        self.topic_word_prior = topic_word_prior
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(
        self,
        X: Matrix,
        y: object = None,
        *,
        start: Matrix | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> Self:
        """Fit the topics to `X`, shape (patients, terms). `progress` is called with the completed fraction.

        With `start`, counts of shape (topics, terms), the fit only refines those topics and preserves their order.
        """
        self._check_parameters()
        self.components_, self.doc_topic_prior_, self.topic_word_prior_, self.n_iter_ = fit_model(
            self._validate_input(X, reset=True),
            int(self.n_components),
            doc_topic_prior=self.doc_topic_prior,
            topic_word_prior=self.topic_word_prior,
            max_iter=self.max_iter,
            random_state=self.random_state,
            n_jobs=self.n_jobs,
            start=start,
            progress=progress,
        )
        return self

    def transform(self, X: Matrix) -> Float64Array:
        """Return weights, shape (patients, topics). Each row sums to 1 and depends only on that row of `X`."""
        check_is_fitted(self)
        return infer_weights(self._validate_input(X), self.components_, self.doc_topic_prior_, self.n_jobs)

    def perplexity(self, X: Matrix) -> float:
        """Return the perplexity of half of each patient's tokens, given the other half. Lower is better."""
        check_is_fitted(self)
        counts = self._validate_input(X)
        return held_out_likelihood(counts, self.components_, self.doc_topic_prior_, 0, self.n_jobs).perplexity

    def score(self, X: Matrix, y: object = None) -> float:
        """Return the log-likelihood per held-out token, -log(perplexity). Higher is better."""
        return -float(np.log(self.perplexity(X)))

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        return tags

    def _validate_input(self, X: Matrix, reset: bool = False) -> sparse.csr_array:
        validated = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_non_negative=True)
        return validate_counts(validated)

    def _check_parameters(self) -> None:
        check_scalar(self.n_components, "n_components", Integral, min_val=1, max_val=MAX_TOPICS)
        if self.max_iter is not None:
            check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        for name in ("doc_topic_prior", "topic_word_prior"):
            prior = getattr(self, name)
            if prior is not None and not MIN_PRIOR <= check_scalar(prior, name, Real) <= MAX_PRIOR:
                raise ValueError(f"{name} must be from {MIN_PRIOR} to {MAX_PRIOR:g}, or None to learn it; got {prior}.")
