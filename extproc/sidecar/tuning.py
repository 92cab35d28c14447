"""What the process asks of Linux and glibc. Elsewhere, and where it is refused, the sidecar is only slower."""

import asyncio
import ctypes
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def apply() -> None:
    """Tunes this process's scheduling and its allocator.

    Call it before gRPC starts its threads, which inherit the scheduling policy.
    """
    if sys.platform == "linux":
        # A request hops between gRPC's threads many times. Under this policy a woken thread lets the running one
        # finish its work, which spares context switches.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if _is_glibc:
        # A body is copied several times. Reusing freed memory spares a page fault for each 4 KiB of each copy.
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        _libc.mallopt(_M_ARENA_MAX, 1)  # malloc_trim can't shrink the other arenas
        # Only processes that we start read this. In the helper a large parse spends much of its time in page faults,
        # which huge pages spare. The threshold returns each large block as soon as it is free.
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=2097152")


def trim() -> None:
    """Gives freed memory back to the system, from another thread."""
    if _is_glibc:
        asyncio.get_running_loop().run_in_executor(None, _libc.malloc_trim, 0)


async def keep_trimming() -> None:
    while True:
        await asyncio.sleep(5)
        trim()
