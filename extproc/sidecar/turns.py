"""Shares a few places fairly among tenants."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

from extproc.isolation.refusal import Refusal

_HALF_LIFE_SECONDS = 10
_PATIENCE_SECONDS = 6  # Envoy waits 10 s for our reply, and a 429 says more than its 504
Place = TypeVar("Place")


class Turns(Generic[Place]):
    """A tenant holds one place at a time. A free place goes to the waiting tenant that has used the least of late."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._free = list(places)
        self._held: dict[str, tuple[Place, float]] = {}
        self._waiting: dict[str, deque[asyncio.Future[Place]]] = {}
        self._used: dict[str, float] = {}
        self._halved = time.monotonic()

    async def take(self, tenant: str) -> Place:
        if self._free and tenant not in self._held:  # then nobody who could take it is waiting
            return self._grant(tenant)
        granted: asyncio.Future[Place] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(granted)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await granted
        except (TimeoutError, asyncio.CancelledError) as error:
            if not granted.cancelled():  # the place came at the same moment
                self.give_back(tenant)
            if isinstance(error, TimeoutError):
                raise Refusal(429, "all_uploads", "Too many large bodies are waiting. Retry shortly.") from None
            raise

    def give_back(self, tenant: str) -> None:
        now, (place, since) = time.monotonic(), self._held.pop(tenant)
        if now > self._halved + _HALF_LIFE_SECONDS:
            self._halved, self._used = now, {name: used / 2 for name, used in self._used.items() if used > 0.001}
        self._used[tenant] = self._used.get(tenant, 0) + now - since
        self._free.append(place)
        self._hand_out()

    def _hand_out(self) -> None:
        while self._free and (ready := [tenant for tenant in self._waiting if tenant not in self._held]):
            tenant = min(ready, key=lambda each: self._used.get(each, 0))
            granted = self._waiting[tenant].popleft()
            if not self._waiting[tenant]:
                del self._waiting[tenant]
            if not granted.cancelled():
                granted.set_result(self._grant(tenant))

    def _grant(self, tenant: str) -> Place:
        self._held[tenant] = (place := self._free.pop(), time.monotonic())
        return place
