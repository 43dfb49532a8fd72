"""Under thresholds: each partition's term counts, and the totals and ledger hashes that are merged from them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.site import input_hashes
from omop_topics.analyses.topics.site.corpus import (
    PARTITION_SIZE_FACTOR,
    Corpus,
    GroupIndices,
    build_requirements,
    combine_domains,
    compute_domain_weights,
    count_domain,
    find_code_events,
    find_model_events,
    read_group_indices,
    read_phecodes,
)
from omop_topics.analyses.topics.site.prevalence_cells import Cells, read_cells
from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.site.analysis import SiteContext
from omop_topics.site.cdm.checks.terms import explain_no_terms
from omop_topics.site.cdm.clinical.event_links import Scope
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.disclosure.aggregates import Population
from omop_topics.site.disclosure.data_hashes import DataHashes
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.vocabulary.phecodes import PhecodeMap
from omop_topics.vocabulary.terms import TermLevel

type _InputHashes = dict[str, NDArray[np.uint32]]
"""By input name, the 32 bits of each person's data hash that the ledger stores."""


class _GroupSummary(NamedTuple):
    person_ids: IndexArray
    hashes: _InputHashes
    term_person_counts: dict[TermLevel, dict[str, int]]


class _PartitionSummary(NamedTuple):
    size: int
    groups: list[_GroupSummary]
    names: dict[TermLevel, Mapping[str, str]]
    domain_terms: list[tuple[dict[str, int], dict[str, int]]]
    """For each domain, the person count and the total count of each term."""
    excluded_person_counts: IndexArray


@dataclass(frozen=True, eq=False, repr=False)
class PartitionCounts:
    """One partition's unweighted counts of all terms, however rare. All rows are by person_index."""

    domains: Sequence[Corpus]
    group_indices: GroupIndices
    cells: Cells
    summary: _PartitionSummary

    def select_group(self, group_index: int, domain_weights: Float64Array, is_selected: ArrayLike = True) -> Corpus:
        """Return the weighted counts of the people in a group for whom `is_selected` is true."""
        rows = np.flatnonzero((self.group_indices == group_index) & np.asarray(is_selected))
        return combine_domains([corpus.select_rows(rows) for corpus in self.domains], domain_weights)


@dataclass(frozen=True, eq=False, repr=False)
class GroupCounts:
    index: int
    name: str
    population: Population
    term_person_counts: dict[TermLevel, dict[str, int]]
    """By level, of the sorted terms that `min_cell_count` of the group's people have."""
    frequent_terms: list[str]
    """Those terms, at the model's level."""
    nonempty_count: int
    """The number of people who have one of `frequent_terms`."""

    @property
    def size(self) -> int:
        return len(self.population.person_ids)


@dataclass(frozen=True, eq=False, repr=False)
class SiteCounts:
    partitions: Partitioned[PartitionCounts]
    size: int
    groups: list[GroupCounts]
    names: dict[TermLevel, dict[str, str]]
    """By level, of every term that a person has."""
    domain_weights: Float64Array
    has_frequent_term: bool
    excluded_person_counts: IndexArray
    """Shape (domains, exclusion reasons)."""


def _sum_by_term(corpus: Corpus, weights: Float64Array | None = None) -> dict[str, int]:
    """Return the person count of each term that occurs, or else the sum of `weights`, which has one per entry."""
    sums = np.bincount(corpus.counts.indices, weights, len(corpus.terms)).astype(np.int64)
    return {term: value for term, value in zip(corpus.terms, sums.tolist(), strict=True) if value}


def _count_partition(
    phecodes: PhecodeMap | None, reads_cells: bool, context: SiteContext[Settings, None]
) -> PartitionCounts:
    snapshot, settings, person_ids = context.snapshot, context.settings, context.snapshot.get_person_ids()
    model_events = find_model_events(snapshot, settings, phecodes)
    all_events = [*model_events, *find_code_events(snapshot, settings, phecodes)]
    corpora = [count_domain(snapshot, events, person_ids) for events in all_events]
    data_hashes, excluded_counts = list(map(input_hashes.hash_corpus, all_events, corpora, strict=True)), []
    for events in model_events:
        exclusions = input_hashes.read_exclusions(snapshot, events)
        excluded_counts.append(input_hashes.count_excluded_people(exclusions))
        data_hashes.append(input_hashes.hash_exclusions(events, person_ids, exclusions))
        if events.rule.domain == "measurements":
            data_hashes.append(input_hashes.hash_measurement_values(snapshot, person_ids))

    domains, group_indices = corpora[: len(model_events)], read_group_indices(snapshot, settings.groups)
    levels = {settings.terms: combine_domains(domains, np.ones(len(domains)))}
    levels.update(zip(settings.code_levels, corpora[len(domains) :], strict=True))
    groups = [
        _GroupSummary(
            person_ids[rows],
            {hashes.name: hashes.hashes[rows].astype(np.uint32) for hashes in data_hashes},
            {level: _sum_by_term(corpus.select_rows(rows)) for level, corpus in levels.items()},
        )
        for rows in (np.flatnonzero(group_indices == index) for index in range(len(settings.groups)))
    ]
    summary = _PartitionSummary(
        len(person_ids),
        groups,
        {level: corpus.names for level, corpus in levels.items()},
        [(_sum_by_term(corpus), _sum_by_term(corpus, corpus.counts.data)) for corpus in domains],
        np.array(excluded_counts),
    )
    return PartitionCounts(domains, group_indices, read_cells(snapshot) if reads_cells else {}, summary)


