"""Each person's contributions to the queries of the process analysis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from omop_topics.analyses.process.shared.curve_basis import MIN_WEIGHT_Z, WEIGHT_SCALE, QueryLayout
from omop_topics.analyses.process.shared.private_release import build_query, format_declaration
from omop_topics.analyses.process.shared.tables import NOTE_SOURCES
from omop_topics.analyses.process.site.person_vectors import iter_person_vectors
from omop_topics.analyses.process.site.records import (
    ProcessContext,
    VariableReader,
    get_variable_table,
    partition_context,
    read_events,
    select_sources,
)
from omop_topics.analyses.process.site.series import EventTable
from omop_topics.common.errors import Finding
from omop_topics.privacy.queries import Query
from omop_topics.site.cdm.snapshot import build_missing_tables_error
from omop_topics.site.disclosure.contribution_bounds import Contributions
from omop_topics.site.disclosure.curator import PartitionContributor
from omop_topics.site.execution.partitions import Partitioned

MAX_USEFUL_NOISE_SD = 0.015
"""A peak of 0.05 is then just significant after the correction over lags."""
PEOPLE_PER_BLOCK = 2048
"""A person's vector spans all variables, so series are built for this many people at a time."""


@dataclass(frozen=True, eq=False, repr=False)
class _PartitionCurves:
    reader: VariableReader
    context: ProcessContext

    def compute_contributions(self, query: Query, /) -> Iterator[Contributions]:
        if not self.reader.sources:
            return
        names, person_ids = list(self.context.settings.all_variables), self.context.snapshot.get_person_ids()
        records = {names.index(name): values for name, values in self.reader.read_records(self.context)}
        events = EventTable.from_series(read_events(self.context).values())
        for start in range(0, len(person_ids), PEOPLE_PER_BLOCK):
            person_indices = range(start, min(start + PEOPLE_PER_BLOCK, len(person_ids)))
            variables = {index: values.build_series(person_indices) for index, values in records.items()}
            yield from iter_person_vectors(query.parameters, variables, events, person_ids, person_indices)


@dataclass(frozen=True, eq=False, repr=False)
class _CurveContributor:
    declarations: frozenset[str]
    reader: VariableReader
    context: ProcessContext

    def get_partitions(self, query: Query, /) -> Partitioned[PartitionContributor]:
        # There is one query, so no partition's series are stored.
        return partition_context(self.context).convert(partial(_PartitionCurves, self.reader))

    def get_names(self, terms: Sequence[str], /) -> list[str]:
        return [""] * len(terms)


def create_contributor(context: ProcessContext) -> _CurveContributor:
    snapshot, names = context.snapshot, list(context.settings.all_variables)
    tables = {name: get_variable_table(variable) for name, variable in context.settings.all_variables.items()}
    snapshot.require_table("visit_occurrence")
    if not any(map(snapshot.has_table, tables.values())):
        raise build_missing_tables_error(*dict.fromkeys(tables.values()))
    sources = {name: source for name, source in select_sources(context).items() if snapshot.has_table(tables[name])}
    declarations = {format_declaration("absent", name) for name in names if name not in sources}
    declarations |= {format_declaration(code, name) for name, code in sources.items() if code in NOTE_SOURCES.messages}
    return _CurveContributor(frozenset(declarations), VariableReader.from_sources(context, sources), context)


def forecast_precision(context: ProcessContext, cohort_size: float, mu: float) -> list[Finding]:
    """Return the noise SD of the curves, from their denominators in the snapshot scaled to `cohort_size`."""
    query = build_query(context.settings)
    layout: QueryLayout = query.parameters
    sums = np.zeros(query.size)
    for batch in _PartitionCurves(create_contributor(context).reader, context).compute_contributions(query):
        sums += batch.vectors.sum(axis=0)
    weight_z = layout.split_vector(sums)[0][..., -1].ravel() * mu * cohort_size / max(context.snapshot.cohort_size, 1)
    noise_sds = WEIGHT_SCALE * np.sqrt(layout.basis.noise_factors.mean()) / weight_z[weight_z >= MIN_WEIGHT_Z]
    precise_count = np.count_nonzero(noise_sds <= MAX_USEFUL_NOISE_SD)
    fix = (
        "Ask the study lead for fewer variables, events or analyses: noise grows with the square root of the number of "
        "curves that a person has. `omop-topics site report` shows this site's curves without noise."
    )
    if not len(noise_sds):
        return [Finding("warning", "At this size, privacy noise will be too large to estimate any curve.", fix)]
    message = (
        f"Privacy noise will add an SD of about {np.median(noise_sds):.1g} to a typical correlation. About "
        f"{precise_count} of {len(weight_z)} curves will be precise enough to show a peak of 0.05."
    )
    return [Finding("ok", message) if 2 * precise_count >= len(noise_sds) else Finding("warning", message, fix)]
