"""Stored Responses as vLLM keeps them: in memory, for good, and for whoever knows the id."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from extproc.isolation.refusal import Refusal


@dataclass
class Stored:
    response: dict[str, Any]
    conversation: list[str]
    """The tokens that a follow-up starts with."""
    task: asyncio.Task[None] | None = None
    """Only a background response has one."""
    events: list[dict[str, Any]] = field(default_factory=list)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def run_in_background(self, events: AsyncIterator[dict[str, Any]]) -> None:
        async def collect() -> None:
            async for event in events:
                self.events.append(event)
                self._changed.set()

        self.task = asyncio.create_task(collect())
        self.task.add_done_callback(lambda _: self._changed.set())

    async def follow(self, start: int = 0) -> AsyncIterator[dict[str, Any]]:
        for index in count(start):
            while index >= len(self.events):
                if self.task is None or self.task.done():
                    return
                self._changed.clear()
                await self._changed.wait()
            yield self.events[index]

    def cancel(self) -> None:
        if self.task is None or not self.task.cancel():
            raise Refusal(400, "not_running", "Only a background response that is still running can be cancelled.")
        self.response["status"] = "cancelled"


class ResponseStore(dict[str, Stored]):
    def __missing__(self, response_id: str) -> Stored:
        raise Refusal(404, "not_found", f"The stand-in engine has no response with the id {response_id}.")
