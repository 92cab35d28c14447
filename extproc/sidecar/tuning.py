"""What the process asks of Linux and glibc. Elsewhere, and where it is refused, the sidecar is only slower."""

import asyncio
import ctypes
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)


def apply() -> None:
    """Call it before gRPC starts its threads, which inherit the scheduling policy."""
    if sys.platform == "linux":
        # A request hops between gRPC's threads a dozen times. Under this policy a woken thread lets the running one
        # finish its work, which spares most of the context switches.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if hasattr(_libc, "malloc_trim"):
        # Copies of a mid-sized body reuse memory, without a page fault for each 4 KiB. Large ones go straight back.
        _libc.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)


async def keep_trimming() -> None:
    """glibc holds on to what a burst of uploads has freed, until it is asked."""
    while hasattr(_libc, "malloc_trim"):
        await asyncio.sleep(5)
        await asyncio.to_thread(_libc.malloc_trim, 0)
