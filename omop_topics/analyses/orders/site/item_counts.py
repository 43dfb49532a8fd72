"""How frequent each item is in admissions' first day, and the selection of a model's items."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from omop_topics.analyses.orders.shared.protocol import ORDER_KINDS
from omop_topics.analyses.orders.site.timelines import IntegerArray, Timelines, sum_by_person

MIN_INSTANCE_FRACTION = 256 / 6_700_000
_TERM_PREFIXES = (*ORDER_KINDS, "diagnosis", "age", "sex", "team", "result")


def sort_terms(terms: Iterable[str]) -> list[str]:
    """Return `terms` in the order of a timeline's items, which begins with the orders."""
    return sorted(terms, key=lambda term: (_TERM_PREFIXES.index(term.partition(":")[0]), term))


@dataclass(frozen=True)
class ItemCounts:
    """Values by term, which add up over partitions."""

    names: dict[str, str] = field(default_factory=dict)
    instance_counts: Counter[str] = field(default_factory=Counter)
    admission_counts: Counter[str] = field(default_factory=Counter)
    person_counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_timelines(cls, timelines: Timelines, admissions: IntegerArray) -> ItemCounts:
        bags, terms = timelines.count_first_day_items(admissions), timelines.terms.tolist()
        person_bags = sum_by_person(bags, timelines.person[admissions])
        counts = (
            Counter(dict(zip(terms, np.bincount(indices, weights, len(terms)).astype(int).tolist(), strict=True)))
            for indices, weights in ((bags.indices, bags.data), (bags.indices, None), (person_bags.indices, None))
        )
        return cls(dict(zip(terms, timelines.names.tolist(), strict=True)), *counts)

    def update(self, other: ItemCounts) -> None:
        """Add the counts of `other`, which has different people."""
        for term, name in other.names.items():
            # A term with no known name ends with its code, and another partition may know the name.
            if term not in self.names or self.names[term].endswith(term.partition(":")[2]):
                self.names[term] = name
        self.instance_counts.update(other.instance_counts)
        self.admission_counts.update(other.admission_counts)
        self.person_counts.update(other.person_counts)

    def select_frequent_terms(self, min_person_count: int, min_instances: int | None, max_items: int) -> list[str]:
        """Return up to `max_items` terms that meet both thresholds, sorted by `sort_terms`."""
        min_count = min_instances or MIN_INSTANCE_FRACTION * self.instance_counts.total()
        frequent_terms = sort_terms(
            term
            for term, person_count in self.person_counts.items()
            if person_count >= min_person_count and self.instance_counts[term] >= min_count
        )
        return sort_terms(sorted(frequent_terms, key=lambda term: -self.person_counts[term])[:max_items])
