"""Views that give a format 1 snapshot the current tables and columns, without modifying its file."""

from typing import Any

from omop_topics.site.cdm.database import Database, quote_identifier
from omop_topics.site.cdm.extraction.extractors import load_extractor
from omop_topics.site.cdm.requirements import DEFAULT_COLUMNS
from omop_topics.site.cdm.sources.column_types import get_value_type

_OPTIONAL_TABLES = {
    *("cdm_source", "person", "visit_occurrence", "cohort_entry", "provider", "concept", "concept_ancestor"),
    *("condition_occurrence", "drug_exposure", "procedure_occurrence", "measurement", "note", "note_nlp"),
    "observation",
}
"""If one of these is absent, the study did not request it, so it must not be presented as empty."""


def upgrade_format_1(db: Database, contents: dict[str, Any]) -> dict[str, Any]:
    """Create TEMP views with later tables empty and later columns null, and return `contents` updated to match."""
    tables = dict(contents["tables"])
    for table, default_columns in DEFAULT_COLUMNS.items():
        columns = list(load_extractor(table).cdm_columns)
        if table_contents := tables.get(table):
            source_columns = table_contents["found"] or ()
            # An optional column that the CDM had and the study did not request stays absent.
            null_columns = [
                column
                for column in columns
                if column not in table_contents["columns"]
                and (column in default_columns or column not in source_columns)
            ]
            if null_columns:
                selection = f"*, {_build_null_columns(null_columns)}"
                db.execute(f"CREATE TEMP VIEW {table} AS SELECT {selection} FROM stored.{table}")
                tables[table] = table_contents | {
                    "columns": table_contents["columns"]
                    + [column for column in null_columns if column not in source_columns],
                    "found": table_contents["found"]
                    and [column for column in source_columns if column not in null_columns],
                }
        elif table not in _OPTIONAL_TABLES:
            db.execute(f"CREATE TEMP VIEW {table} AS SELECT {_build_null_columns(columns)} WHERE false")
            tables[table] = {"found": None, "columns": columns, "concepts": None}
    return contents | {"tables": tables}


def _build_null_columns(columns: list[str]) -> str:
    return ", ".join(f"NULL::{get_value_type(column)} AS {quote_identifier(column)}" for column in columns)
