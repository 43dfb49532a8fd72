"""The private release on count matrices in memory: budgets, interval coverage, and the forecast."""

import math
from dataclasses import dataclass
from datetime import date, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from support.memory_curator import MemoryCurator, create_terms
from support.planted_topics import build_disjoint_topics
from support.sensitivity import seed_noise
from support.tiny_cdm import open_tiny_snapshot

from omop_topics.analyses.topics.coordinator.noisy_rates import estimate_rates
from omop_topics.analyses.topics.coordinator.pooling import convert_noisy_score
from omop_topics.analyses.topics.shared.models import align_models
from omop_topics.analyses.topics.shared.privacy_budget import compute_fractions
from omop_topics.analyses.topics.shared.private_scoring import measure_memberships, measure_perplexities
from omop_topics.analyses.topics.shared.private_term_rates import measure_term_counts, select_l2_bound
from omop_topics.analyses.topics.shared.query_parameters import TERM_COUNT_EDGES, ModelSelection, PresenceParameters
from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.site import contributions
from omop_topics.analyses.topics.site.corpus import Corpus, build_requirements, compute_person_weights
from omop_topics.analyses.topics.site.model_vectors import compute_memberships, load_topics, split_tokens_by_person
from omop_topics.exchange.matrices import TopicCounts

TOPICS = build_disjoint_topics(8, 10)
TERMS = create_terms(TOPICS.shape[1])
MODELS = align_models({"network": TopicCounts(TERMS, sparse.csr_array(TOPICS * 5000), TOPICS.sum(axis=0) * 5000)})
SELECTION = ModelSelection(MODELS, ["network"])
MU = 0.71


def draw_population(person_count, seed):
    """Return counts whose record lengths are log-normal, so that clipping affects the longest ones."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(len(TOPICS), 0.15), person_count) @ TOPICS
    return sparse.csr_array(rng.poisson(probabilities * rng.lognormal(2, 0.9, (person_count, 1))))


def create_contributor(counts):
    corpus = Corpus(np.arange(counts.shape[0]), counts, TERMS, {})
    return contributions.PartitionTerms(Settings(), 0, {"standard": corpus}, np.zeros(len(corpus), np.int8), {})


@dataclass
class TopicsCurator(MemoryCurator):
    contributor: object = None

    def compute_contributions(self, query):
        return self.contributor.compute_contributions(query)


def create_curator(counts, mu=MU):
    return TopicsCurator([], mu, contributor=create_contributor(counts))


@pytest.mark.parametrize("refinements", [0, 1, 10])
@pytest.mark.parametrize("settings", [{}, {"compare_codes": False}, {"terms": "source"}, {"domains": ["drugs"]}])
@pytest.mark.parametrize("omitted", [(), ("site_rates", "perplexity")])
def test_compute_fractions_any_settings_sum_to_one(settings, refinements, omitted):
    settings = Settings(**settings, refinements=refinements)
    rounds = [compute_fractions(settings, number, omitted) for number in range(1, settings.round_count + 1)]
    assert math.fsum(fraction for fractions in rounds for fraction in fractions.values()) == pytest.approx(1)


def test_intervals_repeated_samples_and_noise_cover_population_values():
    population, person_count = draw_population(200_000, seed=0), 4000
    fractions = compute_fractions(Settings(), 1) | compute_fractions(Settings(), 2)
    true_rates = {
        "terms": population.sign().mean(axis=0),
        "topics": compute_memberships(population, SELECTION, load_topics(SELECTION), 0.2).mean(axis=0),
    }
    is_covered, rng = {"terms": [], "topics": [], "perplexity": []}, np.random.default_rng(1)
    with seed_noise():
        (true_score,) = measure_perplexities(create_curator(population, mu=1e3), 1, {"all": SELECTION})
        for _ in range(150):
            curator = create_curator(population[rng.integers(0, population.shape[0], person_count)])
            size_sd = math.sqrt(2 / fractions["sizes"]) / MU
            size = rng.normal(person_count, size_sd)
            (terms,) = measure_term_counts(
                curator, PresenceParameters("standard", [TERMS]), 1, fractions["standard_rates"]
            )
            (topics,) = measure_memberships(curator, "rates", fractions["network_rates"], {"all": SELECTION}, 0.2)
            for name, counts, noise_sds in (
                ("terms", terms.person_counts, terms.noise_sds),
                ("topics", topics.columns["people"], topics.columns["people_noise_sd"]),
            ):
                rates = estimate_rates(np.maximum(counts, 0), noise_sds, size, size_sd)
                is_covered[name] += [
                    (rates["rate_ci_low"] <= true_rates[name]) & (true_rates[name] <= rates["rate_ci_high"])
                ]
            (score,) = measure_perplexities(curator, fractions["perplexity"], {"all": SELECTION})
            limits = convert_noisy_score({name: np.ravel(value)[0] for name, value in score.columns.items()})
            is_covered["perplexity"] += [
                limits["perplexity_ci_low"] <= true_score.columns["perplexity"][0] <= limits["perplexity_ci_high"]
            ]
    coverage = {name: np.mean(values) for name, values in is_covered.items()}
    assert 0.93 <= coverage["terms"] <= 0.97
    assert 0.93 <= coverage["topics"] <= 0.97
    # One perplexity per draw, so this range is 95% ± 2.5 standard errors.
    assert 0.905 <= coverage["perplexity"] <= 0.995


def test_select_l2_bound_less_noise_clips_less():
    histogram = 3000 * np.exp(-((np.log(TERM_COUNT_EDGES) - 2.5) ** 2))
    (noisy_bound, noisy_loss), (precise_bound, precise_loss) = (select_l2_bound(histogram, sd) for sd in (50, 0.5))
    assert noisy_bound < precise_bound
    assert noisy_loss > precise_loss


def test_split_tokens_by_person_other_people_removed_split_is_unchanged():
    counts, person_ids = draw_population(500, seed=0), np.arange(500) * 7
    observed, held_out = split_tokens_by_person(counts, person_ids, seed=0)
    assert np.allclose((observed + held_out).toarray(), counts.toarray())
    assert held_out.sum() / counts.sum() == pytest.approx(0.5, abs=0.03)
    assert (split_tokens_by_person(counts[100:], person_ids[100:], seed=0)[1] != held_out[100:]).nnz == 0


def test_compute_person_weights_each_person_is_scaled_to_own_smallest_domain():
    totals = np.array([[10, 100], [2, 50], [0, 80], [0, 0]], float)
    assert compute_person_weights(totals).tolist() == [[1, 0.1], [1, 0.1], [1, 1], [1, 1]]


@pytest.mark.parametrize(("cohort_size", "expected_level"), [(300, "warning"), (50_000, "ok")])
def test_forecast_precision_cohort_size_decides_level(tmp_path, cohort_size, expected_level):
    rows = [
        {"person_id": int(row) + 1, "concept_id": int(column) + 1, "day": date(2020, 1, 1) + timedelta(day)}
        for (row, column), count in draw_population(300, seed=0).todok().items()
        for day in range(count)
    ]
    settings = Settings(k=8)
    with open_tiny_snapshot(tmp_path, build_requirements(settings), condition_occurrence=rows) as snapshot:
        context = SimpleNamespace(settings=settings, snapshot=snapshot)
        (finding,) = contributions.forecast_precision(context, cohort_size, MU)
    assert finding.level == expected_level
    assert "k = 8 needs 6" in finding.message
    assert ("fewer analyses" in finding.fix) == (expected_level == "warning")
