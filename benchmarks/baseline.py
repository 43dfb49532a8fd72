"""The first release, installed in an environment of its own for side-by-side measurements."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

BASELINE_COMMIT = "fc0a56e"
REPOSITORY = Path(__file__).parents[1]


@cache
def get_baseline_python():
    """Return an interpreter that has the first release: OMOP_TOPICS_BASELINE_PYTHON, or one installed on first use."""
    if configured_path := os.environ.get("OMOP_TOPICS_BASELINE_PYTHON"):
        return Path(configured_path)
    environment = REPOSITORY / ".venv" / "baseline"
    python = environment / "bin" / "python"
    if not (environment / "bin" / "omop-topics").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        requirement = f"git+{REPOSITORY.as_uri()}@{BASELINE_COMMIT}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", requirement], check=True)
    return python
