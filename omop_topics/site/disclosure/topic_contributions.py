"""Each person's vector for the queries of the private topic estimator, from their own term counts alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from omop_topics.exchange.matrices import reindex_columns
from omop_topics.lda.counts import MAX_COUNT, CsrArrays, IndexArray, get_csr_arrays, validate_counts
from omop_topics.lda.parallel import split_row_blocks
from omop_topics.privacy.queries import Query
from omop_topics.privacy.topic_queries import (
    KEY_SEPARATOR,
    LENGTH_BIN_EDGES,
    ExpectedCountParameters,
    LengthParameters,
    PairParameters,
    TermParameters,
    TopicParameters,
    WeightedModel,
)
from omop_topics.site.disclosure.contribution_bounds import Contributions
lazy from omop_topics.lda.inference import Topics
lazy from omop_topics.lda.responsibilities import collect_topic_counts

MIN_RESPONSIBILITY, MIN_CONTEXT_VALUE = 0.003, 0.05
"""Smaller values are omitted, which keeps the vectors sparse."""
_ENTRIES_PER_BLOCK, _CELLS_PER_BLOCK = 200_000, 2_500_000


@dataclass(frozen=True, eq=False, repr=False)
class TermBatch:
    """Some people's term counts. No term may be filtered by how many people have it."""

    person_ids: ArrayLike
    counts: sparse.csr_array
    """Shape (people, len(terms))."""
    terms: Sequence[str]
    groups: ArrayLike = 0
    """Each person's group. A person whose group is out of range, such as -1, contributes nothing."""


def is_topic_query(query: Query) -> bool:
    """Return whether `compute_topic_contributions` answers `query`."""
    return isinstance(query.parameters, TopicParameters.__value__)


def compute_topic_contributions(query: Query, batches: Iterable[TermBatch]) -> Iterator[Contributions]:
    """Yield the contributions to a query of `estimate_topics` or `measure_expected_counts`."""
    match parameters := query.parameters:
        case LengthParameters():
            return _compute_lengths(parameters, batches)
        case TermParameters():
            return _compute_terms(parameters, batches)
        case PairParameters():
            return _compute_pairs(parameters, batches)
        case ExpectedCountParameters():
            return _compute_expected_counts(parameters, batches)
    raise TypeError(f"{query.name!r} is not a query of the topic estimator.")


def _split_batches(
    batches: Iterable[TermBatch], group_count: int, entries_per_block: int = _ENTRIES_PER_BLOCK
) -> Iterator[tuple[int, IndexArray, sparse.csr_array, Sequence[str]]]:
    """Yield (group, person_ids, counts, terms) for blocks of bounded size within one group."""
    for batch in batches:
        person_ids = np.asarray(batch.person_ids, np.int64)
        groups = np.broadcast_to(batch.groups, len(person_ids))
        for start, stop in split_row_blocks(batch.counts.indptr, entries_per_block):
            for group in range(group_count):
                if len(rows := start + np.flatnonzero(groups[start:stop] == group)):
                    yield group, person_ids[rows], _convert_counts(slice_rows(batch.counts, rows)), batch.terms


def slice_rows(counts: sparse.csr_array, rows: IndexArray) -> sparse.csr_array:
    """Return the ascending, distinct `rows` of `counts`. Consecutive rows share its memory."""
    if not len(rows) or rows[-1] - rows[0] >= len(rows):
        return counts[rows]
    offsets = counts.indptr[rows[0] : rows[-1] + 2]
    entries = slice(offsets[0], offsets[-1])
    return sparse.csr_array(
        (counts.data[entries], counts.indices[entries], offsets - offsets[0]), (len(rows), counts.shape[1])
    )


def _convert_counts(counts: sparse.csr_array) -> sparse.csr_array:
    """Return `counts` as valid float64 counts, with zeros in each row that has an invalid count."""
    values = counts.data.astype(np.float64)
    # The gate zeroes an invalid person's vector, but inference needs valid counts before that.
    if not 0 <= values.min(initial=0) <= values.max(initial=0) <= MAX_COUNT:
        values[np.repeat(~_is_valid_row(counts), np.diff(counts.indptr))] = 0
    return validate_counts(sparse.csr_array((values, counts.indices, counts.indptr), counts.shape))


