"""An orders model file, with the interface of a site's fitted model."""

import numpy as np
from scipy import sparse

from omop_topics.analyses.orders.shared.protocol import is_order
from omop_topics.analyses.orders.site.recommender import TopicRanker
from omop_topics.analyses.orders.site.timelines import FloatArray, IntegerArray
from omop_topics.common.errors import UserError
lazy from omop_topics.exchange.saved_model import SavedModel


class SavedRecommender:
    """Ranks by topics alone, because the blend's other signals are never released. Orders precede other items."""

    whole_days = False

    def __init__(self, model: SavedModel) -> None:
        if model.metadata.analysis != "orders":
            raise UserError("This is a topics model. Use an orders model file, such as models/orders.network.zip.")
        is_context = np.array([not is_order(term) for term in model.term_ids])
        columns = np.argsort(is_context, kind="stable")
        self.terms, self.names = np.array(model.term_ids)[columns], np.array(model.term_names)[columns]
        self.n_orders = int(np.count_nonzero(~is_context))
        self.binary_counts = model.metadata.binary_counts
        self.topics: FloatArray = model.counts[:, columns].astype(np.float64)
        # The file's prior already includes the pseudocounts that TopicRanker adds.
        self.topic_ranker = TopicRanker(self.topics, model.prior, self.n_orders, pseudocount=0)

    def score_orders(self, queries: sparse.csr_array, times: IntegerArray) -> dict[str, FloatArray]:
        """Return log P(order | query) as the blend, with shape (1, queries, orders)."""
        with np.errstate(divide="ignore"):
            return {"blend": np.log(self.topic_ranker(queries))[None]}
