"""Timing, peak memory and table output for the benchmarks."""

import argparse
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


class Measurement(NamedTuple):
    seconds: float
    peak_mb: float
    value: Any = None


def _read_peak_mb():
    # On Linux ru_maxrss is inherited from the parent process, and VmHWM is not.
    status_path = Path("/proc/self/status")
    if status_path.exists():
        return int(re.search(r"VmHWM:\s+(\d+)", status_path.read_text())[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_call(function, *arguments, **options):
    """Return the Measurement of a call in this process. `peak_mb` is the process's peak so far."""
    start = time.perf_counter()
    value = function(*arguments, **options)
    return Measurement(time.perf_counter() - start, _read_peak_mb(), value)


def measure_in_subprocess(function, *arguments, **options):
    """Return the Measurement of a module-level `function` in a new process, which isolates its peak memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_call, function, *arguments, **options).result()


def measure_process(python, interface, label, arguments, options, directory):
    """Return the wall time and peak memory of a new process that runs one command, imports included."""
    words = label.partition(",")[0].split()
    flags = [str(part) for option, value in options.items() for part in (f"--{option}", value)]
    command = ["-m", "omop_topics", *words, *arguments, *flags]
    if interface == "python":
        command = ["-c", f"import omop_topics; omop_topics.{'_'.join(words)}(*{arguments!r}, **{options!r})"]
    log_path, start = directory / "output.log", time.perf_counter()
    with log_path.open("w") as log:
        process = subprocess.Popen([python, *command], cwd=directory, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{label} failed in {directory.name}:\n{log_path.read_text()}")
    return Measurement(time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024))


def parse_quick_flag(description, quick_help="small inputs only"):
    """Return whether --quick is set, for a benchmark with no other option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help=quick_help)
    return parser.parse_args().quick


def print_table(title, columns, rows):
    """Print a Markdown table for docs/figures.md."""

    def format_cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    lines = [columns, ["---"] * len(columns), *([format_cell(value) for value in row] for row in rows)]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
