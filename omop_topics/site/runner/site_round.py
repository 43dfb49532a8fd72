"""What both privacy mechanisms share in a round at a site."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omop_topics.common.errors import AnalysisSkippedError, UserError
from omop_topics.common.progress import log_warning, track_progress
from omop_topics.common.version import __version__
from omop_topics.exchange.archive import Archive
from omop_topics.exchange.manifest import FORMAT_VERSION, Manifest
from omop_topics.site.analysis import SiteContext
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.disclosure.ledger import PreviousRelease
from omop_topics.site.disclosure.ledger_store import LedgerEntry
from omop_topics.site.plan import StudyPlan
from omop_topics.site.workspace.work_directory import WorkDirectory
lazy from omop_topics.site.runner.concurrent_analyses import map_analyses


@dataclass(frozen=True)
class SiteRound:
    """One round on one snapshot."""

    workspace: WorkDirectory
    plan: StudyPlan
    snapshot_id: str
    request: Archive | None = None
    previous_entry: LedgerEntry | None = None
    is_borrowed: bool = False
    """Whether the cohort was selected for another study."""

    @property
    def round_number(self) -> int:
        return self.request.manifest.round if self.request else 1

    def create_header(self) -> Manifest:
        study, site, request = self.plan.study, self.plan.site, self.request
        is_late = request is not None and site.name not in request.manifest.basis
        format_version = request.manifest.format_version if request else study.format_version
        return Manifest(
            format_version=FORMAT_VERSION if is_late else format_version,
            follows=self.previous_entry.digest if is_late and self.previous_entry else None,
            software_version=__version__,
            kind="result",
            study=study.settings.name,
            fingerprint=request.manifest.fingerprint if request else study.fingerprint,
            round=self.round_number,
            site=site.name,
            rule=self.plan.policy,
            answers=request.digest if request else None,
            basis=request.manifest.basis if request else {},
        )

    def create_context(self, name: str, snapshot: Snapshot) -> SiteContext[Any, Any]:
        directory = self.workspace.create_analysis_directory(self.snapshot_id, self.plan.study, name)
        previous_release = PreviousRelease(self.workspace.ledger, self.previous_entry) if self.previous_entry else None
        return self.plan.create_context(name, snapshot, directory, self.request, previous_release)

    def create_small_cohort_error(self, min_noisy_size: int | None = None) -> UserError:
        size = (
            f"fewer than {self.plan.site.min_cell_count} people"
            if min_noisy_size is None
            else f"fewer than {min_noisy_size} people after privacy noise is added"
        )
        return UserError(
            f"The cohort has {size}, so nothing about it can be released. "
            "`site check` shows what was excluded, such as visits outside OBSERVATION_PERIOD or after "
            "DEATH. Ask the study lead to widen [cohort], or check [visit_concepts] in site.toml."
        )

    def run_analyses[T](
        self, snapshot: Snapshot, run_analysis: Callable[[str, Snapshot], list[T]], *, concurrently: bool
    ) -> tuple[list[T], dict[str, str]]:
        """Return the outputs of the round's analyses, and the reason for each one that was skipped."""
        active_names = self.plan.study.get_active_analyses(self.round_number)
        title = f"{self.plan.site.name}, round {self.round_number}"

        def run_or_skip(name: str, snapshot: Snapshot) -> list[T] | AnalysisSkippedError:
            try:
                with track_progress(f"{title}: {name}"):
                    return run_analysis(name, snapshot)
            except AnalysisSkippedError as error:
                return error

        outcomes = list(
            map_analyses(snapshot, active_names, run_or_skip, title)
            if concurrently
            else (run_or_skip(name, snapshot) for name in active_names)
        )
        outputs = [output for outcome in outcomes if isinstance(outcome, list) for output in outcome]
        skipped = {
            name: outcome
            for name, outcome in zip(active_names, outcomes, strict=True)
            if isinstance(outcome, AnalysisSkippedError)
        }
        # In a later round the coordinator is waiting for this site, so even an empty result is sent.
        if self.round_number == 1 and len(skipped) == len(active_names):
            raise UserError("\n".join(dict.fromkeys(map(str, skipped.values()))))
        for name, cause in skipped.items():
            log_warning(f"Skipped [{name}]: {cause}")
        return outputs, {name: cause.reason for name, cause in skipped.items()}
