"""Run the benchmarks in sequence and print Markdown tables. Use an otherwise idle machine."""

import argparse
import os
import platform
import subprocess
import sys

BENCHMARKS = (
    "private_cases",
    *("commands", "scale", "network", "extraction", "topic_round", "lda"),
    *("topics", "process", "orders", "cases", "cohorts", "annotator", "membership", "simulate"),
    "cases_text",
    "spark",
    "private_process",
    "private_topics",
    "transferability",
    "private_orders",
    "private_membership",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"Only these, of: {', '.join(BENCHMARKS)}.")
parser.add_argument("--quick", action="store_true", help="Small inputs only.")
options = parser.parse_args()
if unknown_names := set(options.names) - set(BENCHMARKS):
    parser.error(f"unknown benchmark {min(unknown_names)!r}")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)
# One process per benchmark, so that none is affected by another's memory use.
failed_names = [
    name
    for name in options.names or BENCHMARKS
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *["--quick"] * options.quick]).returncode
]
sys.exit(f"These benchmarks failed: {', '.join(failed_names)}" if failed_names else 0)
