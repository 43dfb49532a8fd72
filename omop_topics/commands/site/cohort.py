"""`site cohort`: a study's cohort entries, in the OHDSI cohort format."""

from pathlib import Path

from omop_topics.common.error_redaction import redact_exceptions
from omop_topics.common.errors import UserError
from omop_topics.common.files import PathLike, create_private_directory, stage_file
from omop_topics.registry.site import SITE_REGISTRY
from omop_topics.registry.specs import load_site, load_study
from omop_topics.site.cdm.extraction.person_filter import PersonFilter
from omop_topics.site.cdm.extraction.pipeline import Extraction
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.snapshot import open_temporary_tables, translate_storage_errors
from omop_topics.site.cdm.sources import open_source
from omop_topics.site.plan import plan_study

COHORT_FILE = "cohort.csv"
DEFAULT_DEFINITION_ID = 1


def site_cohort(site: PathLike, study: PathLike, out: PathLike) -> Path:
    """Write the study's cohort entries in the current CDM to `out`/cohort.csv, and return that path.

    The file lists patients, and stays at the site. Nothing is released, and no snapshot is stored.
    """
    with redact_exceptions(), translate_storage_errors():
        plan = plan_study(load_site(site), load_study(study), SITE_REGISTRY)
        if not plan.study.settings.cohort.has_index_dates:
            raise UserError(
                f"The cohort of {plan.study.path.name} has no index dates. Set atlas, definition_id or visits under "
                "[cohort]."
            )
        path = create_private_directory(Path(out)) / COHORT_FILE
        if plan.site.cohort.file and plan.site.cohort.file.resolve() == path.resolve():
            raise UserError(f"{path} is the cohort file that site.toml reads. Choose another output directory.")
        with open_source(plan.site) as source:
            extraction = Extraction(source, plan.site, plan.study.settings, DataRequirements())
            definition_id = DEFAULT_DEFINITION_ID if extraction.definition_id is None else extraction.definition_id
            with open_temporary_tables(plan.site, extraction.cdm_person_count) as tables:
                extraction.fetch_cohort(tables, PersonFilter(extraction.sample))
                tables.db.register("index_entry", tables.store.read_table(tables.datasets["index_entry"]))
                with stage_file(path) as temporary_path:
                    tables.db.sql(f"""
                        SELECT {definition_id} AS cohort_definition_id, person_id AS subject_id,
                               index_day AS cohort_start_date, end_day AS cohort_end_date
                        FROM index_entry ORDER BY ALL
                    """).write_csv(str(temporary_path))
        return path
