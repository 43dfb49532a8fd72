"""Selecting a study's snapshot, and deciding when to read the CDM again.

A new snapshot is pending until an output depends on it, such as a result or a review sample. Then it is frozen.
"""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date
from pathlib import Path

from omop_topics.common.errors import UserError
from omop_topics.common.progress import log_message, log_warning
from omop_topics.common.versioned_record import VersionedRecord
from omop_topics.site.workspace.work_directory import WorkDirectory
from omop_topics.study.settings import SiteSettings
from omop_topics.study.study_file import Study
lazy from omop_topics.site.cdm.extraction.input_digests import COHORT_ENTRY, read_digest
lazy from omop_topics.site.cdm.extraction.site_inputs import read_input_digests
lazy from omop_topics.site.cdm.snapshot import create_snapshot, is_snapshot_current, open_snapshot, snapshot_exists
lazy from omop_topics.site.cdm.sources import open_source
lazy from omop_topics.site.plan import StudyPlan

_ROW_SELECTION_SETTINGS = {
    "cdm",
    "cdm_schema",
    "vocabulary_schema",
    "date_order",
    "time_zone",
    "visit_concepts",
    "cohort",
}
_LOCATION_OPTIONS = {
    *("account", "catalog", "database", "dbname", "dsn", "host", "options", "port"),
    *("schema", "server", "server_hostname", "service", "service_name", "sid"),
}
"""Keys of [connect] that select the data. A rotated credential must not replace a snapshot."""


class SnapshotBinding(VersionedRecord):
    """A study's snapshot."""

    snapshot: str
    source: str
    """A digest of the site's settings that decide which rows are read."""
    people_of: str | None = None
    """The earlier snapshot whose cohort this one keeps."""
    borrowed: bool = False
    """Whether the cohort was built for another study."""
    cohort_digest: str | None = None
    """Of the site's cohort entries when --snapshot chose an earlier cohort instead. Only later edits replace it."""


def _read_binding(path: Path) -> SnapshotBinding | None:
    return SnapshotBinding.read_json(path) if path.exists() else None


def snapshot_satisfies_plan(workspace: WorkDirectory, plan: StudyPlan, snapshot_id: str) -> bool:
    with open_snapshot(
        workspace.get_snapshot_directory(snapshot_id), plan.site, plan.study.settings, shared_only=True
    ) as snapshot:
        return snapshot.satisfies_requirements(plan.requirements)


def _bind_named_snapshot(
    workspace: WorkDirectory, plan: StudyPlan, snapshot_id: str, source_digest: str
) -> SnapshotBinding:
    snapshot_ids = sorted(
        path.parent.name for path in workspace.patient_data.glob("*/snapshot") if snapshot_exists(path)
    )
    if snapshot_id not in snapshot_ids:
        raise UserError(
            f"The work directory has no snapshot {snapshot_id!r}. It has: {', '.join(snapshot_ids) or 'none'}."
        )
    first_entry = next((entry for entry in workspace.ledger.read_entries() if entry.snapshot == snapshot_id), None)
    is_borrowed = first_entry is None or first_entry.fingerprint != plan.study.fingerprint
    return SnapshotBinding(snapshot=snapshot_id, source=source_digest, borrowed=is_borrowed)


def _compute_source_digest(site: SiteSettings) -> str:
    settings_json = site.model_dump_json(include=_ROW_SELECTION_SETTINGS, exclude_defaults=True)
    location = sorted((key, str(value)) for key, value in site.connect.items() if key.lower() in _LOCATION_OPTIONS)
    return hashlib.sha256((settings_json + "".join(map(repr, location))).encode()).hexdigest()


def find_frozen_snapshot(workspace: WorkDirectory, site: SiteSettings, study: Study) -> str | None:
    """Return the id of the study's frozen snapshot without opening it, or None if only `bind_snapshot` can tell."""
    binding = _read_binding(workspace.get_binding_path(study, "frozen"))
    # A cohort that the site supplies must be compared with the snapshot's.
    if binding is None or study.settings.cohort.definition_id is not None:
        return None
    return binding.snapshot if binding.source == _compute_source_digest(site) else None


def _read_current_digests(plan: StudyPlan, for_release: bool) -> dict[str, str | None]:
    """Return the digests of the site's inputs as they are now. Only a release uses the site's tables."""
    site, study = plan.site, plan.study.settings
    site_tables = plan.requirements.site_tables if for_release else ()
    if not site_tables and study.cohort.definition_id is None:
        return {}
    with ExitStack() as stack:
        try:
            source = stack.enter_context(open_source(site))
        except UserError:
            if for_release:
                raise
            log_warning("The CDM cannot be opened, so the snapshot's cohort was not compared with the current one.")
            return {}
        return read_input_digests(source, site, study, site_tables)


def _find_edited_inputs(
    workspace: WorkDirectory, plan: StudyPlan, binding: SnapshotBinding, current_digests: dict[str, str | None]
) -> list[str]:
    """Return the names of the inputs whose rows differ from those that `binding` was made with."""
    if not current_digests:
        return []
    cohort = plan.site.cohort
    labels = {table.stored_name: table.name for table in plan.requirements.site_tables}
    labels[COHORT_ENTRY] = cohort.file.name if cohort.file else cohort.table
    with open_snapshot(
        workspace.get_snapshot_directory(binding.snapshot), plan.site, plan.study.settings, shared_only=True
    ) as snapshot:
        stored_digests = {name: read_digest(snapshot.db, name) for name in current_digests}
    if binding.cohort_digest or binding.borrowed:
        stored_digests[COHORT_ENTRY] = binding.cohort_digest
    return [labels[name] for name, digest in current_digests.items() if stored_digests[name] not in (None, digest)]


