"""The site's commands for the cases analysis. Their output is patient-level, and stays at the site."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

from omop_topics.analyses.cases.shared.tables import (
    ALGORITHMS,
    CONCEPT_SEARCH,
    DOCUMENT_CONCEPT_MODEL,
    METHODS,
    TREE_MODELS,
)
from omop_topics.analyses.cases.site.review_sample import draw_review_sample
from omop_topics.commands.site.context import open_analysis
from omop_topics.common.errors import UserError, format_valid_choices
from omop_topics.common.files import PathLike, create_private_directory, write_file
from omop_topics.common.progress import log_warning
from omop_topics.site.workspace.user_files import REVIEW_SAMPLE, has_recorded_checksum, record_checksum
from omop_topics.study.settings_source import SettingsSource
from omop_topics.tabular.spreadsheet import encode_csv
lazy from omop_topics.analyses.cases.site.explanations import build_ohdsi_cohort, build_site_section, classify_cohort
lazy from omop_topics.analyses.cases.site.scored_cohort import get_scored_cohort
lazy from omop_topics.reporting.page import write_page

MAX_SAMPLE_SIZE = 1_000_000


@dataclass(frozen=True)
class CaseFiles:
    method: str
    page: Path
    reasons: Path
    cohort: Path


def _resolve_output_directory(out: PathLike | None, default: Path) -> Path:
    directory = default if out is None else Path(out)
    return directory if directory.exists() else create_private_directory(directory)


def _write_reasons(patient_data: Path, path: Path, content: bytes) -> Path:
    """Write `content` to `path`. The file has a label column, so an edited one is renamed and not overwritten."""
    if path.exists() and path.read_bytes() != content and not has_recorded_checksum(patient_data, path):
        backups = (path.with_stem(f"{path.stem}.backup{number}") for number in count(1))
        backup = path.rename(next(candidate for candidate in backups if not candidate.exists()))
        log_warning(f"{path} may have been edited, so it was renamed to {backup.name}.")
    record_checksum(patient_data, write_file(path, content))
    return path


def site_sample(site: SettingsSource, study: SettingsSource, out: PathLike | None = None, *, size: int = 3000) -> Path:
    """Draw about `size` admissions for chart review, freeze the snapshot, and return the file for reviewers.

    It is `out`/review_sample.csv; by default, in the work directory. Once filled in, it is the labels file.
    """
    if not 1 <= size <= MAX_SAMPLE_SIZE:
        raise UserError(f"The size of a review sample must be from 1 to {MAX_SAMPLE_SIZE:,}.")
    with open_analysis(site, study, "cases") as context:
        sample = draw_review_sample(context, size)
        if len(sample) < size:
            log_warning("Fewer adults have an admission than were requested, so all of them are in the sample.")
        path, content = _resolve_output_directory(out, context.directory) / REVIEW_SAMPLE, encode_csv(sample)
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} already exists, and may hold labels. Move it, or give another --out.")
        return write_file(path, content)


def site_cases(
    site: SettingsSource,
    study: SettingsSource,
    out: PathLike | None = None,
    *,
    method: str | None = None,
    cohort_id: int = 1,
) -> CaseFiles:
    """Classify every adult's admission, and write the reasons, the OHDSI cohort file and the page of beeswarm charts.

    `method` is one of the four algorithms: by default the document-concept model or, without one, the concept
    search. `cohort_id` is the file's cohort_definition_id. The files go to `out`; by default, the work directory.
    """

    method = method and method.strip().lower().replace("-", "_")
    if method and method not in ALGORITHMS:
        raise UserError(f"There is no method {method!r}. {format_valid_choices(method, ALGORITHMS)}")
    if not 0 <= cohort_id < 2**31:
        raise UserError("A cohort id must be a whole number from 0 to 2,147,483,647.")
    with open_analysis(site, study, "cases") as context:
        cohort = get_scored_cohort(context)
        models = cohort.models
        has_model = DOCUMENT_CONCEPT_MODEL in models and models[DOCUMENT_CONCEPT_MODEL].features
        method = method or (DOCUMENT_CONCEPT_MODEL if has_model else CONCEPT_SEARCH)
        if method not in {*models, *cohort.rule_predictions}:
            missing_data = "chart-review labels of enough cases and non-cases" if method in TREE_MODELS else "diagnoses"
            raise UserError(f"The method {method} needs {missing_data}, which this site lacks. Use {CONCEPT_SEARCH}.")
        classifications, directory = (
            classify_cohort(cohort, method),
            _resolve_output_directory(out, context.directory),
        )
        title = f"Cases of {context.settings.condition} at {context.site.name}"
        subtitle = f"The reasons and the cohort file use this algorithm: {METHODS[method]}"
        return CaseFiles(
            method,
            write_page(directory / "cases.html", title, subtitle, [build_site_section(cohort)]),
            _write_reasons(context.site.work_dir, directory / "case_reasons.csv", encode_csv(classifications)),
            write_file(directory / "case_cohort.csv", encode_csv(build_ohdsi_cohort(classifications, cohort_id))),
        )
