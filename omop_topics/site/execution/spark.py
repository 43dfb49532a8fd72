"""The engine that runs tasks on Apache Spark, as mapInArrow on a classic or a Spark Connect session."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from threading import Event, Thread
from typing import Any
from uuid import uuid4

import pyarrow as pa

from omop_topics.common.error_redaction import DEBUG_VARIABLE
from omop_topics.common.errors import UserError
from omop_topics.common.version import __version__
from omop_topics.site.execution.row_store import RowStore
from omop_topics.site.execution.spark_sessions import (
    CONNECT_SCHEME,
    Session,
    build_cdm_url,
    get_error_code,
    get_shared_session,
    is_active_session,
    suppress_query_logs,
)
from omop_topics.site.execution.worker import deserialize_value, read_outcome, serialize_value
from omop_topics.study.settings import SiteSettings

FIRST_JOB_ITEM_COUNT = 16
MAX_JOB_ITEM_COUNT = 1024
TASKS_PER_CORE, MAX_ITEMS_PER_TASK = 2, 8
"""Starting a Spark task takes longer than many of the steps that it runs, so it runs several items."""
MAX_JOB_BYTES = 96 * 2**20
"""About the size of one job's compressed items and results, which the driver holds at once."""
PROBE_TIMEOUT_SECONDS = 300
_PROBE_FILE = "probe"
_OUTCOME_SCHEMA = "index int, version string, outcome binary"
_WORKER_HINT = (
    "Install this version on every worker, and name its Python in PYSPARK_PYTHON or, with Spark Connect, on the server."
)


