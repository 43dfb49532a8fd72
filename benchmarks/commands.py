"""A site's commands with all four analyses, side by side with the first release, on freshly simulated sites."""

import argparse
import io
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import numpy as np
import pyarrow.csv

from benchmarks.baseline import get_baseline_python
from benchmarks.measure import measure_process, print_table
from benchmarks.studies import ALLOW_THRESHOLDS, THRESHOLDS, draw_seed, simulate_cdm, write_toml
from omop_topics.registry.specs import SPECS

SIMULATOR_PARAMETERS = {
    **{"visits_per_person": 3, "inpatient_share": 0.45, "heavy_people": 3, "terms": 4000},
    **{"measurements_per_person": 40, "notes_per_person": 3, "order_items": 500, "note_concepts": 1500},
}
ROUND_1, ROUND_2, REQUEST = "site run, round 1", "site run, round 2", "coordinator run, request"


def write_settings(directory, cdm, mechanism):
    """Write site.toml and study.toml. A `mechanism` of None is the first release's, which had only thresholds."""
    site_privacy = {"ledger_dir": "ledger", "privacy": ALLOW_THRESHOLDS} if mechanism else {}
    study_privacy = {"privacy": THRESHOLDS} if mechanism == "thresholds" else {}
    orders = {name: str(cdm / f"{name}.csv") for name in ("order_sets", "order_set_uses")}
    cases = {"labels": str(cdm / "labels.csv")}
    write_toml(directory / "site.toml", name="site", cdm=str(cdm), **site_privacy, orders=orders, cases=cases)
    analyses = {name: {} for name in SPECS}
    write_toml(directory / "study.toml", name="benchmark", **study_privacy, cohort={"visits": "inpatient"}, **analyses)


def list_commands(cdm):
    """Return each command's arguments and options, in the order of a study."""
    visit_id = pyarrow.csv.read_csv(cdm / "labels.csv")["visit_occurrence_id"][0].as_py()
    settings, request = ("site.toml", "study.toml"), "out/request.round2.zip"
    return {
        "site check": (settings, {}),
        ROUND_1: (settings, {"out": "inbox"}),
        "site review": (("inbox/site.round1.zip",), {}),
        REQUEST: (("study.toml", "inbox"), {"out": "out"}),
        ROUND_2: (("site.toml", request), {"out": "inbox"}),
        "site covariates": ((*settings, request), {}),
        "site suggest": (settings, {"visit": visit_id}),
        "site cases": (settings, {}),
    }


def read_rows(directory, table):
    with ZipFile(directory / "inbox" / "site.round1.zip") as archive:
        return pyarrow.csv.read_csv(io.BytesIO(archive.read(f"{table}.csv"))).to_pylist()


def summarize_quality(directory):
    """Return the round 1 result's own measures of quality, and its curves."""
    blend = [row for row in read_rows(directory, "orders_metrics") if row["method"] == "blend"][-1]
    curves = {(row["variable"], row["event"], row["lag"]): row["r"] for row in read_rows(directory, "process_curves")}
    measures = {
        "topics: held-out perplexity": min(row["perplexity"] for row in read_rows(directory, "topics_candidates")),
        "topics: cosine between halves": read_rows(directory, "topics_fit")[0]["halves_cosine"],
        "orders: AUC at 24 hours": blend["auc"],
        "orders: precision at 24 hours": blend["precision"],
    }
    for row in read_rows(directory, "cases_confusion"):
        if (row["method"], row["stratum"]) == ("concept_model", "all"):
            measures |= {f"cases: {cell}, at least": row[f"{cell}_low"] for cell in ("tp", "tn")}
    return measures, curves


def print_quality(baseline_directory, directory):
    (baseline, baseline_curves), (current, curves) = map(summarize_quality, (baseline_directory, directory))
    differences = [abs(curves[key] - value) for key, value in baseline_curves.items() if key in curves]
    rows = [[name, value, current[name]] for name, value in baseline.items()]
    rows += [["process: points", len(baseline_curves), len(curves)]]
    rows += [["process: largest difference in r", "", float(np.max(differences))]]
    print_table("Quality, as released in round 1", ["Measure", "First release", "Thresholds"], rows)


def compare_commands(directory, cdm, title, interface, labels):
    versions = {None: get_baseline_python(), "thresholds": sys.executable, "differential": sys.executable}
    directories = {mechanism: directory / f"{interface}-{mechanism}" for mechanism in versions}
    rows = []
    for mechanism in versions:
        write_settings(directories[mechanism], cdm, mechanism)
    for label, (arguments, options) in list_commands(cdm).items():
        if labels and label not in labels:
            continue
        baseline, current, private = (
            measure_process(python, interface, label, arguments, options, directories[mechanism])
            if mechanism != "differential" or (interface == "cli" and label in (ROUND_1, REQUEST, ROUND_2))
            else None
            for mechanism, python in versions.items()
        )
        private_cells = [private.seconds, round(private.peak_mb)] if private else ["", ""]
        seconds = [baseline.seconds, current.seconds, baseline.seconds / current.seconds]
        rows.append([label, *seconds, round(baseline.peak_mb), round(current.peak_mb), *private_cells])
    columns = ["Command", "First release, s", "Thresholds, s", "Times as fast", "First release, MB", "Thresholds, MB"]
    print_table(f"{title}, from {interface}", [*columns, "Private, s", "Private, MB"], rows)
    if interface == "cli":
        print_quality(directories[None], directories["thresholds"])
    for path in directories.values():
        shutil.rmtree(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, nargs="+", default=[5000, 100_000, 1_000_000])
    parser.add_argument("--interfaces", nargs="+", choices=["cli", "python"], default=["cli", "python"])
    parser.add_argument("--round-1", action="store_true", help="Only `site run`, round 1.")
    parser.add_argument("--cdm-directory", type=Path, help="Keep each simulated CDM here, and reuse it.")
    parser.add_argument("--seed", type=int, default=draw_seed())
    parser.add_argument("--quick", action="store_true", help="Only 5,000 people. A first run compiles the kernels.")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        for person_count in [5000] if options.quick else options.people:
            cdm = (options.cdm_directory or Path(temporary)).resolve() / f"cdm-{person_count}-{options.seed}"
            if not cdm.exists():
                simulate_cdm(cdm, people=person_count, seed=options.seed, **SIMULATOR_PARAMETERS)
            title = f"{person_count:,} people, simulated with seed {options.seed}"
            for interface in options.interfaces:
                compare_commands(Path(temporary), cdm, title, interface, [ROUND_1] * options.round_1)


if __name__ == "__main__":
    main()
