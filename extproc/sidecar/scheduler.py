"""Where and when the rules run: on the event loop if that is quick, else in a helper process.

In both places a tenant has one job at a time, so that tenants take turns.
"""

import asyncio
from time import perf_counter
from weakref import WeakValueDictionary

from extproc.isolation import rules
from extproc.isolation.admission import Admission
from extproc.isolation.body import LazyBody, Unusual
from extproc.isolation.decision import Decision
from extproc.isolation.salt import Secret
from extproc.sidecar import tuning
from extproc.sidecar.alarm import Alarm, TooSlow
from extproc.sidecar.complexity import check_complexity, has_few
from extproc.sidecar.helper import Helper

_TRIVIAL_SECONDS = 0.0005  # about what its gRPC call costs
_TRIVIAL_BYTES = 4096  # the worst body of this size takes about that long
_LOOP_SECONDS = 0.03
_LOOP_BYTES = 2**20  # no alarm interrupts the parser, which takes some tens of milliseconds on the worst such body


class Scheduler:
    def __init__(self, secret: Secret) -> None:
        self.helper = Helper()
        self._secret = secret
        self._alarm = Alarm(_LOOP_SECONDS)
        self._loop_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._helper_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def decide(self, content: bytes, admission: Admission) -> Decision:
        if len(content) <= _TRIVIAL_BYTES:
            return rules.decide(content, admission, self._secret)
        if decision := await self._on_the_loop(content, admission):
            return decision
        async with self._helper_turns.setdefault(admission.identity.tenant, asyncio.Lock()):
            job = self.helper.run(_decide, content, admission, self._secret)
            del content  # the helper's copy is enough
            # A slow job is one that needs much memory, so the worker gives back what it has spare.
            timer = asyncio.get_running_loop().call_later(0.15, tuning.trim)
            job.add_done_callback(lambda _: timer.cancel())
            return await job

    async def _on_the_loop(self, content: bytes, admission: Admission) -> Decision | None:
        """None leaves the body to the helper."""
        turn = self._loop_turns.setdefault(admission.identity.tenant, asyncio.Lock())
        await turn.acquire()
        started = perf_counter()
        try:
            if len(content) > _LOOP_BYTES and not _is_mostly_base64(content):
                return None
            with self._alarm:
                check_complexity(content)
                return rules.apply(LazyBody(content), admission, self._secret)
        except (Unusual, TooSlow):
            return None
        finally:
            if (seconds := perf_counter() - started) < _TRIVIAL_SECONDS:
                turn.release()
            else:  # a pause lets other tenants' requests through, each of which needs several rounds of the loop
                asyncio.get_running_loop().call_later(seconds / 2, turn.release)


def _decide(content: bytes, admission: Admission, secret: Secret) -> Decision:
    check_complexity(content)
    return rules.decide(content, admission, secret)


def _is_mostly_base64(content: bytes) -> bool:
    """Few values, and strings that need no decoding. At any size, such a body costs little more than to receive it."""
    return has_few(content, b',[{"\\') and content.isascii()
