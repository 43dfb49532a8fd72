"""Person-term count matrices: built for each domain, combined, and split for testing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, or_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from omop_topics.analyses.topics.shared.settings import Domain, Group, Settings
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.lda.domain_weights import MIN_SCALED_TERMS_PER_PERSON, compute_person_weights
from omop_topics.site.cdm.clinical.event_links import Scope
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.terms.bags import count_terms
from omop_topics.site.cdm.terms.term_events import TermEvents, build_term_events
from omop_topics.site.cdm.terms.term_rule import TermRule
from omop_topics.site.random_keys import compute_random_keys
from omop_topics.vocabulary.phecodes import PhecodeMap, read_phecode_map
from omop_topics.vocabulary.terms import TermLevel

TEST_FRACTION = 0.1
MAX_TEST_SIZE = 20_000
NO_GROUP = -1
PARTITION_SIZE_FACTOR = 0.7
"""Counting terms takes about twice the memory of the rows, and the driver needs room for the ledger's hashes."""

type GroupIndices = NDArray[np.int8]


@dataclass(frozen=True, eq=False)
class Corpus:
    person_ids: IndexArray
    counts: sparse.csr_array
    terms: Sequence[str]
    names: Mapping[str, str]

    def __len__(self) -> int:
        return len(self.person_ids)

    @property
    def nonempty_rows(self) -> IndexArray:
        return np.flatnonzero(np.diff(self.counts.indptr))

    def select_rows(self, rows: IndexArray) -> Corpus:
        """Return the corpus of `rows`, which are ascending."""
        if len(rows) == len(self):
            return self
        return replace(self, person_ids=self.person_ids[rows], counts=self.counts[rows])

    def select_terms(self, terms: Sequence[str]) -> Corpus:
        """Return the corpus with the columns `terms`, which are zero where it lacks them."""
        return replace(self, counts=reindex_columns(self.counts, self.terms, terms), terms=terms)

    def shuffle_rows(self, seed: int) -> IndexArray:
        """Return all row indices in a random order that depends only on the person IDs and `seed`."""
        return np.argsort(compute_random_keys(self.person_ids, seed))

    def split_rows(self, seed: int, test_size: int) -> tuple[IndexArray, IndexArray]:
        """Return the shuffled indices of the nonempty rows, split into training rows and test rows."""
        rows = self.shuffle_rows(seed)
        rows = rows[np.diff(self.counts.indptr)[rows] > 0]
        return rows[test_size:], rows[:test_size]


def compute_test_size(nonempty_count: int, min_person_count: int) -> int:
    # Some test rows have too few terms to score, and enough must remain to release a perplexity.
    return int(max(min(nonempty_count * TEST_FRACTION, MAX_TEST_SIZE), 1.5 * min_person_count))


def build_term_rule(settings: Settings, domain: Domain, level: TermLevel | None = None) -> TermRule:
    filters = settings.get_filters(domain)
    return TermRule(
        domain,
        level or (settings.terms if domain == "conditions" else "standard"),
        record_types=filters.record_types or (),
        exclude_record_types=filters.exclude_record_types or (),
        include=filters.include,
        exclude=filters.exclude,
        ingredients=domain == "drugs",
        roll_up_to=None if level else filters.roll_up,
    )


def build_requirements(settings: Settings, *, includes_codes: bool = True) -> DataRequirements:
    rules = [build_term_rule(settings, domain) for domain in settings.domains]
    rules += [build_term_rule(settings, "conditions", level) for level in settings.code_levels if includes_codes]
    return reduce(or_, (rule.requirements for rule in rules))


def read_phecodes(settings: Settings) -> PhecodeMap | None:
    """Return the study's phecode map. Call it on the driver, because a task cannot read the study's files."""
    return read_phecode_map(settings.phecode_map, settings.phecode_names) if settings.phecode_map else None


def find_events(
    snapshot: Snapshot, rule: TermRule, phecodes: PhecodeMap | None = None, scope: Scope = "cohort"
) -> TermEvents:
    reads_condition_codes = rule.domain == "conditions" and rule.reads_codes
    return build_term_events(snapshot, rule, scope=scope, phecodes=phecodes if reads_condition_codes else None)


def find_model_events(
    snapshot: Snapshot, settings: Settings, phecodes: PhecodeMap | None = None, scope: Scope = "cohort"
) -> list[TermEvents]:
    return [find_events(snapshot, build_term_rule(settings, domain), phecodes, scope) for domain in settings.domains]


