"""The results data model specification of a report's tables, in the format of HADES's ResultModelManager."""

from itertools import takewhile

import numpy as np
import pyarrow as pa

SPECIFICATION_FILE = "resultsDataModelSpecification.csv"
ARROW_TYPES = frozendict({"bigint": pa.int64(), "float": pa.float64(), "boolean": pa.bool_(), "varchar": pa.string()})


def _get_data_type(arrow_type: pa.DataType) -> str:
    if pa.types.is_integer(arrow_type):
        return "bigint"
    if pa.types.is_floating(arrow_type) or pa.types.is_null(arrow_type):
        return "float"
    return "boolean" if pa.types.is_boolean(arrow_type) else "varchar"


def _find_primary_key(table: pa.Table) -> list[str]:
    """Return the shortest run of leading columns that identifies each row, or none if there is no such run."""
    candidates = list(takewhile(lambda name: not table[name].null_count, table.column_names))
    if not len(table):
        return candidates[:1]
    # `codes` numbers the combinations of values in the columns so far, below `code_count`.
    codes, code_count = np.zeros(len(table), np.int64), 1
    for index, name in enumerate(candidates):
        column = table[name].dictionary_encode().combine_chunks()
        codes = codes * len(column.dictionary) + column.indices.to_numpy()
        code_count *= len(column.dictionary)
        if code_count >= len(table):
            sorted_codes = np.sort(codes)
            if np.diff(sorted_codes).all():
                return candidates[: index + 1]
            codes, code_count = np.searchsorted(sorted_codes, codes), len(table)
    return []


def describe_columns(table_name: str, table: pa.Table) -> list[dict[str, str]]:
    """Return the specification's row for each column of `table`. Its key is unique, so an upload drops no row."""
    primary_key = _find_primary_key(table)
    return [
        {
            "table_name": table_name,
            "column_name": field.name,
            "data_type": _get_data_type(field.type),
            "is_required": "Yes" if field.name in primary_key else "No",
            "primary_key": "Yes" if field.name in primary_key else "No",
            "min_cell_count": "No",  # Suppression was applied at the sites.
            "empty_is_na": "No" if field.name in primary_key else "Yes",
        }
        for field in table.schema
    ]
