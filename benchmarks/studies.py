"""The simulated sites and settings files that benchmarks run on."""

import secrets
import sys
from contextlib import contextmanager
from pathlib import Path

import tomlkit
lazy from support.browser import open_page
lazy from support.postgres import start_postgres_server

from benchmarks.measure import measure_in_subprocess
from omop_topics.common.files import write_file
from omop_topics.simulate import simulate_site

sys.path.append(str(Path(__file__).parents[1] / "tests"))

THRESHOLDS, ALLOW_THRESHOLDS = {"mechanism": "thresholds"}, {"allow_thresholds": True}
"""The [privacy] tables of a study and a site, for the benchmarks of exact models."""


def draw_seed():
    return secrets.randbelow(10**6)


def write_toml(path, **values):
    return write_file(path, tomlkit.dumps(values))


def write_site(directory, name, cdm):
    """Write a site file that names the simulator's order sets and labels if they exist, and return its path."""
    file_settings = {"orders": ("order_sets", "order_set_uses"), "cases": ("labels",)}
    tables = {
        analysis: {setting: str(cdm / f"{setting}.csv") for setting in settings}
        for analysis, settings in file_settings.items()
        if (cdm / f"{settings[0]}.csv").exists()
    }
    return write_toml(
        directory / f"{name}.toml", name=name, cdm=str(cdm), ledger_dir="ledger", privacy=ALLOW_THRESHOLDS, **tables
    )


def _simulate_row_counts(directory, parameters):
    return simulate_site(directory, directory.name, **parameters).rows


def simulate_cdm(directory, **parameters):
    """Return row counts by table. The simulator runs in a subprocess, so that this process stays small."""
    return measure_in_subprocess(_simulate_row_counts, directory, parameters).value


@contextmanager
def load_into_postgres(cdm):
    """Load `cdm` into a temporary server, and yield its site.toml settings."""
    with start_postgres_server() as server:
        yield server.load(cdm, "cdm")


def measure_page_load(report_path):
    """Return the seconds until the page's load event ends in Chromium."""
    with open_page(report_path) as page:
        return page.evaluate("performance.getEntriesByType('navigation')[0].loadEventEnd") / 1000
