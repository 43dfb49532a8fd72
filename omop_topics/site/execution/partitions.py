"""Values that are partitioned by person, and the tasks that run on them.

A task is a pure function of one partition, and returns a partial result that the caller merges in index order. Each
partition is a random sample of the cohort. Partitions depend only on the data, and not on the engine or its workers.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from omop_topics.common.errors import UserError
from omop_topics.common.progress import Message, collect_messages, emit_messages, track_progress
from omop_topics.site.execution.engine import Engine, LocalEngine
from omop_topics.site.execution.inferences import ReferenceValues, use_reference
from omop_topics.site.execution.memory import release_free_memory
from omop_topics.site.execution.row_store import RowStore


class _Outcome[R](NamedTuple):
    result: R
    reference: ReferenceValues | None
    """Only from the first partition, and only if the others depend on it."""
    messages: list[Message]


def _run_task[T, R](
    load: Callable[[Any], AbstractContextManager[T]],
    task: Callable[[T], R],
    reference: ReferenceValues | None,
    indexed_item: tuple[int, Any],
) -> _Outcome[R]:
    index, item = indexed_item
    with (
        use_reference(reference or ReferenceValues(), reference is None or index == 0),
        collect_messages() as messages,
        load(item) as value,
    ):
        return _Outcome(task(value), reference if index == 0 else None, messages)


@contextmanager
def _load_and_convert[T, U](
    load: Callable[[Any], AbstractContextManager[T]], convert: Callable[[T], U], item: Any
) -> Iterator[U]:
    with load(item) as value:
        yield convert(value)


def _store_result[T](scratch: RowStore, task: Callable[[T], Any], value: T) -> tuple[str, bytes]:
    name, content = uuid4().hex, pickle.dumps(task(value), pickle.HIGHEST_PROTOCOL)
    with scratch.open_output(name) as sink:
        sink.write(content)
    return name, hashlib.sha256(content).digest()


def _load_result(scratch: RowStore, item: tuple[str, bytes]) -> AbstractContextManager[Any]:
    name, digest = item
    with scratch.open_input(name) as source:
        content = source.read()
    # Unpickling runs code, and other accounts may be able to write to a cluster's storage.
    if hashlib.sha256(content).digest() != digest:
        raise UserError("A temporary file beside the snapshot was changed by another program. Run the command again.")
    return nullcontext(pickle.loads(content))


@dataclass(frozen=True, repr=False)
class Partitioned[T]:
    """One value of type T for each partition. On Spark, tasks and their results are pickled."""

    items: Sequence[Any]
    load: Callable[[Any], AbstractContextManager[T]] = nullcontext
    """Opens the value of one of `items`, where the task runs."""
    engine: Engine = field(default_factory=LocalEngine)
    scratch: RowStore | None = None
    """Where `transform` stores its values. If None, they stay in memory."""
    has_reference: bool = False
    """Whether only the first partition infers properties for `infer_once`. Otherwise each infers its own."""

    @classmethod
    def from_value(cls, value: T) -> Partitioned[T]:
        """Return `value`, which is in this process, as the only partition."""
        return cls([value])

    def __len__(self) -> int:
        return len(self.items)

    def head(self, partition_count: int) -> Partitioned[T]:
        """Return the first partitions, which are a random sample of the cohort."""
        return replace(self, items=self.items[:partition_count])

    def convert[U](self, function: Callable[[T], U]) -> Partitioned[U]:
        """Return a view whose values are `function(value)`, which every task computes again."""
        load = partial(_load_and_convert, self.load, function)
        return Partitioned(self.items, load, self.engine, self.scratch, self.has_reference)

    def map[R](self, task: Callable[[T], R], description: str = "Processing partitions") -> Iterator[R]:
        """Yield `task(value)` for each partition, in index order. Each distinct message of the tasks is logged once."""
        logged_messages: set[Message] = set()
        with track_progress(description, len(self)) as advance:
            for outcome in self._run_tasks(task):
                emit_messages([message for message in outcome.messages if message not in logged_messages])
                logged_messages.update(outcome.messages)
                advance(1)
                yield outcome.result
        if self.scratch is not None:
            release_free_memory()

    def _run_tasks[R](self, task: Callable[[T], R]) -> Iterator[_Outcome[R]]:
        items, reference = list(enumerate(self.items)), ReferenceValues() if self.has_reference else None
        # Tasks in other processes cannot wait for the first partition's inferences, so they start after it.
        if self.has_reference and not isinstance(self.engine, LocalEngine):
            (outcome,) = self.engine.run_tasks(partial(_run_task, self.load, task, reference), items[:1])
            items, reference = items[1:], outcome.reference
            yield outcome
            del outcome
        if items:
            with closing(self.engine.run_tasks(partial(_run_task, self.load, task, reference), items)) as outcomes:
                yield from outcomes

    def transform[U](self, task: Callable[[T], U], description: str = "Processing partitions") -> Partitioned[U]:
        """Return `task(value)` for each partition, computed once and stored for later tasks. It must be picklable."""
        if self.scratch is None:
            return Partitioned(list(self.map(task, description)), engine=self.engine)
        self.scratch.create_directory()
        items = list(self.map(partial(_store_result, self.scratch, task), description))
        return Partitioned(items, partial(_load_result, self.scratch), self.engine, self.scratch)
