"""The rows of topic_transferability: each ordered pair of sites, at each level from topics to single codes."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from omop_topics.analyses.topics.coordinator.group_aggregates import MOSTLY_NOISE, GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.rate_comparison import compare_rates
from omop_topics.analyses.topics.coordinator.record_values import (
    MIN_NOISE_MULTIPLE,
    build_records,
    compute_finite_mean,
    compute_finite_means,
    compute_finite_sds,
    get_status,
)
from omop_topics.analyses.topics.coordinator.site_rates import SiteRates, build_term_rates, build_topic_rates
from omop_topics.analyses.topics.coordinator.transferability import (
    CODE_BIN_COUNT,
    RateFit,
    compute_noise_distances,
    draw_random_group_rates,
    fit_rates,
)
from omop_topics.analyses.topics.shared.stability import find_outliers
from omop_topics.common.settings_types import NETWORK
from omop_topics.lda.counts import Float64Array

CONTROL_DRAWS = 5
MAX_NULL_DRAWS = 1000
MAX_NULL_POINTS = 200_000
"""The simulations for a level's null distance are divided among the pairs of sites, to bound the run time."""


def compute_point_noise_distances(aggregates: GroupAggregates, a: SiteRates, b: SiteRates) -> Float64Array:
    """Return each point's distance from noise alone, with shape (pairs, points); NaN under thresholds."""
    if not aggregates.is_private:
        return np.full(np.broadcast_shapes(a.rates.shape, b.rates.shape), np.nan)
    return compute_noise_distances(a.rates, b.rates, np.sqrt(a.noise_sds**2 + b.noise_sds**2))


def _summarize_fit(
    fit: RateFit, point_counts: ArrayLike, noise_distances: ArrayLike, was_applied: ArrayLike = True
) -> list[Record]:
    """Return each pair's means over `fit`, whose distances have shape (pairs, points) or (pairs, draws, points).

    `point_counts` includes the points that only one site released.
    """
    pair_count = len(fit.slope)
    distances, slopes, intercepts = (
        values.reshape(pair_count, -1) for values in (fit.distances, fit.slope, fit.intercept)
    )
    mean_distances = compute_finite_means(distances)
    fitted_counts = np.isfinite(distances).sum(axis=1) // slopes.shape[1]
    statuses = list(map(get_status, mean_distances, np.broadcast_to(was_applied, pair_count), strict=True))
    is_mostly_noise = mean_distances < np.multiply(MIN_NOISE_MULTIPLE, noise_distances)
    return build_records(
        {
            "slope": compute_finite_means(slopes),
            "intercept": compute_finite_means(intercepts),
            "mean_distance": mean_distances,
            "noise_distance": noise_distances,
            "sd_distance": compute_finite_sds(distances),
            "points": fitted_counts,
            "left_out": np.subtract(point_counts, fitted_counts),
            "status": np.where(is_mostly_noise, MOSTLY_NOISE, statuses),
        }
    )


