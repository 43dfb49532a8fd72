"""Families of topics across sites: shared, split, local to one site, or unmatched.

Topics are first clustered with at most one topic per site in a cluster. If a site has three topics for another's one,
two remain outside the cluster. They join the family if their sum with their site's member is more similar to the other
sites' topics than that member alone, unless most sites keep them separate.

A small or noisy site's topics have low cosines even with the same topic elsewhere, so cosines are judged against
`null_cosines`: those to expect between two estimates of one topic.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.lda.matching import cosine_matrix, normalize_l2
from omop_topics.privacy.intervals import Z_95

type FamilyKind = Literal["shared", "split", "local", "unmatched"]
RELATED_COSINE = 0.2
"""Below this cosine the paper calls two topics unrelated. Frequent codes alone can exceed it."""
SIMILAR_COSINE = 0.5
EQUIVALENT_COSINE = 0.8
MIN_GAIN = 0.05
"""The minimum increase in cosine for an additional topic to join a split family, or to explain a blend."""
MIN_CONSENSUS_SITES = 2
"""A blend is of families that this many other sites have, since either of two sites may be the one that blends."""
MIN_TERM_FREQUENCY = 1e-3
"""Added to each term's frequency before scaling, so that the noise in rare terms is not amplified."""
MAX_ABSENT_RATIO = 0.5
"""A term is absent at a site if its rate there is below this multiple of the rate that the topic implies."""
MIN_ABSENT_WEIGHT = 1 / 3
"""Of a topic's top terms. It is below half because the lighter terms are often too rare to be shown absent."""


class RateBounds(NamedTuple):
    """95% bounds on the fraction of people with each term. Shapes are (sites, terms)."""

    low: Float64Array
    high: Float64Array


def compute_term_scales(site_counts: Sequence[sparse.csr_array]) -> Float64Array:
    """Return a factor for each term of the sites' (topics, terms) matrices, which downweights the frequent ones.

    Unweighted, a frequent term such as hypertension makes stroke similar to dementia. Dividing by the square root of a
    term's frequency gives the chi-squared metric. Counts are pooled, because a small site releases only frequent terms.
    """
    totals = np.sum([counts.sum(axis=0) for counts in site_counts], axis=0)
    return np.asarray((totals / totals.sum() + MIN_TERM_FREQUENCY) ** -0.5)


def scale_topics(site_counts: Sequence[sparse.csr_array], term_scales: Float64Array) -> sparse.csr_array:
    """Return the sites' matrices stacked, each scaled to sum to 1, and then multiplied by `term_scales`."""
    stacked = sparse.vstack([counts / counts.sum() for counts in site_counts], format="csr")
    return sparse.csr_array(stacked @ sparse.diags_array(term_scales))


def _cluster_topics(cosines: Float64Array, site_indices: IndexArray) -> IndexArray:
    if len(site_indices) < 2:
        return np.zeros(len(site_indices), np.int64)
    # The same-site distance keeps the average linkage of clusters with a common site above the threshold.
    distances = np.where(site_indices[:, None] == site_indices, len(site_indices) ** 2, np.maximum(1 - cosines, 0))
    return np.asarray(
        fcluster(linkage(squareform(distances, checks=False), "average"), 1 - SIMILAR_COSINE, "distance"), np.int64
    )


def _should_join_family(
    products: Float64Array, null_cosines: Float64Array, site_indices: IndexArray, topics: IndexArray, family: IndexArray
) -> bool:
    """Return whether `topics` belong in `family`. `products` is the Gram matrix of all topics."""

    def compute_cosine(a: IndexArray, b: IndexArray) -> float:
        """Return the cosine between the sums of two sets of topics."""
        ab, aa, bb = (products[np.ix_(*pair)].sum() for pair in ((a, b), (a, a), (b, b)))
        return float(ab / np.sqrt(aa * bb)) if ab else 0.0

    is_same_site = np.isin(site_indices[family], site_indices[topics])
    # A fit to few tokens splits and combines topics at random, so only precise estimates are evidence of a split.
    is_precise = null_cosines[np.ix_(topics, family)].max(axis=0) >= EQUIVALENT_COSINE
    same_site_members, other_members = family[is_same_site], family[~is_same_site & is_precise]
    # One site that combines two topics must not join them for the sites that separate them.
    if len(set(site_indices[other_members])) < len(set(site_indices[same_site_members])):
        return False
    separate_cosine = compute_cosine(topics, other_members)
    combined_cosine = compute_cosine(np.concatenate([same_site_members, topics]), other_members)
    return separate_cosine >= EQUIVALENT_COSINE or (
        separate_cosine > RELATED_COSINE
        and combined_cosine >= max(SIMILAR_COSINE, compute_cosine(same_site_members, other_members) + MIN_GAIN)
    )


