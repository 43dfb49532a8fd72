"""Applying a finished topic model to a cohort at a site."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from omop_topics.analyses.topics.shared.settings import Settings
from omop_topics.analyses.topics.site.covariates import MAX_ANALYSIS_ID, read_request_models, write_covariates
from omop_topics.analyses.topics.site.entries import Window, resolve_window
from omop_topics.commands.site.context import open_analysis
from omop_topics.common.error_redaction import redact_exceptions
from omop_topics.common.errors import UserError
from omop_topics.common.files import PathLike, create_private_directory
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange.model_file import is_model_file, load_model
from omop_topics.registry.site import SITE_REGISTRY
from omop_topics.registry.specs import SPECS, load_site, load_study
from omop_topics.site.cdm.snapshot import Snapshot, create_snapshot, open_snapshot
from omop_topics.site.cdm.snapshot.storage import delete_row_directory
from omop_topics.site.plan import StudyPlan, plan_study
from omop_topics.site.workspace.work_directory import open_work_directory
from omop_topics.study.settings_source import SettingsSource
from omop_topics.study.study_file import read_common_settings


@dataclass(frozen=True)
class _Options:
    site: SettingsSource
    study: SettingsSource
    path: Path
    """A model file or a request."""
    model_name: str | None
    output_directory: Path | None
    window: Window | None
    analysis_id: int


def site_covariates(
    site: SettingsSource,
    study: SettingsSource,
    request: PathLike,
    *,
    model: str | None = None,
    out: PathLike | None = None,
    window: Window | None = None,
    analysis_id: int = MAX_ANALYSIS_ID,
) -> Path:
    """Write each cohort entry's topic weights and term count, and return the output directory.

    `request` is a model file, which applies to the cohort of any `study`, or the last request of `study`, from which
    `model` selects "network" (the default) or a site's name. `window` is the first and last day of the events from the
    index date; by default, only days before it. `analysis_id` ends each FeatureExtraction covariate id.
    The files describe patients, so by default they go in the work directory.
    """
    if not isinstance(analysis_id, int) or not 1 <= analysis_id <= MAX_ANALYSIS_ID:
        raise UserError(f"The analysis id must be an integer from 1 to {MAX_ANALYSIS_ID}, but is {analysis_id!r}.")
    options = _Options(site, study, Path(request), model, Path(out) if out else None, window, analysis_id)
    apply_model = _apply_model_file if is_model_file(request) else _apply_request
    with redact_exceptions():
        return apply_model(options)


def _format_directory_name(model_name: str) -> str:
    return "covariates-" + re.sub(r"[^\w .-]", "_", model_name)


@contextmanager
def _open_temporary_snapshot(plan: StudyPlan) -> Iterator[Snapshot]:
    """Yield a snapshot of the current CDM that no study is bound to, and then delete it."""
    with TemporaryDirectory(prefix="covariates-", dir=create_private_directory(plan.site.work_dir)) as parent:
        directory = Path(parent, "snapshot")
        try:
            create_snapshot(plan.site, plan.study.settings, plan.requirements, directory)
            with open_snapshot(directory, plan.site, plan.study.settings) as snapshot:
                yield snapshot
        finally:
            delete_row_directory(directory)


def _apply_request(options: _Options) -> Path:
    loaded_study = load_study(options.study)
    window = resolve_window(loaded_study.settings.cohort, options.window)
    with open_analysis(options.site, options.study, "topics", options.path) as context:
        models = read_request_models(context, options.model_name or NETWORK, loaded_study.path.parent)
        directory = options.output_directory or context.directory / _format_directory_name(models[0].metadata.site)
        write_covariates(context.snapshot, context.settings, models, window, options.analysis_id, directory)
    return directory


def _apply_model_file(options: _Options) -> Path:
    path, model_name = options.path, options.model_name
    model, loaded_site = load_model(path), load_site(options.site)
    study_settings = read_common_settings(options.study, SPECS)
    if model.metadata.analysis != "topics":
        raise UserError(f"{path.name} is a model of {model.metadata.analysis}. Pass a topics model file.")
    if model_name and model_name.casefold() != model.metadata.site.casefold():
        raise UserError(f"{path.name} contains only the model {model.metadata.site!r}. Omit --model.")
    window = resolve_window(study_settings.cohort, options.window)
    with TemporaryDirectory() as input_directory, open_work_directory(loaded_site.settings) as workspace:
        model_study = load_study(model.export_study(Path(input_directory)))
        settings = model_study.analyses.get("topics")
        if not isinstance(settings, Settings) or model.metadata.group not in [group.name for group in settings.groups]:
            raise UserError(f"{path.name} lacks the [topics] settings of its group. Ask its sender for the original.")
        # These two settings also determine how records become terms.
        term_settings = {name: getattr(model_study.settings, name) for name in ("shared_vocabularies", "privacy")}
        applied_study = replace(model_study, settings=study_settings.model_copy(update=term_settings))
        directory = options.output_directory or (
            workspace.create_analysis_directory("models", applied_study, "topics") / _format_directory_name(path.stem)
        )
        with _open_temporary_snapshot(plan_study(loaded_site, applied_study, SITE_REGISTRY)) as snapshot:
            write_covariates(snapshot, settings, [model], window, options.analysis_id, directory)
    return directory
