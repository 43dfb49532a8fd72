"""Result and request files: CSV tables and one manifest. Their content is validated as untrusted input."""

import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
from pydantic import ValidationError

from omop_topics.common.errors import UserError
from omop_topics.exchange.audit import MAX_TEXT_LENGTH, find_rule_violations
from omop_topics.exchange.manifest import FORMAT_VERSION, MAX_ROWS, Manifest, TableEntry
from omop_topics.exchange.packing import MANIFEST_FILE, Member, open_members, pack_members
from omop_topics.exchange.tables import Table
from omop_topics.tabular.spreadsheet import decode_csv, encode_csv

MAX_MANIFEST_BYTES = 2**21
MAX_RESULT_BYTES = 2**28
"""Uncompressed. A request contains every site's models, so only MAX_UNPACKED_BYTES applies to it."""
_MAX_BUFFERED_BYTES = 2**22
"""A larger table is inflated twice, so that it is validated before it is held in memory."""
MAX_HEADER_BYTES = 2**14
MAX_NUMBER_BYTES = 32
MAX_TEXT_BYTES = 4 * MAX_TEXT_LENGTH + 8


@dataclass(frozen=True, eq=False)
class Archive:
    """A result or request whose checksums and disclosure rules have been validated."""

    file_name: str
    manifest: Manifest
    digest: str
    """The manifest's SHA-256. It covers every table, and is unaffected by repacking."""
    tables: Mapping[str, tuple[Table, pa.Table]]

    def get_rows(self, table: Table) -> pa.Table | None:
        """Return the rows of `table`, or None if the file does not contain it."""
        if table.name not in self.tables:
            return None
        stored_table, rows = self.tables[table.name]
        if type(stored_table) is not type(table) or rows.schema != table.schema:
            raise UserError(
                f"The table {table.name} in {self.file_name} does not have the columns that this version expects. "
                f"It was made by omop-topics {self.manifest.software_version}: agree on one version and run again."
            )
        return rows


def _create_rejection_error(file_name: str, cause: str) -> UserError:
    return UserError(f"{file_name} is rejected: {cause}. Ask its sender for the file that omop-topics wrote.")


def _read_manifest(file_name: str, content: bytes) -> Manifest:
    try:
        fields = json.loads(content)
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(
                f"{file_name} has format version {int(version)}, and this omop-topics reads up to "
                f"{FORMAT_VERSION}. Install a newer omop-topics."
            )
        manifest = Manifest.model_validate(fields)
    except ValidationError, ValueError, KeyError, TypeError, RecursionError, OverflowError:
        raise _create_rejection_error(file_name, f"its {MANIFEST_FILE} is malformed") from None
    if (manifest.kind == "result") != (manifest.site is not None):
        raise _create_rejection_error(file_name, f"its {MANIFEST_FILE} is malformed")
    if fields["rule"]["min_cell_count"] != manifest.rule.min_cell_count:
        raise _create_rejection_error(file_name, "its minimum cell count is not one that the gate allows")
    noisy_flags = {entry.type.startswith("Noisy") for entry in manifest.tables if entry.type != "Notices"}
    if noisy_flags - {manifest.privacy is not None}:
        raise _create_rejection_error(file_name, "its tables are not those of its privacy mechanism")
    if sum(entry.rows for entry in manifest.tables) > MAX_ROWS:
        raise _create_rejection_error(file_name, f"it is over the limit of {MAX_ROWS:,} rows")
    return manifest


def _validate_member(file_name: str, entry: TableEntry, table: Table, member: Member) -> None:
    """Check the checksum, size and line count of `member` against `entry`, in constant memory."""
    checksum, line_count = hashlib.sha256(), 0
    for chunk in member.read_chunks():
        checksum.update(chunk)
        line_count += chunk.count(b"\n")
    if checksum.hexdigest() != entry.sha256:
        raise _create_rejection_error(
            file_name, f"{entry.name}.csv was changed (saving it from a spreadsheet does that)"
        )
    if line_count > MAX_ROWS:
        raise _create_rejection_error(file_name, f"it is over the limit of {MAX_ROWS:,} rows")
    max_row_bytes = sum(MAX_TEXT_BYTES if field.type == pa.string() else MAX_NUMBER_BYTES for field in table.schema)
    if line_count < entry.rows or member.size > MAX_HEADER_BYTES + entry.rows * max_row_bytes:
        raise _create_rejection_error(
            file_name, f"{entry.name}.csv does not have the columns and rows that its type requires"
        )


