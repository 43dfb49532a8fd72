"""Site-wide properties of the data, which the first partition infers for all partitions."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Condition
from typing import Any, NamedTuple


class ReferenceValues:
    """The first partition's inferences. Other threads of its process can wait for each one."""

    def __init__(self, final_values: Mapping[Hashable, Any] | None = None) -> None:
        self._values, self._is_final = dict(final_values or {}), final_values is not None
        self._condition = Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReferenceValues, (self._values if self._is_final else None,)

    def publish_value(self, key: Hashable, value: Any) -> None:
        with self._condition:
            self._values[key] = value
            self._condition.notify_all()

    def finalize(self) -> None:
        with self._condition:
            self._is_final = True
            self._condition.notify_all()

    def wait_for_value(self, key: Hashable, infer: Callable[[], Any]) -> Any:
        """Return the value of `key`, or `infer()` if the first partition finishes without it."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_final or key in self._values)
        return self._values[key] if key in self._values else infer()


class _TaskState(NamedTuple):
    reference: ReferenceValues
    is_reference: bool
    values: dict[Hashable, Any]


_task_state: ContextVar[_TaskState | None] = ContextVar("task_state", default=None)


@contextmanager
def use_reference(reference: ReferenceValues, is_reference: bool) -> Iterator[None]:
    """Run one partition's task, which fills `reference` if `is_reference`, and otherwise reads it."""
    try:
        with _task_state.set(_TaskState(reference, is_reference, {})):
            yield
    finally:
        if is_reference:
            reference.finalize()


def is_reference_partition() -> bool:
    """Return whether the caller reads the first partition, or the whole cohort.

    A check that a table is not empty, or a statistical test, runs only there.
    """
    state = _task_state.get()
    return state is None or state.is_reference


def infer_once[T](key: Hashable, infer: Callable[[], T]) -> T:
    """Return a site-wide property of the data, such as a coding convention, as inferred on the first partition.

    All partitions then agree. `key` must identify the property within one task. A partition calls `infer` itself only
    if the first partition never asks for `key`. The call may wait for that partition, so it must hold no lock, and the
    value must not be modified.
    """
    if (state := _task_state.get()) is None:
        return infer()
    if key not in state.values:
        if state.is_reference:
            state.values[key] = infer()
            state.reference.publish_value(key, state.values[key])
        else:
            state.values[key] = state.reference.wait_for_value(key, infer)
    value: T = state.values[key]
    return value
