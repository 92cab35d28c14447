"""Where a body is rewritten: on the event loop if that is quick, else in a helper process."""

import asyncio
from weakref import WeakValueDictionary

from extproc.isolation import body
from extproc.isolation.admission import Admission
from extproc.isolation.salt import Secret
from extproc.sidecar import tuning
from extproc.sidecar.helper import Helper

# Within these, the worst body holds the loop for some tens of milliseconds.
_SPLIT_BYTES = 2**20
_PARSE_BYTES = 32 * 1024


class Rewriter:
    def __init__(self, secret: Secret) -> None:
        self.helper = Helper()
        self._secret = secret
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def rewrite(self, content: bytes, admission: Admission) -> body.Rewritten:
        if len(content) <= _SPLIT_BYTES:
            try:
                return body.rewrite(content, admission, self._secret, _PARSE_BYTES)
            except body.Heavy:
                pass
        # With one job for each tenant in the queue, tenants take turns.
        async with self._turns.setdefault(admission.identity.tenant, asyncio.Lock()):
            job = self.helper.run(body.rewrite, content, admission, self._secret)
            del content  # the helper's copy is enough
            # A slow job is one that needs much memory, so the worker gives back what it has spare.
            timer = asyncio.get_running_loop().call_later(0.15, tuning.trim)
            job.add_done_callback(lambda _: timer.cancel())
            return await job
