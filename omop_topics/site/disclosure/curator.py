"""Answering an analysis's queries: bound each contribution, sum, add noise, and charge the ledger."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.privacy.budget import SELECTION_DELTA
from omop_topics.privacy.queries import KeyQuery, NoisySum, PairQuery, Query, SumQuery
from omop_topics.site.disclosure import contribution_bounds
from omop_topics.site.disclosure.accountant import Accountant
from omop_topics.site.disclosure.charges import Charge, Run
from omop_topics.site.disclosure.contribution_bounds import UNIT_NORM, Contributions, Int64Array
from omop_topics.site.execution.partitions import Partitioned
lazy from omop_topics.site.disclosure import mechanisms

type ExactSums = Int64Array | dict[str, int]


class PartitionContributor(Protocol):
    """The person-level data of one partition."""

    def compute_contributions(self, query: Query, /) -> Iterable[Contributions]:
        """Yield each person's vector for `query`, in batches. People who are omitted contribute zero."""


class Contributor(Protocol):
    """An analysis's person-level data, as the gate reads it."""

    @property
    def declarations(self) -> frozenset[str]:
        """Codes that follow from site.toml and from which tables and columns exist. No row may affect them."""

    def get_partitions(self, query: Query, /) -> Partitioned[PartitionContributor]:
        """Return the data for `query`. Each person is in one partition."""

    def get_names(self, terms: Sequence[str], /) -> list[str]:
        """Return each term's name, from the vocabulary or the study's files alone."""


@runtime_checkable
class LiveInputReader(Protocol):
    """A Contributor that reads rows which are neither in the snapshot nor in a file that site.toml names."""

    def hash_live_inputs(self) -> str:
        """Return a digest of those rows, or "" if there are none. Changed rows are a new run."""


@contextmanager
def reject_data_dependent_skips() -> Iterator[None]:
    """Convert a skip that depends on patients' rows to a UserError, because its notice would disclose them."""
    try:
        yield
    except AnalysisSkippedError as error:
        if error.reason == "missing_table":
            raise
        raise UserError(str(error)) from None


def sum_partition(query: Query, seed: int, partition: PartitionContributor) -> ExactSums:
    """Return the sums that `query` asks for. One person changes them by at most UNIT_NORM in L2 norm."""
    batches = partition.compute_contributions(query)
    match query:
        case SumQuery():
            return contribution_bounds.sum_vectors(query, batches, seed)
        case PairQuery():
            return contribution_bounds.sum_pairs(query, batches, seed)
        case KeyQuery():
            return contribution_bounds.sum_by_key(query, batches, seed)
    raise TypeError(f"The gate has no mechanism for {type(query).__name__}.")


def _add_sums(left: ExactSums, right: ExactSums) -> ExactSums:
    if isinstance(left, dict) and isinstance(right, dict):
        return dict(Counter(left) + Counter(right))
    return np.add(left, right)  # type: ignore[arg-type]


def compute_exact_sums(query: Query, contributor: Contributor, seed: int) -> ExactSums:
    """Return the total of every partition's sums. They are integers, so any partitioning gives the same total."""
    with reject_data_dependent_skips():
        return reduce(_add_sums, contributor.get_partitions(query).map(partial(sum_partition, query, seed)))


def _format_signature(query: Query) -> str:
    # Floats are rounded, because post-processing may differ in its last bits between machines.
    fields = (
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in vars(query).items()
        if name not in ("name", "parameters")
    )
    return " ".join([type(query).__name__, *fields])


def _convert_answer(query: Query, noisy: mechanisms.NoisyIntegers) -> NoisySum:
    unit = (query.l2_bound if isinstance(query, SumQuery | KeyQuery) else 1.0) / UNIT_NORM
    values = noisy.values.astype(np.float64) * unit
    if isinstance(query, PairQuery):
        matrices = np.zeros((query.block_count, query.size, query.size))
        matrices[:, *np.triu_indices(query.size, 1)] = values.reshape(query.block_count, -1)
        values = matrices + matrices.transpose(0, 2, 1)
    return NoisySum(values, noisy.scale * unit, noisy.keys)


@dataclass(frozen=True)
class LedgerCurator:
    """The Curator of one run. It returns an answer only after the ledger has stored it with its charge."""

    _accountant: Accountant
    _run: Run
    _seed: int
    _contributor: Contributor | None = None
    _query_names: set[str] = field(default_factory=set)

    @property
    def study_mu(self) -> float:
        return self._run.study_mu

    @property
    def mu(self) -> float:
        return self._run.study_mu * math.sqrt(self._run.weight)

    @property
    def declarations(self) -> frozenset[str]:
        return self._contributor.declarations if self._contributor else frozenset()

    def get_names(self, terms: Sequence[str], /) -> list[str]:
        assert self._contributor is not None
        with reject_data_dependent_skips():
            return self._contributor.get_names(terms)

    def measure(self, query: Query, /) -> NoisySum:
        contributor = self._contributor
        assert contributor is not None
        return self._answer_query(query, lambda: compute_exact_sums(query, contributor, self._seed))

    def measure_histogram(self, name: str, fraction: float, person_counts: ArrayLike) -> NoisySum:
        """Return the noisy counts of disjoint sets of people. It is for the runner, and not part of Curator."""
        sums = np.asarray(person_counts, np.int64) * UNIT_NORM
        return self._answer_query(SumQuery(name=name, fraction=fraction, size=len(sums)), lambda: sums)

    def _answer_query(self, query: Query, compute_sums: Callable[[], ExactSums]) -> NoisySum:
        if query.name in self._query_names or not 0 < query.fraction <= 1:
            raise TypeError(f"The query {query.name!r} is repeated, or its fraction is not in (0, 1].")
        self._query_names.add(query.name)
        signature = _format_signature(query)
        if (answer := self._accountant.replay_answer(self._run, query.name, signature)) is not None:
            return answer
        sums, mu = compute_sums(), self.mu * math.sqrt(query.fraction)
        if isinstance(sums, dict):
            assert isinstance(query, KeyQuery)
            delta = SELECTION_DELTA * self._run.weight * query.fraction
            noisy = mechanisms.select_keys(sums, mu, delta, query.max_key_count)
        else:
            noisy = mechanisms.add_noise(sums, mu)
        charge = Charge(
            run=self._run,
            name=query.name,
            signature=signature,
            split=query.split,
            mu_squared=noisy.mu_squared,
            delta=noisy.delta,
        )
        return self._accountant.record_charge(charge, _convert_answer(query, noisy))
