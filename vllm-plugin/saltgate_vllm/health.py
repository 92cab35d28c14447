"""Tells a busy engine from a hung or sleeping one. vLLM's own /health only sees whether the engine's process lives.

The engine's loop answers `is_sleeping` between two steps, so the question waits for one step and never for the queue.
A step can take longer than a probe may, so a probe waits only briefly, and the question stays open for later probes.
The engine is hung once one question has been open for longer than any step should take.
"""

import asyncio
import logging
import math
import os
import time
from typing import Any

from saltgate_vllm.hooks import CannotStart

VARIABLE = "SALTGATE_HUNG_SECONDS"
PROBE_SECONDS = 0.5  # Kubernetes gives a probe one second by default
_log = logging.getLogger("vllm.saltgate")


def read_hung_seconds() -> float:
    text = os.environ.get(VARIABLE, "").strip() or "30"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise CannotStart(f"{VARIABLE} must be a number of seconds above 0, not {text!r}.")
    return seconds


class Health:
    """Keeps at most one question open with the engine, however many probes come."""

    def __init__(self, hung_seconds: float) -> None:
        self._hung_seconds = hung_seconds
        self._question: asyncio.Task[None] | None = None
        self._asked_at = 0.0
        self._fault: str | None = None

    async def fault(self, engine: Any) -> str | None:
        """Why the engine can't serve, as a sentence, or None if it can."""
        if self._question is None or self._question.done():
            self._question, self._asked_at = asyncio.create_task(self._ask(engine)), time.monotonic()
        await asyncio.wait([self._question], timeout=PROBE_SECONDS)
        if not self._question.done() and time.monotonic() - self._asked_at > self._hung_seconds:
            self._note(f"The engine has not finished a step for over {self._hung_seconds:g} seconds.")
        return self._fault

    async def _ask(self, engine: Any) -> None:
        try:
            self._note("The engine is asleep or paused." if await engine.is_sleeping() else None)
        except Exception as error:  # it is dead, or only some of its ranks are asleep
            self._note(f"The engine can't say whether it is awake ({type(error).__name__}).")

    def _note(self, fault: str | None) -> None:
        if fault != self._fault:
            _log.warning("/health now answers %s", f"503. {fault}" if fault else "200 again.")
        self._fault = fault
