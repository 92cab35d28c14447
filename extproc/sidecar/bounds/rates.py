"""Holds each tenant to its `rate`, with one count for all the workers of a sidecar.

A tenant has a token bucket that holds ten seconds' worth of requests, and at least one. As in GCRA, the bucket is kept
as one number: the time at which it will be full again. Each request moves that time on by 1/rate, and is refused if
that would put it further ahead than the bucket lasts. At a rate of 2, twenty requests at once move it 10 s ahead, and
the next must wait half a second.

Those times are in a table in memory, which the supervisor makes and its workers inherit. So they outlast a worker and a
reload of the tenants file. The hash of a tenant's name picks a row, and the tenant takes the slot in it whose bucket is
fullest. A full bucket needs no slot, so the table has room for any number of tenants that are idle. A worker locks the
row with a file lock, which the kernel releases if the worker dies.
"""

import fcntl
import hashlib
import math
import os
import struct
import sys
import tempfile
from functools import lru_cache
from multiprocessing import reduction
from time import monotonic_ns
from typing import Any

from extproc.isolation.identity import UNLIMITED
from extproc.isolation.refusal import Refusal

_SECOND = 10**9
_BURST = 10 * _SECOND
_ROWS, _SLOTS = 16_384, 8
_ROW = struct.Struct(f"{_SLOTS}q{_SLOTS}q")
"""The tag of each slot's tenant, and then the time at which each bucket is full, on the monotonic clock."""


class Rates:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def create(cls) -> "Rates":
        if sys.platform == "linux":  # this needs no folder that we may write to
            descriptor = os.memfd_create("saltgate-rates")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, _ROWS * _ROW.size)
        return cls(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the table's descriptor, so that a new process gets the same table and not a copy."""
        return _inherited, (reduction.DupFd(self._descriptor),)

    def charge(self, tenant: str, rate: float, is_dry_run: bool = False) -> None:
        """Counts one request, or refuses it. A refused request costs nothing, and a dry run has buckets of its own."""
        if rate == UNLIMITED:
            return
        offset, tag = _place(tenant, is_dry_run)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, _ROW.size, offset)
        try:
            wait = self._take(offset, tag, interval=int(_SECOND / rate))
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, _ROW.size, offset)
        if wait > 0:
            seconds = math.ceil(wait / _SECOND)
            message = f"Your tenant is over its rate of {rate} requests a second. Retry in {seconds} s."
            raise Refusal(429, "tenant_rate", message, retry_after=seconds)

    def _take(self, offset: int, tag: int, interval: int) -> int:
        """Takes a token if there is one. Gives the nanoseconds until there is, or else 0."""
        row = list(_ROW.unpack(os.pread(self._descriptor, _ROW.size, offset)))
        tags, full_times = row[:_SLOTS], row[_SLOTS:]
        now, burst = monotonic_ns(), max(_BURST, interval)
        if tag in tags:
            slot = tags.index(tag)
            ahead = min(max(full_times[slot] - now, 0), burst)  # it is further only if the rate has been raised
        else:
            slot, ahead = full_times.index(min(full_times)), 0
        wait = max(ahead + interval - burst, 0)
        tags[slot], full_times[slot] = tag, now + ahead + (0 if wait else interval)
        os.pwrite(self._descriptor, _ROW.pack(*tags, *full_times), offset)
        return wait


def _inherited(descriptor: Any) -> Rates:
    return Rates(descriptor.detach())


@lru_cache(4096)
def _place(tenant: str, is_dry_run: bool) -> tuple[int, int]:
    """Where the tenant's row starts, and its tag."""
    digest = hashlib.sha256(bytes([is_dry_run]) + tenant.encode()).digest()
    row, tag = struct.unpack_from("Qq", digest)
    return row % _ROWS * _ROW.size, tag
