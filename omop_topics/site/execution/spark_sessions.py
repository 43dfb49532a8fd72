"""Spark sessions: the active one, one through Spark Connect, or one that this process starts on a master."""

import atexit
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote

lazy from pyspark.errors import PySparkException
lazy from pyspark.sql import SparkSession
lazy from pyspark.sql.connect.client.retries import DefaultPolicy
lazy from pyspark.sql.connect.session import SparkSession as ConnectSession

from omop_topics.common.errors import UserError
from omop_topics.study.settings import PASSWORD_VARIABLE

type Session = Any
"""A classic or a Spark Connect SparkSession."""

ACTIVE_SESSION = "spark://active"
CONNECT_SCHEME = "sc://"
_DEFAULT_PROPERTIES = frozendict(
    {
        "spark.app.name": "omop-topics",
        # The web UI shows queries, with their lists of person ids, and the log quotes the values that Spark rejects.
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "65536",
        # Filtering by a large cohort then needs no sort. A broadcast is faster, but exhausts the driver's heap.
        "spark.sql.adaptive.maxShuffledHashJoinLocalMapThreshold": "64m",
    }
)
_LOCAL_PROPERTIES = frozendict({"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"})
_connect_sessions: dict[str, Session] = {}
_startup_properties: dict[str, str] = {}
"""Those with which this process started Spark, which may report them in another form."""


def is_active_session(url: str) -> bool:
    return url.rstrip("/") == ACTIVE_SESSION


def require_pyspark() -> None:
    if find_spec("pyspark") is None:
        raise UserError("Spark requires PySpark: pip install 'omop-topics[spark]'.")


def build_cdm_url(url: str, options: Mapping[str, Any]) -> str:
    """Return `url` with `options`, and the token from the environment, if it is for Spark Connect."""
    if not url.startswith(CONNECT_SCHEME):
        return url
    parameters = dict(options)
    if (token := os.environ.get(PASSWORD_VARIABLE)) and ";token=" not in url:
        parameters.setdefault("token", token)
    suffix = "".join(f";{key}={quote(_format_value(value), safe='')}" for key, value in parameters.items())
    return f"{url}{'' if '/' in url.removeprefix(CONNECT_SCHEME) else '/'}{suffix}"


def _format_value(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def get_active_session() -> Session:
    try:
        return SparkSession.active()
    except PySparkException:
        raise UserError(
            f'"{ACTIVE_SESSION}" in site.toml needs a running SparkSession, and this process has none. '
            "Call omop-topics from Python in that session, or give a Spark Connect URL (sc://)."
        ) from None


def connect_session(url: str) -> Session:
    """Return a new Spark Connect session, which the caller closes."""
    try:
        session = ConnectSession(url)
        # By default PySpark retries an unreachable address for ten minutes.
        default_policies = session.client.get_retry_policies()
        session.client.set_retry_policies([DefaultPolicy(max_retries=3)])
        session.version  # noqa: B018
        session.client.set_retry_policies(default_policies)
    except Exception as error:
        raise UserError(
            f"Could not connect to Spark ({type(error).__name__}). Check the sc:// URL and [connect] in site.toml, "
            f"that the cluster is running, the token in {PASSWORD_VARIABLE}, and that "
            "'omop-topics[spark]' is installed."
        ) from None
    return session


def close_session(session: Session) -> None:
    """Close a Spark Connect session, without waiting for a server that is gone."""
    with suppress(Exception):
        session.client.set_retry_policies([])
        session.stop()


def get_shared_session(url: str, properties: Mapping[str, Any]) -> Session:
    """Return this process's session for `url`, with `properties` set. Reusing it keeps the workers' processes warm."""
    require_pyspark()
    if url.startswith(CONNECT_SCHEME):
        if (session := _connect_sessions.get(url)) is None or not _is_open(session):
            session = _connect_sessions[url] = connect_session(url)
            atexit.register(close_session, session)
    else:
        session = (
            get_active_session() if is_active_session(url) else _start_session(url, _format_properties(properties))
        )
    set_properties(session, properties)
    return session


def _format_properties(properties: Mapping[str, Any]) -> dict[str, str]:
    return {key: _format_value(value) for key, value in properties.items()}


def set_properties(session: Session, properties: Mapping[str, Any]) -> None:
    for key, value in _format_properties(properties).items():
        try:
            if _startup_properties.get(key) != value and session.conf.get(key, None) != value:
                session.conf.set(key, value)
        except PySparkException:
            raise UserError(
                f"The property {key} under [execution.config] in site.toml cannot be set on a running Spark. "
                "Set it on the cluster, and remove it here."
            ) from None


def _is_open(session: Session) -> bool:
    """Return whether the server still has `session`. It closes those that are idle."""
    try:
        return bool(session.version)
    except PySparkException:
        return False


def _start_session(master_url: str, properties: Mapping[str, str]) -> Session:
    with suppress(PySparkException):
        if (session := SparkSession.active()).conf.get("spark.master", None) == master_url:
            return session
        raise UserError(
            "This process has a SparkSession on another master than url under [execution] in site.toml. "
            f'Stop that session, or set url = "{ACTIVE_SESSION}" to use it.'
        )
    # Spark's default is the first python3 on the PATH, which is seldom the environment that has omop-topics.
    os.environ.setdefault("PYSPARK_PYTHON", properties.get("spark.pyspark.python", sys.executable))
    defaults = {**_DEFAULT_PROPERTIES, **(_LOCAL_PROPERTIES if master_url.startswith("local") else {})}
    _startup_properties.clear()
    try:
        session = SparkSession.builder.master(master_url).config(map={**defaults, **properties}).getOrCreate()
    except Exception as error:  # From PySpark or Py4J.
        raise UserError(
            f"Could not start Spark ({get_error_code(error)}). Check url and config under [execution] in site.toml, "
            "that the master is running, and that Java 17 or later is installed."
        ) from None
    _startup_properties.update(properties)
    return session


def get_error_code(error: Exception) -> str:
    """Return Spark's error condition or the root cause's class name, without the message, which may quote a row."""
    if (cause := getattr(error, "java_exception", None)) is not None:
        while cause.getCause() is not None:
            cause = cause.getCause()
        return str(cause.getClass().getSimpleName())
    return (error.getCondition() if hasattr(error, "getCondition") else None) or type(error).__name__


@contextmanager
def suppress_query_logs() -> Iterator[None]:
    """Stop PySpark from logging a failed query's message, which may quote a row."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    loggers = [logging.getLogger(name) for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger")]
    for logger in loggers:
        logger.addFilter(reject_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(reject_record)
