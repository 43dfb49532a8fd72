"""The snapshot: a site's immutable copy of the rows that one study requires."""

from omop_topics.site.cdm.snapshot.reader import (
    SNAPSHOT_FILE,
    Snapshot,
    build_missing_tables_error,
    load_snapshot,
    open_snapshot,
    snapshot_exists,
)
from omop_topics.site.cdm.snapshot.writer import (
    create_snapshot,
    describe_contents,
    is_snapshot_current,
    open_temporary_tables,
    translate_storage_errors,
)

__all__ = [
    "SNAPSHOT_FILE",
    "Snapshot",
    "build_missing_tables_error",
    "create_snapshot",
    "describe_contents",
    "is_snapshot_current",
    "load_snapshot",
    "open_snapshot",
    "open_temporary_tables",
    "snapshot_exists",
    "translate_storage_errors",
]
