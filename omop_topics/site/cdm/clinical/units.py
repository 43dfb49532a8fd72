"""Identification of measurement units, which rows give as a concept, as text or not at all."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.site.cdm.database import Database
from omop_topics.site.cdm.temporary_tables import temporary_table_exists

# A site's CONCEPT often lacks units, so the common ones are built in.
_UNIT_CONCEPTS = {
    8554: "%",
    8555: "s",
    8583: "fL",
    8636: "g/L",
    8645: "U/L",
    8713: "g/dL",
    8749: "umol/L",
    8753: "mmol/L",
    8815: "10*6/uL",
    8840: "mg/dL",
    8848: "10*3/uL",
    9557: "mEq/L",
}
_REPLACEMENTS = (
    (r"[\s\[\]]", ""),
    ("\u03bc|^mc(?=[a-z])", "u"),
    ("/(mcl|mm3|cumm)$", "/ul"),
    (r"^[x\u00d7]?10(\*\*|[\^e*])", "10*"),
    (r"^(k|thou(sand)?)/ul$|^10\*9/l$", "10*3/ul"),
    (r"^(m|mil(lion)?)/ul$|^10\*12/l$", "10*6/ul"),
    (r"^10\*-3\.eq", "meq"),
    ("^(iu|units?)/", "u/"),
    ("^sec(ond)?s?$", "s"),
    ("^percent$", "%"),
    ("^(0|n/?a|null|none|unk(nown)?|-)$", ""),
)

_UNIT_KEY = "if(unit_concept_id <> 0, hash(unit_concept_id), hash(unit_source_value))"


def normalize_unit(text: str) -> str:
    """Return the canonical spelling of a unit. Units that differ by a factor stay distinct: no value is converted."""
    name = text.casefold()
    for pattern, replacement in _REPLACEMENTS:
        name = re.sub(pattern, replacement, name)
    return name


def select_with_unit_index(db: Database, measurements: str) -> str:
    """Return SQL for the MEASUREMENT rows in `measurements`, with a `unit` column: an index, 0 for no unit."""
    create_unit_table(db)
    return f"""
        SELECT m.*, coalesce(unit.unit, 0) AS unit
        FROM {measurements} AS m LEFT JOIN unit ON unit.key = {_UNIT_KEY}"""


def remove_unused_unit_text(measurements: pa.Table) -> pa.Table:
    """Return the two unit columns of `measurements`. The text is null if every row has a concept."""
    concept_ids, texts = measurements["unit_concept_id"], measurements["unit_source_value"]
    if pc.all(pc.not_equal(concept_ids, 0), skip_nulls=False).as_py():
        texts = pa.nulls(len(texts), texts.type)
    return pa.table({"unit_concept_id": concept_ids, "unit_source_value": texts})


def create_unit_table(db: Database, source_table: str = "measurement") -> None:
    """Create the temporary table unit(key, unit, name), unless it exists. Indices follow the order of the names.

    `source_table` must have every unit of MEASUREMENT.
    """
    if temporary_table_exists(db, "unit"):
        return
    rows = db.execute(f"""
        SELECT {_UNIT_KEY}, nullif(unit_concept_id, 0), unit_source_value, if(vocabulary_id = 'UCUM', code, NULL)
        FROM (SELECT DISTINCT unit_concept_id, unit_source_value FROM {source_table})
        LEFT JOIN concept ON concept_id = unit_concept_id
    """).fetchall()
    names = {
        key: normalize_unit(
            (_UNIT_CONCEPTS.get(concept_id) or code or f"concept {concept_id}") if concept_id else text or ""
        )
        for key, concept_id, text, code in rows
    }
    indices = {name: index for index, name in enumerate(sorted({"", *names.values()}))}
    db.execute(
        """CREATE TEMP TABLE unit AS
        SELECT unnest(?::UBIGINT[]) AS key, unnest(?::INTEGER[]) AS unit, unnest(?::VARCHAR[]) AS name""",
        [list(names), [indices[name] for name in names.values()], list(names.values())],
    )