def _build_worker_function(
    content: bytes, database_memory_mb: int
) -> Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]]:
    """Return the function for mapInArrow. It is pickled by value, so it also runs where omop-topics is missing."""
    driver_version, is_debugging = __version__, bool(os.environ.get(DEBUG_VARIABLE))

    def run_on_worker(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        try:
            from omop_topics.common.version import __version__ as version
        except ImportError:
            version = ""
        outcome = b""
        if version == driver_version:
            from omop_topics.site.execution.worker import run_serialized_task

            outcome = run_serialized_task(content, batches, database_memory_mb, is_debugging)
        index = pa.array([TaskContext.get().partitionId()], pa.int32())
        yield pa.record_batch({"index": index, "version": [version], "outcome": [outcome]})

    return run_on_worker


def _run_items[T, R](
    task: Callable[[T], R], items: Mapping[int, bytes], batches: Iterator[pa.RecordBatch]
) -> list[bytes]:
    indices = [index for batch in batches for index in batch[0].to_pylist()]
    return [serialize_value(task(deserialize_value(items[index]))) for index in indices]


def _write_probe_reply(store: RowStore, batches: Iterator[pa.RecordBatch]) -> str | None:
    """Copy the driver's probe file, and return the copy's name, or None if `store` cannot be read or written."""
    for _ in batches:  # Spark does not reuse a process that leaves input unread.
        pass
    name = uuid4().hex
    with suppress(OSError):
        with store.open_input(_PROBE_FILE) as source, store.open_output(name) as sink:
            sink.write(source.read())
        return name
    return None


@contextmanager
def _translate_job_errors() -> Iterator[None]:
    try:
        with suppress_query_logs():
            yield
    except UserError:
        raise
    except Exception as error:  # From PySpark, gRPC or Py4J.
        if "PYTHON_VERSION_MISMATCH" in str(error) or "Cannot run program" in str(error):
            raise UserError(f"Spark's workers lack the Python of omop-topics {__version__}. {_WORKER_HINT}") from None
        raise UserError(
            f"A Spark job failed ({get_error_code(error)}). Spark's message is not shown, because it may quote patient "
            "data. Check the cluster's logs for lost workers or a lack of memory, and run the same command again."
        ) from None


class SparkEngine:
    def __init__(self, site: SiteSettings) -> None:
        self._site = site
        self.properties = site.execution.config
        self._core_count = 0
        """The cluster's, once `validate_cluster` has succeeded."""

    @property
    def is_on_cdm_cluster(self) -> bool:
        """Whether `session` can query the CDM. A process has at most one session on a master, the active one."""
        cdm, url = self._site.cdm, self._site.execution.url
        if cdm.startswith(CONNECT_SCHEME):
            return url in (None, cdm)
        return is_active_session(cdm) and not (url or "").startswith(CONNECT_SCHEME)

    @cached_property
    def session(self) -> Session:
        """Opened on first use, because some commands run no task."""
        site = self._site
        url = site.execution.url
        if self.is_on_cdm_cluster and url in (None, site.cdm):
            url = build_cdm_url(site.cdm, site.connect)
        if url is None:
            raise UserError(
                'Set url under [execution] in site.toml, since cdm is not in Spark: "spark://host:7077", '
                '"sc://host:15002", "local[4]" or "spark://active".'
            )
        return get_shared_session(url, self.properties)

    def run_tasks[T, R](self, task: Callable[[T], R], items: Sequence[T], /) -> Generator[R]:
        self.validate_cluster()
        start, item_count, max_item_bytes = 0, FIRST_JOB_ITEM_COUNT, 1
        while start < len(items):
            stop = min(start + item_count, len(items))
            job_items = {index: serialize_value(items[index]) for index in range(start, stop)}
            task_count = max(min(stop - start, TASKS_PER_CORE * self._core_count), (stop - start) // MAX_ITEMS_PER_TASK)
            with _translate_job_errors():
                # A range has no shuffle, so adaptive execution cannot merge its partitions.
                indices = self.session.range(start, stop, 1, task_count)
                outcomes = self._run_job(indices, partial(_run_items, task, job_items))
            for item, result in zip(job_items.values(), chain.from_iterable(map(read_outcome, outcomes)), strict=True):
                max_item_bytes = max(max_item_bytes, len(item) + len(result))
                yield deserialize_value(result)
            del outcomes, result
            start, item_count = stop, min(max(MAX_JOB_BYTES // max_item_bytes, 2), MAX_JOB_ITEM_COUNT)

    def map_rows[R](self, data_frame: Any, task: Callable[[Iterator[pa.RecordBatch]], R]) -> list[R]:
        """Return the result of `task` on each partition of `data_frame`. The caller translates Spark's exceptions."""
        return [read_outcome(outcome) for outcome in self._run_job(data_frame, task)]

    def _run_job(self, data_frame: Any, task: Callable[[Iterator[pa.RecordBatch]], Any]) -> list[pa.Buffer]:
        function = _build_worker_function(serialize_value(task), self._site.database_memory_mb)
        rows = data_frame.mapInArrow(function, _OUTCOME_SCHEMA).toArrow()
        for version in set(rows["version"].to_pylist()) - {__version__}:
            worker_package = f"omop-topics {version}" if version else "no omop-topics"
            raise UserError(f"A Spark worker has {worker_package}, and this is version {__version__}. {_WORKER_HINT}")
        return [rows["outcome"][index].as_buffer() for index in rows["index"].to_numpy().argsort()]

    def validate_cluster(self) -> None:
        """Raise UserError unless tasks start, have this version, and share snapshot_dir with the driver."""
        if self._core_count:
            return
        location = self._site.execution.snapshot_dir
        assert location is not None
        store = RowStore(f"{location.rstrip('/')}/omop-topics-probe-{uuid4().hex}")
        try:
            if "://" not in location:
                Path(location).mkdir(mode=0o770, parents=True, exist_ok=True)
            store.create_directory()
            with store.open_output(_PROBE_FILE) as sink:
                sink.write(_PROBE_FILE.encode())
        except (OSError, pa.ArrowException) as error:
            raise UserError(
                f"This machine cannot write to snapshot_dir under [execution] in site.toml ({type(error).__name__}). "
                "Check the path or URI, and this account's permissions."
            ) from None
        try:
            with _translate_job_errors(), _limit_job_time(self.session):
                # By default a range has one partition for each of the cluster's cores.
                names = self.map_rows(self.session.range(MAX_JOB_ITEM_COUNT), partial(_write_probe_reply, store))
            if not all(name and _is_readable(store, name) for name in names):
                raise UserError(
                    "Spark's workers and this machine do not share snapshot_dir under [execution] in site.toml. Each "
                    "must be able to read and write the other's files there, at the same path or URI."
                )
        finally:
            store.delete_directory()
        self._core_count = len(names)


@contextmanager
def _limit_job_time(session: Session) -> Iterator[None]:
    """Cancel the block's jobs after PROBE_TIMEOUT_SECONDS. Spark would wait for free workers indefinitely."""
    tag, has_expired, has_finished = uuid4().hex, Event(), Event()
    if not hasattr(session, "sparkContext"):
        add_tag, remove_tag, cancel_jobs = session.addTag, session.removeTag, session.interruptTag
    else:  # A classic session's own tags are invisible to other threads.
        context = session.sparkContext
        add_tag, remove_tag, cancel_jobs = context.addJobTag, context.removeJobTag, context.cancelJobsWithTag

    def cancel_after_timeout() -> None:
        while not has_finished.wait(1 if has_expired.is_set() else PROBE_TIMEOUT_SECONDS):
            has_expired.set()
            cancel_jobs(tag)

    add_tag(tag)
    Thread(target=cancel_after_timeout, daemon=True).start()
    try:
        yield
    except Exception:
        if not has_expired.is_set():
            raise
        raise UserError(
            f"Spark ran no task in {PROBE_TIMEOUT_SECONDS} seconds. Check that the cluster has workers with free "
            "cores and memory, and that they can reach the driver."
        ) from None
    finally:
        has_finished.set()
        remove_tag(tag)


def _is_readable(store: RowStore, name: str) -> bool:
    with suppress(OSError), store.open_input(name) as source:
        return bool(source.read() == _PROBE_FILE.encode())
    return False
