"""The rates of the network's topics by stratum, their direct standardization, and standardized differences."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import chdtrc

from omop_topics.analyses.topics.coordinator.group_aggregates import MOSTLY_NOISE, GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.permutation_test import SIGNIFICANCE_LEVEL
from omop_topics.analyses.topics.coordinator.prevalence_counts import (
    EVERYONE,
    PrevalenceCounts,
    read_prevalence_counts,
)
from omop_topics.analyses.topics.coordinator.record_values import build_records
from omop_topics.analyses.topics.shared.prevalence_strata import Stratum, is_subdivision
from omop_topics.analyses.topics.shared.privacy_budget import MIN_SIGNAL_TO_NOISE
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.tables import RELEASED, SUPPRESSED
from omop_topics.lda.counts import Float64Array
from omop_topics.privacy.intervals import Z_95
from omop_topics.tabular.records_table import build_table_from_records

MIN_SITE_COVERAGE = 0.8
"""The fraction of a site's people that its released age and sex strata must have, for it to be standardized."""
MIN_STANDARD_COVERAGE = 0.5
"""The fraction of the network's people that the standard population must have."""
COLUMNS = frozendict(
    topic_prevalence="""group site model_site topic stratum_type stratum people rate rate_ci_low rate_ci_high
        stratum_people rate_noise_sd standardized_rate standardized_rate_ci_low standardized_rate_ci_high
        reference standardized_difference status""",
    topic_standardization="""group topic sites crude_range standardized_range crude_p_value standardized_p_value
        explanation""",
)


@dataclass(frozen=True, eq=False)
class Prevalence:
    rates: list[Record]
    """The rows of topic_prevalence."""
    comparisons: list[Record]
    """The rows of topic_standardization."""
    standard_strata: list[str]
    """The age and sex strata of the standard population."""


def select_standard(counts: PrevalenceCounts) -> tuple[NDArray[np.bool_], Float64Array]:
    """Return which sites can be standardized, and the standard population's size by stratum.

    The standard is the pooled population of the age and sex strata that all of those sites released.
    """
    is_cell = np.array([stratum.stratum_type == "age_sex" for stratum in counts.strata])
    site_sizes = counts.sizes[:-1, :, 0]
    cell_sizes = np.nan_to_num(site_sizes) * is_cell
    pooled_sizes = cell_sizes.sum(axis=0)
    min_size = MIN_STANDARD_COVERAGE * pooled_sizes.sum()
    is_eligible = cell_sizes.sum(axis=1) >= MIN_SITE_COVERAGE * site_sizes[:, 0]
    is_eligible &= (cell_sizes > 0) @ pooled_sizes >= min_size
    standard = pooled_sizes * (cell_sizes[is_eligible] > 0).all(axis=0)
    has_standard = is_eligible.any() and standard.sum() >= min_size
    return np.append(is_eligible, True) & has_standard, standard * has_standard


