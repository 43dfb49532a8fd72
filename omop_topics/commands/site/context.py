"""Opening one analysis on a study's snapshot, for the commands whose output stays at the site."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omop_topics.common.error_redaction import redact_exceptions
from omop_topics.common.errors import UserError
from omop_topics.common.files import PathLike
from omop_topics.registry.site import SITE_REGISTRY
from omop_topics.registry.specs import load_site, load_study
from omop_topics.site.analysis import SiteContext
from omop_topics.site.cdm.snapshot import open_snapshot
from omop_topics.site.plan import plan_study
from omop_topics.site.runner import request_checks
from omop_topics.site.workspace import snapshot_binding
from omop_topics.site.workspace.work_directory import open_work_directory
from omop_topics.study.settings_source import SettingsSource


@contextmanager
def open_analysis(
    site: SettingsSource, study: SettingsSource, analysis: str, request: PathLike | None = None
) -> Iterator[SiteContext[Any, Any]]:
    """Yield the context of `analysis` on the study's snapshot.

    If the study has no snapshot yet, one is created and frozen. `request` supplies the network's models.
    """
    with redact_exceptions():
        loaded_site, loaded_study = load_site(site), load_study(study)
        if analysis not in loaded_study.analyses:
            raise UserError(f"{loaded_study.path.name} has no [{analysis}] table, which this command needs. Add it.")
        request_archive = request_checks.read_request(Path(request)) if request else None
        versions = (loaded_study, loaded_study.to_format_1())
        if request_archive and not any(
            version.matches_fingerprint(request_archive.manifest.fingerprint) for version in versions
        ):
            raise UserError(
                f"{request_archive.file_name} does not belong to this version of {loaded_study.path.name}. "
                "Ask the study lead for the matching study file."
            )
        with open_work_directory(loaded_site.settings) as workspace:
            plan = plan_study(loaded_site, workspace.resolve_study_format(loaded_study), SITE_REGISTRY)
            with (
                snapshot_binding.bind_snapshot(workspace, plan, for_release=False, analysis=analysis) as binding,
                open_snapshot(
                    workspace.get_snapshot_directory(binding.snapshot), plan.site, plan.study.settings
                ) as snapshot,
            ):
                directory = workspace.create_analysis_directory(binding.snapshot, plan.study, analysis)
                yield plan.create_context(analysis, snapshot, directory, request_archive)
