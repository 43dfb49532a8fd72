"""Under thresholds: the bounded random sample of a group that models are fitted and applied to, on the driver.

It has the people with the lowest random keys, so it does not depend on the partitions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.site.corpus import MAX_TEST_SIZE, Corpus, compute_test_size
from omop_topics.analyses.topics.site.prevalence_cells import Cells
from omop_topics.analyses.topics.site.site_counts import GroupCounts, PartitionCounts, SiteCounts, find_nonempty_rows
from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.site.analysis import SiteContext
from omop_topics.site.disclosure.cells import PartitionedBags
from omop_topics.site.random_keys import compute_random_keys

MAX_APPLIED_SIZE = 100_000
"""Rates are estimated on a random sample. At this size, a rate of 5% has a margin of error of 0.14 points."""
MIN_SAMPLE_SIZE = MAX_APPLIED_SIZE + MAX_TEST_SIZE
SAMPLE_ENTRY_COUNT = 4_000_000
"""A sample has MIN_SAMPLE_SIZE people with a term, or more if they have fewer nonzero counts than this."""


class _SampleRule(NamedTuple):
    group_index: int
    domain_weights: Float64Array
    seed: int
    fraction: float
    """Of all the group's people."""
    nonempty_fraction: float
    """Of those who have one of `frequent_terms`."""
    frequent_terms: Sequence[str]
    terms: Sequence[str]


def _sample_partition(rule: _SampleRule, partition: PartitionCounts) -> tuple[IndexArray, sparse.csr_array, Cells]:
    quantiles = (compute_random_keys(partition.domains[0].person_ids, rule.seed) >> np.uint64(11)) / 2**53
    fractions = np.where(find_nonempty_rows(partition, rule.frequent_terms), rule.nonempty_fraction, rule.fraction)
    is_selected = (quantiles < fractions) & (partition.group_indices == rule.group_index)
    corpus = partition.select_group(rule.group_index, rule.domain_weights, is_selected).select_terms(rule.terms)
    rows = np.flatnonzero(is_selected)
    return corpus.person_ids, corpus.counts, {dimension: cells[rows] for dimension, cells in partition.cells.items()}


def _select_training_bags(
    group_index: int,
    domain_weights: Float64Array,
    test_ids: IndexArray,
    terms: Sequence[str],
    partition: PartitionCounts,
) -> sparse.csr_array:
    is_training = ~np.isin(partition.domains[0].person_ids, test_ids)
    return partition.select_group(group_index, domain_weights, is_training).select_terms(terms).counts


@dataclass(frozen=True, eq=False, repr=False)
class GroupSample:
    """Its rows are in ascending order of person_id."""

    site: SiteCounts
    group: GroupCounts
    corpus: Corpus
    """With all the site's terms."""
    frequent_corpus: Corpus
    """With the group's frequent terms."""
    cells: Cells
    train_rows: IndexArray
    """Shuffled, as are `test_rows`. Together they are the nonempty rows of `frequent_corpus`."""
    test_rows: IndexArray

    @property
    def name(self) -> str:
        return self.group.name

    def extend_bags(self, train: sparse.csr_array, terms: Sequence[str]) -> sparse.csr_array | PartitionedBags:
        """Return the bags of all who are not held out, given the sample's bags `train`, with the columns `terms`."""
        if len(self.corpus) == self.group.size:
            return train
        test_ids = self.corpus.person_ids[self.test_rows]
        select_bags = partial(_select_training_bags, self.group.index, self.site.domain_weights, test_ids, terms)
        shape = self.group.nonempty_count - len(test_ids), len(terms)
        return PartitionedBags(train, self.site.partitions.convert(select_bags), shape)


def draw_group_sample(context: SiteContext[Settings, None], site: SiteCounts, group: GroupCounts) -> GroupSample:
    """Return the sample of `group`, which has the same people and test rows in every round."""
    level, seed = context.settings.terms, context.study.seed
    entry_count, terms = sum(group.term_person_counts[level].values()), sorted(site.names[level])
    nonempty_fraction = max(MIN_SAMPLE_SIZE / group.nonempty_count, SAMPLE_ENTRY_COUNT / entry_count)
    # People without a term are needed only among the first MAX_APPLIED_SIZE.
    fraction = MIN_SAMPLE_SIZE / group.size
    rule = _SampleRule(group.index, site.domain_weights, seed, fraction, nonempty_fraction, group.frequent_terms, terms)
    id_arrays, matrices, cell_sets = zip(
        *site.partitions.map(partial(_sample_partition, rule), "Sampling"), strict=True
    )
    person_ids = np.concatenate(id_arrays)
    order = np.argsort(person_ids, kind="stable")

    def stack_rows(blocks: Sequence[sparse.csr_array]) -> sparse.csr_array:
        return blocks[0] if len(blocks) == 1 else sparse.vstack(blocks, format="csr")[order]

    corpus = Corpus(person_ids[order], stack_rows(matrices), terms, site.names[level])
    cells = {dimension: stack_rows([cells[dimension] for cells in cell_sets]) for dimension in cell_sets[0]}
    frequent_corpus = corpus.select_terms(group.frequent_terms)
    test_size = compute_test_size(group.nonempty_count, context.policy.min_person_count)
    return GroupSample(site, group, corpus, frequent_corpus, cells, *frequent_corpus.split_rows(seed, test_size))
