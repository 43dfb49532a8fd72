"""Order prediction under differential privacy on simulated people: AUC, interval coverage and the round's time."""

import math
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np

import omop_topics
from benchmarks.measure import parse_quick_flag, print_table
from benchmarks.studies import write_toml
from omop_topics.analyses.orders.coordinator.noisy_statistics import compute_standard_error
from omop_topics.analyses.orders.shared import private_release, tables
from omop_topics.analyses.orders.shared.protocol import is_order
from omop_topics.analyses.orders.shared.queries import RankingTask
from omop_topics.analyses.orders.site.admissions import read_admissions
from omop_topics.analyses.orders.site.contributions import create_contributor
from omop_topics.analyses.orders.site.folds import build_released_fold
from omop_topics.commands.site.context import open_analysis
from omop_topics.privacy.analysis import ReleaseContext
from omop_topics.privacy.intervals import Z_95
from omop_topics.privacy.queries import NoisySum
from omop_topics.simulate import simulate_site
from tests.support.memory_curator import MemoryCurator
from tests.support.sensitivity import seed_noise

MU = math.sqrt(0.24)
"""The analysis's own μ in a study of four analyses at μ = 1."""
EXACT_TOPIC_COUNT = 16
SIMULATION = {"visits_per_person": 1, "inpatient_share": 1, "order_items": 1000, "conditions_per_person": 2}


@dataclass
class ContributorCurator(MemoryCurator):
    contributor: object = None

    def compute_contributions(self, query):
        partitions = self.contributor.get_partitions(query)
        return chain.from_iterable(partitions.map(lambda partition: list(partition.compute_contributions(query))))

    def get_names(self, terms):
        return self.contributor.get_names(terms)


def write_settings(directory, cdm, mechanism):
    directory.mkdir()
    site = write_toml(
        directory / "site.toml", name="bench", cdm=str(cdm), ledger_dir="ledger", privacy={"allow_thresholds": True}
    )
    return site, write_toml(directory / "study.toml", name="bench", seed=0, privacy={"mechanism": mechanism}, orders={})


def measure_accuracy(context, draw_count):
    """Print AUC and precision, and return the last draw's per-person metrics at the longest horizon."""
    fold = build_released_fold(read_admissions(context))
    exact = fold.score_model(fold.fit_model((EXACT_TOPIC_COUNT,)).model)
    exact_orders = list(filter(is_order, fold.definition.terms))
    contributor, draws = create_contributor(context), []
    for draw in range(draw_count):
        curator = ContributorCurator([], MU, contributor=contributor)
        with seed_noise(draw):
            rows = private_release.build_release(
                ReleaseContext(context.study, context.settings, "bench", 11, 1, 0, curator)
            )
        released = [table_rows for table_rows in rows if table_rows.table is tables.NOISY_METRICS][-1].columns["mean"]
        query = curator.queries[-1]
        own_task = query.parameters.task
        task = RankingTask(own_task.methods, exact_orders, at_set_uses=False)
        partitions = contributor.get_partitions(replace(query, parameters=replace(query.parameters, task=task)))
        values = np.concatenate(list(partitions.map(lambda partition: partition.metrics[:, -1])))
        sizes = len(task.methods[0].model.counts), len(own_task.candidates)
        draws.append([*sizes, *released[:2], *np.nanmean(values, axis=0)[:2]])
    means, sds = np.mean(draws, axis=0).tolist(), np.std(draws, axis=0, ddof=1).tolist()
    print_table(
        f"Orders at μ = {MU:.2f}, over {draw_count} noise draws",
        ["Model", "Topics", "Candidates", "AUC", "SD", "Precision"],
        [
            *(
                [f"exact {method}", EXACT_TOPIC_COUNT, len(exact_orders), auc, "", precision]
                for method in ("topics", "popularity")
                for auc, precision, _ in [np.nanmean(exact[method][:, -1], axis=0).tolist()]
            ),
            ["private, on the exact model's candidates", means[0], len(exact_orders), means[4], sds[4], means[5]],
            ["private, as released", means[0], means[1], means[2], sds[2], means[3]],
        ],
    )
    return values[~np.isnan(values[:, 0])]


def measure_coverage(values, draw_count):
    """Resample people from `values`, add noise, and count the intervals that contain the mean of `values`."""
    rng, encoding = np.random.default_rng(0), private_release.create_encoding(2, [(0, 1)])
    vectors, means = encoding.encode_values(values), values.mean(axis=0)
    noise_sd = encoding.l2_bound / (MU * math.sqrt(private_release.LONGEST_HORIZON_FRACTION))
    rows = []
    for person_count in (250, 2500, 7500):
        is_covered = []
        for _ in range(draw_count):
            sums = vectors[rng.integers(len(vectors), size=person_count)].sum(axis=0)
            moments = encoding.estimate_moments(NoisySum(rng.normal(sums, noise_sd), noise_sd))
            is_covered.append(
                [
                    abs(mean - expected) <= Z_95 * compute_standard_error(sd, variance, result.people)
                    for result, truth in zip(moments, (means, means[:3] - means[3:]), strict=True)
                    for mean, sd, variance, expected in zip(
                        result.mean, result.mean_noise_sd, result.variance, truth, strict=True
                    )
                ]
            )
        coverage = np.mean(is_covered, axis=0)
        rows.append([person_count, *(f"{value:.1%}" for value in (coverage.mean(), coverage.min(), coverage.max()))])
    print_table("Coverage of 95% intervals: 6 means and 3 differences", ["Scored people", "Mean", "Min", "Max"], rows)


def measure_time(directory, cdm):
    """Time round 1 with OpenDP's noise, on an existing snapshot and with orders as the only analysis."""
    rows = []
    for mechanism in ("thresholds", "differential"):
        settings = write_settings(directory / mechanism, cdm, mechanism)
        with open_analysis(*settings, "orders"):
            pass
        start = process_time()
        omop_topics.site_run(*settings, directory / mechanism / "outbox")
        rows.append([mechanism, process_time() - start])
    print_table("Round 1 at a site", ["Mechanism", "CPU seconds"], rows)


def main(quick=False):
    with TemporaryDirectory() as name:
        directory = Path(name)
        person_count, site_index = (10_000, 1) if quick else (30_000, 0)
        cdm = simulate_site(
            directory / "cdm", people=person_count, site_index=site_index, analyses=["orders"], **SIMULATION
        ).folder
        with open_analysis(*write_settings(directory / "accuracy", cdm, "differential"), "orders") as context:
            values = measure_accuracy(context, 2 if quick else 3)
        measure_coverage(values, 200 if quick else 2000)
        if not quick:
            measure_time(directory, cdm)


if __name__ == "__main__":
    main(parse_quick_flag(__doc__, "10,000 other people, and fewer draws"))
