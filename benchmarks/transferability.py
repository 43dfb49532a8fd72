"""The transferability test's false-positive rate, power and interval coverage, on simulated sites of unequal size.

Sites are resampled from one simulated population, under one fixed model. People's vectors, their clipping and summing,
the release and the coordinator's estimates are the product's. There is no ledger, and NumPy draws the Gaussian noise in
place of OpenDP.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import sparse
lazy from support.memory_curator import MemoryCurator, create_terms
lazy from support.sensitivity import seed_noise

from benchmarks.measure import parse_quick_flag, print_table
from benchmarks.studies import draw_seed
from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates
from omop_topics.analyses.topics.coordinator.permutation_test import SIGNIFICANCE_LEVEL
from omop_topics.analyses.topics.coordinator.rate_comparison import compare_rates, pool_rates, select_ratio_points
from omop_topics.analyses.topics.coordinator.site_rates import build_term_rates, build_topic_rates
from omop_topics.analyses.topics.coordinator.transferability import CODE_BIN_COUNT, fit_rates
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.models import align_models
from omop_topics.analyses.topics.shared.privacy_budget import compute_fractions
from omop_topics.analyses.topics.shared.private_release import _measure_sizes
from omop_topics.analyses.topics.shared.private_scoring import measure_memberships
from omop_topics.analyses.topics.shared.private_term_rates import measure_term_counts
from omop_topics.analyses.topics.shared.query_parameters import MembershipParameters, ModelSelection, PresenceParameters
from omop_topics.analyses.topics.shared.settings import DEFAULT_GROUP, Settings
from omop_topics.analyses.topics.site.contributions import PartitionTerms
from omop_topics.analyses.topics.site.corpus import Corpus
from omop_topics.common.settings_types import NETWORK
from omop_topics.coordinator.analysis import CoordinatorContext
from omop_topics.exchange.archive import Archive
from omop_topics.exchange.manifest import Manifest
from omop_topics.exchange.matrices import TopicCounts
from omop_topics.exchange.policy import DisclosurePolicy
from omop_topics.privacy.queries import SumQuery
from omop_topics.site.disclosure.contribution_bounds import Contributions
from omop_topics.site.disclosure.noise_gate import build_noisy_tables
from omop_topics.site.disclosure.thresholds import apply_disclosure_control
from omop_topics.study.settings import StudySettings

POPULATION_SIZE, TOPIC_COUNT, TERM_COUNT = 20_000, 12, 300
POLICY = DisclosurePolicy(min_cell_count=11)
MU = 0.5
"""The topics analysis's own μ: a quarter of the default study's μ²."""
PLANTED_RATIO = 1.5
SETTINGS = Settings(compare_codes=False)
SMALL_SIZES = 2000, 5000
"""The range of the smaller site's size. The other site is 2 to 5 times as large."""


class Population:
    """People whose terms are correlated through their topics and through overdispersed record lengths."""

    def __init__(self, rng):
        topics = rng.dirichlet(np.full(TERM_COUNT, 0.05), TOPIC_COUNT)
        weights = rng.dirichlet(np.geomspace(0.03, 0.3, TOPIC_COUNT), POPULATION_SIZE)
        lengths = 1 + rng.negative_binomial(1.5, 0.1, POPULATION_SIZE)
        counts = sparse.csr_array(rng.poisson(lengths[:, None] * weights @ topics).astype(np.float64))
        self.terms = create_terms(TERM_COUNT)
        model = (lengths @ weights)[:, None] * topics + 0.01
        self.models = align_models({NETWORK: TopicCounts(self.terms, sparse.csr_array(model), model.sum(axis=0))})
        self.selection = ModelSelection(self.models, [NETWORK])
        self.corpus = Corpus(np.arange(POPULATION_SIZE), counts, self.terms, {})
        self._contributor = PartitionTerms(
            SETTINGS, 0, {SETTINGS.terms: self.corpus}, np.zeros(POPULATION_SIZE, int), {}
        )
        self._vectors = {}
        query = SumQuery(name="topics", fraction=1, size=TOPIC_COUNT, parameters=MembershipParameters([self.selection]))
        self.indicators = {"topics": self.get_vectors(query), "terms": counts.sign()}

    def get_vectors(self, query):
        """Return each person's unbounded vector. It depends on their record alone, so all sites share it."""
        if query.name not in self._vectors:
            batches = list(self._contributor.compute_contributions(query))
            vectors = sparse.vstack([sparse.csr_array(batch.vectors) for batch in batches], "coo")
            # A batch may omit the people whose vector is zero.
            rows = np.concatenate([batch.person_ids for batch in batches])[vectors.row]
            shape = POPULATION_SIZE, vectors.shape[1]
            self._vectors[query.name] = sparse.csr_array((vectors.data, (rows, vectors.col)), shape)
        return self._vectors[query.name]


