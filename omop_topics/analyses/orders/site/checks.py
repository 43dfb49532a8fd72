"""The `site check` findings of the orders analysis."""

from collections.abc import Iterator

import numpy as np

from omop_topics.analyses.orders.site.admissions import SiteAdmissions, create_reader, read_partition
from omop_topics.analyses.orders.site.conventions import ADMISSION
from omop_topics.analyses.orders.site.declarations import check_declarations
from omop_topics.analyses.orders.site.folds import build_released_fold
from omop_topics.analyses.orders.site.items import OrdersContext, TimelineReader
from omop_topics.analyses.orders.site.order_sets import read_order_sets
from omop_topics.analyses.orders.site.timelines import Timelines
from omop_topics.common.errors import Finding, format_approximate_count
from omop_topics.site.cdm.checks.fractions import format_approximate_fraction
from omop_topics.site.cdm.checks.terms import check_terms
from omop_topics.site.cdm.checks.visits import check_admissions
from omop_topics.site.execution.partitions import Partitioned


def check_data(context: OrdersContext) -> list[Finding]:
    order_sets, min_cell_count = read_order_sets(context), context.policy.min_cell_count
    with create_reader(context, order_sets) as reader:
        partition = read_partition(context, reader, order_sets, for_release=False)
    admissions, (timelines,) = (
        SiteAdmissions(context, order_sets, Partitioned.from_value(partition)),
        partition.timelines,
    )
    count_text = format_approximate_count(admissions.person_count, min_cell_count)
    findings = [Finding("ok", f"Of the people checked, {count_text} have an admission.")]
    if context.study.is_private:
        findings += check_declarations(context, order_sets)
    elif not context.snapshot.is_sample:
        build_released_fold(admissions)  # Raises the same errors as a run.
    elif admissions.person_count < context.policy.min_person_count:
        message = f"That may be too few: the analysis needs {context.policy.min_person_count} in the whole cohort."
        findings.append(Finding("warning", message, "Ask the study lead to widen [cohort]."))
    findings += check_admissions(context.snapshot)
    for events in reader.events.values():
        findings += check_terms(context.snapshot, events)
    diagnoses = reader.events["diagnosis"]
    if diagnoses.rule.level == "standard" and diagnoses.terms and not context.study.is_private:
        findings.append(Finding("ok", "Few diagnoses have a shared source code, so standard concepts are used."))
    return [
        *findings,
        *_check_timestamps(admissions, reader, min_cell_count),
        *_check_first_day_items(timelines, min_cell_count),
        *_check_order_sets(admissions, timelines),
    ]


def _check_timestamps(admissions: SiteAdmissions, reader: TimelineReader, min_cell_count: int) -> Iterator[Finding]:
    counts = {
        "VISIT_OCCURRENCE" if kind == ADMISSION else reader.rules[kind].table.upper(): kind_counts
        for kind, kind_counts in admissions.timed_counts.items()
    }
    untimed_fractions = {
        table: format_approximate_fraction(row_count - timed_count, row_count, min_cell_count)
        for table, (timed_count, row_count) in counts.items()
        if row_count - timed_count >= min_cell_count
    }
    if reader.whole_days:
        uses = ["the order sets' uses"] if admissions.order_sets and admissions.order_sets.is_date_only else []
        yield Finding(
            "warning",
            f"Times of day are missing from {', '.join([*untimed_fractions, *uses]) or 'most rows'}. "
            "Predictions are evaluated by whole days, and no hourly statistics are computed.",
            "If the source has times, load them into the datetime columns.",
        )
        return
    for table, fraction in untimed_fractions.items():
        handling = (
            "Those admissions are excluded" if table == "VISIT_OCCURRENCE" else "They count at the end of their day"
        )
        yield Finding("warning", f"{table}: {fraction} of the rows have no reliable time of day. {handling}.")
    if not untimed_fractions:
        yield Finding("ok", "Admissions and orders have times of day, so predictions are evaluated by the hour.")


def _check_first_day_items(timelines: Timelines, min_cell_count: int) -> Iterator[Finding]:
    bags = timelines.count_first_day_items(np.arange(len(timelines.person)))
    admitted_count = len(np.unique(timelines.person))
    for kind, columns in (
        ("an order", np.arange(timelines.n_orders)),
        ("an available diagnosis", np.flatnonzero(np.char.startswith(timelines.terms, "diagnosis:"))),
    ):
        person_count = len(np.unique(timelines.person[np.diff(bags[:, columns].indptr) > 0]))
        fraction = format_approximate_fraction(person_count, admitted_count, min_cell_count)
        yield Finding("ok", f"In their first 24 hours, {fraction} of those people have {kind}.")


def _check_order_sets(admissions: SiteAdmissions, timelines: Timelines) -> Iterator[Finding]:
    order_sets = admissions.order_sets
    if order_sets is None:
        yield Finding("ok", "No order sets are configured under [orders] in site.toml, so none are compared.")
        return
    sizes = np.diff(order_sets.contents.build_matrix(timelines.terms[: timelines.n_orders].tolist()).indptr)
    if empty_set_count := int((sizes == 0).sum()):
        yield Finding(
            "warning",
            f"{empty_set_count} of the {len(sizes)} order sets offer no order found in the checked admissions.",
            "concept_id must be a drug's ingredient or product, a test or a procedure, as the CDM records it.",
        )
    if not admissions.has_uses:
        yield Finding(
            "warning",
            f"Fewer than {admissions.min_order_set_people} of the people checked had an order set on their first day. "
            "If that holds for the cohort, order sets are not compared.",
            "Check that the uses hold this CDM's visit_occurrence_id, and times in the CDM's time zone.",
        )
    else:
        yield Finding("ok", f"{len(sizes)} order sets were read. Predictions are made whenever one was used.")
