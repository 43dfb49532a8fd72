"""DuckDB connections configured for a hospital machine and patient data, and SQL quoting."""

import os
from pathlib import Path
from uuid import uuid4

import duckdb

from omop_topics.common.files import create_private_directory

type Database = duckdb.DuckDBPyConnection
ROW_GROUP_SIZE = 122_880
SPILL_DIRECTORY = "spill"
_CONNECTION_SETTINGS = "SET enable_progress_bar = false; SET python_enable_replacements = false"


def connect_database(
    path: Path | None = None,
    *,
    work_dir: Path,
    memory_limit_mb: int = 1000,
    read_only: bool = False,
    thread_count: int | None = None,
) -> Database:
    """Return a connection to the file at `path`, or to an in-memory database if it is None.

    Data beyond `memory_limit_mb` spills to a private directory inside `work_dir`.
    """
    # Each connection attaches the file to its own instance, so one file can be opened twice with different settings.
    db = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": f"{memory_limit_mb}MB",
            # Each thread allocates its own buffers, and 64 threads would exceed the memory limit.
            "threads": thread_count or max(1, min(os.process_cpu_count() or 1, memory_limit_mb // 125)),
            "temp_directory": str(create_private_directory(work_dir) / f"{SPILL_DIRECTORY}-{uuid4().hex}"),
        }
    )
    try:
        db.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
        db.execute(_CONNECTION_SETTINGS)
        if path is not None:
            options = "TYPE duckdb, READ_ONLY" if read_only else "TYPE duckdb"
            db.execute(f"ATTACH {quote_literal(str(path))} AS stored ({options}); USE stored")
    except BaseException:
        db.close()
        raise
    return db


def create_cursor(db: Database) -> Database:
    """Return another connection to the tables of `db`, with temporary tables of its own."""
    cursor = db.cursor()
    sql = "SELECT database_name FROM duckdb_databases() WHERE NOT internal ORDER BY database_name <> 'stored'"
    cursor.execute(f"{_CONNECTION_SETTINGS}; USE {quote_identifier(cursor.execute(sql).fetchall()[0][0])}")
    return cursor


def quote_literal(text: str) -> str:
    """Return `text` as a DuckDB string literal, for statements that accept no parameters."""
    return "'" + text.replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted DuckDB identifier."""
    return '"' + name.replace('"', '""') + '"'


def query_ids(db: Database, sql: str, *parameters: object) -> set[int]:
    """Return the non-null values of the first column of `sql`."""
    return {row[0] for row in db.execute(sql, parameters).fetchall() if row[0] is not None}


def table_exists(db: Database, table: str) -> bool:
    """Return whether `table` is a stored or temporary table or view."""
    sql = "FROM information_schema.tables WHERE table_name = ? AND table_catalog IN (current_database(), 'temp')"
    return bool(db.execute(sql, [table]).fetchall())
