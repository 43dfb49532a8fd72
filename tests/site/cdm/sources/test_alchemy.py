"""The SQLAlchemy source on PostgreSQL, whose quoted names are case-sensitive like Oracle's and Snowflake's."""

from contextlib import closing
from datetime import date
from decimal import Decimal
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import sqlalchemy
from sqlalchemy.dialects import registry
from sqlalchemy.engine.default import DefaultDialect
from support.engine_suite import write_suite_cdm
from support.tiny_cdm import open_cdm_snapshot

from omop_topics.common.errors import UserError
from omop_topics.site.cdm import sources
from omop_topics.site.cdm.extraction import pipeline
from omop_topics.site.cdm.requirements import DataRequirements, TableRequirement
from omop_topics.site.cdm.sources.alchemy import AlchemySource
from omop_topics.site.cdm.sources.discovery import get_column_kind
from omop_topics.site.cdm.sources.urls import create_engine, parse_database_url
from omop_topics.study.settings import SiteSettings

SCHEMAS = (f"reload_{number}" for number in count())


def connect_source(postgres):
    url = parse_database_url(postgres.url_with_password).set(drivername="postgresql+psycopg2")
    return AlchemySource(create_engine(url), "postgres")


@pytest.fixture(scope="module")
def tables(postgres):
    postgres.execute("""
        CREATE SCHEMA "UPPER"; GRANT USAGE ON SCHEMA "UPPER" TO reader; SET search_path = "UPPER";
        CREATE TABLE "PERSON" ("PERSON_ID" bigint, birth date, "Name" text);
        CREATE TABLE note (note_id int); CREATE TABLE "Drug_Exposure" (person_id int);
        CREATE MATERIALIZED VIEW concept AS SELECT 1 AS concept_id;
        GRANT SELECT ON ALL TABLES IN SCHEMA "UPPER" TO reader; CREATE TABLE death (person_id int)""")


@pytest.fixture
def source(postgres, tables):
    with closing(connect_source(postgres)) as source:
        yield source


@pytest.mark.parametrize("schema", [("upper",), ("postgres", "upper")])
def test_find_table_inspector_unavailable_finds_either_case(source, schema):
    source.finder.inspector = Mock(
        **{f"get_{kind}_names.side_effect": NotImplementedError for kind in ("schema", "table")}
    )
    person = source.find_table(schema, "person", [])
    assert person.path == (*schema[:-1], "UPPER", "PERSON")
    kinds = {column.name: column.kind for column in person.columns.values()}
    assert kinds == {"PERSON_ID": "number", "birth": "date", "Name": "other"}
    assert source.find_table(schema, "measurement", []) is None
    assert source.find_table(schema, "NOTE", []).path[-1] == "note"
    assert source.find_table(schema, "concept", []).path[-1] == "concept"


def test_find_table_mixed_case_finds_table(source):
    assert source.find_table(["upper"], "drug_exposure", []).path == ("UPPER", "Drug_Exposure")


@pytest.mark.parametrize("schema", [("absent",), ("postgres", "absent"), ("absent", "upper")])
def test_find_table_missing_schema_raises(source, schema):
    with pytest.raises(UserError, match="no schema"):
        source.find_table(schema, "person", [])


def test_find_table_without_select_privilege_raises(source):
    with pytest.raises(UserError, match=r"DEATH \(InsufficientPrivilege 42501"):
        source.find_table(["upper"], "death", [])


@pytest.mark.parametrize(
    ("dialect", "type_code", "expected"),
    [
        ("tsql", Decimal, "number"),
        ("tsql", date, "date"),
        ("tsql", str, "other"),
        ("oracle", SimpleNamespace(name="DB_TYPE_NUMBER"), "number"),
        ("snowflake", 2, "other"),
        ("bigquery", "INTERVAL", "other"),
        ("databricks", "timestamp", "date"),
    ],
)
def test_get_column_kind_driver_type_codes_classified(dialect, type_code, expected):
    assert get_column_kind(dialect, type_code) == expected


