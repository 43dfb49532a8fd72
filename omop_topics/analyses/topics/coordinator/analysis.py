"""The topics analysis at the coordinator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from omop_topics.analyses.topics.coordinator.consistency import Consistency
from omop_topics.analyses.topics.coordinator.group_aggregates import GroupAggregates, has_format_1_result
from omop_topics.analyses.topics.coordinator.network_model import (
    build_final_models,
    build_merged_models,
    build_refined_models,
    read_site_models,
)
from omop_topics.analyses.topics.coordinator.output_tables import GroupResults, build_output_tables
from omop_topics.analyses.topics.coordinator.pooling import build_topic_families, pool_perplexities
from omop_topics.analyses.topics.coordinator.prevalence import build_prevalence_tables
from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.models import align_models
from omop_topics.analyses.topics.shared.names import (
    NAMES_FILE,
    build_default_names,
    build_format_1_names,
    find_top_terms,
    read_custom_names,
)
from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.common.settings_types import NETWORK
from omop_topics.coordinator.analysis import CoordinatorContext
from omop_topics.exchange.bins import compute_midpoints
from omop_topics.exchange.request_tables import RequestTable


@dataclass(frozen=True, eq=False)
class TopicsResults:
    groups: Sequence[GroupResults]
    excluded_records: pa.Table
    """The sites' LEFT_OUT tables, with a first column `site`."""
    unused_name_lines: Sequence[int]
    """The line numbers in topic_names.csv that match no topic."""
    tables: Mapping[str, pa.Table]
    """By CSV name."""


def _get_term_names(context: CoordinatorContext[Settings]) -> dict[str, str]:
    return context.get_term_names(tables.NOISY_TERM_PEOPLE if context.study.is_private else tables.TERM_PEOPLE)


def build_request(context: CoordinatorContext[Settings]) -> Mapping[RequestTable, pa.Table]:
    """Return the request's tables. They contain all models, so that the last request suffices for covariates."""
    build_models = build_merged_models if context.next_round == 2 else build_refined_models
    groups = {group.name: build_models(context, group.name) for group in context.settings.groups}
    aligned = {group: align_models(entry.models) for group, entry in groups.items()}
    # Custom names are omitted: the study lead may edit them at any time, and a request is immutable.
    build_names = build_format_1_names if has_format_1_result(context) else build_default_names
    names = build_names(find_top_terms(aligned), _get_term_names(context))
    topic_records = [
        {"group": group, "model": name, "topic": topic, "name": names[group, name, topic], "network_topic": target}
        for group, models in aligned.items()
        for name, model in models.items()
        for topic, target in zip(
            model.topics.tolist(), groups[group].topic_assignments.get(name, model.topics).tolist(), strict=True
        )
    ]
    matrices = {(group, name): model for group, entry in groups.items() for name, model in entry.models.items()}
    return {
        tables.MODELS: tables.MODELS.create_rows(matrices),
        tables.TOPIC_LIST: tables.TOPIC_LIST.create_rows(topic_records),
    }


def compute_results(context: CoordinatorContext[Settings]) -> TopicsResults:
    """Return each group's statistics and the output tables, after the last round."""
    request_models = {group.name: build_final_models(context, group.name) for group in context.settings.groups}
    models = {
        group: align_models({**request_models[group].models, **read_site_models(context, group, 1)})
        for group in request_models
    }
    top_terms, term_names = find_top_terms(models), _get_term_names(context)
    custom_names, unused_lines = read_custom_names(context.study_directory / NAMES_FILE, top_terms)
    default_names = build_default_names(top_terms, term_names)
    groups = []
    for group in request_models:
        aggregates = GroupAggregates(context, group, models[group], default_names, custom_names, term_names)
        groups.append(
            GroupResults(
                aggregates, Consistency(aggregates), build_topic_families(aggregates), pool_perplexities(aggregates)
            )
        )

    keys = sorted(top_terms, key=lambda key: key[1] != NETWORK)
    name_columns = {
        "group": [group for group, _, _ in keys],
        "site": [model for _, model, _ in keys],
        "topic": [topic + 1 for _, _, topic in keys],
        "name": [custom_names.get(key, default_names[key]) for key in keys],
        "leading_term": [top_terms[key][0] for key in keys],
    }
    excluded_records = context.concat_site_tables(tables.LEFT_OUT)
    excluded_table = excluded_records.select(["site", "domain", "reason", "status"]).add_column(
        3, "people", [compute_midpoints(excluded_records)]
    )
    output_tables = {
        **build_output_tables(groups),
        **build_prevalence_tables((group.aggregates.group, group.prevalence) for group in groups),
        "topic_names": pa.table(name_columns),
        "topic_left_out": excluded_table,
    }
    return TopicsResults(groups, excluded_records, unused_lines, output_tables)
