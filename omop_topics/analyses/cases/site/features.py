"""Counts of affirmed mentions per admission, by concept and by (document type, concept)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from omop_topics.analyses.cases.shared.case_definitions import SEPARATOR, Definition
from omop_topics.analyses.cases.site.splitting import BoolArray, Int64Array
from omop_topics.site.disclosure.data_hashes import UInt64Array, hash_strings


def _index_keys(names: Mapping[str, str]) -> dict[str, int]:
    return {key: index for index, key in enumerate(names)}


def _map_columns(matrix: csr_array, column_indices: Int64Array, column_count: int) -> csr_array:
    """Return `matrix` with column i added to column `column_indices[i]`, or dropped if that is negative."""
    sources = np.flatnonzero(column_indices >= 0)
    coordinates = sources.astype(np.int32), column_indices[sources].astype(np.int32)
    mapping = csr_array((np.ones(len(sources), matrix.dtype), coordinates), shape=(matrix.shape[1], column_count))
    result = matrix @ mapping
    result.sort_indices()
    return result


@dataclass(frozen=True, eq=False, repr=False)
class Mentions:
    """The mentions of some admissions. A feature is `concept term` or `document term|concept term`."""

    names: dict[str, str]
    """The concepts' names by term, sorted."""
    documents: dict[str, str]
    """The document types' names by term, sorted."""
    keys: Int64Array
    """Ascending. Each is `document index * len(names) + term index`."""
    counts: csr_array
    """Shape (admissions, len(keys))."""
    document_presence: csr_array
    """Shape (admissions, len(documents)), with 1 where the admission has such a note."""
    has_study_concept: BoolArray
    """The concept search's predictions."""

    @property
    def terms(self) -> list[str]:
        return list(self.names)

    @cached_property
    def _key_indices(self) -> tuple[Int64Array, Int64Array]:
        """The document index and the term index of each of `keys`."""
        return np.divmod(self.keys, max(len(self.names), 1))

    def _list_key_features(self, columns: Int64Array | slice = slice(None)) -> list[str]:
        documents, terms = list(self.documents), self.terms
        indices = (indices[columns].tolist() for indices in self._key_indices)
        return [documents[document] + SEPARATOR + terms[term] for document, term in zip(*indices, strict=True)]

    def select_rows(self, rows: Int64Array) -> Mentions:
        counts = self.counts[rows]
        is_used = np.bincount(counts.indices, minlength=len(self.keys)) > 0
        return replace(
            self,
            keys=self.keys[is_used],
            counts=counts[:, is_used],
            document_presence=self.document_presence[rows],
            has_study_concept=self.has_study_concept[rows],
        )

    def append_rows(self, other: Mentions) -> Mentions:
        """Return these admissions and then those of `other`, with the terms and document types of both."""
        names = dict(sorted(chain(self.names.items(), other.names.items())))
        documents = dict(sorted(chain(self.documents.items(), other.documents.items())))
        term_indices, document_indices = _index_keys(names), _index_keys(documents)
        mapped_keys, presence = [], []
        for mentions in (self, other):
            term_map = np.array([term_indices[term] for term in mentions.names], np.int64)
            document_map = np.array([document_indices[term] for term in mentions.documents], np.int64)
            key_documents, key_terms = mentions._key_indices
            mapped_keys.append(document_map[key_documents] * len(names) + term_map[key_terms])
            presence.append(_map_columns(mentions.document_presence, document_map, len(documents)))
        keys = np.union1d(*mapped_keys)
        counts = [
            _map_columns(mentions.counts, np.searchsorted(keys, old_keys), len(keys))
            for mentions, old_keys in zip((self, other), mapped_keys, strict=True)
        ]
        has_study_concept = np.concatenate([self.has_study_concept, other.has_study_concept])
        return Mentions(names, documents, keys, sparse.vstack(counts), sparse.vstack(presence), has_study_concept)

    def has_usable_mention(self) -> BoolArray:
        """Return whether each admission has an affirmed mention of a study concept or of a possible feature."""
        return np.asarray(self.has_study_concept | (np.diff(self.counts.indptr) > 0))

    def count_people_by_document(self) -> dict[str, int]:
        """Return the number of admissions with each document type, by term."""
        counts = np.bincount(self.document_presence.indices, minlength=len(self.documents))
        return dict(zip(self.documents, counts.tolist(), strict=True))

    def hash_mentions(self) -> UInt64Array:
        """Return a hash of each admission's mention counts by document type and term."""
        return np.asarray(self.counts.astype(np.uint64) @ hash_strings(self._list_key_features()))

    def hash_documents(self) -> UInt64Array:
        """Return a hash of the set of document types of each admission."""
        return np.asarray(self.document_presence.astype(np.uint64) @ hash_strings(list(self.documents)))

    def select_common_features(self, by_document: bool, min_person_count: int) -> list[str]:
        """Return the features that occur in at least `min_person_count` admissions."""
        counts = self.counts if by_document else self.build_count_matrix(self.terms)
        columns = np.flatnonzero(np.bincount(counts.indices) >= min_person_count)
        terms = self.terms
        return self._list_key_features(columns) if by_document else [terms[column] for column in columns]

    def build_count_matrix(self, features: Sequence[str]) -> csr_array:
        """Return mention counts of shape (admissions, len(features)).

        `features` must be distinct. An unknown one has a zero column.
        """
        term_indices, document_indices = _index_keys(self.names), _index_keys(self.documents)
        term_columns, columns_by_key = np.full(len(self.names), -1), {}
        for column, feature in enumerate(features):
            document, _, term = feature.partition(SEPARATOR)
            if feature in term_indices:
                term_columns[term_indices[feature]] = column
            elif document in document_indices and term in term_indices:
                columns_by_key[document_indices[document] * len(self.names) + term_indices[term]] = column
        counts = _map_columns(self.counts, term_columns[self._key_indices[1]], len(features))
        if columns_by_key:
            key_columns = np.array([columns_by_key.get(key, -1) for key in self.keys.tolist()], np.int64)
            counts += _map_columns(self.counts, key_columns, len(features))
        return counts.astype(np.float32)

    def apply_definitions(self, definitions: Sequence[Definition]) -> BoolArray:
        """Return the predictions, of shape (admissions, len(definitions))."""
        features = sorted({feature for definition in definitions for feature in definition.weights})
        presence = self.build_count_matrix(features).sign().astype(np.float64)
        predictions = np.empty((presence.shape[0], len(definitions)), bool)
        with np.errstate(over="ignore", invalid="ignore"):  # A request may have weights of any size.
            for index, definition in enumerate(definitions):
                weights = np.array([definition.weights.get(feature, 0.0) for feature in features])
                # Weights have few decimals, so a score may be exactly 0. The tolerance absorbs floating-point error.
                predictions[:, index] = presence @ weights + definition.intercept > 1e-9
        return predictions

    def get_feature_name(self, feature: str) -> str:
        if feature in self.names:
            return self.names[feature]
        document, _, term = feature.partition(SEPARATOR)
        return f"{self.names[term]} in {self.documents[document]}"
