"""A curator over a count matrix, with the gate's real bounds and seeded noise, and without a ledger."""

import math
from dataclasses import dataclass, field

import numpy as np

from omop_topics.privacy.budget import SELECTION_DELTA
from omop_topics.site.disclosure import mechanisms
from omop_topics.site.disclosure.curator import _convert_answer, sum_partition
from omop_topics.site.disclosure.topic_contributions import TermBatch, compute_topic_contributions


def create_terms(term_count):
    return [f"t{index:06}" for index in range(term_count)]


def create_batch(counts, groups=0):
    return TermBatch(np.arange(counts.shape[0]), counts, create_terms(counts.shape[1]), groups)


@dataclass
class MemoryCurator:
    """Use it within `seed_noise` for repeatable answers."""

    batches: list
    mu: float = 1.0
    queries: list = field(default_factory=list)
    declarations = frozenset()

    def compute_contributions(self, query):
        return compute_topic_contributions(query, self.batches)

    def measure(self, query):
        self.queries.append(query)
        sums, mu = sum_partition(query, 0, self), self.mu * math.sqrt(query.fraction)
        if isinstance(sums, dict):
            noisy = mechanisms.select_keys(sums, mu, SELECTION_DELTA * query.fraction, query.max_key_count)
        else:
            noisy = mechanisms.add_noise(sums, mu)
        return _convert_answer(query, noisy)
