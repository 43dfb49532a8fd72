"""Time and peak memory of each analysis alone, with default settings, as the number of simulated people grows."""

import argparse
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import measure_process, print_table
from benchmarks.studies import draw_seed, simulate_cdm, write_site, write_toml

COMMON_PARAMETERS = {"visits_per_person": 3, "inpatient_share": 0.5, "heavy_people": 3}
PARAMETERS_BY_ANALYSIS = {
    "topics": {"terms": 50_000},
    "process": {"measurements_per_person": 40, "notes_per_person": 3},
    "orders": {"order_items": 1000},
    "cases": {"note_concepts": 10_000, "labels": 3040},
}


def measure_round(directory, cdm, analysis, mechanism):
    """Return the Measurement of round 1 for everyone in `cdm`, start-up and snapshot included."""
    write_site(directory, "site", cdm)
    write_toml(directory / "study.toml", name="benchmark", privacy={"mechanism": mechanism}, **{analysis: {}})
    run = measure_process(sys.executable, "cli", "site run", ("site.toml", "study.toml"), {"out": "out"}, directory)
    shutil.rmtree(directory)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--analyses", nargs="+", choices=list(PARAMETERS_BY_ANALYSIS), default=PARAMETERS_BY_ANALYSIS)
    parser.add_argument("--people", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--cdm-directory", type=Path, help="Keep each simulated CDM here, and reuse it.")
    parser.add_argument("--seed", type=int, default=draw_seed())
    parser.add_argument("--quick", action="store_true", help="5,000 and 50,000 people.")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        for analysis in options.analyses:
            rows, parameters = [], COMMON_PARAMETERS | PARAMETERS_BY_ANALYSIS[analysis]
            for person_count in [5000, 50_000] if options.quick else options.people:
                cdm = (options.cdm_directory or Path(temporary)).resolve() / f"{analysis}-{person_count}-{options.seed}"
                if not cdm.exists():
                    simulate_cdm(cdm, people=person_count, seed=options.seed, analyses=[analysis], **parameters)
                for mechanism in ("thresholds", "differential"):
                    run = measure_round(Path(temporary, "site"), cdm, analysis, mechanism)
                    rows.append([person_count, mechanism, run.seconds, round(run.peak_mb)])
                    print(*rows[-1], file=sys.stderr)
            title = f"{analysis}: round 1 from Parquet, simulated with seed {options.seed}"
            print_table(title, ["People", "Mechanism", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
