"""Each person's contributions to the queries of the topics analysis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import cast

import numpy as np
from scipy import sparse

from omop_topics.analyses.topics.shared.prevalence_strata import PrevalenceParameters
from omop_topics.analyses.topics.shared.privacy_budget import compute_fractions
from omop_topics.analyses.topics.shared.private_release import read_phecode_names
from omop_topics.analyses.topics.shared.query_parameters import (
    KEY_SEPARATOR,
    TERM_COUNT_EDGES,
    MembershipParameters,
    ModelSelection,
    PresenceParameters,
    ScoreParameters,
    SizeParameters,
    TermCountParameters,
    count_max_memberships,
)
from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.site.corpus import (
    PARTITION_SIZE_FACTOR,
    Corpus,
    GroupIndices,
    build_corpus,
    build_requirements,
    build_term_rule,
    find_code_events,
    find_model_events,
    read_group_indices,
    read_phecodes,
)
from omop_topics.analyses.topics.site.prevalence_cells import Cells, compute_cell_vectors, read_cells
from omop_topics.common.errors import Finding, UserError
from omop_topics.common.text_formatting import format_list
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.lda.counts import IndexArray, Matrix, validate_counts
from omop_topics.privacy.queries import Query
from omop_topics.privacy.topic_estimation import MIN_RESOLVED_FRACTION, forecast_resolved_topic_count
from omop_topics.site.analysis import SiteContext
from omop_topics.site.cdm.snapshot import build_missing_tables_error
from omop_topics.site.disclosure.contribution_bounds import Contributions
from omop_topics.site.disclosure.curator import PartitionContributor
from omop_topics.site.disclosure.topic_contributions import (
    TermBatch,
    compute_topic_contributions,
    is_topic_query,
    slice_rows,
)
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.vocabulary.phecodes import PhecodeMap
from omop_topics.vocabulary.terms import TermLevel
lazy from omop_topics.analyses.topics.site.model_vectors import compute_memberships, compute_scores, load_topics

BATCH_SIZE = 20_000


def _encode_one_hot(columns: IndexArray, size: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(columns)), columns, np.arange(len(columns) + 1)), (len(columns), size))


def _embed_segment(segment: Matrix, group: int, segment_sizes: Sequence[int]) -> sparse.csr_array:
    """Return vectors that are zero outside the segment of `group`."""
    values = sparse.csr_array(segment)
    shape = (values.shape[0], max(sum(segment_sizes), 1))
    return sparse.csr_array((values.data, values.indices + sum(segment_sizes[:group]), values.indptr), shape)


@dataclass(frozen=True, eq=False, repr=False)
class PartitionMemberships:
    """One partition's memberships of the selected models, which the queries for rates and prevalence share."""

    batches: list[tuple[int, IndexArray, sparse.csr_array]]
    """A group's index, some of its rows, and their memberships."""
    person_ids: IndexArray
    cells: Cells

    def compute_contributions(self, query: Query, /) -> Iterator[Contributions]:
        parameters = query.parameters
        assert isinstance(parameters, MembershipParameters | PrevalenceParameters)
        for group, rows, segment in self.batches:
            if isinstance(parameters, PrevalenceParameters):
                segment = compute_cell_vectors(self.cells[parameters.dimension][rows], segment)
            yield Contributions(self.person_ids[rows], _embed_segment(segment, group, parameters.segment_sizes))


