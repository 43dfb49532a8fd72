"""Running one pickled task in a Spark worker's Python process, and reading its outcome on the driver."""

import gc
import os
import pickle
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NamedTuple
from uuid import uuid4

import pyarrow as pa
lazy from pyspark import cloudpickle

from omop_topics.common.error_redaction import DEBUG_VARIABLE, redact_exceptions
from omop_topics.common.errors import UserError
from omop_topics.common.files import create_private_directory


@dataclass
class WorkerState:
    """What a worker's process keeps between tasks."""

    spill_directory: Path
    """Exists only while a task runs."""
    database_memory_mb: int = 1000
    cached_values: dict[str, Any] = field(default_factory=dict)
    """Discarded after a task that leaves files in `spill_directory`, since a cached database may own them."""
    frozen_module_count: int = 0


@cache
def get_worker_state() -> WorkerState:
    # Spark deletes its local directories with the executor, which covers a task that is killed.
    root = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or gettempdir()
    return WorkerState(Path(root, f"omop-topics-{uuid4().hex}"))


class _Failure(NamedTuple):
    """An exception without its traceback and causes. It is restored without calling its constructor."""

    error_type: type[Exception]
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]


def serialize_value(value: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "lz4") as stream:
        stream.write(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    content: bytes = sink.getvalue().to_pybytes()
    return content


def deserialize_value(content: bytes | pa.Buffer) -> Any:
    with pa.CompressedInputStream(pa.BufferReader(content), "lz4") as stream:
        return pickle.loads(stream.read_buffer())


@contextmanager
def _use_spill_directory(state: WorkerState) -> Iterator[None]:
    directory = create_private_directory(state.spill_directory)
    try:
        yield
    finally:
        if any(path.is_file() for path in directory.rglob("*")):
            state.cached_values.clear()
        shutil.rmtree(directory, ignore_errors=True)


def _freeze_new_modules(state: WorkerState) -> None:
    """Spark collects garbage after every task, which would take 0.1 s to traverse the imported libraries."""
    if state.frozen_module_count != len(sys.modules):
        state.frozen_module_count = len(sys.modules)
        gc.collect()
        gc.freeze()


def run_serialized_task(
    content: bytes, batches: Iterator[pa.RecordBatch], database_memory_mb: int, is_debugging: bool
) -> bytes:
    """Return the outcome of the task in `content` on `batches`. Spark would log a raised exception."""
    # Spark gives a task one core. It limits BLAS, OpenMP and Arrow itself, through OMP_NUM_THREADS.
    os.environ.update({"PYTHON_CPU_COUNT": "1", DEBUG_VARIABLE: "1" if is_debugging else ""})
    state = get_worker_state()
    state.database_memory_mb = database_memory_mb
    try:
        with redact_exceptions(), _use_spill_directory(state):
            return serialize_value(deserialize_value(content)(batches))
    except UserError as error:
        return serialize_value(_Failure(type(error), error.args, vars(error)))
    except Exception:  # Only when debugging.
        return serialize_value(_Failure(RuntimeError, (f"A Spark task failed:\n{traceback.format_exc()}",), {}))
    finally:
        _freeze_new_modules(state)


def read_outcome(content: pa.Buffer) -> Any:
    """Return the task's result from the output of `run_serialized_task`, or raise its exception."""
    outcome = deserialize_value(content)
    if isinstance(outcome, _Failure):
        error = outcome.error_type.__new__(outcome.error_type, *outcome.arguments)
        vars(error).update(outcome.attributes)
        raise error
    return outcome
