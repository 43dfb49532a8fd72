"""Table lookup on any SQLAlchemy dialect with `SELECT * FROM name WHERE 1 = 0`."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

import sqlalchemy
from sqlglot import exp

from omop_topics.site.cdm.sources.base import ColumnKind, build_missing_schema_error, build_table_expression, match_name

# Any other error, such as a missing privilege, must stop the run: a missing table is read as empty.
_MISSING_TABLE = re.compile(
    r"42P01|42S02|ORA-00942|TABLE_OR_VIEW_NOT_FOUND|Not found: Table|Invalid object name|no such table"
)
_MISSING_SCHEMA = re.compile(
    r"3F000|3D000|SCHEMA_NOT_FOUND|CATALOG_NOT_FOUND|NO_SUCH_CATALOG|Not found: Dataset"
    r"|(?i:schema|database) ['\"].*['\"] does not exist|cross-database references are not implemented"
)
_NUMBER_TYPE = re.compile(r"(db_type_)?((tiny|small|big)?int(eger|64)?|number|(big)?numeric|decimal|float(64)?|double)")
_DATE_TYPE = re.compile(r"(db_type_)?(date|datetime|timestamp\w*)")
POSTGRES_KINDS: dict[int, ColumnKind] = {
    **dict.fromkeys((20, 21, 23, 700, 701, 1700), "number"),
    **dict.fromkeys((1082, 1114, 1184), "date"),
}
"""Column kinds by PostgreSQL type OID."""
_KINDS_BY_CODE: dict[str, dict[int, ColumnKind]] = {
    "postgres": POSTGRES_KINDS,
    "redshift": POSTGRES_KINDS,
    "snowflake": {**dict.fromkeys((0, 1), "number"), **dict.fromkeys((3, 4, 6, 7, 8), "date")},
}

type TablePath = tuple[str, ...]
type Description = Sequence[Sequence[Any]]


def get_column_kind(dialect: str, type_code: Any) -> ColumnKind:
    """Classify a DB-API `type_code`: a number, a name or a class. "other" is always safe, and only filters less."""
    if isinstance(type_code, int):
        return _KINDS_BY_CODE.get(dialect, {}).get(type_code, "other")
    name = str(getattr(type_code, "__name__", getattr(type_code, "name", type_code))).lower()
    return "number" if _NUMBER_TYPE.fullmatch(name) else "date" if _DATE_TYPE.fullmatch(name) else "other"


class TableFinder:
    """Tries a name as written, in lower case and in upper case. The catalog only supplies mixed-case spellings."""

    def __init__(self, connection: sqlalchemy.Connection, dialect: str) -> None:
        self.connection, self.dialect = connection, dialect
        self.inspector = sqlalchemy.inspect(connection)
        self.resolved_schemas: dict[TablePath, TablePath] = {}
        self._tables_by_schema: dict[TablePath, list[str]] = {}

    def find_table(self, schema: TablePath, name: str) -> tuple[TablePath, Description] | None:
        """Return the table's path as the database spells it and its cursor description, or None if it is absent."""
        has_schema = schema in self.resolved_schemas
        schemas = [self.resolved_schemas[schema]] if has_schema else list(product(*map(_list_spellings, schema)))
        listed_schemas = self._list_schemas(schema[:-1]) if schema and not has_schema else []
        listed_schema = match_name(schema[-1], listed_schemas) if listed_schemas else None
        if listed_schema:
            schemas = list(product(*map(_list_spellings, (*schema[:-1], listed_schema))))
        may_have_schema = False
        listed_table_error: Exception | None = None
        for candidate in schemas:
            listed_table = match_name(name, self._list_tables(candidate))
            for table in _list_spellings(listed_table or name):
                try:
                    description = self._describe_table((*candidate, table))
                except Exception as error:  # SQLAlchemy does not wrap every driver's errors.
                    cause = getattr(error, "orig", None) or error
                    text = f"{getattr(cause, 'pgcode', '')} {cause}"
                    if not (_MISSING_TABLE.search(text) or _MISSING_SCHEMA.search(text)):
                        raise
                    self.connection.rollback()
                    may_have_schema |= not _MISSING_SCHEMA.search(text)
                    if listed_table:  # A view of a missing table gives the same error as a missing table.
                        listed_table_error = listed_table_error or error
                else:
                    self.resolved_schemas[schema] = candidate
                    return (*candidate, table), description
        if listed_table_error:
            raise listed_table_error
        if not may_have_schema or (listed_schemas and not listed_schema):
            raise build_missing_schema_error(schema)
        return None

    def _describe_table(self, path: TablePath) -> Description:
        select = exp.select("*").from_(build_table_expression(path)).where("1 = 0")
        with self.connection.exec_driver_sql(
            select.sql(self.dialect), execution_options={"no_parameters": True}
        ) as result:
            return list(result.cursor.description)

    def _list_schemas(self, catalog: TablePath) -> list[str]:
        if not catalog:
            return self._list_names(self.inspector.get_schema_names)
        if self.dialect == "redshift":  # Its information_schema lists only the schemas that the account owns.
            return []
        table = exp.table_("SCHEMATA", "INFORMATION_SCHEMA", catalog[0])
        sql = exp.select("SCHEMA_NAME").from_(table).sql(self.dialect)
        return self._list_names(lambda: self.connection.exec_driver_sql(sql).scalars(), is_normalized=False)

    def _list_tables(self, schema: TablePath) -> list[str]:
        if schema not in self._tables_by_schema:
            owner, inspector = ".".join(schema) or None, self.inspector
            names = self._list_names(lambda: inspector.get_table_names(owner) + inspector.get_view_names(owner))
            # BigQuery lists dataset.table.
            self._tables_by_schema[schema] = [name.rpartition(".")[2] for name in names]
        return self._tables_by_schema[schema]

    def _list_names(self, list_names: Callable[[], Iterable[str]], is_normalized: bool = True) -> list[str]:
        """Return names from the catalog, or none if the dialect cannot list them."""
        try:
            names = list(list_names())
        except Exception:
            self.connection.rollback()
            return []
        dialect = self.connection.dialect
        # SQLAlchemy reports Oracle's and Snowflake's upper-case names in lower case.
        if is_normalized and dialect.requires_name_normalize:
            return [str(dialect.denormalize_name(name)) for name in names]
        return names


def _list_spellings(name: str) -> list[str]:
    return list(dict.fromkeys((name, name.lower(), name.upper())))
