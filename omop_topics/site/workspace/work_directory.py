"""A site's private work directory: its approved studies, its snapshots and a copy of its ledger entries."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from omop_topics.common.errors import UserError
from omop_topics.common.files import create_private_directory, write_file
from omop_topics.common.versioned_record import VersionedRecord
from omop_topics.site.workspace.user_files import remove_generated_files
from omop_topics.study.analysis_spec import Specs
from omop_topics.study.settings import SiteSettings
from omop_topics.study.study_file import STUDY_FILE, Study, read_study_file
lazy from omop_topics.site.cdm.snapshot.storage import delete_external_rows
lazy from omop_topics.site.disclosure.ledger import Ledger


class WorkDirectory:
    """All patient data is under `patient_data`, except for the ledger's keyed hashes."""

    def __init__(self, site: SiteSettings, *, opens_ledger: bool = True) -> None:
        self.patient_data = site.patient_data_directory
        self.root = self.patient_data.parent
        if opens_ledger:
            self.ledger = Ledger(site)

    def get_snapshot_directory(self, snapshot_id: str) -> Path:
        return self.patient_data / snapshot_id / "snapshot"

    def create_analysis_directory(self, snapshot_id: str, study: Study, name: str) -> Path:
        return create_private_directory(self.patient_data / snapshot_id / study.fingerprint[:12] / name)

    def get_binding_path(self, study: Study, state: str) -> Path:
        return self.patient_data / f"{study.fingerprint[:12]}.{state}.json"

    def remove_snapshot(self, snapshot_id: str) -> None:
        delete_external_rows(self.patient_data / snapshot_id)
        remove_generated_files(self.patient_data, snapshot_id)

    def store_study(self, study: Study) -> None:
        """Store the copy of `study` that later rounds run, so that a request can never supply settings."""
        for name, content in study.build_portable_files().items():
            write_file(self.root / "studies" / study.fingerprint[:12] / name, content)

    def load_stored_study(self, fingerprint: str, specs: Specs) -> Study | None:
        """Return the stored study that a file with `fingerprint` belongs to."""
        paths = sorted(self.root.glob(f"studies/*/{STUDY_FILE}"), key=lambda path: path.parent.name != fingerprint[:12])
        for path in paths:
            with suppress(UserError) if path.parent.name != fingerprint[:12] else nullcontext():
                study = self.resolve_study_format(read_study_file(path, specs))
                if study.matches_fingerprint(fingerprint):
                    return study
        return None

    def resolve_study_format(self, study: Study) -> Study:
        """Return `study` in format 1 if this site began it in format 1, and otherwise unchanged."""
        format_1_study = study.to_format_1()
        has_begun = (
            self.get_binding_path(format_1_study, "frozen").exists()
            or (self.root / "studies" / format_1_study.fingerprint[:12]).exists()
        )
        return format_1_study if has_begun else study


@contextmanager
def open_work_directory(site: SiteSettings, *, opens_ledger: bool = True) -> Iterator[WorkDirectory]:
    """Lock the site's work directory for one run. Without `opens_ledger`, it opens faster and has no `ledger`."""
    if not site.work_dir.exists():
        create_private_directory(site.work_dir)
    root = create_private_directory(site.work_dir / site.name)
    lock = FileLock(root / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another run is using the work directory {root}. Wait for it to end.") from None
    try:
        layout_path = root / "layout.json"
        if layout_path.exists():
            VersionedRecord.read_json(layout_path)
        else:
            write_file(root / ".gitignore", "*\n")
            VersionedRecord().write_json(layout_path)
        yield WorkDirectory(site, opens_ledger=opens_ledger)
    finally:
        lock.release()
