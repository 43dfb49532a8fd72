"""Sampling starts with surplus topics, and later merges or deletes that many.

A Gibbs sampler rarely separates two true topics that share one fitted topic, whereas a true topic that is split over
two fitted topics is easy to detect and merge.
"""

import numpy as np

from omop_topics.lda.counts import Float32Array, IndexArray
from omop_topics.lda.simd import get_padded_width

MAX_OVERCLUSTERED_TOPICS = 512
DELETION_COST = 0.6  # Times the square root of the topic's size.


def get_initial_topic_count(topic_count: int) -> int:
    """Return `topic_count` plus 20%, rounded up to fill the last SIMD vector, which costs no extra time."""
    if not 1 < topic_count <= MAX_OVERCLUSTERED_TOPICS:
        return topic_count
    return min(get_padded_width(topic_count + topic_count // 5), 2 * topic_count)


def cluster_topics(topics: Float32Array, cluster_count: int) -> IndexArray:
    """Return a cluster index per row of `topics`, shape (topics, terms), by merging duplicates and deleting noise.

    A merge costs the squared Hellinger distance times the square root of the pair's Ward weight. Merges alone would
    collect the noise topics in one cluster, which would displace a small true topic.
    """
    counts = topics.astype(np.float64) + 1e-9
    sizes = counts.sum(axis=1)
    sqrt_probabilities = np.sqrt(counts / sizes[:, None])
    similarities = sqrt_probabilities @ sqrt_probabilities.T
    clusters = np.arange(len(counts))
    is_excluded, is_removed = np.eye(len(counts), dtype=bool), np.zeros(len(counts), bool)
    for _ in range(len(counts) - cluster_count):
        # The low-order bits of the products depend on the BLAS thread count, so round them off.
        costs = np.where(is_excluded, np.inf, (1 - similarities.round(9)) / np.sqrt(1 / sizes + 1 / sizes[:, None]))
        target, source = np.unravel_index(costs.argmin(), costs.shape)
        smallest = np.where(is_removed, np.inf, sizes).argmin()
        if DELETION_COST * np.sqrt(sizes[smallest]) < costs[target, source]:
            source = smallest
            # Its tokens go to a large similar topic, which they barely affect until they are resampled.
            target = np.where(is_excluded[source], -np.inf, similarities[source].round(9) * np.sqrt(sizes)).argmax()
        else:
            counts[target] += counts[source]
            sizes[target] += sizes[source]
            sqrt_probabilities[target] = np.sqrt(counts[target] / sizes[target])
            similarities[target] = similarities[:, target] = sqrt_probabilities @ sqrt_probabilities[target]
        is_removed[source] = is_excluded[source] = is_excluded[:, source] = True
        clusters[clusters == source] = target
    return np.unique(clusters, return_inverse=True)[1]
