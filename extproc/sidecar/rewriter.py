"""Where a body is rewritten: on the event loop if that is quick, else in a helper process."""

import asyncio
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from weakref import WeakValueDictionary

from extproc.isolation import body
from extproc.isolation.admission import Admission
from extproc.isolation.salt import Secret
from extproc.sidecar.helper import collector_paused, new_helper

# Each is a few milliseconds on the loop for the worst body.
_SPLIT_BYTES = 2**20
_PARSE_BYTES = 32 * 1024


class Rewriter:
    def __init__(self, secret: Secret) -> None:
        self._secret = secret
        self._helper: ProcessPoolExecutor | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def rewrite(self, content: bytes, admission: Admission) -> body.Rewritten:
        if len(content) <= _SPLIT_BYTES:
            try:
                return body.rewrite(content, admission, self._secret, _PARSE_BYTES)
            except body.Heavy:
                pass
        # With one job for each tenant in the queue, tenants take turns.
        async with self._turns.setdefault(admission.identity.tenant, asyncio.Lock()):
            helper = self._helper = self._helper or new_helper()
            try:
                return await asyncio.wrap_future(helper.submit(_in_helper, content, admission, self._secret))
            except BrokenExecutor:  # killed, perhaps for memory: this request fails, and the next gets a new helper
                if self._helper is helper:
                    self._helper = None
                raise


def _in_helper(content: bytes, admission: Admission, secret: Secret) -> body.Rewritten:
    with collector_paused():
        return body.rewrite(content, admission, secret)