@dataclass(frozen=True, eq=False, repr=False)
class PartitionTerms:
    """One partition's counts of all terms, however rare. Each row depends on that person's records alone."""

    settings: Settings
    seed: int
    corpora: Mapping[TermLevel, Corpus]
    """The model's counts at the study's own level, and those of conditions at other levels."""
    group_indices: GroupIndices
    cells: Cells

    def get_names(self) -> dict[str, str]:
        return {term: name for corpus in self.corpora.values() for term, name in corpus.names.items()}

    def _iterate_rows(
        self, group: int, corpus: Corpus, terms: Sequence[str] | None = None
    ) -> Iterator[tuple[IndexArray, sparse.csr_array]]:
        """Yield batches of the rows and counts of `group`, with the columns `terms` if it is not None."""
        group_rows = np.flatnonzero(self.group_indices == group)
        for start in range(0, len(group_rows), BATCH_SIZE):
            rows = group_rows[start : start + BATCH_SIZE]
            counts = slice_rows(corpus.counts, rows)
            yield rows, counts if terms is None else validate_counts(reindex_columns(counts, corpus.terms, terms))

    def _iterate_batches(
        self, group: int, corpus: Corpus, terms: Sequence[str] | None = None
    ) -> Iterator[tuple[IndexArray, sparse.csr_array]]:
        """As `_iterate_rows`, with person IDs in place of rows."""
        return ((corpus.person_ids[rows], counts) for rows, counts in self._iterate_rows(group, corpus, terms))

    def infer_memberships(self, selections: Sequence[ModelSelection]) -> PartitionMemberships:
        corpus = self.corpora[self.settings.terms]
        batches = [
            (group, rows, compute_memberships(counts, selection, topics, self.settings.threshold))
            for group, selection in enumerate(selections)
            if (topics := load_topics(selection))
            for rows, counts in self._iterate_rows(group, corpus, selection.models.terms)
        ]
        return PartitionMemberships(batches, corpus.person_ids, self.cells)

    def compute_contributions(self, query: Query, /) -> Iterator[Contributions]:
        corpus, groups = self.corpora[self.settings.terms], range(len(self.settings.groups))
        if is_topic_query(query):
            batches = (
                TermBatch(person_ids, counts, corpus.terms, group)
                for group in groups
                for person_ids, counts in self._iterate_batches(group, corpus)
            )
            yield from compute_topic_contributions(query, batches)
        elif isinstance(query.parameters, MembershipParameters | PrevalenceParameters):
            yield from self.infer_memberships(query.parameters.groups).compute_contributions(query)
        else:
            for group in groups:
                yield from self._compute_group_contributions(query, group, corpus)

    def _compute_group_contributions(self, query: Query, group: int, corpus: Corpus) -> Iterator[Contributions]:
        match parameters := query.parameters:
            case SizeParameters():
                rows = np.flatnonzero(self.group_indices == group)
                columns = 2 * group + (np.diff(corpus.counts.indptr)[rows] == 0)
                yield Contributions(corpus.person_ids[rows], _encode_one_hot(columns, 2 * len(self.settings.groups)))
            case PresenceParameters():
                yield from self._compute_presence(parameters, group)
            case TermCountParameters():
                for batch in self._compute_presence(parameters.presence, group):
                    term_counts = np.diff(sparse.csr_array(batch.vectors).indptr)
                    rows = np.flatnonzero(term_counts)
                    bins = np.searchsorted(TERM_COUNT_EDGES[:-1], term_counts[rows])
                    yield Contributions(
                        np.asarray(batch.person_ids)[rows], _encode_one_hot(bins, len(TERM_COUNT_EDGES))
                    )
            case ScoreParameters():
                yield from self._score_models(parameters, group, corpus)
            case _:
                raise TypeError(f"{query.name!r} is not a query of the topics analysis.")

    def _compute_presence(self, parameters: PresenceParameters, group: int) -> Iterator[Contributions]:
        corpus, group_terms = self.corpora[parameters.level], parameters.terms
        if group_terms is None:
            keys = [f"{group}{KEY_SEPARATOR}{term}" for term in corpus.terms]
            for person_ids, counts in self._iterate_batches(group, corpus):
                yield Contributions(person_ids, counts.sign(), keys)
        else:
            segment_sizes = [len(terms) for terms in group_terms]
            for person_ids, counts in self._iterate_batches(group, corpus, group_terms[group]):
                yield Contributions(person_ids, _embed_segment(counts.sign(), group, segment_sizes))

    def _score_models(self, parameters: ScoreParameters, group: int, corpus: Corpus) -> Iterator[Contributions]:
        selection = parameters.groups[group]
        if topics := load_topics(selection):
            for person_ids, counts in self._iterate_batches(group, corpus, selection.models.terms):
                segment = compute_scores(counts, person_ids, topics, parameters.centers[group], self.seed)
                yield Contributions(person_ids, _embed_segment(segment, group, parameters.segment_sizes))


def _read_partition(phecodes: PhecodeMap | None, context: SiteContext[Settings, None]) -> PartitionTerms:
    """Return what the round's queries read: codes in round 1, and the cells of prevalence in round 2."""
    snapshot, settings = context.snapshot, context.settings
    corpora = {}
    if context.round_number == 1:
        for level, events in zip(settings.code_levels, find_code_events(snapshot, settings, phecodes), strict=True):
            corpora[level] = build_corpus(snapshot, [events])
    corpora[settings.terms] = build_corpus(snapshot, find_model_events(snapshot, settings, phecodes))
    cells = read_cells(snapshot) if context.round_number == 2 else {}
    return PartitionTerms(settings, context.study.seed, corpora, read_group_indices(snapshot, settings.groups), cells)


