"""Creating a snapshot atomically, and resuming an interrupted extraction."""

import errno
import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from omop_topics.common.errors import UserError
from omop_topics.common.files import create_private_directory
from omop_topics.common.progress import log_message
from omop_topics.site.cdm.cohort.event_bounds import describe_event_bounds
from omop_topics.site.cdm.database import SPILL_DIRECTORY, Database, table_exists
from omop_topics.site.cdm.extraction.cohort_reuse import copy_cohort, validate_copied_cohort
from omop_topics.site.cdm.extraction.load_signature import read_file_stamp, read_load_signature
from omop_topics.site.cdm.extraction.partitioned_tables import PartitionedTables
from omop_topics.site.cdm.extraction.pipeline import Extraction
from omop_topics.site.cdm.extraction.source_tables import ignores_note_nlp
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.snapshot.reader import (
    FORMAT_VERSION,
    SNAPSHOT_FILE,
    Snapshot,
    connect_snapshot,
    describe_study,
    open_snapshot,
)
from omop_topics.site.cdm.snapshot.storage import create_row_directory, delete_row_directory, get_location
from omop_topics.site.cdm.sources import open_source
from omop_topics.site.cdm.sources.base import RETRY_HINT, ExtractionInterruptedError
from omop_topics.site.execution.engine import LocalEngine, create_engine
from omop_topics.site.execution.row_store import RowStore, choose_bucket_count
from omop_topics.study.settings import SiteSettings, StudySettings

RESUME_WITHIN_SECONDS = 24 * 3600
"""An interrupted extraction that is older than this restarts."""


def describe_contents(extraction: Extraction) -> dict[str, Any]:
    """Return the JSON-serializable record of what `extraction` fetches, which is stored in the snapshot."""
    requirements = extraction.requirements
    return {
        "format": FORMAT_VERSION,
        "tables": {
            table: {
                "found": extraction.get_available_columns(table),
                "columns": list(requirements.get_columns(table)),
                "concepts": None if (ids := requirements.get_concept_ids(table)) is None else sorted(ids),
            }
            for table in extraction.table_names
        },
        **describe_study(extraction.study),
        "lacks_note_nlp": extraction.lacks_note_nlp,
        "is_annotated": extraction.is_annotated,
        "allows_annotator": requirements.allows_annotator,
        "ignores_note_nlp": ignores_note_nlp(extraction.site, extraction.study),
        "named_ids": sorted(extraction.named_ids),
        "ancestors_of": sorted(requirements.rollup_tables),
        "site_tables": {table.stored_name: table.name for table in requirements.site_tables},
    }


def create_snapshot(
    site: SiteSettings,
    study: StudySettings,
    requirements: DataRequirements,
    directory: Path,
    *,
    cohort_snapshot: Path | None = None,
) -> None:
    """Read the CDM into `directory`, replacing any existing snapshot. The new one exists only once it is complete.

    After an interruption, the same call resumes from the last finished table if the CDM is in unchanged files. A server
    is read from the start, because it may have been reloaded.

    `cohort_snapshot` is the directory of an earlier snapshot whose cohort is reused. UserError is raised if that
    cohort's rows have changed in the CDM.
    """
    with ExitStack() as stack:
        earlier = stack.enter_context(open_snapshot(cohort_snapshot, site, study)) if cohort_snapshot else None
        if earlier:
            _validate_reusable_bounds(earlier)
        partial_path = create_private_directory(directory) / f"{SNAPSHOT_FILE}.partial"
        engine, source = create_engine(site), stack.enter_context(open_source(site))
        source.use_engine(engine)
        stack.enter_context(translate_storage_errors())
        extraction = Extraction(source, site, study, requirements)
        person_count = extraction.cdm_person_count * study.cohort.sample
        if not (earlier or study.cohort.selects_people):
            extraction.validate_cohort_size(person_count)
        contents = describe_contents(extraction)
        fingerprint = _compute_fingerprint(extraction, cohort_snapshot)
        load_signature = read_load_signature(extraction)
        try:
            with closing(_open_partial_snapshot(partial_path, fingerprint, site, person_count)) as db:
                ((bucket_count,),) = db.execute("SELECT bucket_count FROM extraction").fetchall()
                tables = PartitionedTables(db, RowStore(get_location(directory), bucket_count), engine)
                if earlier:
                    copy_cohort(tables, earlier.db, earlier.partition(on_driver=True).convert(attrgetter("db")))
                    validate_copied_cohort(tables, extraction)
                extraction.fetch_all_tables(tables)
                if read_load_signature(extraction) != load_signature:
                    raise UserError(
                        "The CDM changed while it was being read, so its tables may be from two loads. Nothing was "
                        "stored. Run the same command again when no load or export is in progress."
                    )
                db.execute("CREATE OR REPLACE TABLE contents AS SELECT ? AS json", [json.dumps(contents)])
                db.execute("CHECKPOINT")
                tables.store.delete_other_files(tables.datasets.values())
        except UserError as error:
            # Fixing the error changes the data, so the tables already read would be inconsistent with it.
            if fingerprint is None or not isinstance(error, ExtractionInterruptedError):
                _delete_snapshot(directory)
            raise
    partial_path.replace(directory / SNAPSHOT_FILE)


