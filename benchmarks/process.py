"""The process analysis: the kernel against the oracle, and the accuracy of pooled curves."""

import numpy as np

from benchmarks.measure import measure_call, parse_quick_flag, print_table
from benchmarks.process_oracle import (
    HETEROGENEOUS_SITES,
    compute_kernel_curve,
    compute_oracle_curve,
    generate_patients,
    release_and_pool,
)

ONE_EVENT_EACH = ({"days": 6, "events": 1}, {"days": 4, "events": 1.2})


def compare_kernel_with_oracle(person_count):
    rows = []
    for label, parameters in (
        ("12 tests, 2 events", {}),
        ("200 tests, 40 events", {"days": 200, "events": 40, "span": 3000}),
    ):
        patients = generate_patients(np.random.default_rng(0), person_count, effect=1, drift=1, **parameters)
        oracle = measure_call(compute_oracle_curve, patients)
        compute_kernel_curve(patients[:5])
        kernel_seconds = min(measure_call(compute_kernel_curve, patients).seconds for _ in range(5))
        difference = np.abs(compute_kernel_curve(patients).sums.correlation - oracle.value).max()
        rows.append(
            (
                label,
                person_count,
                oracle.seconds,
                kernel_seconds,
                round(oracle.seconds / kernel_seconds),
                f"{difference:.0e}",
            )
        )
    columns = ["A patient has", "Patients", "Oracle, s", "Kernel, s", "Times faster", "Largest difference"]
    print_table("Process: one curve on one thread, with standardization and standard errors", columns, rows)


def generate_network(rng, person_count, site_parameters, effects):
    """Return exactly `person_count` usable patients for each site."""
    sites = [
        generate_patients(rng, 2 * person_count, effect=effect, drift=1, **parameters)
        for parameters, effect in zip(site_parameters, effects, strict=True)
    ]
    return [[patient for patient in site if len(patient.days) >= 3][:person_count] for site in sites]


def measure_pooling_accuracy(trial_count):
    rng, rows = np.random.default_rng(1), []
    for label, person_count, site_parameters, effects in (
        ("Three heterogeneous sites", 20, HETEROGENEOUS_SITES, (2, 0, -1)),
        ("Three heterogeneous sites", 100, HETEROGENEOUS_SITES, (2, 0, -1)),
        ("Two sites, about one event per person, opposite effects", 20, ONE_EVENT_EACH, (2, -2)),
        ("Two sites, about one event per person, opposite effects", 100, ONE_EVENT_EACH, (2, -2)),
    ):
        errors, coverage = [], []
        for _ in range(trial_count):
            sites = generate_network(rng, person_count, site_parameters, effects)
            central = compute_kernel_curve([patient for site in sites for patient in site]).sums.correlation
            errors.append(np.abs(release_and_pool(sites).r[0, 0, 0] - central).max())
            null_curves = release_and_pool(
                generate_network(rng, person_count, site_parameters, [0] * len(site_parameters))
            )
            coverage.append(np.abs(null_curves.r) <= null_curves.compute_margin())
        coverage = 100 * np.array(coverage)
        rows.append(
            (label, person_count, np.median(errors), max(errors), coverage[:, 1:].mean(), coverage[:, 0].mean())
        )
    columns = ["Network", "People per site", "Error, median", "Error, worst", "Site coverage, %", "Network coverage, %"]
    title = (
        f"Process: pooled curves against a central run; coverage of 95% intervals under the null ({trial_count} trials)"
    )
    print_table(title, columns, rows)


def main(quick=False):
    compare_kernel_with_oracle(100 if quick else 1000)
    measure_pooling_accuracy(5 if quick else 40)


if __name__ == "__main__":
    main(parse_quick_flag(__doc__, "a tenth of the patients, and fewer trials"))
