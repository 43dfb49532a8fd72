"""Digests of the site-edited inputs that a snapshot copies: the cohort file or table, and site-specific tables."""

from collections.abc import Sequence
from contextlib import closing

from omop_topics.site.cdm.database import connect_database
from omop_topics.site.cdm.extraction.input_digests import COHORT_ENTRY, compute_digest
from omop_topics.site.cdm.extraction.person_filter import PersonFilter
from omop_topics.site.cdm.extraction.pipeline import Extraction, store_site_table
from omop_topics.site.cdm.requirements import DataRequirements, SiteTable
from omop_topics.site.cdm.sources.base import Source
from omop_topics.study.settings import SiteSettings, StudySettings


def read_input_digests(
    source: Source, site: SiteSettings, study: StudySettings, site_tables: Sequence[SiteTable]
) -> dict[str, str | None]:
    """Read the study's cohort entries and `site_tables` now, and return their digests by stored table name."""
    names = [table.stored_name for table in site_tables]
    with closing(connect_database(work_dir=site.work_dir, memory_limit_mb=site.database_memory_mb)) as db:
        for table in site_tables:
            store_site_table(db, source, site, table)
        if study.cohort.definition_id is not None:
            extraction = Extraction(source, site, study, DataRequirements())
            extraction.fetch_entries(db, PersonFilter(extraction.sample))
            names.append(COHORT_ENTRY)
        return {name: compute_digest(db, name) for name in names}