def _is_valid_row(counts: sparse.csr_array) -> NDArray[np.bool_]:
    is_invalid = ~((counts.data >= 0) & (counts.data <= MAX_COUNT))
    return np.asarray(np.diff(np.append(0, np.cumsum(is_invalid))[counts.indptr]) == 0)


def _shift_columns(vectors: sparse.csr_array, offset: int, size: int) -> sparse.csr_array:
    return sparse.csr_array((vectors.data, vectors.indices + offset, vectors.indptr), (vectors.shape[0], size))


def _compute_lengths(parameters: LengthParameters, batches: Iterable[TermBatch]) -> Iterator[Contributions]:
    bin_count = len(LENGTH_BIN_EDGES)
    for group, person_ids, counts, _ in _split_batches(batches, parameters.group_count):
        bins = np.searchsorted(LENGTH_BIN_EDGES, counts.sum(axis=1), side="right") - 1
        rows = np.flatnonzero(bins >= 0)
        shape = (len(person_ids), parameters.group_count * bin_count)
        yield Contributions(
            person_ids, sparse.csr_array((np.ones(len(rows)), (rows, group * bin_count + bins[rows])), shape)
        )


def _compute_terms(parameters: TermParameters, batches: Iterable[TermBatch]) -> Iterator[Contributions]:
    public_terms = parameters.public_terms
    for group, person_ids, counts, terms in _split_batches(batches, parameters.group_count):
        if parameters.weights and (weights := parameters.weights[group]):
            counts = sparse.csr_array(counts * np.array([weights.get(term, 1.0) for term in terms]))
        if public_terms is None:
            yield Contributions(person_ids, counts, keys=[f"{group}{KEY_SEPARATOR}{term}" for term in terms])
        else:
            vectors, size = reindex_columns(counts, terms, public_terms), len(public_terms)
            yield Contributions(person_ids, _shift_columns(vectors, group * size, parameters.group_count * size))


def _compute_pairs(parameters: PairParameters, batches: Iterable[TermBatch]) -> Iterator[Contributions]:
    size = max(2, *(len(group.terms) for group in parameters.groups))
    for group, person_ids, counts, terms in _split_batches(batches, len(parameters.groups)):
        vectors = reindex_columns(counts, terms, parameters.groups[group].terms)
        vectors.data = vectors.data * parameters.groups[group].weights[vectors.indices]
        yield Contributions(person_ids, _shift_columns(vectors, 0, size), blocks=group)


def _infer_topic_counts(
    model: WeightedModel, topics: Topics, counts: sparse.csr_array, use_context: bool
) -> sparse.csr_array:
    csr, person_count, capacity = get_csr_arrays(counts), counts.shape[0], counts.nnz * topics.n_topics
    output = CsrArrays(
        np.empty(person_count + 1, np.int64), np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    )
    min_value = MIN_CONTEXT_VALUE if use_context else MIN_RESPONSIBILITY
    collect_topic_counts(
        csr, topics.create_workspace(csr, 0, person_count), topics.n_topics, use_context, min_value, output
    )
    columns = output.terms[: output.indptr[-1]]
    values = output.counts[: len(columns)] * model.weights[columns // topics.n_topics]
    return sparse.csr_array((values, columns, output.indptr), (person_count, model.counts.size))


def _compute_expected_counts(
    parameters: ExpectedCountParameters, batches: Iterable[TermBatch]
) -> Iterator[Contributions]:
    offsets = np.cumsum([0, *(model.counts.size for model in parameters.groups)]).tolist()
    topics = [Topics(model.counts, model.prior) if model.counts.size else None for model in parameters.groups]
    max_topic_count = max(1, *(len(model.counts) for model in parameters.groups))
    blocks = _split_batches(batches, len(topics), 1 + _CELLS_PER_BLOCK // max_topic_count)
    for group, person_ids, counts, terms in blocks:
        if (group_topics := topics[group]) is not None:
            model = parameters.groups[group]
            # Sorted columns make the inference independent of the batch's term order.
            counts = validate_counts(reindex_columns(counts, terms, model.terms))
            vectors = _infer_topic_counts(model, group_topics, counts, parameters.use_context)
            yield Contributions(person_ids, _shift_columns(vectors, offsets[group], offsets[-1]))
