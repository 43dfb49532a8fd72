"""Per-person ranking metrics under models and candidates that a query supplies. No other person's rows affect them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import sparse

from omop_topics.analyses.orders.shared.protocol import CELL_PSEUDOCOUNT, QUERY_PSEUDOCOUNT
from omop_topics.analyses.orders.shared.queries import RankingTask
from omop_topics.analyses.orders.site.evaluation import EvaluationProtocol
from omop_topics.analyses.orders.site.timelines import FloatArray, IntegerArray, binarize_counts
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.lda.counts import to_dense
from omop_topics.lda.inference import Topics
from omop_topics.privacy.topic_refinement import TermModel


class NoisyModelRanker:
    """Applies a topic model to counts of `terms`, with a prior from the model alone."""

    def __init__(self, model: TermModel, terms: Sequence[str], order_count: int = 0) -> None:
        counts = to_dense(model.counts) + CELL_PSEUDOCOUNT
        sizes = counts.sum(axis=1)
        self._topics = Topics(counts, np.maximum(QUERY_PSEUDOCOUNT * sizes / sizes.sum(), 1e-6))
        self._projection = reindex_columns(sparse.eye_array(len(terms), format="csr"), terms, model.terms)
        probabilities = self._projection[:order_count] @ (counts / sizes[:, None]).T
        self._order_probabilities = np.ascontiguousarray(probabilities.T, np.float32)

    def infer_weights(self, counts: sparse.csr_array) -> FloatArray:
        return self._topics.weights((counts @ self._projection).sorted_indices(), 1)

    def score_orders(self, queries: sparse.csr_array) -> FloatArray:
        """Return P(order | query). An order that is not in the model gets 0."""
        # In a dense product, BLAS may round a row differently according to its index in the block.
        weights = sparse.csr_array(self.infer_weights(binarize_counts(queries)).astype(np.float32))
        return np.asarray(weights @ self._order_probabilities)


def list_context_items(task: RankingTask) -> list[str]:
    """Return the terms of the task's topic models that are not candidates."""
    models = (method.model for method in task.methods)
    terms = {term for model in models if model is not None and not isinstance(model, Mapping) for term in model.terms}
    return sorted(terms - set(task.candidates))


def score_task(
    task: RankingTask, protocol: EvaluationProtocol, admissions: IntegerArray
) -> tuple[IntegerArray, FloatArray]:
    """Return person IDs and their metrics, of shape (people, horizons, methods * 3). They are NaN where undefined."""
    terms = protocol.timelines.terms.tolist()
    fixed_scores, rankers = {}, {}
    for index, method in enumerate(task.methods):
        if isinstance(model := method.model, Mapping):
            scores = np.array([model.get(term, 0) for term in task.candidates], np.float64)
            fixed_scores[str(index)] = np.clip(np.nan_to_num(scores), 0, np.finfo(np.float32).max)
        elif model is not None and np.prod(model.counts.shape):
            rankers[str(index)] = NoisyModelRanker(model, terms, len(task.candidates))
        elif model is not None:
            fixed_scores[str(index)] = np.zeros(len(task.candidates))

    def score_queries(queries: sparse.csr_array, times: IntegerArray) -> Iterator[tuple[str, FloatArray]]:
        yield from ((key, np.broadcast_to(scores, (len(times), len(scores)))) for key, scores in fixed_scores.items())
        yield from ((key, ranker.score_orders(queries)) for key, ranker in rankers.items())

    person_ids = np.unique(protocol.timelines.person[protocol.get_prediction_times(admissions).admission])
    if not len(person_ids) or not task.candidates:
        return person_ids[:0], np.empty((0, len(protocol.horizons), 3 * len(task.methods)))
    metrics = protocol.score_methods(admissions, score_queries)
    keys = ("order_sets" if method.model is None else str(index) for index, method in enumerate(task.methods))
    return person_ids, np.concatenate([metrics[key] for key in keys], axis=2)
