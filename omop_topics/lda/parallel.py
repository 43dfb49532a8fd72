"""Kernel compilation, and the thread pool that runs kernels.

Numba's `parallel=True` can abort the process after a fork or under two calling threads, so kernels are serial,
release the GIL, and run over blocks of rows on a standard thread pool.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
lazy import numba


def compile_kernel[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return `function` JIT-compiled on first call, with the GIL released. Division by zero gives inf or nan."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No cache directory is writable, so each process recompiles.
        compiled = numba.njit(**options)(function)
    return cast(Callable[Parameters, Result], compiled)


def get_thread_count(n_jobs: int | None = -1) -> int:
    """Resolve `n_jobs` by scikit-learn's convention: None is 1, -1 is all cores, -2 is all but one."""
    if n_jobs == 0:
        raise ValueError("n_jobs cannot be 0. Use a positive thread count, or -1 for all cores.")
    if n_jobs is None or n_jobs > 0:
        return n_jobs or 1
    # Python reads PYTHON_CPU_COUNT only at startup, and a Spark task sets it later.
    core_count = 1 if os.environ.get("PYTHON_CPU_COUNT") == "1" else os.process_cpu_count() or 1
    return max(1, core_count + 1 + n_jobs)


def split_row_blocks(indptr: ArrayLike, entries_per_block: int = 50_000) -> list[tuple[int, int]]:
    """Return (start, stop) row ranges of a CSR matrix, each with about `entries_per_block` entries.

    The boundaries depend only on the data, so sums in block order do not depend on the thread count.
    """
    offsets = np.asarray(indptr)
    boundaries = np.searchsorted(offsets, np.arange(offsets[0], offsets[-1], entries_per_block))
    return list(pairwise(sorted({0, *boundaries.tolist(), len(offsets) - 1})))


def run_blocks[Block, Result](
    function: Callable[[Block], Result], blocks: Iterable[Block], n_jobs: int | None = -1
) -> list[Result]:
    """Call `function` on every block, on `n_jobs` threads, and return the results in block order."""
    pending_blocks = list(blocks)
    thread_count = min(len(pending_blocks), get_thread_count(n_jobs))
    if thread_count <= 1:
        return [function(block) for block in pending_blocks]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, pending_blocks))
