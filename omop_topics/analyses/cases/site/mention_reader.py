"""Reading the affirmed mentions of one partition's selected admissions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from omop_topics.analyses.cases.site.documents import link_notes
from omop_topics.analyses.cases.site.eligibility import build_search_rule
from omop_topics.analyses.cases.site.features import Mentions
from omop_topics.analyses.cases.site.splitting import Int64Array
from omop_topics.site.cdm.clinical.mentions import select_affirmed_rows
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.terms.term_reader import RecordKey, TermNames, TermReader
from omop_topics.site.cdm.terms.term_rule import ExclusionReason, TermRule
from omop_topics.vocabulary.concept_set import ConceptSet


class MentionCounts(NamedTuple):
    total_count: int
    unmapped_count: int
    """The mentions that have no term."""


def _read_terms(reader: TermReader, *concept_ids: int) -> TermNames:
    """Return the terms of the first usable concept: the standard one, or the source one, which may be from UMLS."""
    candidates = (reader.read_terms(RecordKey(concept_id, 0, None, 0)) for concept_id in concept_ids)
    return next((terms for terms in candidates if not isinstance(terms, ExclusionReason)), {})


def _factorize(values: pa.ChunkedArray | Int64Array) -> tuple[Int64Array, NDArray[np.int32]]:
    """Return the distinct `values`, in any order, and the index of each value. Unlike np.unique, it does not sort."""
    encoded = pa.chunked_array([values] if isinstance(values, np.ndarray) else values).combine_chunks()
    encoded = encoded.dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy()


def _count_pairs(rows: NDArray[np.int32], columns: NDArray[np.int32], shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), np.int32), (rows, columns)), shape=shape)


def read_mentions(
    snapshot: Snapshot, concepts: ConceptSet, categories: Mapping[str, str], admission_count: int
) -> tuple[Mentions, MentionCounts]:
    """Return the mentions of the rows of case_admission. `categories` has the document type of each note title."""
    reader = TermReader(snapshot, TermRule("notes"), None)
    search_reader = TermReader(snapshot, build_search_rule(concepts), None)
    documents = link_notes(snapshot, reader, categories)
    notes = snapshot.db.sql("SELECT row, document FROM case_note").to_arrow_table()
    document_counts = _count_pairs(*(column.to_numpy() for column in notes), (admission_count, len(documents)))  # type: ignore[call-arg]
    records = snapshot.db.sql(f"""
        SELECT row, document, coalesce(concept_id, 0) AS concept_id, coalesce(source_concept_id, 0) AS source_id
        FROM ({select_affirmed_rows(snapshot)}) JOIN case_note USING (note_id)
    """).to_arrow_table()

    concept_ids, concept_indices = _factorize(records["concept_id"])
    source_ids, source_indices = _factorize(records["source_id"])
    pair_codes, pair_indices = _factorize(concept_indices.astype(np.int64) * len(source_ids) + source_indices)
    pairs = [
        (int(concept_ids[concept_index]), int(source_ids[source_index]))
        for concept_index, source_index in (divmod(code, len(source_ids)) for code in pair_codes.tolist())
    ]
    pair_terms = [_read_terms(reader, *pair) for pair in pairs]
    names = dict(sorted((term, name or term) for terms in pair_terms for term, name in terms.items()))
    term_indices = {term: index for index, term in enumerate(names)}
    is_match = [not isinstance(search_reader.read_terms(RecordKey(*pair, None, 0)), ExclusionReason) for pair in pairs]

    rows, has_study_concept = records["row"].to_numpy(), np.zeros(admission_count, bool)
    has_study_concept[rows[np.array(is_match, bool)[pair_indices]]] = True
    terms = np.array([term_indices[min(terms)] if terms else -1 for terms in pair_terms], np.int32)[pair_indices]
    has_term = terms >= 0
    keys, key_indices = _factorize((records["document"].to_numpy().astype(np.int64) * len(names) + terms)[has_term])
    ranks = np.argsort(np.argsort(keys)).astype(np.int32)
    counts = _count_pairs(rows[has_term], ranks[key_indices], (admission_count, len(keys)))
    mentions = Mentions(names, documents, np.sort(keys), counts, document_counts.sign(), has_study_concept)
    return mentions, MentionCounts(len(rows), len(rows) - len(key_indices))
