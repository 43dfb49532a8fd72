"""The command line: argument parsing and printing. A command imports its implementation only when it runs."""

import gc
import os
import sys

lazy import pyarrow as pa

# Each import registers commands. Their order is the order in --help.
# isort: off
from omop_topics.cli import study_commands, site_commands, coordinator_commands  # noqa: F401
from omop_topics.cli import orders_commands, topics_commands, cases_commands  # noqa: F401
from omop_topics.cli import annotator_commands  # noqa: F401
from omop_topics.cli.groups import app


class _PandasBlocker:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def _skip_pandas_detection() -> None:
    """PyArrow imports pandas on first use, only to recognize its types. If that fails, it waits until it needs it."""
    sys.meta_path.insert(0, blocker := _PandasBlocker())
    pa.array([])
    sys.meta_path.remove(blocker)


def main() -> None:
    # By default, OpenBLAS's idle threads spin on the cores that the command's own threads need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Imports create many objects and no garbage, and each collection traverses them all.
    gc.set_threshold(100_000)
    if len(sys.argv) > 2 and sys.argv[1] in ("site", "coordinator", "demo") and "--help" not in sys.argv:
        _skip_pandas_detection()
    try:
        app(prog_name="omop-topics")
    finally:
        gc.freeze()  # The collection at exit then has nothing to traverse.