def release_noisy(population, rows):
    """Return the released tables of the site with the people in `rows`, under differential privacy."""
    curator, fractions = MemoryCurator([], MU), compute_fractions(SETTINGS, 1) | compute_fractions(SETTINGS, 2)
    curator.compute_contributions = lambda query: [
        Contributions(np.arange(len(rows)), population.get_vectors(query)[rows])
    ]
    context = SimpleNamespace(settings=SETTINGS, curator=curator, min_cell_count=POLICY.min_cell_count)
    presence = PresenceParameters(SETTINGS.terms, [population.terms])
    ((terms, counts, noise_sds),) = measure_term_counts(curator, presence, 1, fractions[f"{SETTINGS.terms}_rates"])
    selections = {DEFAULT_GROUP: population.selection}
    noisy_rows = [
        *_measure_sizes(context, fractions["sizes"]).values(),
        *measure_memberships(curator, "topics", fractions["network_rates"], selections, SETTINGS.threshold),
        tables.NOISY_TERM_PEOPLE.create_rows(
            group=DEFAULT_GROUP, level=SETTINGS.terms, term=terms, name=terms, people=counts, people_noise_sd=noise_sds
        ),
    ]
    return build_noisy_tables(noisy_rows, POLICY.min_cell_count)


def release_binned(population, rows):
    """Return the released tables of the site with the people in `rows`, under thresholds."""
    multiplicities, terms = np.bincount(rows, minlength=POPULATION_SIZE), population.terms
    counts = {level: (multiplicities @ vectors).astype(int) for level, vectors in population.indicators.items()}
    common = {"denominator": len(rows), "group": DEFAULT_GROUP}
    values = [
        tables.GROUP_SIZE.create_values(people=len(rows), denominator=None, group=DEFAULT_GROUP),
        tables.SAMPLE_SIZE.create_values(people=len(rows), denominator=None, group=DEFAULT_GROUP),
        tables.ASSIGNED.create_values(people=counts["topics"], topic=np.arange(TOPIC_COUNT), model=NETWORK, **common),
        tables.TERM_PEOPLE.create_values(
            term=terms, name=terms, people=counts["terms"], level=SETTINGS.terms, **common
        ),
    ]
    return apply_disclosure_control(values, POLICY, len(rows)).tables


def build_aggregates(population, mechanism, site_rows):
    """Return what the coordinator has after each site's release. One result stands for both rounds."""
    release_site, manifest = (
        release_binned if mechanism == "thresholds" else release_noisy,
        Manifest.model_construct(rule=POLICY),
    )
    results = {
        f"site{index:05}": Archive(
            "", manifest, "", {table.name: (table, rows) for table, rows in release_site(population, people).items()}
        )
        for index, people in enumerate(site_rows)
    }
    study = StudySettings(name="benchmark", privacy={"mechanism": mechanism})
    context = CoordinatorContext(study, SETTINGS, Path(), {1: results, 2: results}, {})
    return GroupAggregates(context, DEFAULT_GROUP, population.models, {}, {}, {})


class Outcome(NamedTuple):
    """Means over the pairs."""

    rejection_rate: float
    distance_ratio: float
    """The distance over the null distance."""
    coverage: float
    """Of the true rate ratio by its 95% interval."""


