from contextlib import closing
from datetime import date, datetime

import duckdb
import pyarrow as pa
import pytest

from omop_topics.site.cdm.database import connect_database
from omop_topics.site.cdm.extraction.batch_conversion import normalize_values
from omop_topics.tabular.values import ValueFormat, build_conversion, parse_value_error

SAMPLE_TIME = datetime(2024, 1, 31, 22, 5)


@pytest.fixture(scope="module")
def parse_value(tmp_path_factory):
    with closing(connect_database(work_dir=tmp_path_factory.mktemp("values"))) as db:

        def parse_value(value, value_type, source_type="VARCHAR", **format_options):
            sql = build_conversion("v", source_type, value_type, "TABLE.column", ValueFormat(**format_options))
            db.execute(f"CREATE OR REPLACE TABLE one AS SELECT CAST(? AS {source_type}) AS v", [value])
            try:
                return normalize_values(db.sql(f"SELECT {sql} FROM one").to_arrow_table()[0])[0].as_py()
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                return parse_value_error(error)

        yield parse_value


@pytest.mark.parametrize(
    ("text", "value_type", "expected"),
    [
        ("9007199254740993", "BIGINT", 2**53 + 1),
        ("9007199254740993.0", "BIGINT", 2**53 + 1),
        (" -0042 ", "BIGINT", -42),
        ("1e+05", "BIGINT", 100_000),
        ("1.2345678E7", "BIGINT", 12_345_678),
        ("1,234,000", "BIGINT", 1_234_000),
        ("45322", "DATE", SAMPLE_TIME.date()),
        ("45322.920138889", "TIMESTAMP", SAMPLE_TIME),
        ("Wednesday, January 31st, 2024 10:05\u202fp.m.", "TIMESTAMP", SAMPLE_TIME),
        ("20240131T220500", "TIMESTAMP", SAMPLE_TIME),
        ("\uff14\uff12", "BIGINT", 42),
        ("NA", "BIGINT", None),
        ("1.5e-3", "DOUBLE", 0.0015),
        ("\u22122.5", "DOUBLE", -2.5),
        ("NaN", "DOUBLE", None),
        ("401.10", "VARCHAR", "401.10"),
        ("20240131", "DATE", SAMPLE_TIME.date()),
        ("2024/1/31", "DATE", SAMPLE_TIME.date()),
        ("31-JAN-2024", "DATE", SAMPLE_TIME.date()),
        ("January 31, 2024", "DATE", SAMPLE_TIME.date()),
        ("2024-01-31 22:05:00-05", "DATE", SAMPLE_TIME.date()),
        ("infinity", "DATE", date(9999, 12, 31)),
        ("2024-01-31T22:05:00Z", "TIMESTAMP", SAMPLE_TIME),
        ("2024-01-31 22:05:00.0000000 +09:00", "TIMESTAMP", SAMPLE_TIME),
        ("2024-01-31 22:05:00 UTC", "TIMESTAMP", SAMPLE_TIME),
        ("2024-01-31 10:05 PM", "TIMESTAMP", SAMPLE_TIME),
        ("2024-01-31 12:05 AM", "TIMESTAMP", SAMPLE_TIME.replace(hour=0)),
        ("31JAN2024:22:05:00", "TIMESTAMP", SAMPLE_TIME),
        (" ", "TIMESTAMP", None),
    ],
)
def test_build_conversion_valid_text_is_parsed(parse_value, text, value_type, expected):
    assert parse_value(text, value_type) == expected


@pytest.mark.parametrize(
    ("text", "value_type", "expected_kind"),
    [
        ("1.5", "BIGINT", "whole"),
        ("0x10", "BIGINT", "whole"),
        ("9223372036854775808", "BIGINT", "whole"),
        ("3.58991E+18", "BIGINT", "rounded"),
        ("<5", "DOUBLE", "number"),
        ("1,234", "DOUBLE", "decimal_mark"),
        ("2024-02-30", "DATE", "date"),
        ("2024-01-31 25:61", "TIMESTAMP", "date"),
        ("01-02-03", "DATE", "year"),
        ("01/02/2024", "DATE", "date_order"),
        ("19753", "DATE", "counted"),
        ("12.000", "BIGINT", "id_decimal_mark"),
        ("1.23E+08", "BIGINT", "rounded"),
        ("2024-01-31 13:30 am", "TIMESTAMP", "date"),
        ("2024-01-31 0:30 pm", "TIMESTAMP", "date"),
        ("1706738700", "DATE", "counted"),
    ],
)
def test_build_conversion_invalid_text_raises_without_value(parse_value, text, value_type, expected_kind):
    error = parse_value(text, value_type)
    assert error.kind == expected_kind
    assert "TABLE.column" in str(error) and text not in str(error)


def test_build_conversion_explicit_format_resolves_ambiguous_values(parse_value):
    assert parse_value("01/02/2024", "DATE", date_order="dmy") == date(2024, 2, 1)
    assert parse_value("01/02/2024", "DATE", date_order="mdy") == date(2024, 1, 2)
    assert parse_value("31/01/2024", "DATE", date_order="mdy").kind == "wrong_date_order"
    assert parse_value("1.234,5", "DOUBLE", decimal_mark=",") == 1234.5
    assert parse_value("1\u00a0234,5", "DOUBLE", decimal_mark=",") == 1234.5
    assert parse_value("1,234", "DOUBLE", decimal_mark=".") == 1234
    assert parse_value("1.5", "DOUBLE", decimal_mark=",").kind == "number"


def test_build_conversion_epoch_dates_accepts_only_seconds(parse_value):
    assert parse_value(1706738700, "TIMESTAMP", "DOUBLE", epoch_dates=True) == SAMPLE_TIME
    assert parse_value(-86400, "DATE", "BIGINT", epoch_dates=True) == date(1969, 12, 31)
    assert parse_value(20240131, "DATE", "BIGINT", epoch_dates=True) == SAMPLE_TIME.date()
    for days_or_milliseconds in (19753, 2460340.5, 1706738700000):
        assert parse_value(days_or_milliseconds, "DATE", "DOUBLE", epoch_dates=True).kind == "counted"


def test_build_conversion_floating_point_source_is_exact_or_rejected(parse_value):
    assert parse_value(48.1, "DOUBLE", "FLOAT") == 48.1
    assert parse_value(12.0, "BIGINT", "DOUBLE") == 12
    assert parse_value(2.0**53, "BIGINT", "DOUBLE").kind == "rounded"
