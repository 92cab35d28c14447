"""Bounds the memory that bodies take on their way to vLLM.

An upload joins the queue at its headers, and leaves it when it has been rewritten. Only during its turn does the
sidecar hold the body, so its cost bounds our memory. Envoy reads on while it waits, so its size bounds Envoy's.

Both are the declared length. Of a chunked upload we know nothing until it has arrived. Its cost is then the largest
that a body can have. Its size is a guess from the tenant's other chunked uploads, so that a burst waits and isn't
refused. The guess is 64 KiB at first, and 1 MiB once one of them has proved larger. It holds for as long as they keep
arriving and prove small. If they don't, they get the largest size too.
"""

import asyncio
from dataclasses import dataclass, field

from extproc.isolation.admission import MAX_BODY_BYTES
from extproc.sidecar.bounds.queue import AskForTime, FairQueue, Turn

MIB = 2**20
_OWN_BYTES = MIB  # what each tenant may have in flight without a turn, so that small requests never wait
_STALL_SECONDS = 1  # an upload that takes longer gives its room back, so that it holds up nobody
_TINY_CHUNKED_BYTES, _USUAL_CHUNKED_BYTES, _SMALL_CHUNKED_BYTES = 64 * 1024, MIB, 4 * MIB
_TRUST_SECONDS = 1.5


@dataclass(slots=True)
class Upload:
    tenant: str
    declared: int | None
    turn: Turn | None = None
    """None for a small one."""
    stall_timer: asyncio.TimerHandle | None = None


@dataclass
class _Chunked:
    """One tenant's chunked uploads that have yet to arrive."""

    timer: asyncio.TimerHandle | None = None
    turns: list[Turn] = field(default_factory=list)
    guess: int = _TINY_CHUNKED_BYTES


class Uploads:
    def __init__(self, budget: int) -> None:
        """`budget` is what one tenant may have in flight."""
        room = max(budget // 2, MAX_BODY_BYTES)
        self._queue = FairQueue(room, share=room // 2, total_size=budget * 3 // 2, tenant_size=budget)
        self._own: dict[str, int] = {}
        self._chunked: dict[str, _Chunked] = {}

    def join(self, tenant: str, declared: int | None) -> Upload:
        """The caller must `end` it."""
        if declared and (own := self._own.get(tenant, 0) + declared) <= _OWN_BYTES:
            self._own[tenant] = own
            return Upload(tenant, declared)
        if declared:
            return Upload(tenant, declared, self._queue.join(tenant, cost=declared, size=declared))
        chunked = self._chunked.setdefault(tenant, _Chunked())
        turn = self._queue.join(tenant, cost=MAX_BODY_BYTES, size=chunked.guess)
        chunked.turns.append(turn)
        if chunked.timer is None:
            self._trust(chunked)
        return Upload(tenant, declared, turn)

    async def wait(self, upload: Upload, ask_for_time: AskForTime) -> None:
        if turn := upload.turn:
            await self._queue.wait(turn, ask_for_time)
            upload.stall_timer = asyncio.get_running_loop().call_later(_STALL_SECONDS, self._stalled, turn)

    def arrived(self, upload: Upload, size: int) -> None:
        if upload.turn:
            self._stop_watching(upload)
            self._queue.revise(upload.turn, cost=size, size=size)
            if not upload.declared and (chunked := self._chunked.get(upload.tenant)):
                if size > _TINY_CHUNKED_BYTES and chunked.guess == _TINY_CHUNKED_BYTES:
                    self._resize(chunked, _USUAL_CHUNKED_BYTES)
                if size <= _SMALL_CHUNKED_BYTES:
                    self._trust(chunked)

    def end(self, upload: Upload) -> None:
        if upload.turn:
            self._stop_watching(upload)
            self._queue.end(upload.turn)
        elif rest := self._own.pop(upload.tenant) - (upload.declared or 0):
            self._own[upload.tenant] = rest

    def _stalled(self, turn: Turn) -> None:
        self._queue.revise(turn, turn.cost, turn.size, is_stalled=True)

    def _trust(self, chunked: _Chunked) -> None:
        if chunked.timer:
            chunked.timer.cancel()
        chunked.timer = asyncio.get_running_loop().call_later(_TRUST_SECONDS, self._assume_the_worst, chunked)

    def _assume_the_worst(self, chunked: _Chunked) -> None:
        chunked.timer = None
        self._resize(chunked, MAX_BODY_BYTES)

    def _resize(self, chunked: _Chunked, size: int) -> None:
        """Raises the size of those that have yet to arrive. The line may then overflow."""
        chunked.guess = _USUAL_CHUNKED_BYTES
        for turn in chunked.turns:
            self._queue.revise(turn, turn.cost, size, turn.is_stalled)

    def _stop_watching(self, upload: Upload) -> None:
        if upload.stall_timer:
            upload.stall_timer.cancel()
        chunked = self._chunked.get(upload.tenant)
        if chunked and upload.turn in chunked.turns:
            chunked.turns.remove(upload.turn)
            if not chunked.turns:
                del self._chunked[upload.tenant]