@dataclass(frozen=True, eq=False)
class TopicsContributor:
    context: SiteContext[Settings, None]
    declarations: frozenset[str] = frozenset()
    _memberships: dict[tuple[ModelSelection, ...], Partitioned[PartitionMemberships]] = field(default_factory=dict)

    @cached_property
    def _partitions(self) -> Partitioned[PartitionTerms]:
        settings = self.context.settings
        requirements = build_requirements(settings, includes_codes=self.context.round_number == 1)
        return self.context.partition(requirements, PARTITION_SIZE_FACTOR).transform(
            partial(_read_partition, read_phecodes(settings)), "Counting each person's terms"
        )

    @cached_property
    def _names(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for partition_names in self._partitions.map(PartitionTerms.get_names):
            # Selecting one of two names would reveal which concepts the site's rows have.
            if any(names.setdefault(term, name) != name for term, name in partition_names.items()):
                raise UserError(
                    "Two concepts have the same vocabulary_id and concept_code, but different names. Give them one "
                    "concept_name, or distinct codes, in CONCEPT."
                )
        # A model's phecodes can include some that no person has, which are not in a corpus.
        return names | read_phecode_names(self.context.settings)

    def get_partitions(self, query: Query, /) -> Partitioned[PartitionContributor]:
        parameters = query.parameters
        if not isinstance(parameters, MembershipParameters | PrevalenceParameters):
            return cast("Partitioned[PartitionContributor]", self._partitions)
        if (selections := tuple(parameters.groups)) not in self._memberships:
            task = partial(PartitionTerms.infer_memberships, selections=selections)
            self._memberships[selections] = self._partitions.transform(task, "Inferring each person's topics")
        return cast("Partitioned[PartitionContributor]", self._memberships[selections])

    def get_names(self, terms: Sequence[str], /) -> list[str]:
        return [self._names.get(term, "") for term in terms]


def create_contributor(context: SiteContext[Settings, None]) -> TopicsContributor:
    table_names = [build_term_rule(context.settings, domain).table for domain in context.settings.domains]
    # Mentions can come from the annotator without NOTE_NLP, and their reader reports a missing table itself.
    if "notes" not in context.settings.domains and not any(map(context.snapshot.has_table, table_names)):
        raise build_missing_tables_error(*table_names)
    return TopicsContributor(context)


def forecast_precision(context: SiteContext[Settings, None], cohort_size: float, mu: float) -> list[Finding]:
    """Return, for each group, how many topics the noise will allow and how precise their rates will be."""
    snapshot, settings = context.snapshot, context.settings
    corpus = build_corpus(snapshot, find_model_events(snapshot, settings, read_phecodes(settings)))
    group_indices = read_group_indices(snapshot, settings.groups)
    min_k, has_groups = min(settings.k), len(settings.groups) > 1
    required_count = math.ceil(MIN_RESOLVED_FRACTION * min_k)
    model_mu = mu * compute_fractions(settings, 1)["model"] ** 0.5
    rate_mu = mu * compute_fractions(settings, 2)["network_rates"] ** 0.5
    count_noise_sd = min(count_max_memberships(settings.threshold), max(settings.k)) ** 0.5 / rate_mu
    findings = []
    for index, group in enumerate(settings.groups):
        rows = np.flatnonzero(group_indices == index)
        person_count = len(rows) * cohort_size / max(len(corpus), 1)
        resolved_count = forecast_resolved_topic_count(corpus.counts[rows], person_count, model_mu)
        message = f'In the group "{group.name}"' if has_groups else "At this size"
        message += f", the noise will allow about {resolved_count} topics, and k = {min_k} needs {required_count}."
        if person_count > 20 * count_noise_sd:
            points = 100 * count_noise_sd / person_count
            message += f" A network topic's rate will have a noise SD of about {points:.1g} percentage points."
        if resolved_count >= required_count:
            findings.append(Finding("ok", message))
            continue
        max_k = int(resolved_count / MIN_RESOLVED_FRACTION)
        remedies = [f"a k of at most {max_k}"] * (max_k >= 2) + ["fewer groups"] * has_groups
        fix = f"Ask the study lead for {format_list([*remedies, 'fewer analyses', 'broader terms'], 'or')}."
        message += " This site's model will probably not be released, but the site can score and use the network model."
        findings.append(Finding("warning", message, fix))
    return findings
