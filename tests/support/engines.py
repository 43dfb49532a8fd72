"""Loaders of one CDM directory into each engine. Each returns the site.toml settings for that engine."""

import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, time
from decimal import Decimal

import duckdb
import pyarrow as pa
from support.cdm_files import read_tables


def load_duckdb(directory, file):
    with duckdb.connect(file) as db:
        for name, rows in read_tables(directory):
            db.from_arrow(rows.read_all()).create(name)
    return {"cdm": str(file)}


def load_sqlite(directory, file, *, epoch_dates=False):
    """With `epoch_dates`, follows OHDSI's Eunomia: upper-case names, and dates as epoch seconds in REAL columns."""

    def convert_value(value):
        if not isinstance(value, date):
            return float(value) if isinstance(value, Decimal) else value
        timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
        return timestamp.replace(tzinfo=UTC).timestamp() if epoch_dates else str(value)

    def format_column_definition(field):
        if pa.types.is_temporal(field.type):
            sql_type = "REAL" if epoch_dates else "DATE"
        else:
            sql_type = (
                "INTEGER" if pa.types.is_integer(field.type) else "REAL" if pa.types.is_floating(field.type) else "TEXT"
            )
        return f'"{field.name.upper() if epoch_dates else field.name}" {sql_type}'

    with closing(sqlite3.connect(file)) as db, db:
        for name, rows in read_tables(directory):
            definitions = ", ".join(map(format_column_definition, rows.schema))
            db.execute(f"CREATE TABLE {name.upper() if epoch_dates else name} ({definitions})")
            for batch in rows:
                values = zip(*(map(convert_value, column.to_pylist()) for column in batch.columns), strict=True)
                db.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * batch.num_columns)})", values)
    return {"cdm": str(file)}
