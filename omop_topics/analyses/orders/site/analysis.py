"""The orders analysis at a site."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from omop_topics.analyses.orders.shared import tables
from omop_topics.analyses.orders.shared.protocol import ORDER_KINDS, list_horizon_minutes
from omop_topics.analyses.orders.shared.settings import Settings, SiteSettings
from omop_topics.analyses.orders.site.admissions import PartitionAdmissions, SiteAdmissions, read_admissions
from omop_topics.analyses.orders.site.checks import check_data as check_data
from omop_topics.analyses.orders.site.conventions import ADMISSION
from omop_topics.analyses.orders.site.evaluation import FOLD_COUNT, MetricsByMethod, TunedModel, concatenate_metrics
from omop_topics.analyses.orders.site.folds import Fold, FoldDefinition, FoldPartition, build_fold, build_released_fold
from omop_topics.analyses.orders.site.items import OrdersContext, get_item_requirements
from omop_topics.analyses.orders.site.order_sets import get_site_tables
from omop_topics.analyses.orders.site.ranking import compute_mean_and_error
from omop_topics.analyses.orders.site.recommender import TopicRanker
from omop_topics.analyses.orders.site.storage import VisitTimelines, store_admissions, store_model
from omop_topics.analyses.orders.site.timelines import FloatArray, IntegerArray, sum_by_person
from omop_topics.analyses.orders.site.transfer import score_released_models
from omop_topics.analyses.orders.site.usage import compute_usage_measures, count_people_per_set
from omop_topics.common.files import write_file
from omop_topics.common.progress import log_warning
from omop_topics.exchange.tables import ExactValues
from omop_topics.site.analysis import SitePlan
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.disclosure.aggregates import Aggregate, Population, create_aggregates
from omop_topics.site.disclosure.cells import PartitionedBags
from omop_topics.site.disclosure.variation import measure_variation
from omop_topics.tabular.spreadsheet import encode_csv


def get_requirements(plan: SitePlan[Settings, SiteSettings]) -> DataRequirements:
    return get_item_requirements(plan.settings) | DataRequirements(site_tables=get_site_tables(plan.local_settings))


def run_round(context: OrdersContext) -> list[Aggregate]:
    admissions = read_admissions(context)
    fold = build_released_fold(admissions)
    populations = [Population("people with an admission", np.sort(admissions.hashes[0].person_ids), admissions.hashes)]
    if admissions.has_uses:
        use_hashes = admissions.use_hashes
        populations.append(Population("people with an order set", np.sort(use_hashes[0].person_ids), use_hashes))
    notices = [tables.NOTICES.create_values(code) for code in _collect_notice_codes(admissions)]
    if context.round_number > 1:
        return create_aggregates(notices + score_released_models(context, fold), *populations)

    horizons = np.array(list_horizon_minutes(context.settings, admissions.conventions.whole_days))
    released = fit_and_store_model(context, fold)
    by_k, by_method = [released.by_k], [fold.score_model(released.model)]
    for fold_index in range(1, FOLD_COUNT if admissions.cross_validates else 1):
        if other_fold := build_fold(admissions, fold_index):
            tuned = other_fold.fit_model(tuple(map(int, released.by_k)))
            by_k.append(tuned.by_k)
            by_method.append(other_fold.score_model(tuned.model))
    values = [
        *notices,
        *_build_model_values(fold, released),
        *_build_k_curve_values(concatenate_metrics(by_k), horizons),
        *build_accuracy_rows(concatenate_metrics(by_method), horizons),
        *_build_order_set_values(admissions, fold),
    ]
    return create_aggregates(values, *populations)


def _read_visit_timelines(definition: FoldDefinition, admissions: PartitionAdmissions) -> VisitTimelines:
    return definition.create_partition(admissions).protocol.timelines, admissions.visit_ids, admissions.visit_admissions


def fit_and_store_model(context: OrdersContext, fold: Fold) -> TunedModel:
    """Return the model of `fold`, and store it with the timelines for `site suggest`."""
    tuned, task = fold.fit_model(), partial(_read_visit_timelines, fold.definition)
    store_admissions(context.directory, fold.admissions.map(task, "Storing admissions"))
    store_model(context.directory, tuned.model)
    return tuned


def _collect_notice_codes(admissions: SiteAdmissions) -> list[str]:
    """Return the notice codes that apply, and log a warning for each fallback."""
    whole_days = admissions.conventions.whole_days
    if whole_days:
        log_warning("Times of day are missing, so [orders] is evaluated by whole days.")
    if admissions.order_sets and not admissions.has_uses:
        log_warning("Too few admitted people have an order set use, so [orders] runs without order sets.")
    # The threshold is 10% of rows, so that no code depends on a few patients.
    untimed_kinds = {kind for kind, (timed, total) in admissions.timed_counts.items() if timed < 0.9 * total}
    conditions = {
        "whole_days": whole_days,
        "order_set_uses": admissions.has_uses,
        "cross_validated": admissions.cross_validates,
        "date_only_rows": not whole_days and not untimed_kinds.isdisjoint(ORDER_KINDS),
        "untimed_admissions": not whole_days and ADMISSION in untimed_kinds,
    }
    return [code for code, applies in conditions.items() if applies]


def _read_person_bags(partition: FoldPartition) -> sparse.csr_array:
    timelines, admissions = partition.protocol.timelines, partition.split.development
    return sum_by_person(timelines.count_first_day_items(admissions), timelines.person[admissions]).sorted_indices()


def _count_topic_people(ranker: TopicRanker, bags: sparse.csr_array) -> IntegerArray:
    return np.asarray((ranker.topics.weights(bags, 1) > tables.MIN_TOPIC_WEIGHT).sum(axis=0))


def _build_model_values(fold: Fold, tuned: TunedModel) -> Iterator[ExactValues]:
    """Yield the model's tables. Other sites receive them, so they must not depend on the test split."""
    model, person_count, terms = tuned.model, fold.person_count, fold.definition.terms
    topic_count, partition_bags = (
        len(model.topics),
        fold.partitions.transform(_read_person_bags, "Counting order items"),
    )
    topic_person_counts = partition_bags.map(partial(_count_topic_people, model.topic_ranker), "Counting order topics")
    bags = PartitionedBags(tuned.person_bags, partition_bags, (person_count, len(terms)))
    yield tables.PEOPLE.create_values(people=person_count, denominator=None)
    yield tables.CHOSEN_K.create_values(people=person_count, k=topic_count)
    yield tables.MODEL.create_values(bags=bags, topics=model.topics, terms=terms)
    yield tables.ITEMS.create_values(
        role=np.where(np.arange(len(terms)) < model.n_orders, "order", "context"),
        term=model.terms,
        name=model.names,
        people=np.array([fold.item_counts.person_counts[term] for term in terms]),
        denominator=person_count,
    )
    yield tables.TOPIC_PEOPLE.create_values(
        topic=np.arange(topic_count), people=sum(topic_person_counts), denominator=person_count
    )


