"""The sites' released counts of people by stratum and network topic, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.special import ndtr

from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates
from omop_topics.analyses.topics.coordinator.site_rates import BIN_NOISE_SD
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.prevalence_strata import Stratum, list_strata
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.bins import get_float_column
from omop_topics.exchange.tables import Table
from omop_topics.lda.counts import Float64Array, IndexArray

PREVALENCE_ROUND = 2
EVERYONE = Stratum("all", "all")


class PrevalenceCounts(NamedTuple):
    """Arrays have shape (sites, strata, topics), with NaN for an unknown value. The first stratum is EVERYONE."""

    sites: list[str]
    strata: list[Stratum]
    topics: list[int]
    sizes: Float64Array
    size_sds: Float64Array
    members: Float64Array
    """Imputed where `is_released` is false."""
    member_sds: Float64Array
    is_released: NDArray[np.bool_]


def _find_indices(column: pa.ChunkedArray, keys: pa.Array) -> IndexArray:
    """Return the index in `keys` of each value of `column`, or -1."""
    return np.asarray(pc.index_in(column, keys).fill_null(-1).to_numpy(), np.int64)


def _pivot_counts(
    aggregates: GroupAggregates,
    sources: Sequence[Table],
    sites: Sequence[str],
    strata: Sequence[Stratum],
    topics: Sequence[int],
) -> tuple[Float64Array, Float64Array]:
    """Return the counts in `sources` and their SDs. A row without a topic applies to every topic."""
    counts, sds = np.full((2, len(sites), len(strata), len(topics)), np.nan)
    for table in sources:
        rows = aggregates.get_rows(table, PREVALENCE_ROUND).filter(pc.field("site").isin(sites))
        if "model" in rows.column_names:
            rows = rows.filter(pc.field("model") == NETWORK)
        site_indices = _find_indices(rows["site"], pa.array(sites))
        stratum_indices = np.zeros(len(rows), np.int64)
        if "stratum" in rows.column_names:
            labels = pc.binary_join_element_wise(rows["stratum_type"], rows["stratum"], ":")
            stratum_indices = _find_indices(labels, pa.array(map(":".join, strata)))
        topic_indices = np.tile(np.arange(len(topics)), (len(rows), 1))
        if "topic" in rows.column_names:
            topic_indices = _find_indices(rows["topic"], pa.array(topics))[:, None]
        is_listed = (stratum_indices >= 0) & (topic_indices[:, 0] >= 0)
        rows = rows.filter(is_listed)
        index = site_indices[is_listed, None], stratum_indices[is_listed, None], topic_indices[is_listed]
        counts[index] = get_float_column(rows, "noisy_people" if aggregates.is_private else "people")[:, None]
        sds[index] = get_float_column(rows, "people_noise_sd")[:, None] if aggregates.is_private else BIN_NOISE_SD
    return counts, sds


def _impute_noisy_counts(counts: PrevalenceCounts, min_cell_counts: Float64Array) -> PrevalenceCounts:
    """Replace each empty count by the mean of the noise below the site's threshold, which keeps sums unbiased."""
    cutoffs = (min_cell_counts[:, None, None] - 0.5) / counts.member_sds
    means = -counts.member_sds * np.exp(-(cutoffs**2) / 2) / np.sqrt(2 * np.pi) / ndtr(cutoffs)
    return counts._replace(members=np.where(counts.is_released, counts.members, means))


def _impute_suppressed_counts(counts: PrevalenceCounts) -> PrevalenceCounts:
    """Divide the members that a partition's released strata leave over among its other people."""
    members, sds = counts.members.copy(), counts.member_sds.copy()
    for stratum_type in ("sex", "age", "age_sex", "year"):
        indices = [index for index, stratum in enumerate(counts.strata) if stratum.stratum_type == stratum_type]
        is_released, sizes = counts.is_released[:, indices], counts.sizes[:, indices]
        member_remainder, size_remainder = (
            np.maximum(values[:, :1] - np.sum(values[:, indices], axis=1, keepdims=True, where=is_released), 0)
            for values in (counts.members, counts.sizes)
        )
        estimates = np.minimum(member_remainder * sizes / np.maximum(size_remainder, sizes), sizes)
        variances = np.minimum(member_remainder, sizes) ** 2 / 12 + BIN_NOISE_SD**2 * (
            1 + is_released.sum(1, keepdims=True)
        )
        members[:, indices] = np.where(is_released, members[:, indices], estimates)
        sds[:, indices] = np.where(is_released, sds[:, indices], np.sqrt(variances))
    return counts._replace(members=members, member_sds=sds)


def _append_network(counts: PrevalenceCounts) -> PrevalenceCounts:
    """Return `counts` with a last site NETWORK: the sums over the sites that have a size and a count."""
    is_pooled = np.isfinite(counts.members + counts.sizes)

    def append_sum(values: Float64Array, power: int = 1) -> Float64Array:
        pooled = np.sum(values**power, axis=0, where=is_pooled) ** (1 / power)
        return np.concatenate([values, [np.where(is_pooled.any(axis=0), pooled, np.nan)]])

    return counts._replace(
        sites=[*counts.sites, NETWORK],
        sizes=append_sum(counts.sizes),
        size_sds=append_sum(counts.size_sds, 2),
        members=append_sum(counts.members),
        member_sds=append_sum(counts.member_sds, 2),
        is_released=np.concatenate([counts.is_released, [counts.is_released.any(axis=0)]]),
    )


def read_prevalence_counts(aggregates: GroupAggregates) -> PrevalenceCounts | None:
    """Return the counts of the sites that released strata and of the network, or None if no site did."""
    sites = list(aggregates.get_records_by_site(tables.STRATUM_SIZE, PREVALENCE_ROUND))
    if not sites or NETWORK not in aggregates.models:
        return None
    strata = [EVERYONE, *list_strata(aggregates.context.study.cohort)]
    keys = sites, strata, aggregates.models[NETWORK].topics.tolist()
    sizes, size_sds = _pivot_counts(aggregates, (tables.SAMPLE_SIZE, tables.STRATUM_SIZE), *keys)
    members, member_sds = _pivot_counts(aggregates, (tables.ASSIGNED, tables.PREVALENCE), *keys)
    counts = PrevalenceCounts(*keys, sizes, size_sds, members, member_sds, np.isfinite(members + sizes))
    if not aggregates.is_private:
        return _append_network(_impute_suppressed_counts(counts))
    min_cell_counts = np.array([aggregates.context.get_min_cell_count(site, PREVALENCE_ROUND) for site in sites], float)
    return _append_network(_impute_noisy_counts(counts, min_cell_counts))
