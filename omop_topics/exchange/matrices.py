"""Topic-term matrices in results and requests, and their size limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from scipy import sparse

from omop_topics.exchange.bins import Float64Array, compute_midpoints, get_float_column
from omop_topics.exchange.estimates import estimate_cells
from omop_topics.exchange.noisy_tables import NoisyTopicTerms
from omop_topics.exchange.tables import TERM_TOTAL, ColumnType, Table, TopicTerms

MAX_TOPICS = 8192
MAX_MATRIX_CELLS = 200_000_000
MAX_MATRICES = 5000
MAX_CELL_COUNT = 1e12
type _CsrArray = sparse.csr_array  # A dataclass evaluates its annotations, but not an alias in them.
type Key = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class TopicCounts:
    """A released model. Trailing topics with no released cell are absent."""

    terms: list[str]
    """Sorted."""
    counts: _CsrArray
    """Shape (topics, terms). Suppressed cells are zero."""
    totals: Float64Array
    """Each term's count over all topics, including suppressed cells."""

    def reindex_totals(self, terms: Sequence[str]) -> Float64Array:
        """Return the totals of `terms`, with 0 for a term that the model lacks."""
        return np.asarray(reindex_columns(sparse.csr_array(self.totals[None]), self.terms, terms).toarray()[0])


class TopicMatrices(Table):
    """Models in a request, one for each key."""

    fixed_keys: ClassVar[Mapping[str, ColumnType]] = TopicTerms.fixed_keys

    @property
    def value_columns(self) -> Mapping[str, ColumnType]:
        return {"count": float}

    def create_rows(self, models: Mapping[Key, TopicCounts]) -> pa.Table:
        """Return the rows of `models`, which maps key values to a model. The inverse of `read_matrices`."""
        model_tables = [self.schema.empty_table()]
        for key, model in sorted(models.items()):
            cells = sparse.coo_array(model.counts)
            term = np.concatenate([np.arange(len(model.terms)), cells.col])
            columns = [
                *(pa.repeat(value, len(term)) for value in key),
                np.concatenate([np.full(len(model.terms), TERM_TOTAL), cells.row]),
                pa.array(model.terms, pa.string()).take(term),
                np.round(np.concatenate([model.totals, cells.data]), 2),
            ]
            model_tables.append(pa.table(columns, names=self.schema.names).cast(self.schema))
        return pa.concat_tables(model_tables)


def reindex_columns(matrix: sparse.csr_array, terms: Sequence[str], target_terms: Sequence[str]) -> sparse.csr_array:
    """Return `matrix` with its columns mapped from `terms` to `target_terms`. New columns are zero."""
    target_indices = (
        pc.index_in(pa.array(terms, pa.string()), pa.array(target_terms, pa.string())).fill_null(-1).to_numpy()
    )
    source_indices = np.flatnonzero(target_indices >= 0)
    selected = matrix if len(source_indices) == len(terms) else matrix[:, source_indices]
    return sparse.csr_array(
        (selected.data, target_indices[source_indices][selected.indices], selected.indptr),
        (selected.shape[0], len(target_terms)),
    )


def group_by_keys(table: Table, rows: pa.Table) -> Iterator[tuple[Key, pa.Table]]:
    """Yield each distinct tuple of `table`'s key values, with its rows."""
    if not table.keys:
        yield from [((), rows)] if len(rows) else []
        return
    indexed_rows = rows.select(list(table.keys)).append_column("_row", pa.array(np.arange(len(rows))))
    groups = indexed_rows.group_by(list(table.keys), use_threads=False).aggregate([("_row", "list")])
    for group_index, key in enumerate(groups.select(list(table.keys)).to_pylist()):
        yield tuple(key.values()), rows.take(groups["_row_list"][group_index].values)


def _read_cell_counts(table: Table, rows: pa.Table) -> Float64Array:
    return compute_midpoints(rows, "count") if isinstance(table, TopicTerms) else get_float_column(rows, "count")


def read_matrices(table: TopicTerms | NoisyTopicTerms | TopicMatrices, rows: pa.Table) -> dict[Key, TopicCounts]:
    """Return the models in a table of a result or request, by their key values."""
    models = {}
    for key, cells in group_by_keys(table, rows):
        terms = pc.unique(cells["term"]).sort()
        term_indices = pc.index_in(cells["term"], terms).to_numpy()
        topic, count = cells["topic"].to_numpy(), _read_cell_counts(table, cells)
        is_cell = topic != TERM_TOTAL
        shape = (topic.max() + 1, len(terms))
        totals = np.bincount(term_indices[~is_cell], count[~is_cell], minlength=len(terms)).astype(np.float64)
        if isinstance(table, TopicTerms):
            low, high = (get_float_column(cells, f"count_{edge}")[is_cell] for edge in ("low", "high"))
            count[is_cell], totals = estimate_cells(low, high, term_indices[is_cell], totals)
        counts = sparse.csr_array((count[is_cell], (topic[is_cell], term_indices[is_cell])), shape=shape)
        models[key] = TopicCounts(terms.to_pylist(), counts, np.maximum(totals, counts.sum(axis=0)))
    return models


def find_matrix_violations(table: TopicTerms | NoisyTopicTerms | TopicMatrices, rows: pa.Table) -> Iterator[str]:
    """Yield a message for each limit on models that `rows` violates."""
    topic, count = get_float_column(rows, "topic"), _read_cell_counts(table, rows)
    if not np.all((topic >= TERM_TOTAL) & (topic < MAX_TOPICS)):
        yield f"a topic number is outside 0 to {MAX_TOPICS - 1}"
    if not np.all((count >= 0) & (count <= MAX_CELL_COUNT)):
        yield "a count is empty, negative or too large"
    shapes = rows.group_by(list(table.keys)).aggregate([("topic", "max"), ("term", "count_distinct")])
    if len(shapes) > MAX_MATRICES:
        yield f"there are more than {MAX_MATRICES:,} matrices"
    if np.any(
        (get_float_column(shapes, "topic_max") + 1) * get_float_column(shapes, "term_count_distinct") > MAX_MATRIX_CELLS
    ):
        yield f"a matrix has more than {MAX_MATRIX_CELLS:,} cells"
