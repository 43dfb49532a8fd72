"""Detecting labels that are not a random sample. Metrics on an enriched sample are biased."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from omop_topics.analyses.cases.site.splitting import BoolArray, Int64Array

type RuleCounts = Int64Array
"""Shape (1 + rules, 2): the people, then each rule's positives, among all admissions and the labelled ones."""

MIN_Z_SCORE = 5
MIN_RATE_DIFFERENCE = 0.15
NONRANDOM_LABELS_MESSAGE = (
    "The labelled admissions are not a random sample: the concept search or the ICD rule finds the condition at a "
    "very different rate in them than in all admissions, so the metrics would be biased. Label the admissions "
    "that `site sample` draws. To release metrics that describe only the labelled admissions, set "
    "allow_nonrandom_labels = true under [cases] in site.toml."
)


def count_predictions(rule_predictions: Mapping[str, BoolArray], is_labelled: BoolArray) -> RuleCounts:
    masks = [np.ones_like(is_labelled), *rule_predictions.values()]
    return np.array([[mask.sum(), mask[is_labelled].sum()] for mask in masks], np.int64)


def has_selection_bias(partition_counts: Iterable[RuleCounts]) -> bool:
    """Return whether a rule's positive rate in the labelled admissions is far from that in all admissions."""
    (person_count, label_count), *positive_counts = np.sum(list(partition_counts), axis=0).tolist()
    if label_count == 0:
        return False
    for positive_count, labelled_positive_count in positive_counts:
        rate = positive_count / person_count
        standard_error = math.sqrt(rate * (1 - rate) / label_count)
        if abs(labelled_positive_count / label_count - rate) > max(MIN_RATE_DIFFERENCE, MIN_Z_SCORE * standard_error):
            return True
    return False