def _read_table(file_name: str, manifest: Manifest, entry: TableEntry, member: Member) -> tuple[Table, pa.Table]:
    table = entry.create_table(manifest.kind)
    if table is None:
        raise _create_rejection_error(file_name, f"a {manifest.kind} may not hold a table of type {entry.type}")
    if member.size <= _MAX_BUFFERED_BYTES:
        member = Member(file_name, member.size, partial(io.BytesIO, member.read_bytes()))
    _validate_member(file_name, entry, table, member)
    try:
        rows = decode_csv(member.read_bytes(), table.schema)
        is_malformed = rows.schema != table.schema or len(rows) != entry.rows
    except pa.ArrowException, UnicodeDecodeError:
        is_malformed = True
    if is_malformed or len(table.schema) != len(table.key_names) + len(table.value_columns):
        raise _create_rejection_error(
            file_name, f"{entry.name}.csv does not have the columns and rows that its type requires"
        )
    if violation := next(find_rule_violations(table, rows, manifest.rule), None):
        raise _create_rejection_error(file_name, f"in {entry.name}.csv {violation}")
    return table, rows


def _validate_archive(file_name: str, members: Mapping[str, Member]) -> Archive:
    if MANIFEST_FILE not in members or members[MANIFEST_FILE].size > MAX_MANIFEST_BYTES:
        raise _create_rejection_error(file_name, f"it has no usable {MANIFEST_FILE}, so it is not a result or request")
    manifest_bytes = members[MANIFEST_FILE].read_bytes()
    manifest = _read_manifest(file_name, manifest_bytes)
    if manifest.kind == "result" and sum(member.size for member in members.values()) > MAX_RESULT_BYTES:
        raise UserError(
            f"{file_name} is over the limit of {MAX_RESULT_BYTES >> 20} MB unpacked for a result. "
            "Use fewer topics, groups or terms in the study."
        )
    expected_names = [MANIFEST_FILE, *(f"{entry.name}.csv" for entry in manifest.tables)]
    if sorted(expected_names) != sorted(members):
        mismatched_names = sorted(set(expected_names) ^ set(members))[:3]
        raise _create_rejection_error(
            file_name, f"its files are not those that its manifest lists (see {mismatched_names})"
        )
    tables = {
        entry.name: _read_table(file_name, manifest, entry, members[f"{entry.name}.csv"]) for entry in manifest.tables
    }
    return Archive(file_name, manifest, hashlib.sha256(manifest_bytes).hexdigest(), tables)


def read_archive(path: Path) -> Archive:
    with open_members(path) as members:
        return _validate_archive(path.name, members)


def build_archive(file_name: str, header: Manifest, tables: Mapping[Table, pa.Table]) -> tuple[Archive, bytes]:
    """Return the validated archive and its bytes. Raises UserError if a reader would reject the file."""
    members, entries = {}, []
    for table in sorted(tables, key=lambda table: table.name):
        content = members[f"{table.name}.csv"] = encode_csv(tables[table])
        entry_fields = {
            "name": table.name,
            "type": type(table).__name__,
            "about": table.description,
            "keys": {name: column_type.__name__ for name, column_type in table.keys.items()},
            "figures": {name: column_type.__name__ for name, column_type in table.value_columns.items()},
            "rows": len(tables[table]),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        entries.append(TableEntry.model_validate(entry_fields))
    manifest = header.model_copy(update={"tables": tuple(entries)})
    members = {MANIFEST_FILE: manifest.model_dump_json(indent=1).encode(), **members}
    streams = {name: Member(file_name, len(content), partial(io.BytesIO, content)) for name, content in members.items()}
    return _validate_archive(file_name, streams), pack_members(members)