class _LevelFitter:
    """Each method returns one record for each site in `other_indices`, whose rates predict those at `site_index`."""

    def __init__(self, aggregates: GroupAggregates) -> None:
        self.aggregates, self.sites = aggregates, list(aggregates.group_sizes)
        self.term_rates = {level: build_term_rates(aggregates, level) for level in aggregates.term_person_counts}
        self.rng = np.random.default_rng(aggregates.context.study.seed)
        model_sites = aggregates.models.sites
        self.mean_topic_rate = compute_finite_mean(
            [compute_finite_mean(aggregates.get_rates(site, site)) for site in model_sites]
        )
        self.group_count = int(np.median([len(aggregates.models[site].topics) for site in model_sites] or 0))
        self.control_terms = self.term_rates[aggregates.context.settings.terms]
        self.control_rates = self._draw_control_rates(self.control_terms.rates)

    def _add_comparisons(self, records: list[Record], a: SiteRates, b: SiteRates, bin_count: int | None) -> None:
        total_draws = min(MAX_NULL_DRAWS, MAX_NULL_POINTS // max(a.rates.shape[1], 1))
        comparison = compare_rates(a, b, self.rng, bin_count, max(total_draws // len(self.sites) ** 2, 1))
        for record, statistics in zip(records, build_records(comparison._asdict()), strict=True):
            record |= statistics

    def fit_topics(self, site_index: int, other_indices: Sequence[int], model: str) -> Iterator[list[Record]]:
        """Yield the records with all topics of `model`, and then without outliers."""
        aggregates, rates = self.aggregates, build_topic_rates(self.aggregates, model, self.sites)
        a, b = rates.select_sites([site_index]), rates.select_sites(other_indices)
        was_applied = np.array([aggregates.was_applied(site, model) for site in self.sites])
        noise_distances = compute_finite_means(compute_point_noise_distances(aggregates, a, b))
        summary_arguments = a.rates.shape[1], noise_distances, was_applied[site_index] & was_applied[other_indices]
        fit = fit_rates(a.rates, b.rates)
        records = _summarize_fit(fit, *summary_arguments)
        # In format 1 each site estimates its own prior, which adds an error of unknown size to its topics' rates.
        if not aggregates.is_format_1:
            self._add_comparisons(records, a, b, None)
        yield records
        is_outlier = find_outliers(a.rates - fit.predict_rates(b.rates))
        yield _summarize_fit(fit_rates(np.where(is_outlier, np.nan, a.rates), b.rates), *summary_arguments)

    def fit_terms(self, site_index: int, other_indices: Sequence[int], level: str) -> list[Record]:
        rates = self.term_rates[level]
        is_released = np.isfinite(rates.rates)
        term_counts = (is_released[site_index] | is_released[other_indices]).sum(axis=1)
        rates = rates.select_points(np.flatnonzero(is_released[site_index]))
        a, b = rates.select_sites([site_index]), rates.select_sites(other_indices)
        noise_distances = compute_finite_means(compute_point_noise_distances(self.aggregates, a, b))
        records = _summarize_fit(fit_rates(a.rates, b.rates, CODE_BIN_COUNT), term_counts, noise_distances)
        self._add_comparisons(records, a, b, CODE_BIN_COUNT)
        return records

    def _draw_control_rates(self, rates: Float64Array) -> Float64Array | None:
        """Return the rates of random groups of the terms in `rates`, with shape (sites, draws, groups), if any."""
        if not (np.isfinite(self.mean_topic_rate) and np.isfinite(rates).any()):
            return None
        rng = np.random.default_rng(self.aggregates.context.study.seed)
        return np.stack(
            [draw_random_group_rates(rates, self.group_count, self.mean_topic_rate, rng) for _ in range(CONTROL_DRAWS)],
            axis=1,
        )

    def fit_control(self, site_index: int, other_indices: Sequence[int]) -> list[Record]:
        """Return the records of random groups. One is empty if its pair has no terms to group."""
        if self.control_rates is None:
            return [{} for _ in other_indices]
        if self.aggregates.is_private:
            return self._fit_noisy_control(site_index, other_indices)
        fit = fit_rates(self.control_rates[site_index], self.control_rates[other_indices])
        return _summarize_fit(fit, self.group_count, np.nan)

    def _fit_noisy_control(self, site_index: int, other_indices: Sequence[int]) -> list[Record]:
        """Return `fit_control` over the terms that are clear of the noise at both sites.

        A term that is missing at only one site, because its noise is larger, would inflate the control's distance.
        """
        draws = np.full((2, len(other_indices), CONTROL_DRAWS, self.group_count), np.nan)
        noise_sds = np.full((len(other_indices), 1), np.nan)
        for row, other_index in enumerate(other_indices):
            pair = self.control_terms.select_sites([site_index, other_index])
            pair = pair.select_points(np.flatnonzero(np.isfinite(pair.rates).all(axis=0)))
            if (pair_draws := self._draw_control_rates(pair.rates)) is not None:
                draws[:, row], group_rates = pair_draws, pair_draws[0, 0]
                scale = group_rates.sum() / pair.rates[0].sum()
                noise_sds[row] = scale * np.sqrt(np.square(pair.noise_sds).sum() / np.count_nonzero(group_rates))
        first_draws = np.where(draws[0, :, 0] > 0, draws[:, :, 0], np.nan)
        noise_distances = compute_finite_means(compute_noise_distances(first_draws[0], first_draws[1], noise_sds))
        records = _summarize_fit(fit_rates(draws[0], draws[1]), self.group_count, noise_distances)
        return [record if np.isfinite(sd) else {} for record, sd in zip(records, noise_sds[:, 0], strict=True)]


def build_transferability_records(aggregates: GroupAggregates) -> Iterator[Record]:
    if len(sites := list(aggregates.group_sizes)) < 2:
        return
    fitter = _LevelFitter(aggregates)
    for site_index, site in enumerate(sites):
        other_indices = [index for index in range(len(sites)) if index != site_index]
        levels = {}
        if site in aggregates.models:
            levels["topics"], levels["topics_without_outliers"] = fitter.fit_topics(site_index, other_indices, site)
        if NETWORK in aggregates.models:
            levels["network_topics"] = next(fitter.fit_topics(site_index, other_indices, NETWORK))
        levels["random_groups"] = fitter.fit_control(site_index, other_indices)
        levels |= {level: fitter.fit_terms(site_index, other_indices, level) for level in fitter.term_rates}
        for row, other_index in enumerate(other_indices):
            for level, records in levels.items():
                if records[row]:
                    yield {"site_a": site, "site_b": sites[other_index], "level": level, **records[row]}