def _build_k_curve_values(by_k: MetricsByMethod, horizons: IntegerArray) -> Iterator[ExactValues]:
    for k, values in by_k.items():
        mean, _, person_counts = compute_mean_and_error(values[..., 0])
        rows = tables.K_CURVE.create_values(k=int(k), horizon_minutes=horizons, people=person_counts, auc=mean)
        yield rows.add_evidence(measure_variation(values[..., :1]))


def _compute_summary_columns(values: FloatArray) -> dict[str, Any]:
    """Return the `people`, mean and standard error columns of `values`, with shape (people, horizons, measures)."""
    mean, error, person_counts = compute_mean_and_error(values)
    means = {measure: mean[:, index] for index, measure in enumerate(tables.MEASURES)}
    return {
        "people": person_counts[:, 0],
        **means,
        **{f"{name}_se": error[:, index] for index, name in enumerate(means)},
    }


def build_accuracy_rows(by_method: MetricsByMethod, horizons: IntegerArray) -> Iterator[ExactValues]:
    """Yield the scored person counts, each method's means, and the paired differences between methods."""
    by_method = by_method or {"topics": np.empty((0, len(horizons), len(tables.MEASURES)))}
    yield tables.SCORED.create_values(
        horizon_minutes=horizons, people=_compute_summary_columns(by_method["topics"])["people"], denominator=None
    )
    variations = {method: measure_variation(values) for method, values in by_method.items()}
    for method, values in by_method.items():
        # The methods that every site has are released together or not at all, so that pooled means are comparable.
        evidence = [variation for name, variation in variations.items() if name != "order_sets" or name == method]
        yield tables.METRICS.create_values(
            method=method, horizon_minutes=horizons, **_compute_summary_columns(values)
        ).add_evidence(*evidence)
        for primary_method in ("blend", "topics"):
            if method not in (primary_method, "blend"):
                differences = by_method[primary_method] - values
                rows = tables.DIFFERENCES.create_values(
                    method=primary_method,
                    versus=method,
                    horizon_minutes=horizons,
                    **_compute_summary_columns(differences),
                )
                yield rows.add_evidence(*evidence, measure_variation(differences))


