"""The zip container of a result, request or model. No member is executed or extracted to disk."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from omop_topics.common.errors import UserError

MANIFEST_FILE = "manifest.json"
MAX_MEMBERS = 500
MAX_UNPACKED_BYTES = 2**30
CHUNK_BYTES = 2**20
_SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}


def pack_members(members: Mapping[str, bytes], compression_level: int | None = None) -> bytes:
    """Return a zip of `members`. It is deterministic: no timestamp or platform attribute is stored."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compression_level)
    return buffer.getvalue()


@contextmanager
def _translate_read_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, IndexError, OSError:
        raise UserError(
            f"{file_name} cannot be read as a plain zip: it is truncated, damaged or password-protected. "
            "Ask its sender for the file that omop-topics wrote."
        ) from None


@dataclass(frozen=True)
class Member:
    """One file of a result or request, not yet read."""

    archive_name: str
    size: int
    """As declared. zipfile never returns more bytes than this, whatever the data inflates to."""
    open_stream: Callable[[], IO[bytes]]

    def read_chunks(self) -> Iterator[bytes]:
        with _translate_read_errors(self.archive_name), self.open_stream() as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")

    def read_bytes(self) -> bytes:
        # BytesIO returns its buffer without a copy, whereas joining the chunks would hold the content twice.
        buffer = io.BytesIO()
        buffer.writelines(self.read_chunks())
        return buffer.getvalue()


def _index_members(path: Path, entries: list[tuple[str, int, Callable[[], IO[bytes]]]]) -> dict[str, Member]:
    if len(entries) > MAX_MEMBERS or sum(size for _, size, _ in entries) > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{path.name} is over the limit of {MAX_MEMBERS} files or {MAX_UNPACKED_BYTES >> 20:,} MB unpacked. "
            "No result, request or model is that large: ask its sender for the file that omop-topics wrote."
        )
    members = {}
    for member_path, size, open_stream in entries:
        # Repacking a directory prefixes its name, and adds the operating system's metadata files.
        name = PurePosixPath(member_path.replace("\\", "/")).name
        if name in _SYSTEM_FILES or name.startswith("._"):
            continue
        if name in members:
            raise UserError(f"{path.name} contains two files named {name!r}. Use one zip per result or request.")
        members[name] = Member(path.name, size, open_stream)
    return members


@contextmanager
def open_members(path: Path) -> Iterator[dict[str, Member]]:
    """Yield the files in a zip, or in the directory that it was unpacked to, by base name, without reading them."""
    if path.is_dir():
        files = filter(Path.is_file, path.iterdir())
        yield _index_members(path, [(file.name, file.stat().st_size, partial(io.FileIO, file)) for file in files])
        return
    if not path.exists():
        raise UserError(f"There is no file {path}. Check the path.")
    with ExitStack() as stack:
        with _translate_read_errors(path.name):
            archive = stack.enter_context(zipfile.ZipFile(path))
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
                raise zipfile.BadZipFile

        def open_entry(entry: zipfile.ZipInfo) -> IO[bytes]:
            return archive.open(entry)

        yield _index_members(path, [(entry.filename, entry.file_size, partial(open_entry, entry)) for entry in entries])


def unpack_members(path: Path) -> dict[str, bytes]:
    """Return the content of every member, unvalidated. The inverse of `pack_members`."""
    with open_members(path) as members:
        return {name: member.read_bytes() for name, member in members.items()}
