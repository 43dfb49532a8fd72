import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.process_oracle import (
    Patient,
    build_oracle_pairs,
    build_series,
    compute_kernel_curve,
    compute_oracle_curve,
    generate_patients,
)
from omop_topics.analyses.process.shared.curve_basis import (
    CURVE_NORM,
    SQUARES_SCALE,
    WEIGHT_SCALE,
    CurveBasis,
    QueryLayout,
)
from omop_topics.analyses.process.shared.moments import JACKKNIFE_GROUPS
from omop_topics.analyses.process.site.curves import CurveSums
from omop_topics.analyses.process.site.lagged_sums import compute_lagged_sums
from omop_topics.analyses.process.site.person_curves import LANE_COUNT
from omop_topics.analyses.process.site.person_vectors import iter_person_vectors
from omop_topics.analyses.process.site.series import EventTable, VariableSeries


@st.composite
def draw_dense_patient(draw):
    """The day range is narrow, so that events adjoin each other, the tests and the window's ends."""
    days = sorted(draw(st.sets(st.integers(-12, 12), min_size=3, max_size=10)))
    values = draw(st.lists(st.integers(0, 5), min_size=len(days), max_size=len(days)).filter(lambda v: min(v) < max(v)))
    events = sorted(draw(st.sets(st.integers(-15, 15), min_size=1, max_size=8)))
    return Patient(np.array(days), np.array(values, dtype=float), np.array(events))