def _build_usage_values(measure: str, values: FloatArray) -> ExactValues:
    statistics: list[Any] = [np.nan] * len(tables.SET_USAGE.decimals)
    if len(values) > 1:
        statistics = [values.mean(), values.std(ddof=1), *np.quantile(values, [0.25, 0.5, 0.75])]
    rounded = np.round(statistics, 2 if measure in tables.MEASURES else 1)
    columns = dict(zip(tables.SET_USAGE.decimals, rounded, strict=True))
    row = tables.SET_USAGE.create_values(measure=measure, people=len(values), **columns)
    return row.add_evidence(measure_variation(values[:, None]))


def _measure_usage(partition: FoldPartition) -> tuple[dict[str, FloatArray], IntegerArray]:
    """Return the usage measures of each person with a use, and the number of people for each order set."""
    timelines, uses, contents = partition.protocol.timelines, partition.protocol.uses, partition.protocol.contents
    assert uses is not None and contents is not None
    measures = compute_usage_measures(timelines, uses, contents) if len(uses.time) else {}
    return measures, count_people_per_set(timelines, uses, contents.shape[0])


def _build_order_set_values(admissions: SiteAdmissions, fold: Fold) -> Iterator[ExactValues]:
    """Yield the order set usage tables, and write the site's order_set_ranks.csv."""
    context, contents = admissions.context, fold.definition.contents
    if admissions.order_sets is None or contents is None:
        return
    measures, set_person_counts = zip(*fold.partitions.map(_measure_usage, "Measuring order set use"), strict=True)
    for measure, values in concatenate_metrics(measures).items():
        yield _build_usage_values(measure, values[~np.isnan(values)])
    person_counts = np.sum(set_person_counts, axis=0)
    ranked_sets, sizes = np.argsort(-person_counts, kind="stable"), np.diff(contents.indptr)
    # An order set's name is free text, so only its rank is released. This local file maps ranks to names.
    names = np.array(admissions.order_sets.contents.names)[ranked_sets]
    columns = {"rank": np.arange(1, len(ranked_sets) + 1), "order_set": names, "people": person_counts[ranked_sets]}
    write_file(context.directory / "order_set_ranks.csv", encode_csv(pa.table({**columns, "size": sizes[ranked_sets]})))
    top_sets = ranked_sets[: tables.MAX_RELEASED_SETS]
    ranks = np.arange(1, len(top_sets) + 1)
    yield tables.SET_PEOPLE.create_values(
        rank=ranks, people=person_counts[top_sets], denominator=admissions.person_count
    ).mark_ranked()
    yield tables.SET_SIZES.create_values(rank=ranks, people=person_counts[top_sets], size=sizes[top_sets]).mark_ranked()
    yield tables.ADMITTED.create_values(people=admissions.person_count, denominator=None)
