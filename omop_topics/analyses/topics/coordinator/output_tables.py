"""The output CSV tables. Topics are numbered from 1, and the first column of every table is `group`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa

from omop_topics.analyses.topics.coordinator import noisy_rates
from omop_topics.analyses.topics.coordinator.consistency import Consistency
from omop_topics.analyses.topics.coordinator.group_aggregates import MOSTLY_NOISE, GroupAggregates, Record
from omop_topics.analyses.topics.coordinator.pooling import Family
from omop_topics.analyses.topics.coordinator.prevalence import Prevalence, compute_prevalence
from omop_topics.analyses.topics.coordinator.record_values import get_status
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.privacy_budget import MIN_SIGNAL_TO_NOISE
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.tables import RELEASED, SUPPRESSED
from omop_topics.tabular.records_table import build_table_from_records

COLUMNS = frozendict(
    {
        "term_rates": "site level term name people rate status",
        "topic_terms": "site topic term name weight status",
        "topic_rates": "site model_site topic people rate status",
        "topic_choice_of_k": "site k chosen perplexity perplexity_se mean_cosine status",
        "topic_fit": "site k halves_cosine seeds_cosine perplexity_sd status",
        "topic_similarity": (
            "site_a site_b mean_cosine p_value total_cost matched_topics ceiling seed_sd status "
            "null_cosine adjusted_cosine"
        ),
        "topic_matches": "site_a site_b topic_a topic_b cosine jaccard_at_a jaccard_at_b status null_cosine",
        "topic_stability": (
            "population other_site pearson pearson_without_outliers outliers points left_out seed_sd status"
        ),
        "topic_multiple_stability": "population r adjusted_r predictors status",
        "topic_transferability": (
            "site_a site_b level slope intercept mean_distance sd_distance points left_out status "
            "null_distance p_value rate_ratio rate_ratio_ci_low rate_ratio_ci_high tested_points"
        ),
        "topic_ranking": "site topic name rank mean_distance lowest_rate highest_rate sites status rate_ratio_bound",
        "topic_families": "family family_name kind site topic name",
        "topic_perplexity": "site model_site refinements perplexity perplexity_se sites status",
        "topic_sizes": "site level people terms assignments",
    }
)
NOISE_COLUMNS = frozendict(
    {
        "topic_terms": "weight_noise_sd",
        "topic_fit": "resolved_topics",
        "topic_matches": "jaccard_at_a_noise_sd jaccard_at_b_noise_sd",
        "topic_stability": "pearson_noise_sd",
        "topic_transferability": "noise_distance",
        "topic_ranking": "noise_distance",
        "topic_perplexity": "perplexity_noise_sd perplexity_ci_low perplexity_ci_high",
        "topic_sizes": "people_noise_sd",
    }
)
"""The columns that are appended under differential privacy. `noisy_rates` gives those of the rates."""


@dataclass(frozen=True, eq=False)
class GroupResults:
    aggregates: GroupAggregates
    consistency: Consistency
    families: list[Family]
    perplexities: list[Record]

    @cached_property
    def prevalence(self) -> Prevalence:
        return compute_prevalence(self.aggregates)


def build_size_records(aggregates: GroupAggregates) -> list[Record]:
    """Return the rows of the paper's Table 2, computed from bin midpoints or noisy counts."""
    size_records = aggregates.get_records_by_site(tables.GROUP_SIZE)
    return [
        {
            "site": site,
            "level": level,
            "people": size,
            "people_noise_sd": size_records[site].get("people_noise_sd"),
            "terms": int(np.isfinite(person_counts[row]).sum()),
            "assignments": float(np.nansum(person_counts[row])),
        }
        for row, (site, size) in enumerate(aggregates.group_sizes.items())
        for level, (_, person_counts) in aggregates.term_person_counts.items()
    ]


def build_candidate_records(aggregates: GroupAggregates) -> list[Record]:
    chosen = {(site, row["k"]) for site, row in aggregates.get_records_by_site(tables.FIT).items()}
    return [{**row, "chosen": (row["site"], row["k"]) in chosen} for row in aggregates.get_records(tables.CANDIDATES)]


def _create_table(row_count: int, **columns: object) -> pa.Table:
    """Return a table of `columns`, in which a string is repeated `row_count` times."""
    return pa.table(
        {name: pa.repeat(values, row_count) if isinstance(values, str) else values for name, values in columns.items()}
    )


def _build_term_rate_tables(aggregates: GroupAggregates) -> Iterator[pa.Table]:
    """Yield a table for each site and level, with a row for each term that any site released.

    The network's rate is computed over the sites that released the term.
    """
    group_sizes = np.array(list(aggregates.group_sizes.values()))[:, None]
    for level, (terms, person_counts) in aggregates.term_person_counts.items():
        is_released = np.isfinite(person_counts)
        pooled = (
            np.where(is_released.any(axis=0), np.nansum(person_counts, axis=0), np.nan),
            (is_released * group_sizes).sum(axis=0),
        )
        term_columns = {
            "term": pa.array(terms, pa.string()),
            "name": pa.array(map(aggregates.get_term_name, terms), pa.string()),
        }
        for site, (count, denominator) in {
            **dict(zip(aggregates.group_sizes, zip(person_counts, group_sizes, strict=True), strict=True)),
            NETWORK: pooled,
        }.items():
            value_columns = {"people": count, "rate": np.minimum(count / denominator, 1)}
            statuses = pa.array([SUPPRESSED, RELEASED]).take(np.isfinite(count).astype(np.int8))
            yield _create_table(len(terms), site=site, level=level, **term_columns, **value_columns, status=statuses)


