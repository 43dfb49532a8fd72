"""Next-order suggestions with their topics, and topics as draft order sets, from a site's model or a model file."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse
lazy import pyarrow as pa

from omop_topics.analyses.orders.site.item_search import MAX_QUERY_LENGTH, ItemIndex
from omop_topics.analyses.orders.site.recommender import Recommender
from omop_topics.analyses.orders.site.saved_recommender import SavedRecommender
from omop_topics.analyses.orders.site.timelines import DAY, HOUR, IntegerArray, binarize_counts
from omop_topics.common.errors import UserError

MAX_HOURS = 48
MAX_CHOICES = 8
MIN_REPORTED_TOPIC_WEIGHT = 0.05


class Suggestion(NamedTuple):
    term: str
    name: str
    score: float
    """The order's fraction of all expected next orders. The scores of all candidates sum to 1."""
    topic: int
    """The topic with the largest contribution to the order's probability."""


class TopicWeight(NamedTuple):
    topic: int
    weight: float
    label: str
    """The names of the topic's three most probable items."""


class Suggestions(NamedTuple):
    orders: list[Suggestion]
    topics: list[TopicWeight]
    unknown: list[str]
    """Query items that are not in the model: misspelled, ambiguous, routine, or too rare at this site."""
    hints: list[str]
    """For query items with no exact match: the item that was used instead, or similar items."""


