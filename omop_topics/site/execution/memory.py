"""Returning free memory to the operating system between steps."""

import ctypes
import platform

import pyarrow as pa

_HAS_GLIBC = platform.system() == "Linux" and hasattr(ctypes.CDLL(None), "malloc_trim")


def release_free_memory() -> None:
    """Arrow's allocator and each thread's heap keep their own free memory, so their peaks would otherwise add up."""
    pa.default_memory_pool().release_unused()
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
