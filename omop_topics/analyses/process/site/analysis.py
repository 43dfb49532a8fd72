"""The process analysis at a site: one round, a curve for each variable and event."""

from functools import reduce
from operator import or_
from typing import Any, cast

import numpy as np

from omop_topics.analyses.process.shared.tables import CURVES, MEAN_ERRORS, MISSING_DATA, NOTE_SOURCES
from omop_topics.analyses.process.site.checks import build_no_variables_error, select_usable_events
from omop_topics.analyses.process.site.checks import check_data as check_data
from omop_topics.analyses.process.site.curves import CurveSums, SiteCurve
from omop_topics.analyses.process.site.partition_sums import iter_site_sums
from omop_topics.analyses.process.site.records import ProcessContext, Source, select_sources
from omop_topics.analyses.process.site.records import get_requirements as get_requirements
from omop_topics.exchange.tables import ExactValues
from omop_topics.site.disclosure.aggregates import Aggregate, Population, create_aggregates


def build_curve_values(curve: SiteCurve | None, **keys: str) -> list[ExactValues]:
    """Return the exact values of `curve` and of its mean's error, which is released only with the curve."""
    if curve is None:
        return []
    sums = curve.sums
    curve_values = CURVES.create_values(
        people=curve.person_count,
        event_days=int(sums.y[0]),
        max_person_fraction=curve.max_person_fraction,
        lag=np.arange(len(sums.y)) - len(sums.y) // 2,
        r=sums.correlation,
        se=curve.se,
        mean=sums.mean,
        sd=sums.sd,
        pairs=sums.pairs,
        **keys,
    )
    errors = MEAN_ERRORS.create_values(
        people=curve.person_count,
        mean_se=curve.mean_se,
        error_correlation=curve.error_correlation,
        **keys,
    )
    return [curve_values, errors.attach_to_curves(curve_values)]


def _build_variable_values(
    name: str, source: Source, sums: CurveSums, event_indices: dict[str, int]
) -> list[ExactValues]:
    exact_values = []
    for event, event_index in event_indices.items():
        exact_values += build_curve_values(sums.compute_curve(event_index), variable=name, event=event)
    if exact_values and source in NOTE_SOURCES.messages:
        notice = NOTE_SOURCES.create_values(source, variable=name)
        exact_values.append(notice.attach_to_curves(*(values for values in exact_values if values.table is CURVES)))
    return exact_values


def run_round(context: ProcessContext) -> list[Aggregate]:
    context.snapshot.require_table("visit_occurrence")
    settings, sources = context.settings, select_sources(context)
    aggregates: list[Aggregate] = []
    usable_names = set()
    for sums in iter_site_sums(context, sources):
        person_counts = {event: len(np.asarray(people)) for event, people in sums.event_people.items()}
        events = {event: settings.events.index(event) for event in select_usable_events(context, person_counts)}
        people_with_event = reduce(or_, (sums.event_people[event] for event in events))
        event_hashes = [sums.event_hashes[event].build_data_hashes() for event in events]
        for name, hashes in sums.variable_hashes.items():
            curve_sums, series_hashes = sums.variable_sums.pop(name), hashes.build_data_hashes()
            if len(series_hashes.hashes) >= context.policy.min_curve_person_count:
                usable_names.add(name)
                member_ids = cast(Any, hashes.people & people_with_event)
                # Some of dozens of variables fail the differencing check in any two releases, so each is optional.
                population = Population(
                    f"people with {name}", member_ids, (series_hashes, *event_hashes), is_optional=True
                )
                exact_values = _build_variable_values(name, sources[name], curve_sums, events)
                aggregates += create_aggregates(exact_values, population)
    if not usable_names:
        raise build_no_variables_error(context)
    missing_notices = [
        MISSING_DATA.create_values("event", name=event) for event in settings.events if event not in events
    ]
    missing_notices += [
        MISSING_DATA.create_values("variable", name=name) for name in settings.all_variables if name not in usable_names
    ]
    return aggregates + create_aggregates(missing_notices, context.cohort)
