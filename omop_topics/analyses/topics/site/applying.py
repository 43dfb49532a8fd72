"""Rounds 2 and later at a site: apply the request's models, and refine the network model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.models import AlignedModel, AlignedModels
from omop_topics.analyses.topics.shared.stability import compute_pearson
from omop_topics.analyses.topics.site.fitting import compute_sample_sd, score_model
from omop_topics.analyses.topics.site.group_sample import MAX_APPLIED_SIZE, GroupSample
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.exchange.tables import ExactValues
from omop_topics.lda.counts import Float64Array
from omop_topics.lda.inference import estimate_prior, infer_weights
from omop_topics.lda.matching import match_topics
from omop_topics.lda.training import fit_model
from omop_topics.privacy.topic_refinement import compute_prior

PRIOR_SAMPLE_SIZE = 5000
REFINEMENT_SWEEPS = 30
"""A round takes days and a sweep under a second, and fewer sweeps improve the model less per round."""


class AppliedModel(NamedTuple):
    """A model applied to the sample. `weights` and `is_member` have shape (people, topics)."""

    model: AlignedModel
    weights: Float64Array
    is_member: NDArray[np.bool_]


class HeldOutSample:
    """One group's counts, reindexed to the terms of the request's models.

    Memberships use each model's own prior, so that they do not depend on other people. With `estimates_prior`, which
    the other sites of a format 1 study may require, they use a prior that is estimated at this site.
    """

    def __init__(
        self, group_sample: GroupSample, models: AlignedModels, *, seed: int, threshold: float, estimates_prior: bool
    ) -> None:
        corpus, test_rows = group_sample.corpus, group_sample.test_rows
        self.group, self.corpus, self.models = group_sample.name, corpus, models
        self.seed, self.threshold = seed, threshold
        self._group_sample, self._estimates_prior = group_sample, estimates_prior
        shuffled_rows = corpus.shuffle_rows(seed)
        self._train_rows = shuffled_rows[
            np.isin(shuffled_rows, corpus.nonempty_rows) & ~np.isin(shuffled_rows, test_rows)
        ]
        self.rows = shuffled_rows[:MAX_APPLIED_SIZE]
        self.sample, self._test, self._prior_sample = (
            reindex_columns(corpus.counts[rows], corpus.terms, models.terms)
            for rows in (self.rows, test_rows, self._train_rows[:PRIOR_SAMPLE_SIZE])
        )
        self.size = self.sample.shape[0]
        self.network_membership = np.zeros((self.size, 0), np.bool_)
        """Shape (people, topics), once `apply_model` has applied the network model."""

    def _compute_membership(self, weights: Float64Array) -> NDArray[np.bool_]:
        # The weights of a person with no term equal the prior, so they are uninformative.
        is_member: NDArray[np.bool_] = (weights > self.threshold) & (np.diff(self.sample.indptr) > 0)[:, None]
        return is_member

    def apply_model(self, name: str) -> tuple[AppliedModel, list[ExactValues]]:
        """Return the model `name` applied to the sample, and its ASSIGNED and PERPLEXITY values."""
        model = self.models[name]
        topics = model.impute_counts()
        prior = estimate_prior(self._prior_sample, topics)
        weights = infer_weights(self.sample, topics, prior if self._estimates_prior else compute_prior(topics))
        is_member, score = self._compute_membership(weights), score_model(self._test, topics, prior, self.seed)
        if name == NETWORK:
            self.network_membership = is_member
        keys = {"group": self.group, "model": name}
        return AppliedModel(model, weights, is_member), [
            tables.ASSIGNED.create_values(
                people=is_member.sum(axis=0), denominator=self.size, topic=model.topics, **keys
            ),
            tables.PERPLEXITY.create_values(
                people=score.person_count,
                perplexity=score.perplexity,
                perplexity_se=score.standard_error,
                terms_per_person=self.sample.sum() / self.size,
                **keys,
            ),
        ]

    def count_overlap(self, own: AppliedModel, name: str, other: AppliedModel) -> ExactValues:
        """Return the number of people in both topics of each matched pair. `name` is the name of `other`."""
        match = match_topics(own.model.counts, other.model.counts)
        return tables.OVERLAP.create_values(
            people=(own.is_member[:, match.a] & other.is_member[:, match.b]).sum(axis=0),
            denominator=self.size,
            group=self.group,
            model=name,
            own_topic=own.model.topics[match.a],
            topic=other.model.topics[match.b],
        )

    def count_topic_members(self, topics: Float64Array) -> Float64Array:
        prior = estimate_prior(self._prior_sample, topics) if self._estimates_prior else compute_prior(topics)
        weights = infer_weights(self.sample, topics, prior)
        return np.asarray(self._compute_membership(weights).sum(axis=0), np.float64)

    def compute_seed_statistics(
        self, seed_models: Sequence[tuple[Float64Array, Float64Array]], name: str, other: AppliedModel
    ) -> ExactValues:
        """Return the SDs across `seed_models`, pairs of a matrix and its topic sizes, of the agreement with `other`."""
        cosines, correlations, other_sizes = [], [], other.is_member.sum(axis=0, dtype=np.float64)
        for topics, sizes in seed_models:
            match = match_topics(topics, other.model.counts)
            cosines.append(match.mean_cosine)
            correlations.append(compute_pearson(sizes[match.a], other_sizes[match.b]))
        return tables.SEED_SPREAD.create_values(
            people=np.count_nonzero(np.diff(self.sample.indptr)),
            group=self.group,
            model=name,
            mean_cosine_sd=compute_sample_sd(cosines),
            pearson_sd=compute_sample_sd(correlations),
        )

    def refine_network_model(self) -> Iterator[ExactValues]:
        """Yield this site's counts after refining the network model. The coordinator sums them over sites."""
        start = self.models[NETWORK].impute_counts()
        train = reindex_columns(self.corpus.counts[np.sort(self._train_rows)], self.corpus.terms, self.models.terms)
        if train.nnz:
            refined = fit_model(train, len(start), max_iter=REFINEMENT_SWEEPS, random_state=self.seed, start=start)
            bags = self._group_sample.extend_bags(train, self.models.terms)
            yield tables.MODEL.create_values(
                bags=bags, topics=refined.components_, terms=self.models.terms, group=self.group
            )
