"""Where and when the rules run: on the event loop if that is quick, else in a helper process."""

import asyncio
from contextlib import nullcontext
from time import perf_counter

from extproc.isolation import rules
from extproc.isolation.admission import MAX_BODY_BYTES, Admission
from extproc.isolation.body import LazyBody, Unusual
from extproc.isolation.decision import Decision
from extproc.isolation.salt import Secret
from extproc.sidecar import tuning
from extproc.sidecar.alarm import Alarm, TooSlow
from extproc.sidecar.complexity import check_complexity, has_few
from extproc.sidecar.helper import Helper
from extproc.sidecar.turns import Turns

_MIB = 2**20
_TRIVIAL_BYTES = 4096  # the worst body of this size costs about as much as its gRPC call
_TRIVIAL_SECONDS = 0.0005
_SHORT_BYTES = 32 * 1024  # the worst body of this size is done long before the alarm
_LOOP_SECONDS = 0.03
_LANES = ((2 * _MIB, 2, 1.0), (8 * _MIB, 1, 2.0), (MAX_BODY_BYTES, 1, 3.0))
"""The largest body, the number of helpers, and a job's CPU seconds. A body never waits behind a far larger one."""


class Scheduler:
    def __init__(self) -> None:
        self._alarm = Alarm(_LOOP_SECONDS)
        self._loop = Turns([None])
        self._helpers = {size: [Helper(seconds) for _ in range(count)] for size, count, seconds in _LANES}
        self._lanes = {size: Turns(helpers) for size, helpers in self._helpers.items()}

    async def decide(self, content: bytes, admission: Admission, secret: Secret) -> Decision:
        if len(content) <= _TRIVIAL_BYTES:
            return rules.decide(content, admission, secret)
        if _suits_the_loop(content) and (decision := await self._on_the_loop(content, admission, secret)):
            return decision
        lane = next(lane for size, lane in self._lanes.items() if len(content) <= size)
        job = [content, admission, secret]
        del content  # once it is sent, the helper's copy is enough
        helper = await lane.take(admission.identity.tenant)
        # A slow job is one that needs much memory, so the worker gives back what it has spare.
        timer = asyncio.get_running_loop().call_later(0.15, tuning.trim)
        try:
            return await helper.decide(job)
        finally:
            timer.cancel()
            lane.give_back(admission.identity.tenant)

    async def _on_the_loop(self, content: bytes, admission: Admission, secret: Secret) -> Decision | None:
        """None leaves the body to a helper."""
        await self._loop.take(admission.identity.tenant)
        started = perf_counter()
        try:
            with self._alarm if len(content) > _SHORT_BYTES else nullcontext():
                check_complexity(content)
                return rules.apply(LazyBody(content), admission, secret)
        except (Unusual, TooSlow):
            return None
        finally:
            if (seconds := perf_counter() - started) < _TRIVIAL_SECONDS:
                self._loop.give_back(admission.identity.tenant)
            else:  # a pause lets other requests through, each of which needs several rounds of the loop
                asyncio.get_running_loop().call_later(seconds / 2, self._loop.give_back, admission.identity.tenant)

    def close(self) -> None:
        for helpers in self._helpers.values():
            for helper in helpers:
                helper.end()


def _suits_the_loop(content: bytes) -> bool:
    """No alarm interrupts a parser, so its worst time must be short: a small body, or one that is mostly base64."""
    return len(content) <= _MIB or (len(content) <= 8 * _MIB and has_few(content, b',[{"\\') and content.isascii())