def find_code_events(snapshot: Snapshot, settings: Settings, phecodes: PhecodeMap | None) -> list[TermEvents]:
    """Return the conditions at each of `settings.code_levels`."""
    rules = (build_term_rule(settings, "conditions", level) for level in settings.code_levels)
    return [find_events(snapshot, rule, phecodes) for rule in rules]


def compute_domain_weights(terms_per_person: Float64Array) -> Float64Array:
    """Return the factor that scales each domain to the smallest mean, or to MIN_SCALED_TERMS_PER_PERSON if larger."""
    positive_means = terms_per_person[terms_per_person > 0]
    if len(positive_means) < 2:
        return np.ones(len(terms_per_person))
    target_mean = max(positive_means.min(), MIN_SCALED_TERMS_PER_PERSON)
    weights: Float64Array = target_mean / np.maximum(terms_per_person, target_mean)
    return weights


def get_term_prefix(events: TermEvents) -> str:
    # A concept mentioned in a note is a different term from the diagnosis with the same ID.
    return "note:" if events.rule.domain == "notes" else ""


def create_domain_corpus(
    events: TermEvents, person_ids: IndexArray, counts: sparse.csr_array, names: Mapping[str, str]
) -> Corpus:
    """Return the corpus of `counts`, whose columns are the keys of `names`: terms of `events`."""
    prefix = get_term_prefix(events)
    suffix = " (in a note)" if prefix else ""
    names = {prefix + term: name + suffix for term, name in names.items()}
    return Corpus(person_ids, counts, list(names), names)


def count_domain(snapshot: Snapshot, events: TermEvents, person_ids: IndexArray) -> Corpus:
    """Return the counts of all terms, however rare. `person_ids` are the cohort's."""
    term_counts = count_terms(snapshot, events, min_person_count=1)
    names = dict(zip(term_counts.terms, term_counts.names, strict=True))
    return create_domain_corpus(events, person_ids, term_counts.counts, names)


def combine_domains(corpora: Sequence[Corpus], domain_weights: Float64Array | None = None) -> Corpus:
    """Return the weighted sum of `corpora`, which have the same rows.

    Without `domain_weights`, each person's weights follow from their own totals.
    """
    if len(corpora) == 1:
        return corpora[0]
    names = {term: name for corpus in corpora for term, name in corpus.names.items()}
    terms = sorted(names)
    if domain_weights is None:
        domain_weights = compute_person_weights(np.column_stack([corpus.counts.sum(axis=1) for corpus in corpora])).T
    weighted = (
        reindex_columns(_scale_rows(corpus.counts, weight), corpus.terms, terms)
        for corpus, weight in zip(corpora, domain_weights, strict=True)
    )
    return Corpus(corpora[0].person_ids, reduce(add, weighted), terms, names)


def build_corpus(snapshot: Snapshot, domains: Sequence[TermEvents]) -> Corpus:
    """Return the cohort's corpus, in which each row depends only on that person's events."""
    person_ids = snapshot.get_person_ids()
    return combine_domains([count_domain(snapshot, events, person_ids) for events in domains])


def _scale_rows(counts: sparse.csr_array, factors: ArrayLike) -> sparse.csr_array:
    """Return `counts` as float32, multiplied by `factors`: a scalar, or one value per row."""
    scaled = counts.astype(np.float32)
    scaled.data *= np.repeat(np.broadcast_to(factors, counts.shape[0]).astype(np.float32), np.diff(scaled.indptr))
    return scaled


def assign_groups(people: pa.Table, groups: Sequence[Group]) -> GroupIndices:
    """Return the index in `groups`, or NO_GROUP, of each row of `people`, which has the columns sex and age."""
    ages = people["age"].to_numpy()  # An unknown age is NaN, which is in no range.
    group_indices = np.full(len(people), NO_GROUP, np.int8)
    for index, group in enumerate(groups):
        is_member = np.ones(len(people), dtype=bool)
        if group.sex is not None:
            is_member &= pc.equal(people["sex"], group.sex).fill_null(False).to_numpy()
        if group.min_age is not None:
            is_member &= ages >= group.min_age
        if group.max_age is not None:
            is_member &= ages <= group.max_age
        group_indices[is_member] = index
    return group_indices


def read_group_indices(snapshot: Snapshot, groups: Sequence[Group]) -> GroupIndices:
    """Return each person's index in `groups`, by person_index."""
    return assign_groups(snapshot.db.sql("SELECT sex, age FROM cohort ORDER BY person_index").to_arrow_table(), groups)
