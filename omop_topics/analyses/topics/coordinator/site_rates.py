"""The sites' released rates of topics and terms, with the errors that their release added."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates, Record
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.privacy_budget import MIN_SIGNAL_TO_NOISE
from omop_topics.exchange.bins import COUNT_BIN_WIDTH
from omop_topics.lda.counts import Float64Array, IndexArray

BIN_NOISE_SD = float(np.sqrt((COUNT_BIN_WIDTH**2 - 1) / 12))
"""The SD of a count around the midpoint of its bin."""


class SiteRates(NamedTuple):
    """Shapes are (sites, points) or (sites, 1). A point is a topic or a term."""

    rates: Float64Array
    """NaN where suppressed or mostly noise."""
    noise_sds: Float64Array
    """The error that noise or binning added to each count, divided by the site's size."""
    sizes: Float64Array
    size_relative_sds: Float64Array
    min_rates: Float64Array
    """The lowest rate that the site can release."""

    @classmethod
    def from_counts(
        cls, person_counts: ArrayLike, noise_sds: ArrayLike, size_records: Sequence[Record], min_counts: ArrayLike
    ) -> SiteRates:
        """`size_records` and `min_counts` have one element for each site."""
        sizes, size_sds = (
            np.reshape([record.get(name, default) for record in size_records], (-1, 1))
            for name, default in (("people", np.nan), ("people_noise_sd", BIN_NOISE_SD))
        )
        rates, min_rates = np.minimum(person_counts / sizes, 1), np.reshape(min_counts, (-1, 1)) / sizes
        return cls(rates, np.broadcast_to(noise_sds / sizes, rates.shape), sizes, size_sds / sizes, min_rates)

    def select_sites(self, indices: Sequence[int] | IndexArray) -> SiteRates:
        return SiteRates(*(values[indices] for values in self))

    def select_points(self, indices: IndexArray) -> SiteRates:
        return self._replace(rates=self.rates.take(indices, axis=1), noise_sds=self.noise_sds.take(indices, axis=1))

    def compute_variances(self, true_rates: Float64Array) -> Float64Array:
        """Return the variances of `rates`. A person counts at most once in each, so sampling error is binomial."""
        noise_variances = np.square(self.noise_sds) + np.square(true_rates * self.size_relative_sds)
        return np.asarray(np.maximum(true_rates * (1 - true_rates), 0) / self.sizes + noise_variances)


def build_topic_rates(aggregates: GroupAggregates, model: str, sites: Sequence[str]) -> SiteRates:
    """Return the rates of the topics of `model` at `sites`."""
    shape = (len(sites), len(aggregates.models[model].topics))
    person_counts = np.reshape([aggregates.get_person_counts(site, model) for site in sites], shape)
    min_counts = np.array([aggregates.context.get_min_cell_count(site) for site in sites])
    size_records = [aggregates.sample_size_records.get(site, {}) for site in sites]
    if not aggregates.is_private:
        return SiteRates.from_counts(person_counts, BIN_NOISE_SD, size_records, min_counts + (COUNT_BIN_WIDTH - 1) / 2)
    noise_sds = np.array([aggregates.get_noise_sd(site, model) for site in sites])
    min_counts = np.maximum(min_counts, MIN_SIGNAL_TO_NOISE * noise_sds)
    return SiteRates.from_counts(person_counts, noise_sds[:, None], size_records, min_counts)


def build_term_rates(aggregates: GroupAggregates, level: str) -> SiteRates:
    """Return the rates of the terms of `level`, with sites in the order of `group_sizes`.

    A site's lowest released count stands for its threshold, which depends on its noise or on its number of rare terms.
    """
    person_counts = aggregates.term_person_counts[level].person_counts
    return SiteRates.from_counts(
        person_counts,
        aggregates.term_noise_sds[level] if aggregates.is_private else BIN_NOISE_SD,
        list(aggregates.get_records_by_site(tables.GROUP_SIZE).values()),
        np.fmin.reduce(person_counts, axis=1, initial=np.inf),
    )
