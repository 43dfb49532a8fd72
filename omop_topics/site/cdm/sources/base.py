"""The interface of a CDM source: table lookup, and SELECT results as Arrow batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
from sqlglot import exp

from omop_topics.common.errors import UserError
from omop_topics.site.execution.engine import Engine

RETRY_HINT = "Run the same command again."

type ColumnKind = Literal["number", "date", "other"]


class ExtractionInterruptedError(UserError):
    """The read failed for a reason other than the data, so the tables already stored remain valid."""


@dataclass(frozen=True)
class SourceColumn:
    name: str
    kind: ColumnKind
    """Only numbers and dates can be compared in the source without conversion."""


@dataclass(frozen=True)
class SourceTable:
    path: tuple[str, ...]
    """The optional catalog, optional schema and table name, in the source's spelling."""
    columns: Mapping[str, SourceColumn]
    """Keyed by `normalize_column_name`."""

    @classmethod
    def from_columns(cls, path: Sequence[str], columns: Iterable[SourceColumn]) -> SourceTable:
        return cls(tuple(path), {normalize_column_name(column.name): column for column in columns})


class Source(ABC):
    dialect: str
    """sqlglot's name for the engine's SQL."""
    ids_per_list = 1000
    """Oracle's maximum length of an IN list."""
    quotes_names = True
    """Whether to quote identifiers. They have the source's spelling, so quoted names match exactly."""
    epoch_dates = False
    """Whether a number in a date column counts seconds since 1970."""
    has_snapshot_isolation = False
    """Whether every query sees the data as of one point in time."""

    @property
    def ids_per_query(self) -> int:
        """SQL Server may fail to plan a statement with many thousands of listed values."""
        return 2000 if self.dialect == "tsql" else 10 * self.ids_per_list

    @abstractmethod
    def get_description(self) -> str:
        """Return the kind of source, for messages, without a host or path."""

    @abstractmethod
    def find_table(self, schema: Sequence[str], name: str, columns: Sequence[str]) -> SourceTable | None:
        """Return the table `name`, matched case-insensitively, or None. `columns` identify a file's header row."""

    @abstractmethod
    def read_batches(self, sql: str, subject: str) -> Generator[pa.Table]:
        """Yield the rows of `sql` in batches of bounded size. `subject` is the table name for error messages."""

    def prefetch_batches(self, sql: str, subject: str) -> Generator[pa.Table]:
        """Yield the batches of `sql`, reading the next one in a thread while the caller stores the current one."""
        with closing(self.read_batches(sql, subject)) as batches, ThreadPoolExecutor(1) as executor:
            next_batch = executor.submit(next, batches, None)
            try:
                while (batch := next_batch.result()) is not None:
                    next_batch = executor.submit(next, batches, None)
                    yield batch
            finally:
                if not next_batch.done():
                    self.cancel_query()

    def use_engine(self, engine: Engine) -> None:  # noqa: B027
        """Let `map_batches` run its tasks on `engine`, if the rows are there."""

    def map_batches[R](self, sql: str, subject: str, task: Callable[[Iterator[pa.Table]], R]) -> list[R]:
        """Return the results of `task` on disjoint parts of the rows of `sql`. A cluster runs it where the rows are."""
        with closing(self.prefetch_batches(sql, subject)) as batches:
            return [task(batches)]

    @abstractmethod
    def close(self) -> None: ...

    def cancel_query(self) -> None:  # noqa: B027
        """Cancel the running query from another thread, if the engine supports it."""

    def get_file_stamp(self) -> str:
        """Return the current sizes and modification times of the source's files, or "" for a server."""
        return ""

    def can_write(self, table: SourceTable) -> bool:
        """Return whether the account is known to have write privileges on `table`."""
        return False


def normalize_column_name(name: str) -> str:
    return "_".join(name.lower().split())


def split_name(name: str | None) -> tuple[str, ...]:
    """Return the components of "catalog.schema", without enclosing quotes or brackets."""
    return tuple(part.strip(' "`[]') for part in name.split(".")) if name else ()


def build_table_expression(path: Sequence[str]) -> exp.Table:
    """Return the quoted table reference for `path`: catalog, schema and table, of which the first two are optional."""
    identifiers = (exp.to_identifier(part, quoted=True) for part in reversed(path))
    return exp.Table(**dict(zip(("this", "db", "catalog"), identifiers, strict=False)))


def match_name(requested_name: str, names: Iterable[str]) -> str | None:
    """Return `requested_name` if it is in `names`, else its unique case-insensitive match, else None."""
    matches = sorted({name for name in names if name.lower() == requested_name.lower()})
    if requested_name in matches:
        return requested_name
    if len(matches) > 1:
        raise UserError(f"The CDM has both {' and '.join(matches)}, which differ only in case. Remove or rename one.")
    return matches[0] if matches else None


def build_missing_schema_error(schema: Sequence[str]) -> UserError:
    return UserError(
        f"The database has no schema {'.'.join(schema)!r} that this account can see. Check cdm_schema, "
        "vocabulary_schema and any table named in site.toml, and the account's privileges."
    )


def build_query_error(subject: str, code: str) -> ExtractionInterruptedError:
    return ExtractionInterruptedError(
        f"The database failed while reading {subject} ({code}). Its own message is not shown, because it may "
        f"quote patient data; `omop-topics site sql` prints the query for your DBA. Once the cause is "
        "fixed, run the same command again."
    )