@given(st.lists(draw_dense_patient(), min_size=1, max_size=4), st.integers(1, 8))
def test_compute_lagged_sums_dense_patients_match_oracle(patients, max_lag):
    variable, events = build_series(patients)
    ((sums,),) = compute_lagged_sums(variable, EventTable.from_series([events]), np.arange(len(patients)), 1, max_lag)
    expected = [(len(x), x.sum(), x @ x, y.sum(), x @ y) for x, y in build_oracle_pairs(patients, max_lag)]
    np.testing.assert_allclose(np.transpose(sums), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("parameters", [{}, {"days": 200, "events": 40}, {"span": 9000}])
def test_compute_curve_with_unusable_patients_matches_oracle(parameters):
    patients = generate_patients(np.random.default_rng(0), 30, effect=1, drift=1, **parameters)
    days, no_events = np.array([1, 5, 9]), np.array([], dtype=int)
    patients += [
        Patient(days[:2], np.array([1.0, 2.0]), days),
        Patient(days, np.full(3, 0.1), days),
        Patient(days, np.array([1.0, 2.0, 4.0]), no_events),
    ]
    curve = compute_kernel_curve(patients)
    assert curve.person_count == 30
    np.testing.assert_allclose(curve.sums.correlation, compute_oracle_curve(patients), rtol=0, atol=1e-9)


def test_from_observations_constant_with_rounding_noise_is_excluded():
    daily_means = np.array([0.1, (0.1 + 0.1 + 0.1) / 3, 0.1])
    assert daily_means.std() > 0
    series = VariableSeries.from_observations(np.array([0]), np.array([3]), np.arange(3), daily_means)
    assert len(series.person_indices) == 0


@pytest.mark.parametrize("partition_count", [3, 250])
def test_merge_partitions_give_the_same_curve_and_similar_errors(partition_count):
    patients = generate_patients(np.random.default_rng(1), 500, effect=1)
    merged, *others = (
        CurveSums.from_series(
            variable, EventTable.from_series([events]), 9, 1, -(-JACKKNIFE_GROUPS // partition_count), np.float32
        )
        for variable, events in (build_series(patients[index::partition_count]) for index in range(partition_count))
    )
    for other in others:
        merged.merge(other)
    curve, expected = merged.compute_curve(0), compute_kernel_curve(patients, 9)
    assert len(merged.groups) == JACKKNIFE_GROUPS
    assert (curve.person_count, curve.max_person_fraction) == (expected.person_count, expected.max_person_fraction)
    np.testing.assert_allclose(curve.sums, expected.sums, atol=1e-9)
    np.testing.assert_allclose(np.sum(merged.groups, axis=0, dtype=float), merged.totals, atol=1e-3)
    np.testing.assert_allclose(curve.se, expected.se, rtol=0.2)


def test_compute_curve_people_without_the_event_do_not_change_it():
    patients = generate_patients(np.random.default_rng(4), 12)
    variable, common_events = build_series(patients)
    _, rare_events = build_series(
        patients[:5] + [patient._replace(events=patient.events[:0]) for patient in patients[5:]]
    )
    curve = CurveSums.from_series(variable, EventTable.from_series([common_events, rare_events]), 3, 1).compute_curve(1)
    expected = compute_kernel_curve(patients[:5], 3)
    assert (curve.person_count, curve.max_person_fraction) == (5, expected.max_person_fraction)
    np.testing.assert_allclose([*curve.sums, curve.se], [*expected.sums, expected.se])


def test_compute_curve_se_matches_leave_one_out_jackknife():
    patients = generate_patients(np.random.default_rng(2), 8)
    replicates = np.array([compute_oracle_curve(patients[:index] + patients[index + 1 :], 3) for index in range(8)])
    np.testing.assert_allclose(compute_kernel_curve(patients, 3).se, np.sqrt(7 * replicates.var(axis=0)))


def test_compute_curve_mean_errors_match_leave_one_out_jackknife():
    patients = generate_patients(np.random.default_rng(2), 8)
    replicates = [compute_kernel_curve(patients[:index] + patients[index + 1 :], 3).sums for index in range(8)]
    statistics = np.array([[sums.correlation, sums.mean] for sums in replicates])
    errors, mean_errors = (statistics - statistics.mean(axis=0)).swapaxes(0, 1).reshape(2, -1)
    curve = compute_kernel_curve(patients, 3)
    assert curve.mean_se == pytest.approx(np.sqrt(7 * np.mean(mean_errors**2)))
    assert curve.error_correlation == pytest.approx(np.corrcoef(errors, mean_errors)[0, 1])


def test_compute_curve_max_person_fraction_is_tight_upper_bound():
    rng = np.random.default_rng(3)
    patients = generate_patients(rng, 20) + generate_patients(rng, 1, days=400, events=10)
    person_pair_counts, total_pair_counts = (
        [pairs.shape[1] for pairs in build_oracle_pairs(group)] for group in (patients[-1:], patients)
    )
    exact_fraction = np.max(np.divide(person_pair_counts, total_pair_counts))
    assert exact_fraction <= compute_kernel_curve(patients).max_person_fraction < 1.2 * exact_fraction


def compute_oracle_vector(layout, patients_by_curve):
    """Return one person's vector from their Patient for each (variable index, event index)."""
    basis = layout.basis
    coefficients, curve_squares, knot_squares = map(np.zeros, layout.shapes)
    for curve, patient in patients_by_curve.items():
        pairs_by_lag = build_oracle_pairs([patient], basis.max_lag)
        scatter = np.array([np.cov(pairs, bias=True) * pairs.shape[1] for pairs in pairs_by_lag])
        knot_values = basis.projection @ scatter[:, 0, 1]
        scale = WEIGHT_SCALE * np.sqrt(np.mean(scatter[:, 0, 0] * scatter[:, 1, 1]))
        coefficients[curve] = [*basis.encoder @ knot_values, scale]
        curve_squares[curve] = np.mean(knot_values**2), scale**2
        knot_squares[curve[1]] += knot_values**2 / len(knot_values)
    norm, squares = np.linalg.norm(coefficients), np.append(curve_squares, knot_squares)
    return np.append(CURVE_NORM * coefficients / norm, SQUARES_SCALE * squares / norm**2)


def assert_vectors_match_oracle(patients, variable_count, max_lag):
    """Person i has the series of patients i, i + 1, ... as variables 1, 2, ..., and their own events as event 1."""
    layout, person_count = QueryLayout(variable_count + 1, 2, CurveBasis(max_lag)), min(len(patients), 2)
    shifted = {
        1 + shift: [
            patients[(index + shift) % len(patients)]._replace(events=patients[index].events)
            for index in range(person_count)
        ]
        for shift in range(variable_count)
    }
    variables = {index: build_series(people)[0] for index, people in shifted.items()}
    no_events = build_series([patient._replace(events=patient.events[:0]) for patient in shifted[1]])[1]
    events = EventTable.from_series([no_events, build_series(shifted[1])[1]])
    (batch,) = iter_person_vectors(layout, variables, events, np.arange(person_count), range(person_count))
    expected = [
        compute_oracle_vector(layout, {(index, 1): people[person] for index, people in shifted.items()})
        for person in range(person_count)
    ]
    np.testing.assert_allclose(batch.vectors.toarray(), expected, rtol=0, atol=1e-9)


@settings(max_examples=25)
@given(st.lists(draw_dense_patient(), min_size=1, max_size=3), st.integers(1, 9))
def test_iter_person_vectors_dense_patients_match_oracle(patients, max_lag):
    assert_vectors_match_oracle(patients, len(patients), max_lag)


@pytest.mark.parametrize(
    ("variable_count", "max_lag", "parameters"),
    [(5, 60, {}), (2, 180, {"days": 200, "events": 40}), (2, 60, {"span": 9000}), (LANE_COUNT + 3, 2, {})],
)
def test_iter_person_vectors_variables_on_different_days_match_oracle(variable_count, max_lag, parameters):
    patients = generate_patients(np.random.default_rng(0), 7, effect=1, drift=1, **parameters)
    assert_vectors_match_oracle(patients, variable_count, max_lag)
