"""Parsing of the database URL in site.toml, and its SQLAlchemy engine. No message contains the URL or [connect]."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

import sqlalchemy
from sqlalchemy import URL, Engine, NullPool
from sqlalchemy.exc import ArgumentError, NoSuchModuleError
from sqlalchemy.util import get_cls_kwargs

from omop_topics.common.errors import UserError
from omop_topics.study.settings import PASSWORD_VARIABLE

_DRIVER_PACKAGES = {
    "mssql": "pyodbc",
    "oracle": "oracledb",
    "snowflake": "snowflake-sqlalchemy",
    "redshift": "sqlalchemy-redshift",
    "bigquery": "sqlalchemy-bigquery",
    "databricks": "databricks-sqlalchemy",
}


MAX_DRIVER_MESSAGE_LENGTH = 500


def parse_database_url(url_text: str) -> URL:
    try:
        url = sqlalchemy.make_url(url_text.strip())
    except ArgumentError, ValueError:
        url = None
    # An @ in a password ends the password early, and the rest would be looked up as a host.
    if url is None or "@" in (url.host or ""):
        raise UserError(
            "cdm in site.toml is not a valid URL. Write it as postgresql://user@host:5432/database, "
            f"and put the password in the environment variable {PASSWORD_VARIABLE}."
        )
    password = os.environ.get(PASSWORD_VARIABLE)
    url = url.set(drivername=url.drivername.lower())
    return url.set(password=password) if password and not url.password else url


def create_engine(url: URL, options: Mapping[str, Any] | None = None) -> Engine:
    """Pass each of `options` to the dialect if it declares it (thick_mode, credentials_path), else to the driver."""
    options = options or {}
    try:
        dialect_keys = get_cls_kwargs(url.get_dialect())
        return sqlalchemy.create_engine(
            url,
            poolclass=NullPool,
            connect_args={key: value for key, value in options.items() if key not in dialect_keys},
            **{key: value for key, value in options.items() if key in dialect_keys},
        )
    except (NoSuchModuleError, ModuleNotFoundError) as error:
        package = _DRIVER_PACKAGES.get(url.get_backend_name(), "the driver")
        module = f" (no module {error.name})" if isinstance(error, ModuleNotFoundError) else ""
        raise UserError(
            f"The driver for {url.drivername}:// is not installed{module}. Install {package}, or the driver that "
            "the URL names after its +, in the same environment as omop-topics."
        ) from None
    except ImportError as error:
        raise UserError(
            f"The driver for {url.drivername}:// is installed but cannot be loaded: {error}. "
            "Install the system library that it needs, such as unixODBC for pyodbc."
        ) from None
    except Exception as error:  # BigQuery loads its credentials here, and Oracle its client library.
        raise build_connection_error(error, url, options) from None


def build_connection_error(error: Exception, url: URL, options: Mapping[str, Any]) -> UserError:
    return UserError(
        f"Could not connect to the database. {describe_driver_error(error, url, options)} Check cdm and [connect] in "
        f"site.toml, the network, and the password in the environment variable {PASSWORD_VARIABLE}."
    )


def describe_driver_error(error: Exception, url: URL, options: Mapping[str, Any]) -> str:
    """Return the text of a connection error, which cannot contain a row, with `url` and `options` values redacted."""
    cause = getattr(error, "orig", None) or error
    settings = [url.password, url.username, url.host, url.port, url.database, url.query, options]
    values = set(_flatten_values([*settings, os.environ.get(PASSWORD_VARIABLE)]))
    spellings = {text for value in values for text in (value, repr(value)[1:-1], quote(value), quote_plus(value))}
    # A short value, such as 1, is also part of unrelated words and error codes.
    patterns = [
        re.escape(text) if len(text) > 5 else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(spellings - {""}, key=len, reverse=True)
    ]
    message = re.sub("|".join(patterns), "***", str(cause), flags=re.IGNORECASE) if patterns else str(cause)
    return f"The driver reports: {' '.join(message.split())[:MAX_DRIVER_MESSAGE_LENGTH] or type(cause).__name__}"


def _flatten_values(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for element in value.values() if isinstance(value, Mapping) else value:
            yield from _flatten_values(element)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
        # An ODBC or libpq connection string holds several values.
        yield from re.findall(r"=\s*[{']?([^;\s}']+)", str(value))
