"""Decides where and when a body is rewritten: on the event loop if that is quick, and else in a helper process.

While the loop works on one body it serves nobody else. So tenants take turns on it, and an alarm stops work that takes
too long. That body then goes to a helper, as does one that is too large to try.
"""

import asyncio
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from extproc.isolation.admission import MAX_BODY_BYTES, Admission
from extproc.isolation.body import LazyBody, Unusual
from extproc.isolation.salt import Secret
from extproc.sidecar import tuning
from extproc.sidecar.bounds.alarm import Alarm, TooSlow
from extproc.sidecar.bounds.complexity import check_complexity, has_few
from extproc.sidecar.bounds.helper import Helper
from extproc.sidecar.bounds.queue import AskForTime, FairQueue, Turn
from extproc.sidecar.rewrite import Rewritten, rewrite, rewrite_as

_MIB = 2**20
_TRIVIAL_BYTES = 4096  # the worst body of this size costs about as much as its gRPC call, so it needs no turn
_TRIVIAL_SECONDS = 0.002  # a job of this length needs no pause after it
_SHORT_BYTES = 32 * 1024  # the worst body of this size is done long before the alarm, which takes system calls to set
_LOOP_SECONDS = 0.03
_CPU_SECONDS = ((2 * _MIB, 1), (8 * _MIB, 2), (MAX_BODY_BYTES, 3))
"""How long a helper may work on a body of up to this size. It is also the job's cost in their queue."""
_HELPERS = 4  # and the room of their queue, so that a small job fits beside the largest


class Scheduler:
    def __init__(self) -> None:
        self._alarm = Alarm(_LOOP_SECONDS)
        self._loop_queue = FairQueue(room=1, share=1)
        self._helper_queue = FairQueue(room=_HELPERS, share=1)
        self._helpers = [Helper() for _ in range(_HELPERS)]
        self._idle = list(self._helpers)

    async def rewrite(
        self, content: bytes, admission: Admission, secret: Secret, ask_for_time: AskForTime
    ) -> Rewritten:
        if len(content) <= _TRIVIAL_BYTES:
            return rewrite(content, admission, secret)
        tenant = admission.identity.tenant
        if _suits_the_loop(content):
            turn = await self._loop_queue.wait(self._loop_queue.join(tenant, 1), ask_for_time)
            if rewritten := self._on_the_loop(turn, content, admission, secret):
                return rewritten
        cpu_seconds = next(seconds for size, seconds in _CPU_SECONDS if len(content) <= size)
        job = [cpu_seconds, content, admission, secret]
        del content  # once it is sent, the helper's copy is enough
        turn = await self._helper_queue.wait(self._helper_queue.join(tenant, cpu_seconds), ask_for_time)
        return await self._in_a_helper(turn, job)

    async def _in_a_helper(self, turn: Turn, job: list[Any]) -> Rewritten:
        helper = self._idle.pop()
        # A slow job is one that needs much memory, so the worker gives back what it has spare.
        timer = asyncio.get_running_loop().call_later(0.15, tuning.trim)
        try:
            return await helper.run(job)
        finally:
            timer.cancel()
            self._idle.append(helper)
            self._helper_queue.end(turn)

    def _on_the_loop(self, turn: Turn, content: bytes, admission: Admission, secret: Secret) -> Rewritten | None:
        """Rewrites the body here, or gives None to leave it to a helper."""
        started = perf_counter()
        try:
            with self._alarm if len(content) > _SHORT_BYTES else nullcontext():
                check_complexity(content)
                return rewrite_as(LazyBody, content, admission, secret)
        except (Unusual, TooSlow):
            return None
        finally:
            seconds = perf_counter() - started
            if seconds < _TRIVIAL_SECONDS:
                self._loop_queue.end(turn)
            else:  # a pause lets other requests through, each of which needs several rounds of the loop
                asyncio.get_running_loop().call_later(seconds / 2, self._loop_queue.end, turn)

    def close(self) -> None:
        for helper in self._helpers:
            helper.end()


def _suits_the_loop(content: bytes) -> bool:
    """Whether a body may be parsed on the event loop.

    No alarm interrupts a parser, so its worst time must be short: a small body, or one that is mostly base64.
    """
    if len(content) <= _MIB:
        return True
    return len(content) <= 8 * _MIB and has_few(content, b',[{"\\') and content.isascii()