class OrderModel:
    """A next-order model. For research: it is not a medical device.

    Topics are numbered from 1, as in the report.
    """

    def __init__(self, recommender: Recommender | SavedRecommender, default_hours: float) -> None:
        self._model, self._default_hours = recommender, default_hours
        self.items: dict[str, str] = dict(zip(recommender.terms.tolist(), recommender.names.tolist(), strict=True))
        """The name of each term in the model."""
        self._index = ItemIndex(self.items)
        top_items = np.argsort(-recommender.topics, axis=1, kind="stable")[:, :3]
        self._labels = ["; ".join(names) for names in recommender.names[top_items].tolist()]
        self.suggest([])  # Fills the caches, so that the first query is fast.

    def convert_to_seconds(self, hours: float | None) -> IntegerArray:
        """Return `hours` since admission in seconds, as a one-element array. A whole-day model accepts 0, 24 or 48."""
        if hours is not None and isinstance(self._model, SavedRecommender):
            raise UserError("A model file has no timing of orders, so hours has no effect. Remove it.")
        hours = self._default_hours if hours is None else hours
        if not 0 <= hours <= MAX_HOURS:
            raise UserError(f"hours must be from 0 to {MAX_HOURS}, not {hours}. The model covers only early orders.")
        if self._model.whole_days and hours * HOUR % DAY:
            raise UserError("This CDM has no times of day, so hours must be 0, 24 or 48, counted from midnight.")
        return np.array([round(hours * HOUR)])

    def _describe_ambiguity(self, item: str, columns: list[int]) -> str:
        choices = ", ".join(f"{term} ({self.items[term]})" for term in self._model.terms[columns[:MAX_CHOICES]])
        remainder = f", or {len(columns) - MAX_CHOICES} more" if len(columns) > MAX_CHOICES else ""
        return f"{item!r} matches several items. Use one of: {choices}{remainder}."

    def _resolve_item(self, item: str) -> tuple[int | None, str]:
        """Return the column of `item` or None, and a hint, which may be empty."""
        if len(item) > MAX_QUERY_LENGTH:
            raise UserError(f"An item is over the limit of {MAX_QUERY_LENGTH:,} characters. Give one name per item.")
        if columns := self._index.find_exact_matches(item):
            if len(columns) > 1:
                raise UserError(self._describe_ambiguity(item, columns))
            return columns[0], ""
        columns = self._index.find_partial_matches(item)
        if len(columns) == 1:
            return columns[0], f"Using {self._model.names[columns[0]]} for {item!r}."
        if columns:
            return None, self._describe_ambiguity(item, columns)
        names = " or ".join(map(repr, self._index.find_similar_names(item)))
        return None, f"{item!r} matches no item. Did you mean {names}?" if names else ""

    def suggest(self, items: Iterable[str | int], hours: float | None = None, top: int = 10) -> Suggestions:
        """Return the `top` likeliest next orders, `hours` after admission.

        Each of `items` is a term, a concept ID, a name, or a part of exactly one name.
        """
        item_texts = [str(item) for item in ([items] if isinstance(items, str | int) else items)]
        matches = {item: self._resolve_item(item) for item in dict.fromkeys(item_texts)}
        columns = [column for item in item_texts if (column := matches[item][0]) is not None]
        hints = [hint for _, hint in matches.values() if hint]
        if item_texts and not columns:
            fixes = hints or ["`site order-sets` lists item names and terms."]
            raise UserError(" ".join(["None of the items is in the model.", *fixes]))
        counts = np.bincount(np.array(columns, int), minlength=len(self.items))
        suggestions = self.suggest_from_counts(sparse.csr_array(counts[None].astype(np.float32)), hours, top)
        return suggestions._replace(unknown=[item for item in item_texts if matches[item][0] is None], hints=hints)

    def suggest_from_counts(self, query: sparse.csr_array, hours: float | None, top: int) -> Suggestions:
        """Return the `top` most probable next orders for `query`, which has item counts with shape (1, items)."""
        if top < 1:
            raise UserError(f"top must be at least 1, not {top}.")
        model = self._model
        if isinstance(model, SavedRecommender) and model.binary_counts:
            query = binarize_counts(query)
        odds = np.exp(model.score_orders(query, self.convert_to_seconds(hours))["blend"][-1, 0].astype(np.float64))
        odds[query.indices[query.indices < model.n_orders]] = 0
        top_orders = np.argsort(-odds, kind="stable")[: min(top, np.count_nonzero(odds))]
        weights = model.topic_ranker.infer_weights(query)[0]
        dominant_topics = (weights[:, None] * model.topic_ranker.order_probabilities[:, top_orders]).argmax(axis=0)
        scores = odds[top_orders] / odds.sum()
        orders = zip(
            *(
                values.tolist()
                for values in (model.terms[top_orders], model.names[top_orders], scores, dominant_topics + 1)
            ),
            strict=True,
        )
        reported_topics = sorted(
            {*dominant_topics.tolist(), *np.flatnonzero(weights > MIN_REPORTED_TOPIC_WEIGHT).tolist()}
        )
        topics = [TopicWeight(topic + 1, float(weights[topic]), self._labels[topic]) for topic in reported_topics]
        return Suggestions(
            [Suggestion(*values) for values in orders], sorted(topics, key=lambda entry: -entry.weight), [], []
        )

    def build_draft_order_sets(self, size: int = 20) -> pa.Table:
        """Return up to `size` of each topic's most probable orders, of those with a lift above 0.5."""
        if size < 1:
            raise UserError(f"size must be at least 1, not {size}.")
        model, rows = self._model, []
        marginal_probabilities = model.topics.sum(axis=0)[: model.n_orders] / model.topics.sum()
        for topic, probabilities in enumerate(model.topic_ranker.order_probabilities):
            ranked_orders = np.argsort(-probabilities, kind="stable")
            for rank, column in enumerate(
                ranked_orders[probabilities[ranked_orders] > marginal_probabilities[ranked_orders] / 2][:size].tolist(),
                1,
            ):
                term = str(model.terms[column])
                code, _, route = term.partition(":")[2].partition("|route:")
                rows.append(
                    {
                        "order_set": f"Topic {topic + 1}",
                        "rank": rank,
                        "name": self.items[term],
                        "term": term,
                        "concept_id": int(code) if code.isdecimal() else None,
                        "route_concept_id": int(route) if route else None,
                        "weight": round(float(probabilities[column]), 5),
                        "lift": round(float(probabilities[column] / marginal_probabilities[column]), 2),
                        "topic_label": self._labels[topic],
                    }
                )
        return pa.Table.from_pylist(rows)
