"""Exact lab values and their daily means."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from omop_topics.site.cdm.clinical.concept_membership import build_membership_join
from omop_topics.site.cdm.clinical.units import create_unit_table, remove_unused_unit_text, select_with_unit_index
from omop_topics.site.cdm.database import Database
from omop_topics.site.cdm.dates import MAX_UNKNOWN_DAY, MIN_UNKNOWN_DAY
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import store_columns
from omop_topics.vocabulary.concept_set import ConceptSet
lazy from omop_topics.site.cdm.clinical.daily_mean_kernel import average_by_day, sort_by_series

VALUE_COLUMNS = (
    "time",
    "value",
    "operator_concept_id",
    "value_source_value",
    "unit_concept_id",
    "unit_source_value",
)

_FIRST_CHARACTER = "unicode(ltrim(value_source_value))"
IS_UPPER_BOUND = f"(operator_concept_id IN (4171756, 4171754) OR {_FIRST_CHARACTER} IN ({ord('<')}, {ord('≤')}))"
IS_LOWER_BOUND = f"(operator_concept_id IN (4172704, 4171755) OR {_FIRST_CHARACTER} IN ({ord('>')}, {ord('≥')}))"
IS_CENSORED = f"coalesce({IS_UPPER_BOUND} OR {IS_LOWER_BOUND}, false)"
MAX_MAGNITUDE = 1e15
NOT_A_NUMBER = 9999999
"""Some EHRs store this for every result that is not a number."""
IS_NUMBER = f"coalesce(abs(value) < {MAX_MAGNITUDE:g} AND value <> {NOT_A_NUMBER}, false)"
IS_EXACT = f"{IS_NUMBER} AND NOT {IS_CENSORED}"
_MIN_DAY, _MAX_DAY = np.array([MIN_UNKNOWN_DAY, MAX_UNKNOWN_DAY], "datetime64[D]").astype(int).tolist()


@dataclass(frozen=True)
class DailyValues:
    """One value per person and day, sorted by person and then day."""

    offsets: NDArray[np.int32]
    """Shape (cohort size + 1,). Delimits each person's elements of `day` and `value`, which variables share."""
    day: NDArray[np.int32]
    """Days since 1970."""
    value: NDArray[np.float64]


def get_lab_requirements(variables: Iterable[ConceptSet]) -> DataRequirements:
    """Return the data that `compute_daily_means` reads for `variables`."""
    return DataRequirements(
        tables=(TableRequirement("measurement", (*VALUE_COLUMNS, "source_concept_id"), tuple(variables)),)
    )


def compute_daily_means(snapshot: Snapshot, variables: Sequence[ConceptSet]) -> list[DailyValues]:
    """Return each variable's daily means over the whole record, in the unit for which the person has the most days.

    Empty and censored values are excluded, and duplicate rows count once.
    """
    # The SQL conditions are evaluated once for each distinct combination of the columns that they read.
    db, cohort_size = snapshot.db, snapshot.cohort_size
    rows = snapshot.get_columns("measurement", ("person_id", "concept_id", "source_concept_id", "day", *VALUE_COLUMNS))
    concept_codes = _factorize(db, "distinct_concept", rows.select(["concept_id", "source_concept_id"]))
    membership_join = build_membership_join(snapshot, "distinct_concept", variables)
    member_codes, set_indices = _fetch_columns(db, f"SELECT code, set_index FROM distinct_concept {membership_join}")
    set_starts = np.searchsorted(member_codes, np.arange(concept_codes.max(initial=0) + 2))

    unit_codes = _factorize(db, "distinct_unit", remove_unused_unit_text(rows))
    create_unit_table(db, "distinct_unit")
    _, units = _fetch_columns(db, f"SELECT code, unit FROM ({select_with_unit_index(db, 'distinct_unit')})")
    operator_codes = _factorize(db, "distinct_operator", rows.select(["operator_concept_id", "value_source_value"]))
    _, is_censored = _fetch_columns(db, f"SELECT code, {IS_CENSORED} FROM distinct_operator")

    person_ids = pa.array(snapshot.get_person_ids(), pa.int64())
    person_indices = _to_numpy(pc.index_in(rows["person_id"].cast(pa.int64()), person_ids), pa.int32(), -1)
    day, time = _to_numpy(rows["day"], pa.int32(), _MIN_DAY), _to_numpy(rows["time"], pa.int64(), 0)
    value = _to_numpy(rows["value"], pa.float64(), np.nan)
    is_usable = (person_indices >= 0) & (day > _MIN_DAY) & (day < _MAX_DAY)
    is_usable &= (value > -MAX_MAGNITUDE) & (value < MAX_MAGNITUDE) & (value != NOT_A_NUMBER)
    if is_censored.any():
        is_usable &= ~is_censored[operator_codes]
    offsets = np.zeros(len(variables) * cohort_size + 1, np.int32)
    order = sort_by_series(is_usable, person_indices, concept_codes, set_starts, set_indices * cohort_size, offsets)
    days, means = np.empty(len(order), np.int32), np.empty(len(order))
    average_by_day(unit_codes, units, day, time, value, offsets, order, days, means)
    return [
        DailyValues(offsets[index * cohort_size : (index + 1) * cohort_size + 1], days, means)
        for index in range(len(variables))
    ]


def _factorize(db: Database, name: str, rows: pa.Table) -> NDArray[np.int32]:
    """Store the distinct `rows` as the temporary table `name`, numbered by `code`, and return each row's code."""
    codes, distinct_columns = None, dict[str, pa.Array]()
    for column_name, column in zip(rows.column_names, rows.columns, strict=True):
        if column.null_count == len(column):
            continue
        encoded = pc.dictionary_encode(column, null_encoding="encode").combine_chunks()
        values = encoded.dictionary
        if codes is not None:
            encoded = pa.array(codes * np.int64(len(values)) + encoded.indices.to_numpy()).dictionary_encode()
            earlier_codes, value_codes = np.divmod(encoded.dictionary.to_numpy(), len(values))
            distinct_columns = {key: earlier.take(earlier_codes) for key, earlier in distinct_columns.items()}
            values = values.take(value_codes)
        codes, distinct_columns[column_name] = encoded.indices.to_numpy(), values
    code_count = max(map(len, distinct_columns.values()), default=1)
    null_columns = {field.name: pa.nulls(code_count, field.type) for field in rows.schema}
    store_columns(db, name, code=np.arange(code_count), **null_columns | distinct_columns)
    return _make_read_only(np.zeros(len(rows), np.int32) if codes is None else codes)


def _fetch_columns(db: Database, sql: str) -> list[NDArray[Any]]:
    return [np.asarray(column) for column in db.execute(f"{sql} ORDER BY ALL").fetchnumpy().values()]


def _to_numpy(column: pa.ChunkedArray, data_type: pa.DataType, null_value: float) -> NDArray[Any]:
    return _make_read_only(column.cast(data_type).fill_null(null_value).to_numpy())


def _make_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Arrow's arrays are read-only unless they were copied, and Numba would compile a kernel for each case."""
    array.flags.writeable = False
    return array
