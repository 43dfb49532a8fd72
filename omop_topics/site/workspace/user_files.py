"""Distinguishing the files that the product generated under patient-data from those that users saved or edited.

Labels can have any name, format and encoding, so generated files are listed and every other file is protected.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from omop_topics.common.files import write_file

REVIEW_SAMPLE = "review_sample.csv"
LOCAL_REPORT = "local-report"
CHECKSUM_FILE = "output_checksums.txt"
GENERATED_PATTERNS = (
    CHECKSUM_FILE,
    "*.frozen.json",
    "*.pending.json",
    "spill-*/**",
    "annotations/note_nlp.parquet",
    "annotations/annotation_review.html",
    "annotations/checkpoints/*",
    "*/.rehearsal",
    "*/snapshot/snapshot.duckdb*",
    "*/snapshot/snapshot.duckdb*/**",
    "*/snapshot/rows/**",
    "*/snapshot/location.txt",
    "**/.*.partial",
    "**/*.npz",
    "*/*/cases/labels.json",
    "*/*/cases/cases.html",
    "*/*/cases/case_cohort.csv",
    "*/*/orders/draft_order_sets.csv",
    "**/order_set_ranks.csv",
    "*/*/*/patients-under-matched-topics.html",
    "*/*/topics/covariates-*/weights.parquet",
    "*/*/topics/covariates-*/covariate*.csv",
    "*/*/topics/covariates-*/analysisRef.csv",
    f"*/*/{LOCAL_REPORT}/**",
    "**/.DS_Store",
    "**/Thumbs.db",
)
_SAMPLE_HEADER = b"visit_occurrence_id,label,person_id,admission_date,discharge_date"
_UNLABELLED_ROW = re.compile(rb"-?\d+,,-?\d+,[\d-]{10},[\d-]{10}")


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_checksums(patient_data: Path) -> list[str]:
    path = patient_data / CHECKSUM_FILE
    return path.read_text(encoding="ascii").split() if path.exists() else []


def record_checksum(patient_data: Path, path: Path) -> None:
    """Record a generated file that has a label column, so that a later edit can be detected."""
    write_file(patient_data / CHECKSUM_FILE, "\n".join([*_read_checksums(patient_data), _compute_checksum(path)]))


def has_recorded_checksum(patient_data: Path, path: Path) -> bool:
    return _compute_checksum(path) in _read_checksums(patient_data)


def _is_unlabelled_sample(path: Path) -> bool:
    with path.open("rb") as file:
        lines = (line.removeprefix(b"\xef\xbb\xbf").replace(b'"', b"").rstrip(b"\r\n") for line in file)
        return next(lines, b"") == _SAMPLE_HEADER and all(map(_UNLABELLED_ROW.fullmatch, lines))


def _is_generated(patient_data: Path, path: Path) -> bool:
    if any(map(path.relative_to(patient_data).full_match, GENERATED_PATTERNS)):
        return True
    return path.suffix == ".csv" and (_is_unlabelled_sample(path) or has_recorded_checksum(patient_data, path))


def find_user_files(patient_data: Path) -> list[Path]:
    return sorted(path for path in patient_data.rglob("*") if path.is_file() and not _is_generated(patient_data, path))


def remove_generated_files(patient_data: Path, snapshot_id: str) -> None:
    """Remove a snapshot's directory, except for users' files and for samples, which may be open for review."""
    for directory, _, file_names in (patient_data / snapshot_id).walk(top_down=False):
        # A file that is locked, or a directory that is not empty, is left to `site clean`.
        for path in (directory / name for name in file_names):
            with suppress(OSError):
                if path.name != REVIEW_SAMPLE and _is_generated(patient_data, path):
                    path.unlink()
        with suppress(OSError):
            directory.rmdir()