def _standardize_rates(
    strata: Sequence[Stratum], standard: Float64Array, rates: Float64Array, variances: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return directly standardized rates and their SEs, for everyone and within each sex and age group."""
    means, standard_errors = np.full((2, *rates.shape), np.nan)
    for index, margin in enumerate(strata):
        is_used = (standard > 0) & [margin == EVERYONE or is_subdivision(stratum, margin) for stratum in strata]
        if is_used.any():
            weights = standard[is_used] / standard[is_used].sum()
            means[:, index] = weights @ rates[:, is_used]
            standard_errors[:, index] = np.sqrt(weights**2 @ variances[:, is_used])
    return means, standard_errors


def _compute_homogeneity_p_value(rates: Float64Array, standard_errors: Float64Array) -> float:
    """Return the p-value of Cochran's Q, for the hypothesis that all sites have the same rate."""
    weights = standard_errors**-2.0
    return float(chdtrc(len(rates) - 1, weights @ (rates - np.average(rates, weights=weights)) ** 2))


def compare_sites(
    crude: Float64Array,
    crude_errors: Float64Array,
    standardized: Float64Array,
    standardized_errors: Float64Array,
    topic_count: int,
) -> Record:
    """Return whether age and sex explain one topic's difference between sites. Arrays have one element per site."""
    crude_p_value = _compute_homogeneity_p_value(crude, crude_errors)
    p_value = _compute_homogeneity_p_value(standardized, standardized_errors)
    crude_range, standardized_range = float(np.ptp(crude)), float(np.ptp(standardized))
    corrected_level = SIGNIFICANCE_LEVEL / topic_count
    if crude_p_value > corrected_level:
        explanation = "masked" if p_value <= corrected_level else "no_clear_difference"
    elif p_value <= SIGNIFICANCE_LEVEL:
        explanation = "partly_explained" if standardized_range <= 0.75 * crude_range else "not_explained"
    else:
        # Standardized rates are noisier, so a difference can lose its significance without having shrunk.
        is_detectable = _compute_homogeneity_p_value(crude, standardized_errors) <= corrected_level
        explanation = "explained" if is_detectable and standardized_range <= 0.5 * crude_range else "inconclusive"
    return {
        "sites": len(crude),
        "crude_range": crude_range,
        "standardized_range": standardized_range,
        "crude_p_value": crude_p_value,
        "standardized_p_value": p_value,
        "explanation": explanation,
    }


def _compute_differences(counts: PrevalenceCounts, rates: Float64Array) -> tuple[list[str], Float64Array]:
    """Return each stratum's reference, and the standardized difference of `rates` from that reference's."""
    subcohorts = [stratum for stratum in counts.strata if stratum.stratum_type == "subcohort"]
    references = {"sex": Stratum("sex", "male")}
    if len(subcohorts) > 1:
        references["subcohort"] = next((item for item in subcohorts if item.stratum == "comparator"), subcohorts[0])
    strata = [references.get(stratum.stratum_type, EVERYONE) for stratum in counts.strata]
    reference_rates = rates[:, [counts.strata.index(stratum) for stratum in strata]]
    reference_rates[:, 0] = rates[-1, 0]
    pooled_sds = np.sqrt((rates * (1 - rates) + reference_rates * (1 - reference_rates)) / 2)
    differences = (rates - reference_rates) / np.where(pooled_sds > 0, pooled_sds, np.nan)
    return [NETWORK, *(stratum.stratum for stratum in strata[1:])], differences


def _build_interval_columns(name: str, rates: Float64Array, standard_errors: Float64Array) -> dict[str, Float64Array]:
    offsets = {name: 0, f"{name}_ci_low": -Z_95, f"{name}_ci_high": Z_95}
    return {column: np.clip(rates + offset * standard_errors, 0, 1) for column, offset in offsets.items()}


def _build_rate_records(
    counts: PrevalenceCounts, references: Sequence[str], columns: dict[str, Float64Array], statuses: NDArray[np.str_]
) -> list[Record]:
    """Return a record for each site, topic and stratum, except the years that no site released."""
    is_listed = np.isfinite(counts.sizes).any(axis=(0, 2)) | [item.stratum_type != "year" for item in counts.strata]
    sites, topics, strata = np.nonzero(np.tile(is_listed, (len(counts.sites), len(counts.topics), 1)))
    return build_records(
        {
            "site": np.take(counts.sites, sites),
            "model_site": NETWORK,
            "topic": np.take(counts.topics, topics) + 1,
            **dict(zip(Stratum._fields, np.array(counts.strata)[strata].T, strict=True)),
            **{name: values[sites, strata, topics] for name, values in columns.items()},
            "reference": np.take(references, strata),
            "status": statuses[sites, strata, topics],
        }
    )


def estimate_prevalence(counts: PrevalenceCounts) -> Prevalence:
    unclipped_rates = counts.members / counts.sizes
    rates = np.clip(unclipped_rates, 0, 1)
    noise_sds = np.hypot(counts.member_sds, rates * counts.size_sds) / counts.sizes
    variances = noise_sds**2 + rates * (1 - rates) / counts.sizes
    errors = np.sqrt(variances)
    is_clear = counts.is_released & (counts.members >= MIN_SIGNAL_TO_NOISE * counts.member_sds)
    is_eligible, standard = select_standard(counts)
    standardized, standardized_errors = _standardize_rates(counts.strata, standard, unclipped_rates, variances)
    standardized[~is_eligible] = np.nan
    references, differences = _compute_differences(counts, np.where(is_clear, rates, np.nan))
    # A standardized rate has the noise of several strata, so it can be mostly noise where the crude rate is not.
    shown_standardized = np.where(is_clear & (standardized >= Z_95 * standardized_errors), standardized, np.nan)
    columns = {
        "people": np.where(counts.is_released, np.maximum(counts.members, 0), np.nan),
        **_build_interval_columns("rate", np.where(counts.is_released, rates, np.nan), errors),
        "stratum_people": counts.sizes,
        "rate_noise_sd": np.where(counts.is_released, noise_sds, np.nan),
        **_build_interval_columns("standardized_rate", shown_standardized, standardized_errors),
        "standardized_difference": differences,
    }
    statuses = np.select([is_clear, counts.is_released], [RELEASED, MOSTLY_NOISE], SUPPRESSED)
    comparisons = []
    for index, topic in enumerate(counts.topics):
        sites = np.flatnonzero(np.isfinite(standardized[:-1, 0, index] + rates[:-1, 0, index]))
        if len(sites) > 1 and is_clear[sites, 0, index].any():
            site_rates, site_errors, site_standardized, site_standardized_errors = (
                values[sites, 0, index] for values in (rates, errors, standardized.clip(0, 1), standardized_errors)
            )
            comparison = compare_sites(
                site_rates, site_errors, site_standardized, site_standardized_errors, len(counts.topics)
            )
            comparisons.append({"topic": topic + 1, **comparison})
    standard_strata = [counts.strata[index].stratum for index in np.flatnonzero(standard)]
    return Prevalence(_build_rate_records(counts, references, columns, statuses), comparisons, standard_strata)


def compute_prevalence(aggregates: GroupAggregates) -> Prevalence:
    counts = read_prevalence_counts(aggregates)
    return Prevalence([], [], []) if counts is None else estimate_prevalence(counts)


def build_prevalence_tables(groups: Iterable[tuple[str, Prevalence]]) -> dict[str, pa.Table]:
    """Return the tables in COLUMNS, from pairs of a group's name and its results."""
    records: dict[str, list[Record]] = {name: [] for name in COLUMNS}
    for group, prevalence in groups:
        records["topic_prevalence"] += ({"group": group, **row} for row in prevalence.rates)
        records["topic_standardization"] += ({"group": group, **row} for row in prevalence.comparisons)
    return {name: build_table_from_records(rows, *COLUMNS[name].split()) for name, rows in records.items()}
