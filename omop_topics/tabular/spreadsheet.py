"""CSV that a spreadsheet can open without running any of its text as a formula."""

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

# An apostrophe is escaped too, so that decoding is lossless.
_ESCAPE_PATTERN = r"^(\s*[=+\-@]|['\t\r])"
_BLOCK_BYTES = 2**22


def _replace_in_text(table: pa.Table, pattern: str, replacement: str) -> pa.Table:
    for index, field in enumerate(table.schema):
        is_text = pa.types.is_string(field.type) or pa.types.is_large_string(field.type)
        # Few columns hold any such text, and their distinct values are much faster to search.
        # Taking them chunk by chunk bounds the memory.
        chunks = table.column(index).chunks
        if is_text and any(pc.any(pc.match_substring_regex(chunk.unique(), pattern)).as_py() for chunk in chunks):
            text = pc.replace_substring_regex(table.column(index), pattern, replacement, max_replacements=1)
            table = table.set_column(index, field, text)
    return table


def encode_csv(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    csv.write_csv(_replace_in_text(table, _ESCAPE_PATTERN, r"'\1"), sink, csv.WriteOptions(batch_size=2**14))
    return bytes(sink.getvalue())


def decode_csv(content: bytes, schema: pa.Schema) -> pa.Table:
    """Invert `encode_csv`. Raise pyarrow.ArrowInvalid if a value does not have its column's type in `schema`."""
    table = csv.read_csv(
        pa.BufferReader(content),
        # A result has dozens of small tables, for which handing blocks to threads takes longer than parsing them.
        read_options=csv.ReadOptions(use_threads=len(content) > _BLOCK_BYTES, block_size=_BLOCK_BYTES),
        parse_options=csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(column_types=schema, null_values=[""]),
    )
    return _replace_in_text(table, "^'", "") if b"'" in content else table
