"""A likelihood-ratio test of membership from a site's correlation curves, on simulated labs.

A cohort's curve is approximately normal around the population's, and a member shifts it by their influence function.
A curve's evidence is the inner product of that influence and the curve's deviation, under the inverse covariance.
"""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import linalg

from benchmarks.membership_scores import compute_max_risk
from omop_topics.analyses.process.shared.moments import Moments
from omop_topics.analyses.process.shared.tables import CURVES
from omop_topics.analyses.process.shared.variables import load_built_in_variables
from omop_topics.analyses.process.site.checks import read_usable_events
from omop_topics.analyses.process.site.lagged_sums import compute_lagged_sums
from omop_topics.analyses.process.site.records import read_variables, select_sources
from omop_topics.analyses.process.site.series import EventTable
from omop_topics.commands.site.context import open_analysis
from omop_topics.exchange.bins import get_float_column
from omop_topics.exchange.policy import CURVE_DECIMALS
from omop_topics.simulate import simulate_site
from omop_topics.site.disclosure.thresholds import apply_disclosure_control

NONMEMBER_COUNT, REFERENCE_COUNT = 1_500, 4_000
STATISTICS = ("r", "mean")
RIDGE = 0.01


def _concat_statistics(sums):
    return np.concatenate([sums.correlation, sums.mean], axis=-1)


def _release_through_gate(sums, person_count, max_person_fraction, policy):
    lag_count = len(sums.pairs)
    curve = CURVES.create_values(
        **{
            "people": person_count,
            "event_days": sums.y[0],
            "max_person_fraction": max_person_fraction,
            "lag": np.arange(lag_count),
        },
        **{"r": sums.correlation, "se": np.nan, "mean": sums.mean, "sd": sums.sd, "pairs": sums.pairs},
        **{"variable": "", "event": ""},
    )
    rows = apply_disclosure_control([curve], policy, person_count).tables[CURVES]
    return np.concatenate([get_float_column(rows, name) for name in STATISTICS]) if len(rows) else None


def _compute_influences(person_sums, is_reference):
    """Return the reference's statistics, and each person's influence on them times the cohort size."""
    mean_sums = Moments(*(sums[is_reference].mean(axis=0) for sums in person_sums))
    perturbed = Moments(*(mean + (sums - mean) / 1000 for mean, sums in zip(mean_sums, person_sums, strict=True)))
    return _concat_statistics(mean_sums), (
        1000 * (_concat_statistics(perturbed) - _concat_statistics(mean_sums))
    ).astype(np.float32)


def _iter_curve_evidence(context, series, events, sizes):
    """Yield ((cohort size, policy name), person indices, each person's evidence and its non-member variance)."""
    series_indices = np.flatnonzero(events.event_day_counts[series.person_indices])
    person_indices = series.person_indices[series_indices]
    event_table = EventTable.from_series([events])
    group_sums = compute_lagged_sums(series, event_table, series_indices, len(series_indices), context.settings.max_lag)
    person_sums = Moments(*group_sums[:, 0].swapaxes(0, 1))
    is_reference = person_indices >= max(sizes) + NONMEMBER_COUNT
    expected, influences = _compute_influences(person_sums, is_reference)
    covariance = influences[is_reference].T @ influences[is_reference] / np.float64(is_reference.sum())
    covariance += np.diag(RIDGE * np.diag(covariance) + 1e-12)
    rounding_variance = np.repeat(
        [100.0 ** -CURVE_DECIMALS[name] / 12 for name in STATISTICS], person_sums.pairs.shape[1]
    )
    for size in sizes:
        member_count = int(np.count_nonzero(person_indices < size))
        sums = Moments(*(moment[:member_count] for moment in person_sums)).sum_groups()
        max_person_fraction = (person_sums.pairs[:member_count] / sums.pairs).max(initial=0)
        releases = {
            "no gate": (_concat_statistics(sums), 0),
            "default": (_release_through_gate(sums, member_count, max_person_fraction, context.policy), 1),
        }
        for policy_name, (statistics, is_rounded) in releases.items():
            if statistics is not None:
                total_covariance = covariance * (1 / member_count + 1 / is_reference.sum()) + np.diag(
                    rounding_variance * is_rounded
                )
                whitening = linalg.inv(linalg.cholesky(total_covariance))
                shifts = influences[~is_reference] @ whitening.astype(np.float32) / member_count
                inner_product = shifts @ ((statistics - expected) @ whitening)
                yield (
                    (size, policy_name),
                    person_indices[~is_reference],
                    np.column_stack([inner_product, np.sum(shifts**2, axis=1)]),
                )


def _compute_risk(evidence, size):
    inner_product, variance = np.vstack([evidence[:size], evidence[-NONMEMBER_COUNT:]]).T
    variants = np.column_stack([inner_product, inner_product - variance / 2, inner_product / np.sqrt(variance + 1e-12)])
    return compute_max_risk(variants, np.arange(len(variants)) < size)


def measure_curves(sizes=(500, 2_000), variables=None):
    """Return the Risk by (cohort size, curve count, policy name), for the first `variables` labs (default: all)."""
    tested_count, labs = max(sizes) + NONMEMBER_COUNT, list(load_built_in_variables("labs"))[:variables]
    evidence, curve_counts = defaultdict(lambda: np.zeros((tested_count, 2))), defaultdict(int)
    risks = {}
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        simulate_site(
            directory / "cdm", "west", people=tested_count + REFERENCE_COUNT, analyses=("process",), notes_per_person=0
        )
        (directory / "site.toml").write_text(
            'name = "west"\ncdm = "cdm"\nledger_dir = "ledger"\n[privacy]\nallow_thresholds = true'
        )
        (directory / "study.toml").write_text(
            f'name = "curves"\n[privacy]\nmechanism = "thresholds"\n[process]\nlabs = {labs}\nnotes = []\n'
        )
        with open_analysis(directory / "site.toml", directory / "study.toml", "process") as context:
            events = read_usable_events(context)
            for variable_number, (_, series) in enumerate(read_variables(context, select_sources(context)), 1):
                for event_series in events.values():
                    for key, person_indices, curve_evidence in _iter_curve_evidence(
                        context, series, event_series, sizes
                    ):
                        evidence[key][person_indices] += curve_evidence
                        curve_counts[key] += 1
                if variable_number in (1, len(labs)):
                    for (size, policy_name), total in evidence.items():
                        risks[size, curve_counts[size, policy_name], policy_name] = _compute_risk(total, size)
    return dict(sorted(risks.items(), key=lambda item: item[0][0]))
