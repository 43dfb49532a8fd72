"""A direct implementation of the lagged correlation, one patient and lag at a time, and synthetic patients."""

from typing import NamedTuple

import numpy as np

from omop_topics.analyses.process.coordinator.pooling import pool_curves
from omop_topics.analyses.process.shared.tables import CURVES, MEAN_ERRORS
from omop_topics.analyses.process.site.analysis import build_curve_values
from omop_topics.analyses.process.site.curves import CurveSums
from omop_topics.analyses.process.site.series import EventSeries, EventTable, VariableSeries
from omop_topics.exchange.policy import DisclosurePolicy
from omop_topics.site.disclosure.thresholds import apply_disclosure_control


class Patient(NamedTuple):
    days: np.ndarray
    values: np.ndarray
    events: np.ndarray


def build_oracle_pairs(patients, max_lag=60):
    """Return an array of shape (2, pair) for each lag: the variable and the event series."""
    pairs_by_lag = [[] for _ in range(2 * max_lag + 1)]
    for days, values, events in patients:
        if len(days) < 3 or values.min() == values.max() or len(events) == 0:
            continue
        standardized = (values - values.mean()) / values.std()
        event_days = np.unique(np.concatenate([events - 1, events, events + 1]))
        event_values = np.isin(event_days, events).astype(float)
        for lag_pairs, lag in zip(pairs_by_lag, range(-max_lag, max_lag + 1), strict=True):
            paired_days = np.union1d(days, event_days + lag)
            x, y = np.interp(paired_days, days, standardized), np.interp(paired_days, event_days + lag, event_values)
            lag_pairs.append((x, y))
    return [np.hstack(lag_pairs) for lag_pairs in pairs_by_lag]


def compute_oracle_curve(patients, max_lag=60):
    return np.array([np.corrcoef(pairs)[0, 1] for pairs in build_oracle_pairs(patients, max_lag)])


def generate_patients(rng, patient_count, *, days=12, events=2, span=400, effect=0.0, lag=-5, drift=0.0):
    """Return synthetic patients, half of whose tests are near events.

    `effect` is the height of a Gaussian peak at `lag`, and `drift` the amplitude of a slow sinusoid.
    """
    patients = []
    for _ in range(patient_count):
        event_days = np.unique(rng.integers(0, span, 1 + rng.poisson(events - 1)))
        near_days = rng.choice(event_days, 1 + rng.poisson(days / 2))
        uniform_days = rng.integers(0, span, 2 + rng.poisson(days / 2))
        test_days = np.unique(np.append(near_days + rng.integers(-10, 11, len(near_days)), uniform_days))
        gaussian_peaks = np.exp(-0.5 * (test_days[:, None] - event_days - lag) ** 2).sum(axis=1)
        drift_values = drift * np.sin(test_days / 40 + rng.uniform(0, 2 * np.pi))
        values = rng.normal(size=len(test_days)) + effect * gaussian_peaks + drift_values
        patients.append(Patient(test_days, rng.normal(100, 10) + rng.uniform(1, 5) * values, event_days))
    return patients


def build_series(patients):
    days, values, events = zip(*patients, strict=True)
    person_indices, day_counts = np.arange(len(patients)), np.array(list(map(len, days)))
    event_person_indices = np.repeat(person_indices, list(map(len, events)))
    return (
        VariableSeries.from_observations(person_indices, day_counts, np.concatenate(days), np.concatenate(values)),
        EventSeries.from_events(event_person_indices, np.concatenate(events), len(patients)),
    )


def compute_kernel_curve(patients, max_lag=60):
    variable, events = build_series(patients)
    return CurveSums.from_series(variable, EventTable.from_series([events]), max_lag, seed=1).compute_curve(0)


def release_and_pool(sites, max_lag=60):
    """Return the CurveSet of one variable and event, after passing each site's patients through the gate."""
    policy, curves, mean_errors = DisclosurePolicy(min_cell_count=11), {}, {}
    for index, patients in enumerate(sites):
        values = build_curve_values(compute_kernel_curve(patients, max_lag), variable="lab", event="admission")
        tables = apply_disclosure_control(values, policy, len(patients)).tables
        curves[f"site{index}"], mean_errors[f"site{index}"] = tables[CURVES], tables[MEAN_ERRORS]
    return pool_curves(curves, mean_errors, ["lab"], ["admission"], max_lag)


HETEROGENEOUS_SITES = ({"days": 4, "events": 8}, {"days": 60, "events": 1}, {"days": 12, "events": 2, "span": 3000})
"""Many events and few tests; few events and many tests; long records."""