def _build_topic_term_tables(aggregates: GroupAggregates) -> Iterator[pa.Table]:
    terms = pa.array(aggregates.models.terms, pa.string())
    names = pa.array(map(aggregates.get_term_name, aggregates.models.terms), pa.string())
    for site, model in aggregates.models.items():
        cells = model.counts.tocoo()
        order = np.lexsort((cells.col, -cells.data, cells.row))
        row, column = cells.row[order], cells.col[order]
        weight = cells.data[order] / model.counts.sum(axis=1)[row]
        term_columns = {"term": terms.take(column), "name": names.take(column)}
        table = _create_table(
            len(row), site=site, topic=model.topics[row] + 1, **term_columns, weight=weight, status=RELEASED
        )
        if aggregates.is_private:
            noise_sds = aggregates.cell_noise_sds[site][column] / model.counts.sum(axis=1)[row]
            statuses = np.where(weight >= MIN_SIGNAL_TO_NOISE * noise_sds, RELEASED, MOSTLY_NOISE)
            table = table.drop_columns("status").append_column("status", [statuses])
            table = table.append_column("weight_noise_sd", [noise_sds])
        yield table


def _build_topic_rate_records(aggregates: GroupAggregates) -> Iterator[Record]:
    for site in aggregates.sample_sizes:
        for name, model in aggregates.models.items():
            columns = (
                model.topics.tolist(),
                aggregates.get_person_counts(site, name).tolist(),
                aggregates.get_rates(site, name).tolist(),
            )
            for topic, person_count, rate in zip(*columns, strict=True):
                status = get_status(person_count, aggregates.was_applied(site, name))
                yield {
                    "site": site,
                    "model_site": name,
                    "topic": topic + 1,
                    "people": person_count,
                    "rate": rate,
                    "status": status,
                }


def _build_similarity_records(results: GroupResults) -> list[Record]:
    """Return a record for each pair of sites. It has no values if either site has no model."""
    status = MOSTLY_NOISE if results.aggregates.is_private else SUPPRESSED
    records_by_pair = {(row["site_a"], row["site_b"]): row for row in results.consistency.similarity}
    return [
        records_by_pair.get((a, b), {"site_a": a, "site_b": b, "status": status})
        for a, b in combinations(results.aggregates.group_sizes, 2)
    ]


def _build_family_records(results: GroupResults) -> Iterator[Record]:
    aggregates = results.aggregates
    for number, family in enumerate(results.families, 1):
        for site, row in family.members:
            topic = int(aggregates.models[site].topics[row])
            name = aggregates.names[aggregates.group, site, topic]
            yield {
                "family": number,
                "family_name": family.name,
                "kind": family.kind,
                "site": site,
                "topic": topic + 1,
                "name": name,
            }


def _build_fit_records(aggregates: GroupAggregates) -> list[Record]:
    return [
        {"status": MOSTLY_NOISE if row["site"] in aggregates.unresolved_fits else RELEASED, **row}
        for row in aggregates.get_records(tables.FIT)
    ]


def _build_group_tables(results: GroupResults) -> dict[str, list[pa.Table]]:
    aggregates, consistency = results.aggregates, results.consistency

    def convert_records(name: str, records: Iterable[Record]) -> pa.Table:
        noise_columns = NOISE_COLUMNS.get(name, "") if aggregates.is_private else ""
        return build_table_from_records(records, *COLUMNS[name].split(), *noise_columns.split())

    if aggregates.is_private:
        term_rates = noisy_rates.build_term_rate_tables(aggregates)
        topic_rates = [convert_records("topic_rates", []), noisy_rates.build_topic_rate_table(aggregates)]
    else:
        term_rates = _build_term_rate_tables(aggregates)
        topic_rates = [convert_records("topic_rates", _build_topic_rate_records(aggregates))]
    records: dict[str, Iterable[Record]] = {
        "topic_choice_of_k": build_candidate_records(aggregates),
        "topic_fit": _build_fit_records(aggregates),
        "topic_similarity": _build_similarity_records(results),
        "topic_matches": (row for rows in consistency.matches.values() for row in rows),
        "topic_stability": consistency.stability,
        "topic_multiple_stability": consistency.multiple_stability,
        "topic_transferability": consistency.transferability,
        "topic_ranking": consistency.ranking,
        "topic_families": _build_family_records(results),
        "topic_perplexity": results.perplexities,
        "topic_sizes": build_size_records(aggregates),
    }
    return {
        "term_rates": [convert_records("term_rates", []), *term_rates],
        "topic_terms": [convert_records("topic_terms", []), *_build_topic_term_tables(aggregates)],
        "topic_rates": topic_rates,
        **{name: [convert_records(name, rows)] for name, rows in records.items()},
    }


def build_output_tables(groups: Iterable[GroupResults]) -> dict[str, pa.Table]:
    """Return the tables of all `groups`, concatenated by CSV name."""
    tables_by_name: dict[str, list[pa.Table]] = {}
    for results in groups:
        for name, group_tables in _build_group_tables(results).items():
            group = results.aggregates.group
            tables_by_name.setdefault(name, []).extend(
                rows.add_column(0, "group", pa.repeat(group, len(rows))) for rows in group_tables
            )
    return {
        name: pa.concat_tables(group_tables, promote_options="permissive")
        for name, group_tables in tables_by_name.items()
    }
