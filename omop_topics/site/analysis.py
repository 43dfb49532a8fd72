"""The interface of an analysis at a site."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from omop_topics.common.errors import Finding
from omop_topics.common.settings_types import Settings
from omop_topics.exchange.archive import Archive
from omop_topics.exchange.policy import DisclosurePolicy
from omop_topics.exchange.request_tables import RequestTable
from omop_topics.privacy.analysis import PrivateAnalysis
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.disclosure.aggregates import COHORT_LABEL, Aggregate, Population
from omop_topics.site.disclosure.curator import Contributor
from omop_topics.site.disclosure.ledger import PreviousRelease
from omop_topics.site.execution.partitions import Partitioned
from omop_topics.study.analysis_spec import AnalysisSpec
from omop_topics.study.settings import AnalysisSettings, SiteSettings, StudySettings


@dataclass(frozen=True)
class SitePlan[StudyTable, SiteTable]:
    """The settings of one analysis, before any data is read."""

    study: StudySettings
    settings: StudyTable
    """The analysis's table in study.toml."""
    site: SiteSettings
    """Its `min_cell_count` is already the stricter of the site's and the study's."""
    local_settings: SiteTable
    """The analysis's table in site.toml, or None if the analysis has none."""

    @property
    def policy(self) -> DisclosurePolicy:
        return DisclosurePolicy(
            min_cell_count=self.site.min_cell_count, min_people_per_cell=self.site.min_people_per_cell
        )


@dataclass(frozen=True)
class SiteContext[StudyTable, SiteTable](SitePlan[StudyTable, SiteTable]):
    """One round of one analysis on the frozen snapshot."""

    round_number: int
    snapshot: Snapshot
    directory: Path
    """Private to this study, snapshot and analysis, and kept between rounds. Patient-level files go here."""
    request: Archive | None
    """None in round 1."""
    previous_release: PreviousRelease | None = None

    @cached_property
    def cohort(self) -> Population:
        return Population(COHORT_LABEL, self.snapshot.get_person_ids())

    def partition(
        self, requirements: DataRequirements | None = None, size_factor: float = 1, *, on_driver: bool = False
    ) -> Partitioned[SiteContext[StudyTable, SiteTable]]:
        """Return this context for each partition of `Snapshot.partition`.

        Unless `on_driver`, a task may run on another machine, so it must not use `directory` or any settings' paths.
        """
        partitions = self.snapshot.partition(requirements, size_factor, on_driver=on_driver)
        fields: dict[str, Any] = {"study": self.study, "settings": self.settings, "local_settings": self.local_settings}
        fields |= {"round_number": self.round_number, "directory": self.directory, "request": self.request}
        return partitions.convert(partial(_create_partition_context, fields))

    def was_released(self, population: Population) -> bool:
        """Return whether the result that the request follows described exactly this population."""
        return self.previous_release is not None and self.previous_release.has_population(population)

    def get_request_table(self, table: RequestTable) -> pa.Table:
        """Return the validated rows of `table` in the request, or an empty table if it has none."""
        rows = self.request.get_rows(table) if self.request else None
        return table.schema.empty_table() if rows is None else rows


def _create_partition_context(fields: Mapping[str, Any], snapshot: Snapshot) -> SiteContext[Any, Any]:
    return SiteContext(site=snapshot.site, snapshot=snapshot, **fields)


class SiteAnalysis[S, L](Protocol):
    """The module site/analysis.py of an analysis. `S` is its table in study.toml, and `L` its table in site.toml."""

    def get_requirements(self, plan: SitePlan[S, L], /) -> DataRequirements:
        """Return the data that the snapshot must contain."""

    def check_data(self, context: SiteContext[S, L], /) -> list[Finding]:
        """Return the findings for `site check`, from a snapshot that may be a sample."""

    def run_round(self, context: SiteContext[S, L], /) -> list[Aggregate]:
        """Return the round's exact aggregates, for the gate's thresholds or for a local report."""


class ContributionSource[S, L](Protocol):
    """The module site/contributions.py of an analysis, which is used under differential privacy."""

    def create_contributor(self, context: SiteContext[S, L], /) -> Contributor:
        """Return what computes each person's contributions. It should read rows only when a query needs them."""

    def forecast_precision(self, context: SiteContext[S, L], cohort_size: float, mu: float, /) -> list[Finding]:
        """Return, for `site check`, the precision to expect at the analysis's own `mu`, and what would improve it.

        The context's snapshot may be a sample of the `cohort_size` people.
        """


@dataclass(frozen=True)
class SiteRegistration[S: AnalysisSettings, L: Settings | None]:
    spec: AnalysisSpec[S, L]
    load_analysis: Callable[[], SiteAnalysis[S, L]]
    load_contributions: Callable[[], ContributionSource[S, L]]
    load_private_release: Callable[[], PrivateAnalysis[S]]


type SiteRegistry = Mapping[str, SiteRegistration[Any, Any]]
