"""Shares something scarce among tenants: memory for uploads, the event loop, or the helper processes.

Each job has a cost, and the jobs that run together must fit into the queue's room. No tenant gets more than its share
of that. A job that doesn't fit waits. When room comes free it goes to the tenant that holds the least, and among equals
to the one that has used the least of late. If that tenant's job doesn't fit yet, nobody overtakes it, so small jobs
can't starve a large one.

A job may also have a size, which it takes up whether it runs or waits. That bounds the line. When the line is full, the
tenant with the most in it loses its newest job.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic

from extproc.isolation.refusal import Refusal

AskForTime = Callable[[], Awaitable[None]]
"""Tells Envoy that our reply will take longer than its message_timeout."""

_HALF_LIFE_SECONDS = 10
_SHORT_WAIT_SECONDS = 2
_PATIENCE_SECONDS = 50  # a body can wait in two queues, and Envoy then waits for 120 s in all
_TENANT_FULL = (429, "tenant_uploads", "Your tenant has too many bytes of uploads in flight. Retry shortly.")
_ALL_FULL = (429, "all_uploads", "The service has too many uploads in flight. Retry shortly.")


@dataclass(slots=True, eq=False)
class Turn:
    tenant: str
    cost: int
    size: int
    began: float | None = None
    is_stalled: bool = False
    """It waits for its own client. So it counts against its tenant's size, and against nothing that others share."""
    is_over: bool = False
    refusal: tuple[int, str, str] = _ALL_FULL
    """For the case that it ends before it has begun."""
    wake: asyncio.Future[None] | None = None

    @property
    def is_waiting(self) -> bool:
        return self.began is None and not self.is_over


@dataclass(slots=True)
class _Account:
    held: int = 0
    size: int = 0
    used: float = 0
    """Cost times seconds. It halves every half-life."""
    jobs: int = 0
    waiting: deque[Turn] = field(default_factory=deque)

    @property
    def rank(self) -> tuple[int, float]:
        return self.held, self.used + self.waiting[0].cost


class FairQueue:
    def __init__(self, room: int, share: int, total_size: int = 0, tenant_size: int = 0) -> None:
        """A tenant that holds nothing may run one job, even if that costs more than the share."""
        self._free_room, self._share = room, share
        self._free_size, self._tenant_size = total_size, tenant_size
        self._accounts: dict[str, _Account] = {}
        self._in_line: dict[str, _Account] = {}
        self._halved = monotonic()

    def join(self, tenant: str, cost: int, size: int = 0) -> Turn:
        """The caller must `end` it."""
        if tenant not in self._accounts:
            self._accounts[tenant] = _Account()
        turn, account = Turn(tenant, cost, size), self._accounts[tenant]
        if not self._in_line and not account.jobs and cost <= self._free_room and size <= self._free_size:
            turn.began = monotonic()  # as _settle would have it, but nearly every request comes this way
            self._count(turn, +1)
            return turn
        account.waiting.append(turn)
        self._in_line[tenant] = account
        self._count(turn, +1)
        self._settle(account)
        return turn

    async def wait(self, turn: Turn, ask_for_time: AskForTime) -> Turn:
        """Returns when the turn has begun. Where it raises, the turn has ended."""
        try:
            if turn.is_waiting:
                turn.wake = asyncio.get_running_loop().create_future()
                await asyncio.wait([turn.wake], timeout=_SHORT_WAIT_SECONDS)
                if not turn.wake.done():
                    await ask_for_time()
                    await asyncio.wait([turn.wake], timeout=_PATIENCE_SECONDS)
            if turn.began is None:
                raise Refusal(*turn.refusal)
        except BaseException:  # also where the client has left
            self.end(turn)
            raise
        return turn

    def revise(self, turn: Turn, cost: int, size: int, is_stalled: bool = False) -> None:
        """For a job of which more is known. One that runs never waits again, even if it now overdraws the room."""
        if not turn.is_over:
            self._count(turn, -1)
            turn.cost, turn.size, turn.is_stalled = cost, size, is_stalled
            self._count(turn, +1)
            self._settle(self._accounts[turn.tenant])

    def end(self, turn: Turn) -> None:
        if turn.is_over:
            return
        turn.is_over, now = True, monotonic()
        self._count(turn, -1)
        if turn.began is None:
            self._leave_the_line(turn)
        else:
            self._accounts[turn.tenant].used += turn.cost * (now - turn.began)
        if now > self._halved + _HALF_LIFE_SECONDS:
            self._forget(now)
        self._hand_out()

    def _settle(self, grown: _Account) -> None:
        while grown.size > self._tenant_size and grown.waiting:
            grown.waiting[-1].refusal = _TENANT_FULL
            self.end(grown.waiting[-1])
        while self._free_size < 0 and self._in_line:
            self.end(max(reversed(self._in_line.values()), key=lambda account: account.size).waiting[-1])
        self._hand_out()

    def _hand_out(self) -> None:
        while self._in_line and (
            ready := [account for account in self._in_line.values() if self._is_within_share(account)]
        ):
            turn = min(ready, key=lambda account: account.rank).waiting[0]
            if turn.cost > self._free_room:
                return
            self._count(turn, -1)
            turn.began = monotonic()
            self._count(turn, +1)
            self._leave_the_line(turn)

    def _is_within_share(self, account: _Account) -> bool:
        return not account.held or account.held + account.waiting[0].cost <= self._share

    def _leave_the_line(self, turn: Turn) -> None:
        waiting = self._accounts[turn.tenant].waiting
        waiting.remove(turn)
        if not waiting:
            del self._in_line[turn.tenant]
        if turn.wake:
            turn.wake.set_result(None)

    def _count(self, turn: Turn, sign: int) -> None:
        """Enters the job in the books as it is now, or takes it out."""
        account = self._accounts[turn.tenant]
        account.jobs += sign
        account.size += sign * turn.size
        if turn.is_stalled:
            return
        self._free_size -= sign * turn.size
        if turn.began is not None:
            account.held += sign * turn.cost
            self._free_room -= sign * turn.cost

    def _forget(self, now: float) -> None:
        self._halved = now
        for tenant, account in list(self._accounts.items()):
            account.used /= 2
            if not account.jobs and account.used < 0.001:
                del self._accounts[tenant]