def _select_binding(
    workspace: WorkDirectory,
    plan: StudyPlan,
    used_plan: StudyPlan,
    *,
    refresh: bool,
    reuse: str | None,
    for_release: bool,
) -> tuple[SnapshotBinding, bool]:
    """Return the binding to use, and whether it is pending. An earlier snapshot need only satisfy `used_plan`."""
    source_digest = _compute_source_digest(plan.site)
    frozen, pending = (_read_binding(workspace.get_binding_path(plan.study, state)) for state in ("frozen", "pending"))
    earlier_binding = (
        _bind_named_snapshot(workspace, plan, reuse, source_digest) if reuse else None if refresh else frozen
    )
    if earlier_binding and earlier_binding.source != source_digest:
        earlier_binding = None
    edited_inputs = []
    if earlier_binding:
        current_digests = _read_current_digests(plan, for_release)
        if reuse:
            earlier_binding = earlier_binding.model_copy(update={"cohort_digest": current_digests.get(COHORT_ENTRY)})
        if edited_inputs := _find_edited_inputs(workspace, plan, earlier_binding, current_digests):
            log_warning(
                f"{', '.join(edited_inputs)} changed since snapshot {earlier_binding.snapshot}. Reading the CDM again."
            )
            earlier_binding = earlier_binding if reuse else None
    if earlier_binding and not edited_inputs:
        if snapshot_satisfies_plan(workspace, used_plan, earlier_binding.snapshot):
            log_message(f"Using snapshot {earlier_binding.snapshot}. `site run --refresh` reads the CDM again.")
            return earlier_binding, False
        log_message(
            f"Snapshot {earlier_binding.snapshot} lacks newly required rows. Reading the CDM for the same people."
        )
    binding = SnapshotBinding(snapshot=f"{date.today():%Y%m%d}-{secrets.token_hex(3)}", source=source_digest)
    if earlier_binding:
        binding = earlier_binding.model_copy(
            update={"snapshot": binding.snapshot, "people_of": earlier_binding.snapshot}
        )
    if pending and pending != frozen:
        resumed_binding = binding.model_copy(update={"snapshot": pending.snapshot})
        if pending == resumed_binding and _can_resume(workspace, plan, pending, refresh):
            return pending, True
        _discard_pending_snapshot(workspace, pending)
    return binding, True


def _can_resume(workspace: WorkDirectory, plan: StudyPlan, pending: SnapshotBinding, refresh: bool) -> bool:
    directory = workspace.get_snapshot_directory(pending.snapshot)
    if not snapshot_exists(directory):
        return True  # create_snapshot validates a partial snapshot itself.
    if not refresh and any(entry.snapshot == pending.snapshot for entry in workspace.ledger.read_entries()):
        return True  # A kill came after the ledger's entry. Reading again would repeat the privacy loss.
    cohort_snapshot = workspace.get_snapshot_directory(pending.people_of) if pending.people_of else None
    return not refresh and is_snapshot_current(
        plan.site, plan.study.settings, plan.requirements, directory, cohort_snapshot=cohort_snapshot
    )


def _discard_pending_snapshot(workspace: WorkDirectory, pending: SnapshotBinding) -> None:
    # The process may have been killed after writing the ledger entry and before freezing the snapshot.
    if all(entry.snapshot != pending.snapshot for entry in workspace.ledger.read_entries()):
        workspace.remove_snapshot(pending.snapshot)


@contextmanager
def bind_snapshot(
    workspace: WorkDirectory,
    plan: StudyPlan,
    *,
    refresh: bool = False,
    reuse: str | None = None,
    for_release: bool = True,
    analysis: str | None = None,
) -> Iterator[SnapshotBinding]:
    """Yield the study's binding, creating its snapshot if necessary, and freeze it if the block succeeds.

    `for_release` is false for commands whose output stays at the site, which also work while the CDM is unreachable.
    With `analysis`, an existing snapshot is used if it has that analysis's rows, and no other analysis is imported.
    """
    used_plan = plan.select_analyses([analysis]) if analysis else plan
    binding, is_pending = _select_binding(
        workspace, plan, used_plan, refresh=refresh, reuse=reuse, for_release=for_release
    )
    pending_path = workspace.get_binding_path(plan.study, "pending")
    if is_pending:
        binding.write_json(pending_path)
        if not snapshot_exists(directory := workspace.get_snapshot_directory(binding.snapshot)):
            cohort_snapshot = workspace.get_snapshot_directory(binding.people_of) if binding.people_of else None
            create_snapshot(
                plan.site, plan.study.settings, plan.requirements, directory, cohort_snapshot=cohort_snapshot
            )
    try:
        yield binding
    except UserError:
        # The user may now fix the CDM, so the next run must read it again.
        if is_pending:
            _discard_pending_snapshot(workspace, binding)
            pending_path.unlink()
        raise
    binding.write_json(workspace.get_binding_path(plan.study, "frozen"))
    if is_pending:
        pending_path.unlink()
