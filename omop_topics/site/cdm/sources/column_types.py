"""The types of the snapshot's columns."""

from omop_topics.tabular.values import ValueType

_INTEGER_COLUMNS = ("levels", "days_supply", "refills", "gap_days", "concept_id_1", "concept_id_2")
_NUMBER_COLUMNS = ("value", "range_low", "range_high", "value_as_number", "quantity", "dose_value")


def get_value_type(column: str) -> ValueType:
    """Return the type of a snapshot column, which its name determines."""
    if column in ("domain_id", "vocabulary_id", "concept_class_id", "relationship_id"):
        return "VARCHAR"
    if column.endswith(("_id", "_of_birth", "_count")) or column in _INTEGER_COLUMNS:
        return "BIGINT"
    if column.endswith(("day", "_date")):
        return "DATE"
    if column.endswith("time"):
        return "TIMESTAMP"
    return "DOUBLE" if column in _NUMBER_COLUMNS else "VARCHAR"
