"""Where a snapshot's person-level files are: in its own directory or, for Spark, under the site's snapshot_dir."""

from pathlib import Path
from uuid import uuid4

from omop_topics.common.files import create_private_directory, write_file
from omop_topics.site.execution.row_store import RowStore
from omop_topics.study.settings import SiteSettings

ROWS_DIRECTORY = "rows"
LOCATION_FILE = "location.txt"
"""Names the external location. It is written first, so that `site clean` also finds an unfinished snapshot."""


def is_external(directory: Path) -> bool:
    return (directory / LOCATION_FILE).is_file()


def get_location(directory: Path) -> str:
    if is_external(directory):
        return (directory / LOCATION_FILE).read_text(encoding="utf-8")
    return str(directory.resolve() / ROWS_DIRECTORY)


def create_row_directory(directory: Path, site: SiteSettings) -> None:
    """Create an empty location for the files of the snapshot in `directory`."""
    if site.execution.engine == "local":
        create_private_directory(directory / ROWS_DIRECTORY)
    else:
        assert site.execution.snapshot_dir is not None
        write_file(directory / LOCATION_FILE, f"{site.execution.snapshot_dir.rstrip('/')}/omop-topics-{uuid4().hex}")
        RowStore(get_location(directory)).create_directory()


def delete_row_directory(directory: Path) -> None:
    RowStore(get_location(directory)).delete_directory()
    (directory / LOCATION_FILE).unlink(missing_ok=True)


def delete_external_rows(root: Path) -> None:
    """Delete the external files of every snapshot under `root`."""
    for path in list(root.rglob(LOCATION_FILE)):
        if path.parent.name == "snapshot":
            delete_row_directory(path.parent)