def _label_families(
    scaled_topics: sparse.csr_array, site_indices: IndexArray, null_cosines: Float64Array
) -> IndexArray:
    """Return each topic's family label."""
    cosines, norms = cosine_matrix(scaled_topics, scaled_topics), np.sqrt(scaled_topics.power(2).sum(axis=1))
    # The floor keeps unrelated topics apart, however imprecise they are.
    adjusted_cosines = cosines / np.maximum(null_cosines, RELATED_COSINE / SIMILAR_COSINE)
    products, labels = cosines * np.outer(norms, norms), _cluster_topics(adjusted_cosines, site_indices)
    unique_labels, sizes = np.unique(labels, return_counts=True)
    for label in unique_labels[np.argsort(sizes, kind="stable")]:
        topics = np.flatnonzero(labels == label)
        similarities = products[topics].sum(axis=0) / norms * ~np.isin(site_indices, site_indices[topics])
        nearest = labels[similarities.argmax()]
        if similarities.any() and _should_join_family(
            products, null_cosines, site_indices, topics, np.flatnonzero(labels == nearest)
        ):
            labels[topics] = nearest
    return labels


def _find_blends(
    scaled_topics: sparse.csr_array, site_indices: IndexArray, labels: IndexArray, top_terms: IndexArray
) -> NDArray[np.bool_]:
    """Return which topics blend their family with another, and would be misdescribed by the family's name.

    Adding a second family must raise such a topic's cosine by MIN_GAIN, and its most distinctive term, in `top_terms`,
    must have a larger weight in another family than in its own. A family is the sum of its topics at the other sites.
    """
    is_blend, is_member = np.zeros(len(labels), np.bool_), labels == np.unique(labels)[:, None]
    has_site = np.array([is_member[:, site_indices == index].any(axis=1) for index in range(site_indices.max() + 1)])
    membership = sparse.csr_array(is_member, dtype=np.float64)
    all_sums = membership @ scaled_topics
    for site_index, has_this_site in enumerate(has_site):
        is_consensus = has_site.sum(axis=0) - has_this_site >= MIN_CONSENSUS_SITES
        topics = np.flatnonzero((site_indices == site_index) & is_member[is_consensus].any(axis=0))
        if not len(topics):
            continue
        families = normalize_l2((all_sums - membership[:, topics] @ scaled_topics[topics])[is_consensus].maximum(0))
        own_families = is_member[np.ix_(is_consensus, topics)].argmax(axis=0)
        cosines = cosine_matrix(scaled_topics[topics], families)
        own_cosines = cosines[np.arange(len(topics)), own_families]
        family_cosines = cosine_matrix(families[own_families], families)
        # The component of each topic along each family, after removing its own family from both.
        components = (cosines - own_cosines[:, None] * family_cosines) / np.sqrt(np.fmax(1 - family_cosines**2, 1e-9))
        gains = np.hypot(own_cosines, components.max(axis=1)) - own_cosines
        top_term_families = families[:, top_terms[topics]].toarray().argmax(axis=0)
        is_blend[topics] = (gains >= MIN_GAIN) & (top_term_families != own_families)
    return is_blend


def find_families(
    scaled_topics: sparse.csr_array, site_indices: IndexArray, null_cosines: Float64Array, top_terms: IndexArray
) -> list[IndexArray]:
    """Return the topic indices of each family, in descending order of its number of sites. A blend is alone in one.

    `scaled_topics` is the result of `scale_topics`. `site_indices` and `top_terms` have each topic's site and the
    column of its most distinctive term.
    """
    labels = _label_families(scaled_topics, site_indices, null_cosines)
    is_blend = _find_blends(scaled_topics, site_indices, labels, top_terms)
    labels[is_blend] = labels.max() + 1 + np.arange(is_blend.sum())
    families = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    norms = np.sqrt(scaled_topics.power(2).sum(axis=1))
    return sorted(families, key=lambda topics: (-len(set(site_indices[topics])), -norms[topics].sum()))


def compute_rate_bounds(person_counts: Float64Array, noise_sds: Float64Array, site_sizes: Float64Array) -> RateBounds:
    """Return bounds for sampling error and noise. `person_counts` is (sites, terms), with NaN where not released.

    A count that was not released is taken to be at most the site's smallest released count.
    """
    margins = Z_95 * np.sqrt(person_counts + noise_sds**2)
    low, high = np.maximum(person_counts - margins, 0), person_counts + margins
    unreleased_high = np.fmin.reduce(high, axis=1, keepdims=True, initial=np.inf)
    sizes = site_sizes[:, None]
    return RateBounds(np.nan_to_num(low / sizes), np.fmin(np.where(np.isnan(high), unreleased_high, high) / sizes, 1))


def is_local_topic(weights: Float64Array, topic_fractions: Float64Array, bounds: RateBounds, site_index: int) -> bool:
    """Return whether a topic of site `site_index` is clearly absent at another site, and clearly present at none.

    For each of the topic's top terms, `weights` is its weight and `topic_fractions` the topic's fraction of its count.
    A site that is too small for either conclusion has wide `bounds`, and does not affect the result.
    """
    limits = MAX_ABSENT_RATIO * topic_fractions * bounds.low[site_index]
    low, high = (np.delete(rates, site_index, axis=0) for rates in bounds)
    is_absent = (high < limits) @ weights > MIN_ABSENT_WEIGHT * weights.sum()
    is_present = (low > limits) @ weights > weights.sum() / 2
    return bool(is_absent.any() and not is_present.any())


def classify_family(sites: Sequence[str], *, is_local: bool) -> FamilyKind:
    """Return the kind of a family, given the site of each of its topics. `is_local` applies if there is one site."""
    if len(set(sites)) == 1:
        return "local" if is_local else "unmatched"
    return "split" if len(sites) > len(set(sites)) else "shared"