def _get_summary(partition: PartitionCounts) -> _PartitionSummary:
    return partition.summary


def find_nonempty_rows(partition: PartitionCounts, terms: Iterable[str]) -> NDArray[np.bool_]:
    """Return whether each person has one of `terms`."""
    term_set, is_nonempty = set(terms), np.zeros(len(partition.group_indices), bool)
    for corpus in partition.domains:
        is_nonempty |= corpus.counts @ np.array([term in term_set for term in corpus.terms], corpus.counts.dtype) > 0
    return is_nonempty


def _count_nonempty_people(group_terms: Sequence[Sequence[str]], partition: PartitionCounts) -> IndexArray:
    return np.array(
        [
            np.count_nonzero(find_nonempty_rows(partition, terms) & (partition.group_indices == index))
            for index, terms in enumerate(group_terms)
        ]
    )


class _GroupAccumulator:
    """Merges one group's summaries."""

    def __init__(self, levels: Iterable[TermLevel]) -> None:
        self._person_ids: list[IndexArray] = []
        self._hashes: dict[str, list[NDArray[np.uint32]]] = {}
        self._person_counts = {level: Counter[str]() for level in levels}

    def add_summary(self, summary: _GroupSummary) -> None:
        self._person_ids.append(summary.person_ids)
        for name, hashes in summary.hashes.items():
            self._hashes.setdefault(name, []).append(hashes)
        for level, person_counts in summary.term_person_counts.items():
            self._person_counts[level].update(person_counts)

    def select_frequent_terms(self, min_person_count: int) -> dict[TermLevel, dict[str, int]]:
        return {
            level: {term: count for term, count in sorted(person_counts.items()) if count >= min_person_count}
            for level, person_counts in self._person_counts.items()
        }

    def take_population(self, label: str) -> Population:
        """Return the people in ascending order, and free the partitions' arrays."""
        person_ids, self._person_ids = np.concatenate(self._person_ids), []
        order = np.argsort(person_ids, kind="stable")
        person_ids.sort()
        data = [DataHashes(name, person_ids, np.concatenate(self._hashes.pop(name))[order]) for name in [*self._hashes]]
        return Population(label, person_ids, data)


def count_site(context: SiteContext[Settings, None], *, reads_cells: bool = False) -> SiteCounts:
    """Return the site's totals, and its stored partitions. With `reads_cells`, they have the cells of prevalence."""
    settings, min_cell_count = context.settings, context.policy.min_cell_count
    partitions = context.partition(build_requirements(settings), PARTITION_SIZE_FACTOR).transform(
        partial(_count_partition, read_phecodes(settings), reads_cells), "Counting each person's terms"
    )
    names: dict[TermLevel, dict[str, str]] = {level: {} for level in (settings.terms, *settings.code_levels)}
    accumulators = [_GroupAccumulator(names) for _ in settings.groups]
    domain_terms = [(Counter[str](), Counter[str]()) for _ in settings.domains]
    size, excluded_counts = 0, []
    for summary in partitions.map(_get_summary, "Merging the counts"):
        size += summary.size
        excluded_counts.append(summary.excluded_person_counts)
        for accumulator, group_summary in zip(accumulators, summary.groups, strict=True):
            accumulator.add_summary(group_summary)
        for (person_counts, totals), partition_sums in zip(domain_terms, summary.domain_terms, strict=True):
            person_counts.update(partition_sums[0])
            totals.update(partition_sums[1])
        for level, level_names in names.items():
            # A term that has no name in one partition is its own name there, and may have one in another.
            level_names |= {
                term: name for term, name in summary.names[level].items() if level_names.get(term, term) == term
            }

    # A site's own model has only its frequent terms, and a request's models may have any.
    min_person_count = min_cell_count if context.round_number == 1 else 1
    domain_totals = [
        sum(total for term, total in totals.items() if person_counts[term] >= min_person_count)
        for person_counts, totals in domain_terms
    ]
    group_counts = [accumulator.select_frequent_terms(min_cell_count) for accumulator in accumulators]
    group_terms = [list(person_counts[settings.terms]) for person_counts in group_counts]
    nonempty_counts = np.sum(list(partitions.map(partial(_count_nonempty_people, group_terms))), axis=0).tolist()
    groups = [
        GroupCounts(
            index,
            group.name,
            accumulators[index].take_population(f"topic group: {group.name}"),
            group_counts[index],
            group_terms[index],
            nonempty_counts[index],
        )
        for index, group in enumerate(settings.groups)
    ]
    return SiteCounts(
        partitions,
        size,
        groups,
        names,
        compute_domain_weights(np.array(domain_totals) / size),
        any(max(person_counts.values(), default=0) >= min_cell_count for person_counts, _ in domain_terms),
        np.sum(excluded_counts, axis=0),
    )


def _explain_partition(settings: Settings, phecodes: PhecodeMap | None, scope: Scope, snapshot: Snapshot) -> str:
    return explain_no_terms(snapshot, *find_model_events(snapshot, settings, phecodes, scope))


def explain_empty_corpus(snapshot: Snapshot, settings: Settings, scope: Scope = "cohort") -> str:
    """Return why the study's domains have no usable term, and the fixes, judged on the first partition."""
    task = partial(_explain_partition, settings, read_phecodes(settings), scope)
    (explanation,) = snapshot.partition(build_requirements(settings)).head(1).map(task)
    return explanation
