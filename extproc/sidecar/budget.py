"""Bounds the bytes of uploads in flight.

A request reserves its bytes at the headers message, before Envoy has buffered them, until its last reply. We can't tell
a stalled upload from a slow one, so others' reservations may delay a tenant's first upload, but never refuse it.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from msgspec import Struct

from extproc.isolation.admission import MAX_BODY_BYTES
from extproc.isolation.refusal import Refusal

MIB = 2**20
_CHUNKED_SECONDS = 0.2  # most chunked uploads are small and soon gone, so a further one waits a moment for room
_SECONDS_A_BYTE = 1 / (8 * MIB)  # how long a first upload waits for room, which paces a burst from many tenants


class Budget:
    """Bodies over 1 MiB share one pool. Smaller ones count against their own tenant only."""

    def __init__(self, large_bytes: int) -> None:
        self._total = large_bytes
        self._large_share, self._small_share = max(large_bytes * 3 // 8, MAX_BODY_BYTES), large_bytes // 8
        self._small, self._large, self._pool = Counter[str](), Counter[str](), Counter[str]()

    def reserved(self, tenant: str, declared: int | None) -> AbstractAsyncContextManager[None]:
        if not declared or declared > MIB:
            return self._in_the_pool(tenant, declared)
        _require_share(self._small.get(tenant, 0) + declared <= self._small_share)
        return _Counted(self._small, tenant, declared)

    @asynccontextmanager
    async def _in_the_pool(self, tenant: str, declared: int | None) -> AsyncIterator[None]:
        size = declared or MAX_BODY_BYTES

        def fits() -> bool:
            return self._pool.total() + size <= self._total

        def within_share() -> bool:
            return self._large[tenant] + size <= self._large_share

        if declared is None:
            await _until(lambda: tenant not in self._large or (fits() and within_share()), _CHUNKED_SECONDS)
        _require_share(within_share())
        if tenant in self._large and not fits():
            raise Refusal(429, "all_uploads", "The service has too many bytes of uploads in flight. Retry shortly.")
        async with _Counted(self._large, tenant, size):
            await _until(fits, (declared or 0) * _SECONDS_A_BYTE)
            async with _Counted(self._pool, tenant, size):
                yield


def _require_share(within: bool) -> None:
    if not within:
        advice = "Retry shortly. An upload without a content-length counts as 32 MiB."
        raise Refusal(429, "tenant_uploads", f"Your tenant has too many bytes of uploads in flight. {advice}")


class _Counted(Struct):
    """Counts bytes for the length of a block. Every request passes here, and a class costs less than a generator."""

    counter: dict[str, int]
    tenant: str
    size: int

    async def __aenter__(self) -> None:
        self.counter[self.tenant] = self.counter.get(self.tenant, 0) + self.size

    async def __aexit__(self, *_: object) -> None:
        if rest := self.counter.pop(self.tenant) - self.size:
            self.counter[self.tenant] = rest


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
