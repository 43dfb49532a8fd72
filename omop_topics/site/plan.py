"""A study's plan at one site: the stricter threshold, and the data to read from the CDM."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from omop_topics.common.errors import UserError
from omop_topics.exchange.archive import Archive
from omop_topics.exchange.policy import DisclosurePolicy
from omop_topics.site.analysis import SiteContext, SitePlan, SiteRegistry
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.disclosure.ledger import PreviousRelease
from omop_topics.study.settings import SiteSettings
from omop_topics.study.site_file import Site
from omop_topics.study.study_file import Study


@dataclass(frozen=True)
class StudyPlan:
    study: Study
    site: SiteSettings
    plans: dict[str, SitePlan[Any, Any]]
    registry: SiteRegistry
    is_simulated_rehearsal: bool = False

    @property
    def mu(self) -> float:
        """The study's privacy loss at this site."""
        return min(self.study.settings.privacy.mu, self.site.privacy.max_mu)

    def validate_mechanism(self) -> None:
        """Raise UserError if the site has not agreed to the study's mechanism."""
        # A study that this site began in format 1 was approved under thresholds.
        if not (self.study.settings.is_private or self.site.privacy.allow_thresholds or self.study.format_version == 1):
            raise UserError(
                'This study uses mechanism = "thresholds", which has no formal privacy guarantee. If the privacy '
                "officer agrees, set allow_thresholds = true under [privacy] in site.toml."
            )

    @property
    def policy(self) -> DisclosurePolicy:
        return next(iter(self.plans.values())).policy

    def create_context(
        self,
        name: str,
        snapshot: Snapshot,
        directory: Path,
        request: Archive | None = None,
        previous_release: PreviousRelease | None = None,
    ) -> SiteContext[Any, Any]:
        """Return the context of the analysis `name`, for the round that `request` opens, or else round 1."""
        return SiteContext(
            **vars(self.plans[name]),
            round_number=request.manifest.round if request else 1,
            snapshot=snapshot,
            directory=directory,
            request=request,
            previous_release=previous_release,
        )

    def select_analyses(self, names: Iterable[str]) -> StudyPlan:
        return replace(self, plans={name: self.plans[name] for name in names})

    def select_round(self, round_number: int) -> StudyPlan:
        """Return the plan of only the analyses that take part in that round."""
        return self.select_analyses(self.study.get_active_analyses(round_number))

    @property
    def requirements(self) -> DataRequirements:
        requirements = [self.registry[name].load_analysis().get_requirements(plan) for name, plan in self.plans.items()]
        return reduce(operator.or_, requirements, DataRequirements())


def plan_study(site: Site, study: Study, registry: SiteRegistry, requested_cell_count: int = 0) -> StudyPlan:
    min_cell_count = max(site.settings.min_cell_count, study.settings.min_cell_count, requested_cell_count)
    # DuckDB's spill files contain patient data, so they go in the directory that `site clean` removes.
    overrides = {"min_cell_count": min_cell_count, "work_dir": site.settings.patient_data_directory}
    settings = site.settings.model_copy(update=overrides)
    plans = {
        name: SitePlan(study.settings, table, settings, site.analyses.get(name))
        for name, table in study.analyses.items()
    }
    return StudyPlan(study, settings, plans, registry)
