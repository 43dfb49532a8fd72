"""A study's map from ICD codes to phecodes (version 1.2 or X), which a spreadsheet may have reformatted."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from omop_topics.common.errors import UserError
from omop_topics.tabular.header import Column
from omop_topics.tabular.user_tables import UserTable, read_user_table
from omop_topics.vocabulary.icd import format_dotted_icd, get_icd_revision
from omop_topics.vocabulary.terms import normalize_vocabulary

_NAME_COLUMN = Column("description", ("phecode_string", "phecode_str", "phenotype", "phecode_name"), required=False)
_MAP_COLUMNS = (
    Column("phecode"),
    Column("code", ("icd", "icd_code", "concept_code", "icd9", "icd9cm", "icd10", "icd10cm")),
    Column("vocabulary_id", ("vocabulary", "flag", "icd_version"), required=False),
    _NAME_COLUMN,
)
_NAME_FILE_COLUMNS = (Column("phecode", ("phenotype",)), Column(_NAME_COLUMN.name, (*_NAME_COLUMN.aliases, "name")))
_NUMBER = re.compile(r"(\d{1,4})(?:\.(\d+))?")
_PHECODE = re.compile(r"(?:[A-Za-z]{2}_)?\d{1,4}(?:\.\d+)?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*|\d+[-./] ?[^\W\d]{3,}.*|[^\W\d]{3,}[-. ]+\d+")
_OTHER_VOCABULARY = re.compile("icd9proc|icd10pcs|icdo3|icd11|snomed|cpt4|hcpcs|read|ctv3")
_REIMPORT_FIX = "Use the map as it was downloaded, or import its columns into the spreadsheet as text."


@dataclass(frozen=True)
class PhecodeMap:
    phecodes: dict[tuple[int, str], tuple[str, ...]]
    """By ICD revision and dotted code."""
    names: dict[str, str]
    keeps_trailing_zeros: bool

    @cached_property
    def content_hash(self) -> int:
        """Equal for copies of one map, within a process."""
        return hash((*self.phecodes.items(), *self.names.items(), self.keeps_trailing_zeros))

    def get_phecodes(self, revision: int, code: str) -> tuple[str, ...]:
        """Return the phecodes of the dotted ICD `code`."""
        if revision == 9 and not self.keeps_trailing_zeros and code[0].isdecimal():
            code = _strip_trailing_zeros(code)
        return self.phecodes.get((revision, code), ())

    def get_name(self, phecode: str) -> str | None:
        return self.names.get(phecode) or self.names.get(_restore_phecode(phecode))


def read_phecode_map(path: Path, names_path: Path | None = None) -> PhecodeMap:
    """Read a map (vocabulary_id, code, phecode and optionally description), with names from `names_path` if given."""
    table = read_user_table(path, _MAP_COLUMNS)
    phecodes = _read_phecodes(table)
    raw_codes = table.parse_column("code", _normalize_spreadsheet_cell)
    rows = []
    for row, (vocabulary, code, phecode) in enumerate(
        zip(table.get_text("vocabulary_id"), raw_codes, phecodes, strict=True)
    ):
        if code and phecode:
            revision = _parse_revision(vocabulary) if vocabulary else _infer_revision(code)
            if revision is None and not _OTHER_VOCABULARY.match(normalize_vocabulary(vocabulary)):
                raise table.build_row_error(
                    row, "vocabulary_id is neither ICD9CM nor ICD10CM. Correct it, or delete the row."
                )
            if revision and (dotted_code := format_dotted_icd(_pad_leading_zeros(code), revision)):
                rows.append((row, revision, dotted_code, phecode))
    if not rows:
        raise UserError(
            f"{path.name} maps no ICD code to a phecode. It needs rows such as ICD9CM,401.1,401.1 under the "
            "header vocabulary_id,code,phecode."
        )
    if "vocabulary_id" not in table.columns:
        rows = _assign_single_revision(table, rows)
    phecodes_by_code: dict[tuple[int, str], set[str]] = defaultdict(set)
    for _, revision, code, phecode in rows:
        phecodes_by_code[revision, code].add(phecode)
    numeric_codes = {row: code for row, revision, code, _ in rows if revision == 9 and code[0].isdecimal()}
    keeps_trailing_zeros = any("." in code and code.endswith("0") for code in numeric_codes.values())
    _validate_numeric_codes(table, numeric_codes, phecodes_by_code, keeps_trailing_zeros)
    descriptions = _read_descriptions(table, phecodes)
    if names_path is not None:
        name_table = read_user_table(names_path, _NAME_FILE_COLUMNS)
        descriptions |= _read_descriptions(name_table, _read_phecodes(name_table))
    return PhecodeMap(
        {code: tuple(sorted(code_phecodes)) for code, code_phecodes in phecodes_by_code.items()},
        descriptions,
        keeps_trailing_zeros,
    )


def get_phecode_parents(phecode: str) -> list[str]:
    """Return the ancestors of `phecode`, nearest first: 250.2 and 250 for 250.21."""
    category, _, detail = phecode.partition(".")
    return [f"{category}.{detail[:length]}".rstrip(".") for length in reversed(range(len(detail)))]


def _normalize_spreadsheet_cell(cell: str) -> str:
    if _DATE.fullmatch(cell):
        raise ValueError(f"was turned into a date by a spreadsheet. {_REIMPORT_FIX}")
    return cell.lstrip("'").replace(",", ".")


def _parse_phecode(cell: str) -> str:
    phecode = _normalize_spreadsheet_cell(cell)
    if not _PHECODE.fullmatch(phecode):
        raise ValueError("is not a phecode such as 401.1 or CV_401.1. Correct it, or delete the row.")
    return phecode.upper()


def _read_phecodes(table: UserTable) -> list[str | None]:
    phecodes = table.parse_column("phecode", _parse_phecode)
    distinct_phecodes = {phecode for phecode in phecodes if phecode}
    # No published phecode has under three digits or ends in ".0": such a column was stored as numbers.
    if any(_pad_leading_zeros(phecode) != phecode or re.search(r"\.0+$", phecode) for phecode in distinct_phecodes):
        restored = {phecode: _restore_phecode(phecode) for phecode in distinct_phecodes}
        return [restored[phecode] if phecode else None for phecode in phecodes]
    return phecodes


def _normalize_description(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def _read_descriptions(table: UserTable, phecodes: list[str | None]) -> dict[str, str]:
    pairs = zip(phecodes, table.parse_column(_NAME_COLUMN.name, _normalize_description), strict=True)
    return dict(sorted((phecode, name) for phecode, name in pairs if phecode and name))


def _pad_leading_zeros(code: str) -> str:
    category, dot, detail = code.partition(".")
    return category.zfill(3) + dot + detail if _NUMBER.fullmatch(code) else code


def _strip_trailing_zeros(code: str) -> str:
    return code.rstrip("0").rstrip(".") if "." in code else code


def _restore_phecode(phecode: str) -> str:
    return _strip_trailing_zeros(_pad_leading_zeros(phecode))


def _parse_revision(vocabulary: str) -> int | None:
    return get_icd_revision(vocabulary if not vocabulary[0].isdecimal() else f"ICD{vocabulary.partition('.')[0]}")


def _infer_revision(code: str) -> int:
    return 9 if format_dotted_icd(_pad_leading_zeros(code), 9) else 10


def _assign_single_revision(table: UserTable, rows: list[tuple[int, int, str, str]]) -> list[tuple[int, int, str, str]]:
    """Return `rows` in one revision. A map with no vocabulary column cannot mix two: V and E codes occur in both."""
    revisions = {revision for _, revision, code, _ in rows if code[0] not in "VE"}
    if len(revisions) != 1:
        raise UserError(f"{table.name} does not specify which codes are ICD9CM or ICD10CM. Add a vocabulary_id column.")
    (revision,) = revisions
    reformatted = ((row, format_dotted_icd(code.replace(".", ""), revision), phecode) for row, _, code, phecode in rows)
    return [(row, revision, code, phecode) for row, code, phecode in reformatted if code]


def _validate_numeric_codes(
    table: UserTable,
    numeric_codes: dict[int, str],
    phecodes_by_code: dict[tuple[int, str], set[str]],
    keeps_trailing_zeros: bool,
) -> None:
    """Raise UserError if number formatting merged codes with different phecodes, as 038 and 038.0 both become 38."""
    raw_codes = {row: _normalize_spreadsheet_cell(table.get_text("code")[row]) for row in numeric_codes}
    dotted_count = sum("." in code for code in raw_codes.values())
    for row, code in raw_codes.items():
        if not dotted_count and len(code) < 3:
            raise table.build_row_error(
                row, f"a spreadsheet dropped the leading zeros of undotted codes. {_REIMPORT_FIX}"
            )
        if 2 * dotted_count > len(raw_codes) and "." not in code and len(code) == 5:
            raise table.build_row_error(
                row,
                f"code looks like a spreadsheet's date serial number, converted from a code such as 8.5. "
                f"{_REIMPORT_FIX}",
            )
    was_numeric = any(_pad_leading_zeros(code) != code for code in raw_codes.values())
    if keeps_trailing_zeros:
        # A fixed number of decimals turns 038 into 38.00.
        is_padded = (
            was_numeric
            and dotted_count == len(raw_codes)
            and any(re.search(r"\.0+$", code) for code in raw_codes.values())
        )
        ambiguous_rows = [row for row, code in raw_codes.items() if is_padded and code.endswith("0")]
    else:
        was_numeric |= any(_pad_leading_zeros(cell) != cell for cell in set(table.get_text("phecode")))
        ambiguous_rows = [
            row for row, code in numeric_codes.items() if was_numeric and len(phecodes_by_code[9, code]) > 1
        ]
    if ambiguous_rows:
        raise table.build_row_error(
            ambiguous_rows[0],
            f"a spreadsheet read the codes as numbers, so {numeric_codes[ambiguous_rows[0]]} "
            f"cannot be distinguished from codes that differ only in trailing zeros. {_REIMPORT_FIX}",
        )
