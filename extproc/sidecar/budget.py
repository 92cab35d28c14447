"""Bounds the bytes of uploads in flight, in all and for each tenant.

A request reserves its bytes at the headers message, before Envoy has buffered them, until its last reply.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from extproc.isolation.admission import MAX_BODY_BYTES
from extproc.isolation.refusal import Refusal

MIB = 2**20
SMALL_BYTES = MIB
_PATIENCE_SECONDS = 0.2  # no longer, because Envoy buffers the upload meanwhile


@dataclass
class Pool:
    total: int
    share: int
    used: int = 0
    by_tenant: dict[str, int] = field(default_factory=dict)

    def take(self, tenant: str, size: int) -> None:
        held = self.by_tenant.get(tenant, 0) + size
        if held > self.share:
            advice = "Retry shortly. An upload without a content-length counts as 32 MiB."
            raise Refusal(429, "tenant_uploads", f"Your tenant has too many bytes of uploads in flight. {advice}")
        if self.used + size > self.total:
            raise Refusal(429, "all_uploads", "The service has too many bytes of uploads in flight. Retry shortly.")
        self.by_tenant[tenant] = held
        self.used += size

    def give_back(self, tenant: str, size: int) -> None:
        self.used -= size
        if held := self.by_tenant.pop(tenant) - size:
            self.by_tenant[tenant] = held


class Budget:
    """Small bodies have a pool of their own, so that no flood of large ones can keep them out."""

    def __init__(self, large_bytes: int) -> None:
        self._large = Pool(large_bytes, max(large_bytes * 3 // 8, MAX_BODY_BYTES))
        self._small = Pool(large_bytes // 2, large_bytes // 8)

    @asynccontextmanager
    async def reserved(self, tenant: str, size: int | None) -> AsyncIterator[None]:
        if size is None:
            size = await self.take_unknown(tenant)
        else:
            self.take(tenant, size)
        try:
            yield
        finally:
            self.give_back(tenant, size)

    def take(self, tenant: str, size: int) -> None:
        (self._small if size <= SMALL_BYTES else self._large).take(tenant, size)

    def give_back(self, tenant: str, size: int) -> None:
        (self._small if size <= SMALL_BYTES else self._large).give_back(tenant, size)

    async def take_unknown(self, tenant: str) -> int:
        """A chunked upload counts as the largest. Most are small and soon gone, so it waits a moment for room."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                self.take(tenant, MAX_BODY_BYTES)
                return MAX_BODY_BYTES
            except Refusal:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.003)
