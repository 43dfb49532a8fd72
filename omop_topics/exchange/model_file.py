"""Model files: a zip of CSV tables and model.json. Their content is validated as untrusted input."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from omop_topics.common.errors import UserError
from omop_topics.common.files import PathLike
from omop_topics.exchange.packing import MANIFEST_FILE, Member, open_members, pack_members
from omop_topics.exchange.saved_model import MODEL_FORMAT_VERSION, format_topic_columns
from omop_topics.exchange.saved_model import ModelMetadata as ModelMetadata
from omop_topics.exchange.saved_model import SavedModel as SavedModel
from omop_topics.tabular.spreadsheet import decode_csv, encode_csv

METADATA_FILE = "model.json"
MAX_METADATA_BYTES = 2**24
MAX_TOPICS = 8192
MAX_CELLS = 200_000_000
_INPUT_FILE_PATTERN = r"input-\d{1,3}\.(csv|json)"
_SCHEMAS = {
    "terms.csv": pa.schema({"term": pa.string(), "name": pa.string()}),
    "topics.csv": pa.schema({"topic": pa.int64(), "name": pa.string(), "prior": pa.float64()}),
}


def _create_matrix_schema(topic_columns: list[str]) -> pa.Schema:
    return pa.schema({"term": pa.string(), **dict.fromkeys(topic_columns, pa.float32())})


def format_model_file_name(metadata: ModelMetadata) -> str:
    group_suffix = "" if metadata.group == "all" else "." + metadata.group.replace(" ", "_")
    return f"{metadata.analysis}.{metadata.site}{group_suffix}.zip"


def encode_model(model: SavedModel) -> bytes:
    """Return the content of `model`'s file. The same model gives the same bytes."""
    schemas = {**_SCHEMAS, "matrix.csv": _create_matrix_schema(format_topic_columns(model.topic_numbers))}
    columns = {
        "terms.csv": [model.term_ids, model.term_names],
        "topics.csv": [model.topic_numbers, model.topic_names, model.prior],
        "matrix.csv": [model.term_ids, *model.counts],
    }
    members = {name: encode_csv(pa.table(columns[name], schema=schema)) for name, schema in schemas.items()}
    members |= model.files
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    fields = {**model.metadata.model_dump(mode="json"), "sha256": checksums}
    return pack_members({METADATA_FILE: json.dumps(fields, indent=1).encode(), **members}, compression_level=1)


class _InvalidModelError(Exception):
    """The message is the cause, without the file's name."""


def _read_metadata(file_name: str, members: Mapping[str, Member]) -> tuple[ModelMetadata, dict[str, str]]:
    """Return the metadata, and the checksum of each other member."""
    if METADATA_FILE not in members:
        kind = "a result or request, not" if MANIFEST_FILE in members else "not"
        raise UserError(f"{file_name} is {kind} a model file. Use a file from the models directory beside report.html.")
    if members[METADATA_FILE].size > MAX_METADATA_BYTES:
        raise _InvalidModelError(f"its {METADATA_FILE} is over the limit of {MAX_METADATA_BYTES >> 20} MB")
    try:
        fields = json.loads(members[METADATA_FILE].read_bytes())
        if (version := fields["format_version"]) > MODEL_FORMAT_VERSION:
            raise UserError(
                f"{file_name} has format version {int(version)}, and this omop-topics reads models up to "
                f"{MODEL_FORMAT_VERSION}. Install a newer omop-topics."
            )
        checksums = dict(fields.pop("sha256"))
        return ModelMetadata.model_validate(fields), checksums
    except ValueError, KeyError, TypeError, RecursionError, OverflowError:
        raise _InvalidModelError(f"its {METADATA_FILE} is malformed") from None


def _read_model(file_name: str, members: Mapping[str, Member]) -> SavedModel:
    metadata, checksums = _read_metadata(file_name, members)
    input_names = [name for name in members if re.fullmatch(_INPUT_FILE_PATTERN, name)]
    expected_names = {*_SCHEMAS, "matrix.csv", *input_names}
    if mismatched_names := (expected_names ^ set(checksums)) | ({METADATA_FILE, *expected_names} ^ set(members)):
        raise _InvalidModelError(f"its files are not those of a model (see {sorted(map(str, mismatched_names))[:3]})")

    def read_member(name: str) -> bytes:
        content = members[name].read_bytes()
        if hashlib.sha256(content).hexdigest() != checksums[name]:
            raise _InvalidModelError(f"{name} was changed (saving it from a spreadsheet does that)")
        return content

    def read_table(name: str, schema: pa.Schema) -> pa.Table:
        try:
            table = decode_csv(read_member(name), schema)
            if table.schema == schema and len(table) and not any(column.null_count for column in table.columns):
                return table
        except pa.ArrowException, UnicodeDecodeError:
            pass
        raise _InvalidModelError(f"{name} does not have the required columns, with a value in each")

    terms, topics = (read_table(name, schema) for name, schema in _SCHEMAS.items())
    if len(topics) > MAX_TOPICS or len(topics) * len(terms) > MAX_CELLS:
        raise _InvalidModelError(f"it is over the limit of {MAX_TOPICS:,} topics or {MAX_CELLS:,} cells")
    term_ids = terms["term"].to_pylist()
    topic_numbers, prior = np.array(topics["topic"].to_pylist()), np.array(topics["prior"].to_pylist())
    if len(set(term_ids)) < len(term_ids) or (np.diff(topic_numbers, prepend=0) <= 0).any():
        raise _InvalidModelError("its terms are not distinct, or its topic numbers do not ascend from 1 or above")
    matrix = read_table("matrix.csv", _create_matrix_schema(format_topic_columns(topic_numbers)))
    if not matrix["term"].equals(terms["term"]):
        raise _InvalidModelError("matrix.csv does not have the rows of terms.csv")
    # to_numpy would import pandas, which takes longer than all the rest.
    counts = np.array([np.from_dlpack(column.combine_chunks()) for column in matrix.columns[1:]])
    if not (np.isfinite(counts).all() and counts.min() >= 0 and counts.any(axis=1).all()):
        raise _InvalidModelError("matrix.csv has a negative or infinite count, or an empty topic")
    if not 1e-9 <= prior.min() <= prior.max() <= 1e9:
        raise _InvalidModelError("topics.csv has a prior outside the range from 1e-9 to 1e9")
    files = {name: read_member(name) for name in input_names}
    term_names, topic_names = terms["name"].to_pylist(), topics["name"].to_pylist()
    return SavedModel(metadata, term_ids, term_names, topic_numbers, topic_names, counts, prior, files)


def is_model_file(path: PathLike) -> bool:
    with open_members(Path(path)) as members:
        return METADATA_FILE in members


def load_model(path: PathLike) -> SavedModel:
    """Return the model in a file from a report's models directory, or in the directory that it was unpacked to."""
    file_name = Path(path).name
    with open_members(Path(path)) as members:
        try:
            return _read_model(file_name, members)
        except _InvalidModelError as error:
            raise UserError(
                f"{file_name} is rejected: {error}. Ask its sender for the file that omop-topics wrote."
            ) from None