@contextmanager
def open_temporary_tables(site: SiteSettings, person_count: float = 0) -> Iterator[PartitionedTables]:
    """Yield empty tables for about `person_count` people on this machine, and then delete them."""
    with (
        TemporaryDirectory(prefix=f"{SPILL_DIRECTORY}-", dir=create_private_directory(site.work_dir)) as directory,
        closing(connect_snapshot(None, site)) as db,
    ):
        store = RowStore(directory, choose_bucket_count(person_count))
        yield PartitionedTables(db, store, LocalEngine.from_site(site))


def _has_index_entries(snapshot: Snapshot) -> bool:
    return table_exists(snapshot.db, "index_entry") and bool(snapshot.db.execute("FROM index_entry LIMIT 1").fetchall())


def _validate_reusable_bounds(snapshot: Snapshot) -> None:
    """Raise UserError if the cohort of `snapshot` cannot be given the event bounds of `snapshot.study`."""
    cohort = snapshot.study.cohort
    lacks_index_dates = cohort.window and not any(snapshot.partition(on_driver=True).map(_has_index_entries))
    if lacks_index_dates or snapshot.contents.get("event_bounds") not in (None, describe_event_bounds(cohort)):
        raise UserError(
            "The earlier snapshot was taken with another window, start or end under [cohort], so its cohort cannot be "
            "reused. Run without --snapshot."
        )


def is_snapshot_current(
    site: SiteSettings,
    study: StudySettings,
    requirements: DataRequirements,
    directory: Path,
    *,
    cohort_snapshot: Path | None = None,
) -> bool:
    """Return whether `create_snapshot` would read the same unchanged files as the snapshot in `directory` did."""
    with open_source(site) as source, open_snapshot(directory, site, study, shared_only=True) as snapshot:
        fingerprint = _compute_fingerprint(Extraction(source, site, study, requirements), cohort_snapshot)
        return bool(snapshot.db.execute("FROM extraction WHERE plan = ?", [fingerprint]).fetchall())


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Re-raise DuckDB's memory and disk errors as ExtractionInterruptedError, without the paths in their messages."""
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise ExtractionInterruptedError(
            "The snapshot needs more memory, or more space in work_dir. Raise memory_limit_mb in site.toml, "
            f"or free disk space. {RETRY_HINT}"
        ) from None
    except (OSError, duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise
        raise ExtractionInterruptedError(
            "The snapshot could not be written: the disk of work_dir is full or has failed. Free disk space. "
            f"{RETRY_HINT}"
        ) from None


def _compute_fingerprint(extraction: Extraction, cohort_snapshot: Path | None) -> str | None:
    """Return a digest of the settings and files that determine the rows, or None for a server, which has no files."""
    site, study = extraction.site, extraction.study
    if not (source_stamp := read_file_stamp(extraction)):
        return None
    files = [site.cohort.file, cohort_snapshot and cohort_snapshot / SNAPSHOT_FILE]
    files += site.annotator.rules.values() if extraction.is_annotated else ()
    stamps = [source_stamp, *(file.stat().st_mtime_ns for file in files if file and file.exists())]
    read_settings = (
        site.cdm_schema,
        site.vocabulary_schema,
        site.date_order,
        site.time_zone,
        site.visit_concepts,
        site.cohort,
        site.annotator,
        site.execution.snapshot_dir,
    )
    return hashlib.sha256(
        repr(
            (site.cdm, read_settings, study.seed, study.cohort.model_dump_json(), describe_contents(extraction), stamps)
        ).encode()
    ).hexdigest()


def _open_partial_snapshot(
    partial_path: Path, fingerprint: str | None, site: SiteSettings, person_count: float
) -> Database:
    """Return a connection to `partial_path`, which is recreated unless it is recent and has the same `fingerprint`."""
    if fingerprint and partial_path.exists():
        with suppress(duckdb.Error), ExitStack() as stack:
            db = stack.enter_context(closing(connect_snapshot(partial_path, site)))
            min_start_time = time.time() - RESUME_WITHIN_SECONDS
            if db.execute("FROM extraction WHERE plan = ? AND started > ?", [fingerprint, min_start_time]).fetchall():
                log_message("Resuming the interrupted snapshot.")
                stack.pop_all()
                return db
    _delete_snapshot(partial_path.parent)
    create_row_directory(partial_path.parent, site)
    db = connect_snapshot(partial_path, site)
    db.execute(
        "CREATE TABLE extraction AS SELECT ?::VARCHAR AS plan, ? AS started, ? AS bucket_count",
        [fingerprint, time.time(), choose_bucket_count(person_count)],
    )
    return db


def _delete_snapshot(directory: Path) -> None:
    for file in directory.glob(f"{SNAPSHOT_FILE}*"):
        file.unlink()
    delete_row_directory(directory)
