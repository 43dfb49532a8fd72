from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.transferability import SETTINGS, Population, plant_one_topic, simulate_pairs
from omop_topics.analyses.topics.coordinator.rate_comparison import compare_rates, compute_point_p_values, pool_rates
from omop_topics.analyses.topics.coordinator.site_rates import SiteRates
from omop_topics.analyses.topics.report.consistency import describe_control_comparison
from omop_topics.analyses.topics.site.applying import HeldOutSample
from omop_topics.common.settings_types import NETWORK


def build_rates(person_counts, size, noise_sd=1, min_count=11):
    counts = np.where(person_counts >= min_count, person_counts, np.nan)[None]
    return SiteRates.from_counts(counts, noise_sd, [{"people": size}], [min_count])


def test_compare_rates_one_population_is_rarely_called_different():
    # With 200 pairs, a true rate of 5% has a standard error of 1.5 points.
    for key, outcome in simulate_pairs(200).items():
        assert 0.01 <= outcome.rejection_rate <= 0.09, key
        assert outcome.distance_ratio == pytest.approx(1, abs=0.25), key
        assert outcome.coverage >= 0.93, key


def test_compare_rates_planted_topic_difference_is_found():
    outcomes = simulate_pairs(30, plant_one_topic())
    assert outcomes["differential", "topics"].rejection_rate >= 0.7
    assert outcomes["thresholds", "topics"].rejection_rate >= 0.9
    assert min(outcome.coverage for outcome in outcomes.values()) >= 0.75


def test_apply_model_memberships_under_thresholds_do_not_depend_on_other_people():
    # A rate's variance is binomial only if so. The benchmark's memberships are of another, larger set of people.
    population = Population(np.random.default_rng(0))
    corpus = replace(population.corpus, person_ids=np.arange(500), counts=population.corpus.counts[:500])
    group_sample = SimpleNamespace(name="all", corpus=corpus, test_rows=np.arange(50))
    sample = HeldOutSample(group_sample, population.models, seed=0, threshold=SETTINGS.threshold, estimates_prior=False)
    applied, _ = sample.apply_model(NETWORK)
    assert np.array_equal(applied.is_member, population.indicators["topics"][sample.rows].toarray())


@pytest.mark.parametrize("expected_count", [130, 170, 1000])
def test_compute_point_p_values_counts_near_the_minimum_keep_significance_level(expected_count):
    rng, point_count = np.random.default_rng(0), 100_000
    a, b = (
        build_rates(rng.normal(rng.binomial(size, expected_count / 3000, point_count), 50), size, 50, min_count=150)
        for size in (3000, 15_000)
    )
    p_values = compute_point_p_values(a, b, pool_rates(a, b))
    assert np.mean(p_values[np.isfinite(p_values)] <= 0.01) == pytest.approx(0.01, rel=0.2)


def test_compare_rates_term_common_only_at_the_small_site_is_found():
    a, b = build_rates(np.array([100, 200, 300, 400]), 2000), build_rates(np.array([13, 1e4, 1.5e4, 2e4]), 100_000)
    assert compare_rates(a, b, np.random.default_rng(0)).p_value[0] < 1e-6


@pytest.mark.parametrize("scale", [1, 100])
def test_compare_rates_doubled_rates_give_ratio_of_two_at_any_scale(scale):
    counts = scale * np.array([1e4, 2e4, 3e4, 4e4])
    comparison = compare_rates(build_rates(2 * counts, 1e8), build_rates(counts, 1e8), np.random.default_rng(0))
    assert comparison.rate_ratio == pytest.approx(2, abs=0.001)
    assert comparison.rate_ratio_ci_low < comparison.rate_ratio < comparison.rate_ratio_ci_high


@pytest.mark.parametrize(
    ("distance", "different_count", "expected"),
    [(0.03, 1, "3.0 times worse"), (0.005, 1, "2.0 times better"), (0.011, 1, "about as well"), (0.03, 0, "sampling")],
)
def test_describe_control_comparison_states_direction_and_factor(distance, different_count, expected):
    own = {"mean_distance": distance, "noise_distance": np.nan, "tested_count": 2, "different_count": different_count}
    assert expected in describe_control_comparison(own, {"mean_distance": 0.01, "noise_distance": np.nan})
