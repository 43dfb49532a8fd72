"""Small reads of the CDM that need no stored snapshot: a sample of people, and a site-defined table."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import pyarrow as pa

from omop_topics.site.cdm.checks.source import check_source as check_source
from omop_topics.site.cdm.cohort.builder import EmptyCohortError
from omop_topics.site.cdm.database import Database, connect_database, quote_identifier
from omop_topics.site.cdm.extraction.person_filter import PersonFilter, Sample
from omop_topics.site.cdm.extraction.pipeline import Extraction, store_site_table
from omop_topics.site.cdm.extraction.row_transfer import RowTransfer
from omop_topics.site.cdm.requirements import DataRequirements, SiteTable
from omop_topics.site.cdm.snapshot import (
    Snapshot,
    describe_contents,
    load_snapshot,
    open_temporary_tables,
    translate_storage_errors,
)
from omop_topics.site.cdm.sources import open_source
from omop_topics.study.settings import SiteSettings, StudySettings

SAMPLE_PERSON_COUNT = 2000


@contextmanager
def open_sample_snapshot(
    site: SiteSettings,
    study: StudySettings,
    requirements: DataRequirements,
    max_person_count: int = SAMPLE_PERSON_COUNT,
) -> Iterator[Snapshot]:
    """Yield a temporary snapshot of at most `max_person_count` people, sampled from the whole CDM."""
    with open_temporary_tables(site) as tables:
        with open_source(site) as source, translate_storage_errors():
            extraction = Extraction(source, site, study, requirements)
            person_ids, sample_scale = _sample_person_ids(tables.db, extraction, max_person_count)
            tables.db.execute("DROP TABLE IF EXISTS cohort_entry")
            try:
                extraction.fetch_all_tables(tables, person_ids=person_ids)
            except EmptyCohortError as error:
                raise error if person_ids is None else EmptyCohortError(f"In a sample of people: {error}") from None
        contents = describe_contents(extraction) | {"sample_scale": sample_scale}
        with load_snapshot(tables, site, study, contents, is_sample=person_ids is not None) as snapshot:
            yield snapshot


def read_site_table(site: SiteSettings, name: str, columns: Sequence[str]) -> pa.Table:
    """Return the current rows of the site-defined table `name`, sorted, with `columns` as text."""
    table = SiteTable(name, tuple(columns))
    with open_source(site) as source, closing(_connect_temporary(site)) as db:
        store_site_table(db, source, site, table)
        return db.sql(f"FROM {quote_identifier(table.stored_name)} ORDER BY ALL").to_arrow_table()


def _connect_temporary(site: SiteSettings) -> Database:
    return connect_database(work_dir=site.work_dir, memory_limit_mb=site.database_memory_mb)


def _sample_person_ids(db: Database, extraction: Extraction, max_person_count: int) -> tuple[list[int] | None, float]:
    """Return the ids of probable cohort members, and the estimated number of the study's people per sampled person.

    The ids are None if the study has at most `max_person_count` people.
    """
    study = extraction.study
    cdm_person_count = extraction.cdm_person_count
    if cdm_person_count * study.cohort.sample <= max_person_count:
        return None, 1.0

    def fetch_sample(person_filter: PersonFilter, fraction: float) -> list[int]:
        # With the study's own seed, a smaller fraction is a subset of the study's sample.
        query = extraction.renderer.render_person_ids(replace(person_filter, sample=Sample(study.seed, fraction)))
        RowTransfer(extraction.source, {"person_id": "BIGINT"}, [query]).store_table(db, "sampled_person")
        return _select_person_ids(db, "sampled_person", max_person_count)

    initial_fraction = fraction = max_person_count / cdm_person_count
    if extraction.has_local_entries:
        extraction.fetch_entries(db, PersonFilter(extraction.sample))
        person_ids = _select_person_ids(db, "cohort_entry", max_person_count)
        person_count = float(_count_people(db, "cohort_entry"))
    else:
        extraction.fetch_descendants(db)
        cohort_filter = extraction.build_person_filter(db)
        while (
            len(person_ids := fetch_sample(cohort_filter, fraction)) < max_person_count / 2
            and fraction < study.cohort.sample
        ):
            fraction = min(study.cohort.sample, fraction * max_person_count / (len(person_ids) + 1))
        person_count = _count_people(db, "sampled_person") * study.cohort.sample / fraction
    # If no person qualifies, an unfiltered sample provides the visits that explain the empty cohort.
    if not person_ids:
        return fetch_sample(PersonFilter(), initial_fraction), study.cohort.sample / initial_fraction
    return person_ids, person_count / len(person_ids)


def _count_people(db: Database, table: str) -> int:
    return int(db.execute(f"SELECT count(DISTINCT person_id) FROM {table}").fetchall()[0][0])


def _select_person_ids(db: Database, table: str, max_person_count: int) -> list[int]:
    query = f"""SELECT DISTINCT person_id FROM {table} WHERE person_id NOT NULL
        ORDER BY hash(person_id) LIMIT {max_person_count}"""
    return sorted(row[0] for row in db.execute(query).fetchall())
