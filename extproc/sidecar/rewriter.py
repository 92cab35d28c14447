"""Where and when a body is rewritten: on the event loop if that is quick, else in a helper process.

In both places a tenant has one job at a time, so that tenants take turns.
"""

import asyncio
from time import perf_counter
from weakref import WeakValueDictionary

from extproc.isolation import body
from extproc.isolation.admission import Admission
from extproc.isolation.limits import has_few
from extproc.isolation.salt import Secret
from extproc.sidecar import tuning
from extproc.sidecar.helper import Helper

_TRIVIAL_SECONDS = 0.0005  # about what its gRPC call costs
_TRIVIAL_BYTES = 4096  # the worst body of this size takes about that long
# Within these, the worst body holds the loop for some tens of milliseconds.
_SPLIT_BYTES = 2**20
_PARSE_BYTES = 32 * 1024


class Rewriter:
    def __init__(self, secret: Secret) -> None:
        self.helper = Helper()
        self._secret = secret
        self._loop_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._helper_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def rewrite(self, content: bytes, admission: Admission) -> body.Rewritten:
        if len(content) <= _TRIVIAL_BYTES:
            return body.rewrite(content, admission, self._secret)
        if rewritten := await self._on_the_loop(content, admission):
            return rewritten
        async with self._helper_turns.setdefault(admission.identity.tenant, asyncio.Lock()):
            job = self.helper.run(body.rewrite, content, admission, self._secret)
            del content  # the helper's copy is enough
            # A slow job is one that needs much memory, so the worker gives back what it has spare.
            timer = asyncio.get_running_loop().call_later(0.15, tuning.trim)
            job.add_done_callback(lambda _: timer.cancel())
            return await job

    async def _on_the_loop(self, content: bytes, admission: Admission) -> body.Rewritten | None:
        """None leaves the body to the helper."""
        turn = self._loop_turns.setdefault(admission.identity.tenant, asyncio.Lock())
        await turn.acquire()
        started = perf_counter()
        try:
            if len(content) <= _SPLIT_BYTES or _is_mostly_base64(content):
                return body.rewrite(content, admission, self._secret, _PARSE_BYTES)
            return None
        except body.Heavy:
            return None
        finally:
            if (seconds := perf_counter() - started) < _TRIVIAL_SECONDS:
                turn.release()
            else:  # a pause lets other tenants' requests through, each of which needs several rounds of the loop
                asyncio.get_running_loop().call_later(seconds / 2, turn.release)


def _is_mostly_base64(content: bytes) -> bool:
    """Few values, and strings that need no decoding. At any size, such a body costs little more than to receive it."""
    return has_few(content, b',[{"\\') and content.isascii()
