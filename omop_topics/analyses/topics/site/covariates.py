"""Each cohort entry's topic weights and term count as covariates, in files that stay at the site."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv, parquet

from omop_topics.analyses.topics.shared import tables
from omop_topics.analyses.topics.shared.models import read_group_models
from omop_topics.analyses.topics.shared.names import NAMES_FILE, find_top_terms, read_custom_names, read_request_names
from omop_topics.analyses.topics.shared.saved_models import create_saved_model
from omop_topics.analyses.topics.shared.settings import DEFAULT_GROUP, Group, Settings
from omop_topics.analyses.topics.site.corpus import (
    Corpus,
    assign_groups,
    build_requirements,
    find_model_events,
    read_phecodes,
)
from omop_topics.analyses.topics.site.entries import RowNumbering, Window, build_entry_batches
from omop_topics.analyses.topics.site.site_counts import explain_empty_corpus
from omop_topics.common.errors import UserError, format_valid_choices
from omop_topics.common.files import create_private_directory, stage_file, write_file
from omop_topics.common.progress import log_message
from omop_topics.exchange.saved_model import ModelMetadata, SavedModel
from omop_topics.site.analysis import SiteContext
from omop_topics.site.cdm.checks.fractions import format_approximate_fraction
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.study.cohort_settings import MAX_OFFSET_DAYS
from omop_topics.tabular.spreadsheet import encode_csv
from omop_topics.vocabulary.phecodes import PhecodeMap

MAX_ANALYSIS_ID = 999
"""FeatureExtraction's covariate ids end in the three-digit analysis ID."""
IDS_PER_GROUP = 10_000
TERM_COUNT_NUMBER = IDS_PER_GROUP - 1
"""Replaces the topic number in the covariate id of term_count."""
MAX_VALUES_PER_TASK = 20_000_000
MIN_WEIGHT = 0.01
"""The long format is sparse: FeatureExtraction reads a missing row as zero."""
LONG_FORMAT_SCHEMA = pa.schema(
    {
        "rowId": pa.int64(),
        "covariateId": pa.int64(),
        "covariateValue": pa.float64(),
        "subjectId": pa.int64(),
        "cohortStartDate": pa.date32(),
    }
)


@dataclass(frozen=True)
class _Covariate:
    column: str
    covariate_id: int
    name: str


def read_request_models(context: SiteContext[Settings, None], name: str, study_directory: Path) -> list[SavedModel]:
    """Return the request's model of the site `name`, or of the network, for each group that has one."""
    if context.round_number > (last_round := context.settings.round_count):
        raise UserError(
            f"The topics analysis ends in round {last_round}, so pass request.round{last_round}.zip for its models."
        )
    groups = {
        group.name: read_group_models(context.get_request_table(tables.MODELS), group.name)
        for group in context.settings.groups
    }
    sites = {site.casefold(): site for models in groups.values() for site in models}
    if not sites:
        raise UserError("This request contains no topic model, because no site could release one.")
    if (site := sites.get(name.casefold())) is None:
        raise UserError(f"This request has no model named {name!r}. {format_valid_choices(name, sites.values())}")
    topic_names = (
        read_request_names(context.get_request_table(tables.TOPIC_LIST))
        | read_custom_names(study_directory / NAMES_FILE, find_top_terms(groups))[0]
    )
    return [
        create_saved_model(ModelMetadata(analysis="topics", site=site, group=group), models, topic_names, {})
        for group, models in groups.items()
        if site in models
    ]


def _list_covariates(models: Sequence[SavedModel], groups: Sequence[Group], analysis_id: int) -> list[_Covariate]:
    """Return each model's topics in order, and then term_count."""
    covariates = []
    for model in models:
        group, site = model.metadata.group, model.metadata.site
        first_number = [candidate.name for candidate in groups].index(group) * IDS_PER_GROUP
        prefix = "" if group == DEFAULT_GROUP else group.replace("+", " up").replace("-", " ") + " "
        for number, name in zip(model.topic_numbers.tolist(), model.topic_names, strict=True):
            column = f"{prefix}topic {number}".replace(" ", "_")
            covariate_id = (first_number + number) * 1000 + analysis_id
            covariates.append(_Covariate(column, covariate_id, f"{site} {column}: {name}"))
    name = f"{models[0].metadata.site} term_count: distinct terms of the model"
    return [*covariates, _Covariate("term_count", TERM_COUNT_NUMBER * 1000 + analysis_id, name)]


def _infer_values(
    models: Sequence[SavedModel], groups: Sequence[Group], entries: pa.Table, corpus: Corpus
) -> list[NDArray[np.float32]]:
    """Return one array per covariate of `_list_covariates`, with NaN for an entry that has no value."""
    group_indices, group_names = assign_groups(entries, groups), [group.name for group in groups]
    columns: list[NDArray[np.float32]] = []
    term_counts = np.full(len(entries), np.nan, np.float32)
    for model in models:
        rows = np.flatnonzero(group_indices == group_names.index(model.metadata.group))
        weights = np.full((len(entries), len(model.topic_numbers)), np.nan, np.float32, order="F")
        if len(rows):
            weights[rows], term_counts[rows] = model.infer_weights(corpus.counts[rows], corpus.terms)
        columns.extend(weights.T)
    return [*columns, term_counts]


