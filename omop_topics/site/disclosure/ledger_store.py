"""The files of one ledger directory. None of them is ever released."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from omop_topics.common.errors import UserError
from omop_topics.common.files import create_private_directory, stage_file, write_file
from omop_topics.common.versioned_record import VersionedRecord
from omop_topics.exchange.manifest import PrivacyGuarantee
from omop_topics.site.disclosure.charges import ChargeStore


class LedgerEntry(VersionedRecord):
    """One released result file. The fields with defaults are absent in format 1."""

    format_version: int = 2
    time: datetime
    study: str
    fingerprint: str
    round: int
    snapshot: str
    digest: str
    sha256: str
    answers: str | None
    min_cell_count: int
    populations: dict[str, str]
    """For each population's label, the file of its sorted, keyed person hashes."""
    data: dict[str, dict[str, tuple[str, str]]] | None = None
    """For each population's label and input name, the files of sorted person hashes and of their data hashes."""
    site: str = ""
    cdm_location: str = ""
    """A digest of the CDM's path or URL and schema."""
    work_directory: Path | None = None
    key_id: str = ""
    privacy: PrivacyGuarantee | None = None
    charge_ids: tuple[str, ...] = ()
    """The noisy answers that the result was computed from."""

    @property
    def array_names(self) -> set[str]:
        pairs = (pair for inputs in (self.data or {}).values() for pair in inputs.values())
        return {*self.populations.values(), *(name for pair in pairs for name in pair)}


def get_array_name(array: NDArray[Any]) -> str:
    """Return the content-addressed file name of `array`."""
    return f"{hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:32]}.npy"


def get_key_id(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:16]


class LedgerStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.charges = ChargeStore(directory)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other processes, which may run other studies from other work directories."""
        with FileLock(create_private_directory(self.directory) / "lock"):
            yield

    def read_entries(self) -> list[LedgerEntry]:
        """Return every entry, oldest first."""
        return sorted(map(LedgerEntry.read_json, self.directory.glob("releases/*.json")), key=lambda entry: entry.time)

    def read_key(self, key_id: str = "") -> bytes:
        """Return the key with `key_id`; by default, the key for new entries, which is created on first use."""
        path = self.directory / "keys" / key_id if key_id else self.directory / "key"
        if not path.exists():
            # A new key would change every hash and disable the differencing check.
            if key_id or any(entry.format_version == 1 for entry in self.read_entries()):
                raise UserError(f"Ledger key file {path} is missing. Restore it from a backup.")
            write_file(path, secrets.token_bytes(32))
        return path.read_bytes()

    def read_array(self, name: str) -> NDArray[Any]:
        path = self.directory / "populations" / name
        try:
            return np.asarray(np.load(path))
        except OSError, ValueError, EOFError:
            raise UserError(f"Ledger file {path} is missing or damaged. Restore it from a backup.") from None

    def write_array(self, array: NDArray[Any]) -> str:
        name = get_array_name(array)
        if not (path := self.directory / "populations" / name).exists():
            with stage_file(path) as partial, partial.open("wb") as file:
                np.save(file, array)
        return name

    def _get_entry_path(self, entry: LedgerEntry) -> Path:
        return self.directory / "releases" / f"{entry.digest[:16]}-{entry.snapshot}.json"

    def get_result_path(self, entry: LedgerEntry) -> Path:
        return self.directory / "releases" / f"{entry.digest[:16]}.zip"

    def write_entry(self, entry: LedgerEntry, key: bytes, result: bytes | None) -> None:
        """Add `entry`, whose arrays are already written, unless the same release is already recorded."""
        if not (path := self._get_entry_path(entry)).exists():
            write_file(self.directory / "keys" / entry.key_id, key)
            if result is not None:
                write_file(self.get_result_path(entry), result)
            entry.write_json(path)

    def copy_entry(self, entry: LedgerEntry, source: LedgerStore, **format_1_fields: Any) -> None:
        """Add an entry of `source` with its files. `format_1_fields` complete an entry of format 1."""
        if self._get_entry_path(entry).exists():
            return
        key = source.read_key(entry.key_id)
        if entry.format_version == 1:
            entry = entry.model_copy(update={**format_1_fields, "format_version": 2, "key_id": get_key_id(key)})
        for name in entry.array_names:
            if not (self.directory / "populations" / name).exists():
                self.write_array(source.read_array(name))
        self.charges.copy_charges(entry.charge_ids, source.charges)
        result_path = source.get_result_path(entry)
        self.write_entry(entry, key, result_path.read_bytes() if result_path.exists() else None)
