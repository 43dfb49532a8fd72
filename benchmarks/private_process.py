"""The process analysis under differential privacy: error against the exact curves, and interval coverage."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse

from benchmarks.measure import parse_quick_flag, print_table
from omop_topics.analyses.process.coordinator.noisy_pooling import pool_noisy_curves
from omop_topics.analyses.process.coordinator.site_differences import SIGNIFICANCE_LEVEL, compute_site_differences
from omop_topics.analyses.process.shared.moments import Moments
from omop_topics.analyses.process.shared.private_release import build_query, decode_answer
from omop_topics.analyses.process.site.curves import CurveSums
from omop_topics.analyses.process.site.person_vectors import iter_person_vectors
from omop_topics.analyses.process.site.records import read_events, read_variables, select_sources
from omop_topics.analyses.process.site.series import EventTable
from omop_topics.commands.site.context import open_analysis
from omop_topics.privacy.queries import NoisySum
from omop_topics.simulate import simulate_site
from omop_topics.site.disclosure.noise_gate import build_noisy_tables

MU = math.sqrt(0.12)
"""The analysis's own μ in a study of four analyses at μ = 1."""


def read_series(directory):
    """Return the settings, and the series of the 24 labs and 5 events, of the CDM in `directory`/cdm."""
    (directory / "site.toml").write_text('name = "west"\ncdm = "cdm"\nledger_dir = "ledger"\n')
    (directory / "study.toml").write_text('name = "curves"\n[process]\nnotes = []\n')
    with open_analysis(directory / "site.toml", directory / "study.toml", "process") as context:
        variables = [series for _, series in read_variables(context, select_sources(context))]
        return context.settings, variables, list(read_events(context).values())


def compute_bounded_vectors(settings, variables, events):
    """Return each person's vector, clipped to norm 1 as in the gate."""
    person_ids = np.arange(len(events[0].event_day_counts))
    layout = build_query(settings).parameters
    batches = iter_person_vectors(
        layout, dict(enumerate(variables)), EventTable.from_series(events), person_ids, range(len(person_ids))
    )
    vectors = sparse.vstack([batch.vectors for batch in batches], format="csr")
    return sparse.diags_array(1 / np.maximum(np.sqrt(vectors.power(2).sum(axis=1)), 1)) @ vectors


def release_and_pool(settings, site_sums, noise_sd, rng):
    """Return the CurveSet of sites with the exact sums `site_sums`, after adding noise and rounding."""
    tables = {
        f"site{index}": build_noisy_tables(
            decode_answer(settings, NoisySum(sums + rng.normal(0, noise_sd, len(sums)), noise_sd)), 11
        )
        for index, sums in enumerate(site_sums)
    }
    return pool_noisy_curves(tables, dict.fromkeys(tables, ()), settings)


def measure_accuracy(settings, variables, events, draw_count):
    rng, vectors = np.random.default_rng(0), compute_bounded_vectors(settings, variables, events)
    person_count, sums = vectors.shape[0], vectors.sum(axis=0)
    event_table = EventTable.from_series(events)
    totals = [CurveSums.from_series(series, event_table, settings.max_lag, 1).totals for series in variables]
    pearson = Moments(*np.moveaxis(totals, 2, 0)).correlation
    noiseless = release_and_pool(settings, [sums], 1e-9, rng).r[0]
    draws = [release_and_pool(settings, [sums], 1 / MU, rng) for _ in range(draw_count)]

    def format_rms(estimates, reference):
        # A curve that is too noisy to estimate counts as 0.
        errors = [np.sqrt(np.mean((np.nan_to_num(estimate) - reference) ** 2)) for estimate in estimates]
        return f"{np.mean(errors):.4f} ± {np.std(errors):.4f}"

    estimates = {
        "Shrunken": [draw.r[0] for draw in draws],
        "Unshrunken": [draw.unbiased_r[0] for draw in draws],
        "No noise": [noiseless],
    }
    print_table(
        f"Process: RMS error of {pearson[..., 0].size} curves of {person_count:,} people ({draw_count} draws)",
        ["Estimate", "Against the exact Pearson curve", "Against the same statistic without noise"],
        [(name, format_rms(values, pearson), format_rms(values, noiseless)) for name, values in estimates.items()],
    )
    rows = []
    for site_size, site_count in (2_000, 1), (10_000, 1), (10_000, 3), (300_000, 1):
        coverage, difference_rates = [], []
        for _ in range(draw_count):
            # Sites are drawn with replacement, so the simulated people are the population.
            site_sums = rng.poisson(site_size / person_count, (site_count, person_count)) @ vectors
            curves = release_and_pool(settings, site_sums, 1 / MU, rng)
            lower, upper = (limit[0] for limit in curves.compute_interval())
            coverage.append([((lower <= r) & (r <= upper))[curves.is_released[0]].mean() for r in (noiseless, pearson)])
            difference_rates += [row.p_value < SIGNIFICANCE_LEVEL for row in compute_site_differences(curves)]
        false_positive_rate = f"{np.mean(difference_rates):.1%}" if difference_rates else "-"
        rows.append(
            (site_size, site_count, *(f"{value:.1%}" for value in np.mean(coverage, axis=0)), false_positive_rate)
        )
    columns = [
        "People per site",
        "Sites",
        "Covers the population's statistic",
        "Covers its Pearson curve",
        "Sites differ, p < 0.01",
    ]
    print_table("Process: coverage of 95% intervals, with sampling and noise", columns, rows)


def main(quick=False):
    with TemporaryDirectory() as name:
        simulate_site(
            Path(name) / "cdm",
            "east",
            people=2_000 if quick else 10_000,
            site_index=1,
            analyses=("process",),
            notes_per_person=0,
        )
        measure_accuracy(*read_series(Path(name)), draw_count=3 if quick else 10)


if __name__ == "__main__":
    main(parse_quick_flag(__doc__, "a fifth of the people, and fewer draws"))
