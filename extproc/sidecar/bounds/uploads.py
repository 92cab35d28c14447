"""Bounds the memory that bodies take on their way to vLLM.

An upload joins at its headers, and leaves when it has been rewritten. Two limits apply:

- The sidecar asks Envoy for the body only during the upload's turn in a fair queue. That bounds the sidecar's memory.
- Envoy reads on while an upload waits, so all the uploads together have a budget. That bounds Envoy's memory. Past it,
  the tenant with the most bytes loses its newest upload.

Both go by the declared length. A chunked upload has none. In the queue it counts as the largest body there can be. In
the budget it counts as a guess, so that a burst of small ones waits and isn't refused. The guess starts at 64 KiB, and
follows the sizes of the tenant's chunked uploads as they arrive. If none arrives for a while, it is the largest too.
"""

import asyncio
from dataclasses import dataclass, field
from time import monotonic

from extproc.isolation.admission import MAX_BODY_BYTES
from extproc.isolation.refusal import Refusal
from extproc.sidecar.bounds.queue import AskForTime, FairQueue, Turn

MIB = 2**20
_OWN_BYTES = MIB  # what each tenant may have in flight without a turn, so that small requests never wait
_FIRST_GUESS = 64 * 1024
_STALL_SECONDS = 1  # an upload that takes longer gives its room back, so that it holds up nobody
_TRUST_SECONDS = 1.5
_WATCH_SECONDS = 0.1
_TENANT_FULL = (429, "tenant_uploads", "Your tenant has too many bytes of uploads in flight. Retry shortly.")


@dataclass(slots=True, eq=False)
class Upload:
    tenant: str
    size: int
    turn: Turn | None = None
    """A small upload needs none."""
    is_guess: bool = False
    has_arrived: bool = False
    is_stalled: bool = False
    """It waits for its own client, so it counts only against its tenant's budget."""
    is_over_budget: bool = False
    """It was refused because of its tenant's other uploads."""


@dataclass(slots=True)
class _Line:
    """One tenant's uploads that have a turn, or wait for one."""

    uploads: dict[Upload, Turn] = field(default_factory=dict)
    size: int = 0
    guess: int = _FIRST_GUESS
    trusted_since: float = 0


class Uploads:
    def __init__(self, budget: int) -> None:
        """`budget` is what one tenant may have in flight. All together may have half as much again."""
        room = max(budget // 2, MAX_BODY_BYTES)
        self._queue = FairQueue(room, share=room // 2)
        self._tenant_budget, self._free_budget = budget, budget * 3 // 2
        self._own: dict[str, int] = {}
        self._lines: dict[str, _Line] = {}
        self._watch_timer: asyncio.TimerHandle | None = None

    def join(self, tenant: str, declared: int | None) -> Upload:
        """Adds an upload of this length, which is None for a chunked one. The caller must `end` it."""
        if declared and (own := self._own.get(tenant, 0) + declared) <= _OWN_BYTES:
            self._own[tenant] = own
            return Upload(tenant, declared)
        line = self._lines.setdefault(tenant, _Line(trusted_since=monotonic()))
        turn = self._queue.join(tenant, cost=declared or MAX_BODY_BYTES)
        upload = Upload(tenant, 0, turn, is_guess=not declared)
        line.uploads[upload] = turn
        self._resize(upload, declared or line.guess)
        self._keep_to_budget(line)
        if self._watch_timer is None:
            self._watch_soon()
        return upload

    async def wait(self, upload: Upload, ask_for_time: AskForTime) -> None:
        """Returns when the sidecar may ask for the body."""
        try:
            if upload.turn:
                await self._queue.wait(upload.turn, ask_for_time)
        except Refusal:
            if upload.is_over_budget:
                raise Refusal(*_TENANT_FULL) from None
            raise

    def arrived(self, upload: Upload, size: int) -> None:
        if upload.turn is None:
            return
        line, was_guess = self._lines[upload.tenant], upload.is_guess
        upload.has_arrived, upload.is_guess = True, False
        self._resize(upload, size)
        if was_guess:
            line.trusted_since = monotonic()
            if size > 2 * line.guess or line.guess == MAX_BODY_BYTES:
                self._guess(line, max(size, _FIRST_GUESS))
        self._queue.change_cost(upload.turn, size)

    def end(self, upload: Upload) -> None:
        if upload.turn is None:
            if rest := self._own.pop(upload.tenant) - upload.size:
                self._own[upload.tenant] = rest
            return
        line = self._lines.get(upload.tenant)
        if line and upload in line.uploads:
            self._resize(upload, 0)
            self._queue.end(line.uploads.pop(upload))
            if not line.uploads:
                del self._lines[upload.tenant]

    def _resize(self, upload: Upload, size: int, is_stalled: bool = False) -> None:
        self._lines[upload.tenant].size += size - upload.size
        self._free_budget += (0 if upload.is_stalled else upload.size) - (0 if is_stalled else size)
        upload.size, upload.is_stalled = size, is_stalled

    def _guess(self, line: _Line, size: int) -> None:
        line.guess = size
        for upload in line.uploads:
            if upload.is_guess:
                self._resize(upload, size, upload.is_stalled)
        self._keep_to_budget(line)

    def _keep_to_budget(self, grown: _Line) -> None:
        while grown.size > self._tenant_budget and (upload := _newest_waiting(grown)):
            upload.is_over_budget = True
            self.end(upload)
        while self._free_budget < 0:
            waiting = [upload for line in reversed(self._lines.values()) if (upload := _newest_waiting(line))]
            if not waiting:
                return
            self.end(max(waiting, key=lambda upload: self._lines[upload.tenant].size))

    def _watch_soon(self) -> None:
        self._watch_timer = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        """Looks for uploads that are slow to arrive, for as long as there are any uploads."""
        self._watch_timer, now = None, monotonic()
        for line in list(self._lines.values()):
            for upload, turn in list(line.uploads.items()):
                is_late = turn.began is not None and now > turn.began + _STALL_SECONDS
                if is_late and not (upload.has_arrived or upload.is_stalled):
                    self._resize(upload, upload.size, is_stalled=True)
                    self._queue.change_cost(turn, 0)
            if not any(upload.is_guess for upload in line.uploads):
                line.guess, line.trusted_since = _FIRST_GUESS, now
            elif now > line.trusted_since + _TRUST_SECONDS and line.guess < MAX_BODY_BYTES:
                self._guess(line, MAX_BODY_BYTES)
        if self._lines:
            self._watch_soon()


def _newest_waiting(line: _Line) -> Upload | None:
    """A tenant's newest upload, if it waits. Turns begin in order, so if any of them waits, that one does."""
    upload = next(reversed(line.uploads), None)
    return upload if upload and line.uploads[upload].is_waiting else None
