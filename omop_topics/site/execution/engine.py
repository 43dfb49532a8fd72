"""The interface of an execution engine, and the engine that uses this machine's cores."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from omop_topics.study.settings import BASE_MEMORY_MB, MEMORY_PER_TASK_MB, SiteSettings, get_core_count
lazy from omop_topics.site.execution.spark import SparkEngine


class Engine(Protocol):
    def run_tasks[T, R](self, task: Callable[[T], R], items: Sequence[T], /) -> Generator[R]:
        """Yield `task(item)` for each of `items`, in order. A task may run more than once, in another process."""


@dataclass(frozen=True)
class LocalEngine:
    """Runs tasks on threads. DuckDB, Arrow, NumPy and the Numba kernels release the GIL."""

    thread_count: int = 1

    @classmethod
    def from_site(cls, site: SiteSettings) -> LocalEngine:
        """Return the engine with as many threads as the cores and `memory_limit_mb` allow."""
        return cls(max(1, min(get_core_count(), (site.memory_limit_mb - BASE_MEMORY_MB) // MEMORY_PER_TASK_MB)))

    def run_tasks[T, R](self, task: Callable[[T], R], items: Sequence[T], /) -> Generator[R]:
        if min(self.thread_count, len(items)) <= 1:
            yield from map(task, items)
        else:
            yield from map_in_threads(task, items, self.thread_count, 2 * self.thread_count)


def map_in_threads[T, R](
    task: Callable[[T], R], items: Iterable[T], thread_count: int, max_pending_count: int
) -> Generator[R]:
    """Yield `task(item)` in order. At most `max_pending_count` items and unconsumed results are in memory."""
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(task, items, buffersize=max_pending_count)
    finally:
        pool.shutdown(cancel_futures=True)


def create_engine(site: SiteSettings) -> Engine:
    return SparkEngine(site) if site.execution.engine == "spark" else LocalEngine.from_site(site)