def _infer_partition(
    settings: Settings,
    phecodes: PhecodeMap | None,
    models: Sequence[SavedModel],
    window: Window | None,
    snapshot: Snapshot,
) -> tuple[list[tuple[pa.Table, list[NDArray[np.float32]]]], bool]:
    """Return batches of entries with their values, and whether the partition has any term."""
    # With index dates, the window selects the events, whichever visit they belong to.
    domains = find_model_events(snapshot, settings, phecodes, "record")
    batches = [
        (entries, _infer_values(models, settings.groups, entries, corpus))
        for entries, corpus in build_entry_batches(snapshot, domains, window)
    ]
    return batches, any(events.terms for events in domains)


def _build_long_rows(entries: pa.Table, covariate_id: int, values: NDArray[np.float32]) -> pa.Table:
    rows = np.flatnonzero(values >= MIN_WEIGHT)
    row_ids, person_ids, index_days = entries.select(["row_id", "person_id", "index_day"]).take(rows).columns
    columns = [row_ids, np.full(len(rows), covariate_id), values[rows].astype(float).round(6), person_ids, index_days]
    return pa.table(columns, schema=LONG_FORMAT_SCHEMA)


def _write_references(
    directory: Path, covariates: Sequence[_Covariate], window: Window | None, analysis_id: int
) -> None:
    references = [
        {"covariateId": item.covariate_id, "covariateName": item.name, "analysisId": analysis_id, "conceptId": 0}
        for item in covariates
    ]
    analysis = {
        "analysisId": analysis_id,
        "analysisName": "TopicWeights",
        "domainId": "Topic",
        "startDay": window[0] if window and window[0] > -MAX_OFFSET_DAYS else None,
        "endDay": window[1] if window else None,
        "isBinary": "N",
        "missingMeansZero": "Y",
    }
    write_file(directory / "covariateRef.csv", encode_csv(pa.Table.from_pylist(references)))
    write_file(directory / "analysisRef.csv", encode_csv(pa.Table.from_pylist([analysis])))


def _describe_window(window: Window | None) -> str:
    if window is None:
        return "on any day (the cohort has no index dates)"
    start = f"from day {window[0]} " if window[0] > -MAX_OFFSET_DAYS else "up "
    return f"{start}to day {window[1]} from the index date"


def write_covariates(
    snapshot: Snapshot,
    settings: Settings,
    models: Sequence[SavedModel],
    window: Window | None,
    analysis_id: int,
    directory: Path,
) -> None:
    """Write the covariate files to `directory`. `models` are of distinct groups of `settings`."""
    covariates = _list_covariates(models, settings.groups, analysis_id)
    weight_types = {covariate.column: pa.float32() for covariate in covariates[:-1]}
    schema = pa.schema({"person_id": pa.int64(), **weight_types, "index_date": pa.date32(), "term_count": pa.int64()})
    numbering, weighted_count, has_terms = RowNumbering(snapshot), 0, False
    partitions = snapshot.partition(requirements := build_requirements(settings, includes_codes=False))
    size_factor = MAX_VALUES_PER_TASK * len(partitions) / max(numbering.entry_count * len(covariates), 1)
    if size_factor < 1:
        partitions = snapshot.partition(requirements, size_factor)
    task = partial(_infer_partition, settings, read_phecodes(settings), models, window)
    if not directory.exists():
        create_private_directory(directory)
    with (
        stage_file(directory / "weights.parquet") as wide_file,
        stage_file(directory / "covariates.csv") as long_file,
        parquet.ParquetWriter(wide_file, schema, use_dictionary=False) as wide_writer,
        csv.CSVWriter(long_file, LONG_FORMAT_SCHEMA, write_options=csv.WriteOptions(batch_size=2**14)) as long_writer,
    ):
        for batches, partition_has_terms in partitions.map(task, "Writing each entry's weights"):
            has_terms |= partition_has_terms
            for entries, columns in batches:
                *weights, term_counts = (pa.array(values, from_pandas=True) for values in columns)
                wide_columns = [entries["person_id"], *weights, entries["index_day"], term_counts.cast(pa.int64())]
                wide_writer.write_table(pa.table(wide_columns, schema=schema))
                entries = entries.append_column("row_id", [numbering.compute_row_ids(entries)])
                for covariate, values in zip(covariates, columns, strict=True):
                    long_writer.write_table(_build_long_rows(entries, covariate.covariate_id, values))
                weighted_count += int(np.sum(columns[-1] > 0))
        if not has_terms:
            raise UserError(explain_empty_corpus(snapshot, settings, "record"))
        if not weighted_count:
            raise UserError(
                f"No person in the model's group has a term of the model {_describe_window(window)}. Check [cohort] "
                "and --window, run `site check`, and compare this site's vocabulary with the terms in the report."
            )
    _write_references(directory, covariates, window, analysis_id)
    fraction = format_approximate_fraction(weighted_count, numbering.entry_count, snapshot.min_cell_count)
    log_message(f"Of the cohort's entries, {fraction} have topic weights, from events {_describe_window(window)}.")
