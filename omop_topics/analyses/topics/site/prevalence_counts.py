"""Topic prevalence under thresholds: exact counts for the gate, with complementary suppression."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.prevalence_strata import (
    Stratum,
    build_stratifications,
    is_subdivision,
    list_strata,
)
from omop_topics.analyses.topics.site.applying import HeldOutSample
from omop_topics.analyses.topics.site.prevalence_cells import Cells
from omop_topics.common.settings_types import NETWORK
from omop_topics.lda.counts import Float64Array
from omop_topics.site.disclosure.aggregates import Aggregate, Population, create_aggregates
from omop_topics.site.disclosure.data_hashes import hash_term_counts
from omop_topics.study.cohort_settings import CohortSettings

type BoolArray = NDArray[np.bool_]
type Margin = tuple[int, list[int]]
"""The index of a stratum, and the indices of strata that may sum to it. Index 0 is everyone."""


def _list_margins(strata: Sequence[Stratum]) -> list[Margin]:
    """Return the margins of `strata`, whose indices start at 1."""
    indices_by_type: dict[str, list[int]] = {}
    for index, stratum in enumerate(strata, 1):
        indices_by_type.setdefault(stratum.stratum_type, []).append(index)
    margins = [(0, indices) for indices in indices_by_type.values()]
    margins += [(0, list(pair)) for pair in combinations(indices_by_type.get("subcohort", []), 2)]
    for margin_index, margin in enumerate(strata, 1):
        if indices := [index for index, stratum in enumerate(strata, 1) if is_subdivision(stratum, margin)]:
            margins.append((margin_index, indices))
    return margins


def _suppress_complements(
    is_released: BoolArray, overlaps: Sequence[Float64Array], margins: Sequence[Margin], min_cell_count: int
) -> BoolArray:
    """Return `is_released`, without the strata that would give a count from 1 to `min_cell_count` - 1 by subtraction.

    Each of `overlaps` has the number of people of one class, such as a topic's members, in each pair of strata.
    """
    is_released, class_counts = is_released.copy(), np.array([overlap.diagonal() for overlap in overlaps])
    for overlap, counts in zip(overlaps, class_counts, strict=True):
        differences = counts[:, None] + counts - 2 * overlap
        for first, second in np.argwhere(np.triu((differences > 0) & (differences < min_cell_count))):
            is_released[second] &= not is_released[first]
    previous_count = -1
    while is_released.sum() != previous_count:
        previous_count = int(is_released.sum())
        # A margin counts as known even if it is suppressed here, because other tables can have it.
        for margin_index, indices in margins:
            while released := [index for index in indices if is_released[index]]:
                remainders = np.abs(class_counts[:, margin_index] - class_counts[:, released].sum(axis=1))
                if not np.any((remainders > 0) & (remainders < min_cell_count)):
                    break
                is_released[released[class_counts[0, released].argmin()]] = False
    return is_released


def count_releasable_people(
    strata: Sequence[Stratum], in_stratum: sparse.csr_array, is_member: BoolArray, min_cell_count: int
) -> tuple[Float64Array, Float64Array]:
    """Return the strata's sizes, and their members of shape (strata, topics). A count to suppress is 0.

    `in_stratum` has shape (people, strata), and `is_member` has shape (people, topics).
    """
    indicators = sparse.hstack([sparse.csr_array(np.ones((len(is_member), 1))), in_stratum], format="csr")
    margins, size_overlap = _list_margins(strata), (indicators.T @ indicators).toarray()
    sizes = size_overlap.diagonal()
    has_size = np.minimum(sizes, sizes[0] - sizes) >= min_cell_count
    has_size[0] = True
    has_size = _suppress_complements(has_size, [size_overlap], margins, min_cell_count)
    member_counts = np.zeros((len(sizes), is_member.shape[1]))
    for topic, is_topic_member in enumerate(is_member.T):
        members = indicators[np.flatnonzero(is_topic_member)]
        overlap = (members.T @ members).toarray()
        counts = overlap.diagonal()
        is_released = has_size & (np.minimum(counts, sizes - counts) >= min_cell_count)
        overlaps = [overlap, size_overlap - overlap]
        member_counts[:, topic] = counts * _suppress_complements(is_released, overlaps, margins, min_cell_count)
    return (sizes * has_size)[1:], member_counts[1:]


def count_prevalence(
    cohort: CohortSettings, sample: HeldOutSample, cells: Cells, min_cell_count: int
) -> Iterator[Aggregate]:
    """Yield the STRATUM_SIZE and PREVALENCE aggregates of `sample`, to which the network model has been applied.

    `cells` has the rows of `sample.corpus`.
    """
    strata, person_ids = list_strata(cohort), sample.corpus.person_ids[sample.rows]
    in_stratum = sparse.hstack(
        [
            cells[dimension][sample.rows] @ sparse.csr_array(stratification.cell_mask.T, dtype=float)
            for dimension, stratification in build_stratifications(cohort).items()
        ],
        format="csr",
    )
    sizes, member_counts = count_releasable_people(strata, in_stratum, sample.network_membership, min_cell_count)
    # Another study can have the same people and terms, but other index dates or sub-cohorts for a few of them.
    demographic_indices = [index for index, stratum in enumerate(strata) if stratum.stratum_type != "subcohort"]
    labels = [strata[index].stratum for index in demographic_indices]
    hashes = hash_term_counts("age group, sex and year", person_ids, in_stratum[:, demographic_indices], labels)
    demographics = Population(f"topic strata: {sample.group}", person_ids, [hashes], is_optional=True)
    for index, stratum in enumerate(strata):
        keys, population = {"group": sample.group, **stratum._asdict()}, demographics
        if stratum.stratum_type == "subcohort":
            label = f"topic sub-cohort: {stratum.stratum}, {sample.group}"
            population = Population(label, person_ids[in_stratum[:, [index]].nonzero()[0]], is_optional=True)
        values = [tables.STRATUM_SIZE.create_values(people=sizes[index], denominator=sample.size, **keys)]
        if sizes[index]:
            values.append(
                tables.PREVALENCE.create_values(
                    people=member_counts[index], denominator=sizes[index], topic=sample.models[NETWORK].topics, **keys
                )
            )
        yield from create_aggregates(values, population)
