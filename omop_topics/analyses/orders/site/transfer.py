"""Round 2: evaluation of every released model on this site's test split, which no model was fitted to."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import sparse

from omop_topics.analyses.orders.shared import tables
from omop_topics.analyses.orders.shared.request_models import read_request_models, read_request_popularity
from omop_topics.analyses.orders.site.evaluation import limit_blas_threads
from omop_topics.analyses.orders.site.folds import Fold
from omop_topics.analyses.orders.site.items import OrdersContext
from omop_topics.analyses.orders.site.ranking import compute_mean_and_error
from omop_topics.analyses.orders.site.recommender import TopicRanker
from omop_topics.analyses.orders.site.timelines import MINUTE, FloatArray, IntegerArray, Timelines
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.matrices import TopicCounts
from omop_topics.exchange.tables import ExactValues
from omop_topics.lda.inference import estimate_prior
from omop_topics.lda.merging import fill_hidden
from omop_topics.site.disclosure.variation import measure_variation

PRIOR_PERSON_COUNT = 400


class ExternalModel:
    """A released model, applied with all its items. Orders that are not in the model tie for the lowest rank."""

    def __init__(self, model: TopicCounts, timelines: Timelines, bags: sparse.csr_array) -> None:
        self._order_count, self._term_count = timelines.n_orders, len(model.terms)
        self._shared_items = np.flatnonzero(np.isin(timelines.terms, model.terms))
        self._shared_orders = self._shared_items[self._shared_items < self._order_count]
        self._ranker = None
        if len(self._shared_orders) and model.counts.nnz:
            columns = np.searchsorted(model.terms, timelines.terms[self._shared_items])
            # Dropping the items that are absent at this site would inflate the other probabilities of their topics.
            absent_columns = np.setdiff1d(np.arange(self._term_count), columns)
            topics = fill_hidden(model.counts.toarray(), model.totals)[:, np.concatenate([columns, absent_columns])]
            self._ranker = TopicRanker(
                topics, estimate_prior(self._reindex_columns(bags), topics), len(self._shared_orders)
            )

    def _reindex_columns(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Return the columns of `counts` that the model has, then a zero column for each of its other items."""
        selected = counts[:, self._shared_items]
        selected.resize(counts.shape[0], self._term_count)
        return selected

    def score_orders(self, queries: sparse.csr_array) -> FloatArray:
        """Return P(order | query), with shape (queries, the site's orders)."""
        scores = np.zeros((queries.shape[0], self._order_count), np.float32)
        if self._ranker:
            scores[:, self._shared_orders] = self._ranker(self._reindex_columns(queries))
        return scores


def _score_queries(
    popularity: dict[str, IntegerArray],
    models: dict[str, ExternalModel],
    queries: sparse.csr_array,
    times: IntegerArray,
) -> Iterator[tuple[str, FloatArray]]:
    for site, counts in popularity.items():
        yield f"popularity/{site}", np.broadcast_to(counts.astype(np.float32), (len(times), len(counts)))
    for site, model in models.items():
        yield f"topics/{site}", model.score_orders(queries)


@limit_blas_threads()
def score_released_models(context: OrdersContext, fold: Fold) -> list[ExactValues]:
    """Return a TRANSFER row for each model in the request and for the two popularity baselines."""
    request_models = read_request_models(context.get_request_table(tables.MODELS))
    fold = fold.add_context_items({term for model in request_models.values() for term in model.terms})
    site_name, protocol = context.site.name, fold.sample_development(PRIOR_PERSON_COUNT)
    timelines = protocol.timelines
    bags = timelines.count_first_day_items(np.arange(len(timelines.person)))
    models = {site: ExternalModel(model, timelines, bags) for site, model in request_models.items()}
    network_counts = read_request_popularity(context.get_request_table(tables.POPULARITY))
    orders = fold.definition.terms[: timelines.n_orders]
    popularity = {
        site_name: np.array([fold.item_counts.admission_counts[term] for term in orders]),
        NETWORK: np.array([network_counts.get(term, 0) for term in orders]),
    }
    metrics = fold.score_methods(partial(_score_queries, popularity, models))
    metrics.pop("order_sets", None)
    rows = []
    for name, values in metrics.items():
        method, model_site = name.split("/", 1)
        mean, _, person_counts = compute_mean_and_error(values[:, -1])
        gains = values[:, -1, 1] - metrics[f"popularity/{site_name}"][:, -1, 1]
        gain, error, _ = compute_mean_and_error(gains)
        row = tables.TRANSFER.create_values(
            model_site=model_site,
            method=method,
            horizon_minutes=protocol.horizons[-1] // MINUTE,
            people=person_counts[0],
            precision_gain=gain,
            precision_gain_se=error,
            **dict(zip(tables.MEASURES, mean, strict=True)),
        )
        variation, gain_variation = measure_variation(values[:, -1]), measure_variation(gains[:, None])
        rows.append(row.add_evidence(variation, precision_gain=gain_variation, precision_gain_se=gain_variation))
    return rows
