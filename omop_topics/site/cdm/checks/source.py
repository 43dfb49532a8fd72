"""Findings about the CDM source's connection, permissions, tables and versions."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from stat import S_IXOTH

from omop_topics.common.errors import Finding, UserError
from omop_topics.common.text_formatting import format_list
from omop_topics.site.cdm.database import connect_database
from omop_topics.site.cdm.extraction.extractors import QueryRenderer, load_extractor
from omop_topics.site.cdm.extraction.pipeline import Extraction
from omop_topics.site.cdm.extraction.plan import VOCABULARY_TABLES
from omop_topics.site.cdm.extraction.source_tables import (
    build_site_table_query,
    find_cdm_table,
    ignores_note_nlp,
    list_snapshot_tables,
)
from omop_topics.site.cdm.requirements import DataRequirements
from omop_topics.site.cdm.sources import open_source
from omop_topics.site.cdm.sources.base import Source
from omop_topics.study.settings import SiteSettings, StudySettings
lazy from omop_topics.site.execution.spark import SparkEngine

_MISSING_TABLE_EFFECTS = {
    "cdm_source": "The CDM's version and its vocabulary's are unknown.",
    "observation_period": "Every date counts as observed.",
    "death": "No event is excluded for being after death.",
    "concept": "Terms will have no names, and source codes no vocabulary.",
    "concept_ancestor": "Concepts will match without their descendants, and will not be rolled up.",
}


def check_source(site: SiteSettings, study: StudySettings, requirements: DataRequirements) -> list[Finding]:
    """Return findings on the connection, permissions, tables and versions. No patient's row is read."""
    findings: list[Finding] = []
    try:
        with open_source(site) as source:
            findings.append(Finding("ok", f"Opened the CDM: {source.get_description()}."))
            findings += _check_tables(source, site, study, requirements)
            if all(finding.level != "problem" for finding in findings):
                extraction = Extraction(source, site, study, requirements)
                findings += [*_check_mention_source(extraction), *_check_versions(extraction)]
    except UserError as error:
        findings.append(Finding("problem", str(error)))
    if site.execution.engine == "spark":
        findings += _check_cluster(site)
    return list(dict.fromkeys(findings))


def _check_cluster(site: SiteSettings) -> Iterator[Finding]:
    try:
        SparkEngine(site).validate_cluster()
    except UserError as error:
        yield Finding("problem", str(error))
        return
    yield Finding("ok", "Spark's workers have this version of omop-topics, and share snapshot_dir with this machine.")
    location = site.execution.snapshot_dir or ""
    if "://" not in location and all(
        path.stat().st_mode & S_IXOTH for path in (Path(location), *Path(location).parents)
    ):
        yield Finding(
            "warning",
            "Every account on this machine can enter snapshot_dir, which will hold patient data.",
            "Restrict it to this account and that of Spark's workers, as with chmod o-rwx.",
        )


def _check_tables(
    source: Source, site: SiteSettings, study: StudySettings, requirements: DataRequirements
) -> Iterator[Finding]:
    readable_tables, writable_tables, missing_tables, absent_by_table = [], [], [], []
    for table in list_snapshot_tables(study, requirements):
        if table == "processed_note" or (table == "cohort_entry" and site.cohort.file):
            continue
        name = site.cohort.table if table == "cohort_entry" else table.upper()
        try:
            source_table = find_cdm_table(source, site, study, table)
        except UserError as error:
            yield Finding("problem", str(error))
            if table == "person":
                return
            continue
        if source_table is None:
            if not (table == "note_nlp" and requirements.allows_annotator):
                missing_tables.append(table)
            continue
        readable_tables.append(name)
        writable_tables += [name] * source.can_write(source_table)
        renderer = QueryRenderer(source, {table: source_table})
        absent_columns = [
            column for column in requirements.get_columns(table) if not renderer.resolve_column(table, column)
        ]
        if absent_columns and table != "cdm_source":
            absent_by_table += [
                f"{name} ({', '.join(load_extractor(table).cdm_columns[column] for column in absent_columns)})"
            ]
    for site_table in requirements.site_tables:
        build_site_table_query(source, site, site_table)
        readable_tables.append(site_table.name)
    yield Finding("ok", f"Can read {', '.join(readable_tables)}.")
    if absent_by_table:
        yield Finding("ok", f"Optional columns that are absent, and are read as NULL: {', '.join(absent_by_table)}.")
    for is_observation_table in (True, False):
        if group := [
            table for table in missing_tables if (table in ("observation_period", "death")) == is_observation_table
        ]:
            yield _report_missing_tables(group)
    if writable_tables:
        yield Finding(
            "warning",
            "This account could change the CDM. omop-topics only reads, in a read-only transaction.",
            "An account with SELECT only is sufficient: the site kit has the GRANT script.",
        )


def _report_missing_tables(tables: Sequence[str]) -> Finding:
    names = format_list([table.upper() for table in tables], "or")
    message = " ".join(
        [
            f"There is no {names} table.",
            *(_MISSING_TABLE_EFFECTS[table] for table in tables if table in _MISSING_TABLE_EFFECTS),
        ]
    )
    settings = dict.fromkeys("vocabulary_schema" if table in VOCABULARY_TABLES else "cdm_schema" for table in tables)
    fix = f"If that is unexpected, check {format_list(list(settings))} in site.toml, and this account's permissions."
    return Finding("warning", message, fix)


def _check_mention_source(extraction: Extraction) -> Iterator[Finding]:
    if extraction.is_annotated:
        reason = (
            "the settings require it" if ignores_note_nlp(extraction.site, extraction.study) else "NOTE_NLP has no rows"
        )
        yield Finding(
            "ok",
            f"Mentions come from the built-in annotator, which reads the text of the cohort's notes, because {reason}. "
            "`site annotate` shows a sample to review.",
        )
    elif extraction.lacks_note_nlp is False:
        yield Finding("ok", "Mentions come from this CDM's NOTE_NLP.")
    elif extraction.requirements.allows_annotator and "note" in extraction.tables:
        yield Finding("warning", "There is no source of mentions: NOTE has no note_text.", "Add that column.")


def _check_versions(extraction: Extraction) -> Iterator[Finding]:
    if "cdm_source" not in extraction.tables:
        return
    site = extraction.site
    with closing(connect_database(work_dir=site.work_dir, memory_limit_mb=site.memory_limit_mb)) as db:
        extraction.fetch_table(db, "cdm_source")
        rows = db.execute("SELECT cdm_version, vocabulary_version FROM cdm_source").fetchall()
    versions, vocabularies = (sorted({row[index].strip()[:60] for row in rows if row[index]}) for index in (0, 1))
    message = f"CDM version {' and '.join(versions) or 'not stated'}, "
    message += f"vocabulary {' and '.join(vocabularies) or 'not stated'}."
    if not versions:
        yield Finding("warning", message, "Fill in CDM_SOURCE. The study can run without it.")
    elif not all(re.search(r"(?<![\d.])5[.,][345](?!\d)", version) for version in versions):
        yield Finding("warning", message, "omop-topics supports CDM 5.3 to 5.5. See which columns are absent, above.")
    elif len(vocabularies) > 1:
        yield Finding("warning", message, "Check that all sources in this CDM were mapped with one vocabulary.")
    else:
        yield Finding("ok", message)
