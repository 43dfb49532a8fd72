"""Assigning a document type to each note of the selected admissions."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from omop_topics.analyses.cases.shared.case_definitions import SEPARATOR
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.temporary_tables import store_columns
from omop_topics.site.cdm.terms.term_reader import RecordKey, TermReader
from omop_topics.site.cdm.terms.term_rule import ExclusionReason
from omop_topics.tabular.header import Column
from omop_topics.tabular.user_tables import normalize_name, read_user_table
from omop_topics.vocabulary.terms import format_code_term

OTHER_DOCUMENT_TYPE = format_code_term("category", "other")
MAX_CATEGORY_LENGTH = 60


def read_categories(path: Path) -> dict[str, str]:
    """Return the category of each note title, with both normalized for case and whitespace."""
    table = read_user_table(path, [Column("title", ("note_title",)), Column("category", ("document_type",))])
    categories: dict[str, str] = {}
    for row, (title, category) in enumerate(zip(table.get_text("title"), table.get_text("category"), strict=True)):
        if len(category) > MAX_CATEGORY_LENGTH:
            raise table.build_row_error(row, f"a category has at most {MAX_CATEGORY_LENGTH} characters. Shorten it.")
        if category and categories.setdefault(normalize_name(title), normalize_name(category)) != normalize_name(
            category
        ):
            raise table.build_row_error(row, "this title has another category above. Keep one.")
    return categories


def link_notes(snapshot: Snapshot, reader: TermReader, categories: Mapping[str, str]) -> dict[str, str]:
    """Create the temporary table case_note(note_id, row, document), and return the document types' names by term.

    `document` indexes the returned dict. A note's type is its title's category in `categories`, if any, and
    otherwise its note class.
    """

    def get_document_type(note_class: int, title: str) -> tuple[str, str]:
        """Return the term and the display name."""
        if category := categories.get(normalize_name(title)):
            return format_code_term("category", category), category.capitalize()
        terms = reader.read_terms(RecordKey(note_class, 0, None, 0))
        if isinstance(terms, ExclusionReason):
            return OTHER_DOCUMENT_TYPE, "Other"
        term = min(terms)
        return term, terms[term] or term

    notes = "(SELECT *, '' AS title FROM case_linked_note JOIN case_admission USING (admission_id))"
    if categories:
        notes = """(FROM case_linked_note JOIN case_admission USING (admission_id) JOIN (
            SELECT note_id, coalesce(min(title), '') AS title FROM note GROUP BY ALL) USING (note_id))"""
    note_keys = snapshot.db.execute(f"SELECT DISTINCT note_class, title FROM {notes} ORDER BY ALL").fetchall()
    document_types = [
        (term.replace(SEPARATOR, "/"), name) for term, name in (get_document_type(*key) for key in note_keys)
    ]
    names = dict(sorted(document_types))
    document_indices = {term: index for index, term in enumerate(names)}
    store_columns(
        snapshot.db,
        "case_document",
        note_class=np.array([note_class for note_class, _ in note_keys], np.int64),
        title=pa.array([title for _, title in note_keys], pa.string()),
        document=np.array([document_indices[term] for term, _ in document_types], np.int32),
    )
    snapshot.db.execute(f"""
        CREATE OR REPLACE TEMP TABLE case_note AS
        SELECT note_id, row, document FROM {notes} JOIN case_document USING (note_class, title)
    """)
    return names
