"""Using a site's model of orders at the site. For research only: none of this is a medical device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from omop_topics.analyses.orders.shared.settings import Settings
from omop_topics.analyses.orders.site import storage
from omop_topics.analyses.orders.site.suggestions import OrderModel, Suggestions
from omop_topics.common.error_redaction import redact_exceptions
from omop_topics.common.errors import UserError
from omop_topics.common.files import PathLike, write_file
from omop_topics.common.progress import log_message
from omop_topics.registry.specs import load_site, load_study
from omop_topics.site.workspace.snapshot_binding import find_frozen_snapshot
from omop_topics.site.workspace.work_directory import open_work_directory
from omop_topics.study.settings_source import SettingsSource
lazy from omop_topics.analyses.orders.site.admissions import read_admissions
lazy from omop_topics.analyses.orders.site.analysis import fit_and_store_model
lazy from omop_topics.analyses.orders.site.folds import build_released_fold
lazy from omop_topics.analyses.orders.site.saved_recommender import SavedRecommender
lazy from omop_topics.commands.site.context import open_analysis
lazy from omop_topics.exchange.model_file import load_model
lazy from omop_topics.tabular.spreadsheet import encode_csv


@contextmanager
def _open_model_directory(site: SettingsSource, study: SettingsSource) -> Iterator[tuple[Path, Settings]]:
    """Yield the directory of the site's stored model, and its settings. Only a fit opens the snapshot."""
    with redact_exceptions():
        site_settings, loaded_study = load_site(site).settings, load_study(study)
        with open_work_directory(site_settings, opens_ledger=False) as workspace:
            loaded_study = workspace.resolve_study_format(loaded_study)
            snapshot_id = find_frozen_snapshot(workspace, site_settings, loaded_study)
            if snapshot_id and isinstance(settings := loaded_study.analyses.get("orders"), Settings):
                directory = workspace.create_analysis_directory(snapshot_id, loaded_study, "orders")
                if storage.is_stored(directory):
                    log_message(f"Using snapshot {snapshot_id}. `site run --refresh` reads the CDM again.")
                    yield directory, settings
                    return
    with open_analysis(site, study, "orders") as context:
        if not storage.is_stored(context.directory):
            fit_and_store_model(context, build_released_fold(read_admissions(context, for_release=False)))
        yield context.directory, context.settings


@contextmanager
def _open_model(
    site: SettingsSource | None, study: SettingsSource | None, model_path: PathLike | None
) -> Iterator[tuple[OrderModel, Path]]:
    """Yield the model file's model or else the site's, and the default output directory."""
    if model_path is not None and site is None and study is None:
        yield OrderModel(SavedRecommender(load_model(model_path)), 0), Path()
        return
    if model_path is not None or site is None or study is None:
        raise UserError("Give either a site file and a study file, or an orders model file with --model.")
    with _open_model_directory(site, study) as (directory, settings):
        model = storage.load_model(directory)
        yield OrderModel(model, 24 if model.whole_days else settings.index_hours[0]), directory


def site_order_model(
    site: SettingsSource | None = None, study: SettingsSource | None = None, *, model: PathLike | None = None
) -> OrderModel:
    """Load the file `model`, or the model that round 1 fitted, for repeated calls of `suggest`.

    A site that has no model yet fits one.
    """
    with _open_model(site, study, model) as (order_model, _):
        return order_model


def site_suggest(
    site: SettingsSource | None = None,
    study: SettingsSource | None = None,
    *,
    model: PathLike | None = None,
    visit: int | None = None,
    items: Iterable[str | int] | None = None,
    hours: float | None = None,
    top: int = 10,
) -> Suggestions:
    """Return the most probable next orders, `hours` after admission, with the topics that explain them.

    Give either the visit_occurrence_id of an admission in the study's snapshot, or the items so far.
    `model` is an orders model file, which replaces `site` and `study`.
    """
    if (visit is None) == (items is None):
        raise UserError("Give either an admission, with --visit, or its items so far, with --item for each.")
    if visit is not None and model is not None:
        raise UserError("--visit uses the site's own model. With --model, give the items, with --item for each.")
    with _open_model(site, study, model) as (order_model, directory):
        if visit is None:
            return order_model.suggest(items or (), hours, top)
        timelines, admission = storage.load_admission(directory, visit)
        return order_model.suggest_from_counts(
            timelines.count_items_before(admission, order_model.convert_to_seconds(hours)), hours, top
        )


def site_order_sets(
    site: SettingsSource | None = None,
    study: SettingsSource | None = None,
    out: PathLike | None = None,
    *,
    model: PathLike | None = None,
    size: int = 20,
) -> Path:
    """Write each topic's top orders to `out`/draft_order_sets.csv, by default in the work directory.

    From the site's own model, the file has not passed the gate, so it stays at the site. With `model`, an orders model
    file, it goes in the current directory by default.
    """
    with _open_model(site, study, model) as (order_model, directory):
        return write_file(
            Path(out or directory) / "draft_order_sets.csv", encode_csv(order_model.build_draft_order_sets(size))
        )