def evaluate_pairs(site_rates, true_log_ratios, bin_count, rng):
    """Return the Outcome of comparing each even row of `site_rates` with the next row."""
    a, b = (site_rates.select_sites(np.arange(start, len(site_rates.rates), 2)) for start in (0, 1))
    comparison = compare_rates(a, b, rng, bin_count, 5)
    is_used = select_ratio_points(a, b, pool_rates(a, b))
    true_ratios = np.exp(np.sqrt(is_used @ true_log_ratios**2 / is_used.sum(axis=1)))
    return Outcome(
        np.mean(comparison.p_value <= SIGNIFICANCE_LEVEL),
        np.nanmean(fit_rates(a.rates, b.rates, bin_count).distances, axis=1).mean() / comparison.null_distance.mean(),
        np.mean((comparison.rate_ratio_ci_low <= true_ratios) & (true_ratios <= comparison.rate_ratio_ci_high)),
    )


def simulate_pairs(pair_count, topic_ratios=1.0, *, seed=0, small_sizes=SMALL_SIZES):
    """Return an Outcome by mechanism and level. `topic_ratios` oversample each topic's people at the smaller site."""
    rng = np.random.default_rng(seed)
    population = Population(rng)
    weights = np.exp(population.indicators["topics"] @ np.log(np.broadcast_to(topic_ratios, TOPIC_COUNT)))
    weights /= weights.mean()
    site_rows = []
    for size in rng.integers(*small_sizes, pair_count):
        site_rows.append(np.repeat(np.arange(POPULATION_SIZE), rng.multinomial(size, weights / POPULATION_SIZE)))
        site_rows.append(rng.integers(POPULATION_SIZE, size=size * rng.integers(2, 6)))
    log_ratios = {
        level: np.log((weights @ vectors + 1e-9) / (np.ones(POPULATION_SIZE) @ vectors + 1e-9))
        for level, vectors in population.indicators.items()
    }
    outcomes = {}
    for mechanism in ("differential", "thresholds"):
        with seed_noise(rng):
            aggregates = build_aggregates(population, mechanism, site_rows)
        topic_rates = build_topic_rates(aggregates, NETWORK, list(aggregates.group_sizes))
        outcomes[mechanism, "topics"] = evaluate_pairs(topic_rates, log_ratios["topics"], None, rng)
        term_indices = np.searchsorted(population.terms, aggregates.term_person_counts[SETTINGS.terms].terms)
        outcomes[mechanism, "terms"] = evaluate_pairs(
            build_term_rates(aggregates, SETTINGS.terms), log_ratios["terms"][term_indices], CODE_BIN_COUNT, rng
        )
    return outcomes


def plant_one_topic(ratio=PLANTED_RATIO):
    return np.where(np.arange(TOPIC_COUNT) == TOPIC_COUNT // 2, ratio, 1)


def main(quick=False):
    seed, population_count = draw_seed(), 1 if quick else 5
    scenarios = {
        "One population": (200, 1.0),
        f"One topic {PLANTED_RATIO} times": (40, plant_one_topic()),
        "Every topic 0.7 to 1.4 times": (40, np.resize(np.geomspace(0.7, 1.4, 4), TOPIC_COUNT)),
    }
    rows = []
    for name, (pair_count, topic_ratios) in scenarios.items():
        runs = [simulate_pairs(pair_count, topic_ratios, seed=[seed, index]) for index in range(population_count)]
        for key in runs[0]:
            rate, ratio, coverage = np.mean([run[key] for run in runs], axis=0)
            rows.append([name, pair_count * population_count, *key, f"{rate:.1%}", f"{ratio:.2f}", f"{coverage:.1%}"])
    print_table(
        f"Transferability: pairs of sites from {population_count} populations, simulated with seed {seed}",
        ["Sites", "Pairs", "Mechanism", "Level", "Different at 0.05", "Distance / null distance", "Interval coverage"],
        rows,
    )


if __name__ == "__main__":
    main(parse_quick_flag(__doc__))
