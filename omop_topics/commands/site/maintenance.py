"""`site ledger` and `site clean`."""

import shutil
from pathlib import Path

from omop_topics.common.error_redaction import redact_exceptions
from omop_topics.common.errors import UserError
from omop_topics.common.progress import log_warning
from omop_topics.registry.specs import SPECS, load_site
from omop_topics.site.cdm.database import SPILL_DIRECTORY
from omop_topics.site.cdm.snapshot.storage import delete_external_rows
from omop_topics.site.disclosure.ledger_store import LedgerEntry
from omop_topics.site.workspace.user_files import REVIEW_SAMPLE, find_user_files
from omop_topics.site.workspace.work_directory import WorkDirectory, open_work_directory
from omop_topics.study.settings_source import SettingsSource

MAX_LISTED_PATHS = 10
_METADATA_NAMES = {".gitignore", "layout.json", "ledger", "lock", "studies"}


def site_ledger(site: SettingsSource) -> list[LedgerEntry]:
    """Return the site's releases, oldest first."""
    with redact_exceptions():
        return WorkDirectory(load_site(site).settings).ledger.read_entries()


def _find_unfinished_studies(workspace: WorkDirectory) -> list[str]:
    releases = workspace.ledger.read_entries()
    # Keyed by name, so that a superseded version of a study is not reported as unfinished.
    latest_entries = {
        entry.study: entry for entry in releases if workspace.get_snapshot_directory(entry.snapshot).exists()
    }
    unfinished_names = []
    for name, entry in latest_entries.items():
        study = workspace.load_stored_study(entry.fingerprint, SPECS)
        last_round = max(release.round for release in releases if release.fingerprint == entry.fingerprint)
        if study and last_round < study.round_count:
            unfinished_names.append(name)
    return unfinished_names


def _find_samples_under_review(workspace: WorkDirectory) -> list[Path]:
    """Return the review samples whose snapshot has no release yet."""
    released_snapshots = {entry.snapshot for entry in workspace.ledger.read_entries()}
    samples = sorted(workspace.patient_data.rglob(REVIEW_SAMPLE))
    return [path for path in samples if path.relative_to(workspace.patient_data).parts[0] not in released_snapshots]


def _format_paths(paths: list[Path]) -> str:
    omitted_count = len(paths) - MAX_LISTED_PATHS
    return ", ".join(map(str, paths[:MAX_LISTED_PATHS])) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _find_remaining_paths(workspace: WorkDirectory) -> list[Path]:
    """Return the entries of work_dir, under any site's name, that may contain patient data."""
    paths = []
    for entry in sorted(workspace.root.parent.iterdir()):
        is_site_directory = entry.is_dir() and ((entry / "layout.json").exists() or (entry / "patient-data").exists())
        paths += sorted(entry.iterdir()) if is_site_directory else [entry]
    return [
        path
        for path in paths
        if path.name not in _METADATA_NAMES
        and not workspace.ledger.directory.is_relative_to(path)
        and (path.is_file() or any(descendant.is_file() for descendant in path.rglob("*")))
    ]


def site_clean(site: SettingsSource, *, force: bool = False) -> Path:
    """Remove this site's snapshots, models and patient-level files, and return the ledger's directory.

    Logs a warning that lists whatever else in work_dir may contain patient data.
    """
    loaded_site = load_site(site)
    with redact_exceptions(), open_work_directory(loaded_site.settings) as workspace:
        configured_paths = [
            value for table in loaded_site.analyses.values() for _, value in table if isinstance(value, Path)
        ]
        for path in configured_paths:
            # For example, a review sample that was labelled in place, which cannot be regenerated.
            if path.exists() and path.resolve().is_relative_to(workspace.patient_data.resolve()):
                raise UserError(f"site.toml names {path}, which this would remove. Move it out, or delete it, first.")
        if not force and (user_files := find_user_files(workspace.patient_data)):
            raise UserError(
                f"These files were saved or edited by a user, and may contain the labels of a chart review: "
                f"{_format_paths(user_files)}. Move them out of {workspace.patient_data} "
                "or, to delete them, add --force."
            )
        if not force and (unfinished_names := _find_unfinished_studies(workspace)):
            raise UserError(
                f"The study {unfinished_names[0]!r} has rounds still to run, and they need its snapshot. "
                "To remove the patient data anyway, add --force."
            )
        if not force and (samples := _find_samples_under_review(workspace)):
            raise UserError(
                f"A chart review may be under way in {samples[0]}, and its labels need its snapshot. "
                "To remove both anyway, add --force."
            )
        delete_external_rows(workspace.patient_data)
        for directory in (workspace.patient_data, *workspace.root.glob(f"{SPILL_DIRECTORY}-*/")):
            if directory.exists():
                shutil.rmtree(directory)
        if remaining_paths := _find_remaining_paths(workspace):
            log_warning(
                f"Patient data may remain in work_dir: {_format_paths(remaining_paths)}. For another site name's "
                "patient-data, run `site clean` with that `name` in site.toml. Delete anything else by hand."
            )
        return workspace.ledger.directory
