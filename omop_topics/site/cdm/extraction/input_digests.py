"""Digests of the tables that a site edits: its cohort entries and its own tables."""

from omop_topics.site.cdm.database import Database, quote_identifier, table_exists

COHORT_ENTRY = "cohort_entry"
_STORED_DIGEST = "cohort_entry_digest"


def compute_digest(db: Database, table: str) -> str | None:
    """Return a digest of the rows of `table` in any order, or None if it is absent. It is stored, so it uses MD5."""
    if not table_exists(db, table):
        return None
    columns = (
        ("person_id", "start_day", "end_day")
        if table == COHORT_ENTRY
        else db.sql(f"FROM {quote_identifier(table)}").columns
    )
    row = f"[{', '.join(f'{quote_identifier(column)}::VARCHAR' for column in columns)}]::VARCHAR"
    return str(
        db.execute(f"SELECT coalesce(sum(md5_number({row}) >> 64), 0) FROM {quote_identifier(table)}").fetchall()[0][0]
    )


def store_digest(db: Database, digest: str | None) -> None:
    """Store the digest of the cohort entries, whose rows are partitioned."""
    db.execute(f"CREATE OR REPLACE TABLE {_STORED_DIGEST} AS SELECT ?::VARCHAR AS digest", [digest])


def read_digest(db: Database, table: str) -> str | None:
    """Return the digest of `table` in a snapshot's database."""
    if table == COHORT_ENTRY and table_exists(db, _STORED_DIGEST):
        digest: str | None = db.execute(f"FROM {_STORED_DIGEST}").fetchall()[0][0]
        return digest
    return compute_digest(db, table)