@pytest.mark.parametrize("has_snapshot_isolation", [False, True])
def test_create_snapshot_reload_during_read_never_joins_loads(postgres, tmp_path, monkeypatch, has_snapshot_isolation):
    site = postgres.load(write_suite_cdm(tmp_path / "files"), next(SCHEMAS))
    if not has_snapshot_isolation:
        monkeypatch.setattr(sources, "_create_source", lambda site: connect_source(postgres))
    fetch_dataset = pipeline.Extraction.fetch_dataset

    def reload_and_fetch(extraction, store, table, *arguments, **options):
        if table == "condition_occurrence":
            postgres.execute(f"UPDATE {site['cdm_schema']}.{table} SET person_id = 3 WHERE person_id = 1")
        return fetch_dataset(extraction, store, table, *arguments, **options)

    def read_person_ids():
        with open_cdm_snapshot(
            site["cdm"], tmp_path, DataRequirements((TableRequirement("condition_occurrence"),)), site=site
        ) as snapshot:
            return snapshot.db.execute("SELECT person_id FROM condition_occurrence ORDER BY ALL").fetchall()

    expected = read_person_ids()
    monkeypatch.setattr(pipeline.Extraction, "fetch_dataset", reload_and_fetch)
    if has_snapshot_isolation:
        assert read_person_ids() == expected
    else:
        with pytest.raises(UserError, match="changed while it was being read"):
            read_person_ids()


@pytest.mark.parametrize(("time_zone", "expected_hour"), [(None, 15), ("America/New_York", 10)])
def test_create_snapshot_timestamp_with_offset_follows_time_zone(
    postgres, tmp_path, monkeypatch, time_zone, expected_hour
):
    schema = next(SCHEMAS)
    postgres.execute(f"""
        CREATE SCHEMA {schema}; GRANT USAGE ON SCHEMA {schema} TO reader; SET search_path = {schema};
        CREATE TABLE person AS SELECT 1 AS person_id;
        CREATE TABLE measurement AS SELECT 1 AS person_id, 1 AS measurement_concept_id,
            DATE '2020-01-02' AS measurement_date, TIMESTAMPTZ '2020-01-02 15:30:00+00' AS measurement_datetime;
        GRANT SELECT ON person, measurement TO reader""")
    monkeypatch.setattr(sources, "_create_source", lambda site: connect_source(postgres))
    site, requirements = (
        {"cdm_schema": schema, "time_zone": time_zone},
        DataRequirements((TableRequirement("measurement", ("time",)),)),
    )
    with open_cdm_snapshot(postgres.url, tmp_path, requirements, site=site) as snapshot:
        assert snapshot.db.execute("SELECT hour(time) FROM measurement").fetchall() == [(expected_hour,)]


class MockDialect(DefaultDialect):
    """A mock of BigQuery's dialect that opens no connection."""

    import_error = None

    def __init__(self, credentials_path=None, **options):
        super().__init__(**options)
        self.credentials_path = credentials_path

    @classmethod
    def import_dbapi(cls):
        if cls.import_error:
            raise cls.import_error
        return SimpleNamespace(paramstyle="qmark", Error=sqlalchemy.exc.DisconnectionError)

    def create_connect_args(self, url):
        if not self.credentials_path:
            raise LookupError("default credentials were not found")
        return [], {}

    def connect(self, **options):
        raise OSError(f"rejected {options} with {self.credentials_path}")


@pytest.mark.parametrize(
    ("import_error", "options", "expected"),
    [
        (None, {}, "reports: default credentials were not found"),
        (None, {"credentials_path": "/CANARY", "auth": {"token": "CANARY\n'key"}}, "rejected {'auth': {'token':"),
        (ImportError("libodbc.so.2: cannot open"), {}, "cannot be loaded: libodbc.so.2"),
        (ModuleNotFoundError(name="google"), {}, "Install sqlalchemy-bigquery"),
    ],
)
def test_open_source_driver_failure_names_cause_without_values(tmp_path, monkeypatch, import_error, options, expected):
    monkeypatch.setitem(registry.impls, "bigquery", lambda: MockDialect)
    monkeypatch.setattr(MockDialect, "import_error", import_error)
    site = SiteSettings(name="a", cdm="bigquery://project", work_dir=tmp_path, connect=options)
    with pytest.raises(UserError) as raised, sources.open_source(site):
        pass
    assert expected in str(raised.value)
    assert "CANARY" not in str(raised.value)
