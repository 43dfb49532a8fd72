"""Running a small site's analyses concurrently. A large site's cores are already busy with its partitions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from threading import local

import scipy.linalg  # noqa: F401  # Loads SciPy's BLAS, so that the thread limit includes it.
from threadpoolctl import threadpool_limits

from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.execution.engine import LocalEngine
from omop_topics.site.execution.partitions import Partitioned


def map_analyses[R](
    snapshot: Snapshot, names: Sequence[str], task: Callable[[str, Snapshot], R], description: str
) -> Iterator[R]:
    """Yield `task(name, snapshot)` for each of `names`, in order. Messages are logged in that order too."""
    engine, open_copy, thread_state = LocalEngine.from_site(snapshot.site), snapshot.open_copy, local()
    if open_copy is None or min(engine.thread_count, len(names)) == 1:
        yield from (task(name, snapshot) for name in names)
        return
    # Analyses set this process-wide limit themselves, and the first to finish must not restore a higher one.
    with ExitStack() as stack, threadpool_limits(1, "blas"):

        def run_task(name: str) -> R:
            if not hasattr(thread_state, "snapshot"):
                thread_state.snapshot = stack.enter_context(open_copy())
            return task(name, thread_state.snapshot)

        yield from Partitioned(names, engine=engine).map(run_task, description)
