"""The report for 2 and 50 simulated sites, and `site review`, side by side with the first release."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.baseline import get_baseline_python
from benchmarks.commands import write_settings
from benchmarks.measure import measure_process, parse_quick_flag, print_table
from benchmarks.studies import draw_seed, measure_page_load, simulate_cdm
from omop_topics.common.files import write_file
from omop_topics.exchange.archive import build_archive, read_archive
from omop_topics.exchange.tables import TopicTerms

STUDY = "site00/study.toml"


def _relabel_rows(site, sender, table, rows, rng):
    """Return `rows` with `site` and `sender` swapped, and 10% of a model's cells dropped so that models differ."""
    for column in {"model", "model_site"} & set(rows.column_names):
        indices = pc.index_in(rows[column], pa.array([site, sender]))
        swapped = pc.coalesce(pa.array([sender, site]).take(indices), rows[column])
        rows = rows.set_column(rows.column_names.index(column), column, swapped)
    if isinstance(table, TopicTerms):
        return rows.filter((rows["topic"].to_numpy() < 0) | (rng.random(len(rows)) > 0.1))
    return rows


def write_result_copies(path, site_count):
    result, rng = read_archive(path), np.random.default_rng(0)
    for site in (f"site{index:02}" for index in range(1, site_count)):
        tables = {table: _relabel_rows(site, "site00", table, rows, rng) for table, rows in result.tables.values()}
        name = f"{site}.round{result.manifest.round}.zip"
        manifest = result.manifest.model_copy(update={"site": site})
        write_file(path.parent / name, build_archive(name, manifest, tables)[1])


def run_study(directory, python, mechanism, cdms, copy_count):
    """Run a study of `cdms` in `directory`, and return the Measurement of its report.

    With a `copy_count`, the study has that many sites, whose results are altered copies of the first site's.
    """

    def run_command(label, *arguments, **options):
        return measure_process(python, "cli", label, arguments, options, directory)

    for cdm in cdms:
        write_settings(directory / cdm.name, cdm, mechanism)
        path = directory / cdm.name / "site.toml"
        path.write_text(path.read_text().replace('name = "site"', f'name = "{cdm.name}"'))
    for round_number, source in enumerate((STUDY, "out/request.round2.zip"), 1):
        for cdm in cdms:
            run_command("site run", f"{cdm.name}/site.toml", source, out="inbox")
        write_result_copies(directory / "inbox" / f"site00.round{round_number}.zip", copy_count)
        measurement = run_command("coordinator run", STUDY, "inbox", out="out")
    return measurement


def measure_version(directory, python, mechanism, cdms, copy_count):
    """Return {work: (Measurement, page)} for one version, whose own sites write the results that it reads."""
    small, large = directory / "small", directory / "large"
    report = run_study(small, python, mechanism, cdms, 0)
    measurements = {f"Report, {len(cdms)} sites": (report, small / "out" / "report.html")}
    if copy_count:
        report = run_study(large, python, mechanism, cdms[:1], copy_count)
        measurements[f"Report, {copy_count} sites"] = report, large / "out" / "report.html"
    review = min(
        measure_process(python, "cli", "site review", ("inbox/site00.round1.zip",), {}, small) for _ in range(3)
    )
    return measurements | {"site review": (review, small / "inbox" / "site00.round1.review.html")}


def main(quick=False):
    seed, (person_count, copy_count) = draw_seed(), (1000, 3) if quick else (5000, 50)
    with TemporaryDirectory() as name:
        directory = Path(name)
        cdms = [directory / f"site{index:02}" for index in range(2)]
        for index, cdm in enumerate(cdms):
            simulate_cdm(cdm, people=person_count, labels=person_count // 8, seed=seed, site_index=index)
        baseline = measure_version(directory / "baseline", get_baseline_python(), None, cdms, copy_count)
        current = measure_version(directory / "thresholds", sys.executable, "thresholds", cdms, copy_count)
        private = {} if quick else measure_version(directory / "private", sys.executable, "differential", cdms, 0)
        rows = [
            [
                work,
                baseline[work][0].seconds,
                measurement.seconds,
                baseline[work][0].seconds / measurement.seconds,
                private[work][0].seconds if work in private else "",
                round(measurement.peak_mb),
                page.stat().st_size / 1e6,
                measure_page_load(page),
            ]
            for work, (measurement, page) in current.items()
        ]
    print_table(
        f"All four analyses under thresholds, at simulated sites of {person_count:,} people, with seed {seed}",
        [
            "Work",
            "First release, s",
            "Now, s",
            "Times as fast",
            "Default privacy, s",
            "Peak MB",
            "Page MB",
            "Opens in, s",
        ],
        rows,
    )


if __name__ == "__main__":
    main(parse_quick_flag(__doc__))
