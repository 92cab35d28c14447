"""A fair queue, which shares something scarce among tenants: memory for uploads, the event loop, or the helpers.

Each job has a *cost*, and the jobs that run together must fit into the queue's *room*. A job that doesn't fit waits.
When room comes free, it goes to the tenant that holds the least, and among equals to the one that has used the least
of late. If that tenant's job doesn't fit yet, nobody overtakes it, so small jobs can't starve a large one.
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
_ALL_FULL = (429, "all_uploads", "The service has too many uploads in flight. Retry shortly.")


@dataclass(slots=True, eq=False)
class Turn:
    """A job's place in the queue. It waits, then runs, and then is over."""

    tenant: str
    cost: int
    began: float | None = None
    is_over: bool = False
    wake: asyncio.Future[None] | None = None

    @property
    def is_waiting(self) -> bool:
        return self.began is None and not self.is_over


@dataclass(slots=True)
class _Account:
    held: int = 0
    """The cost of the tenant's running jobs."""
    used: float = 0
    """The cost of its past jobs times their seconds. It halves every half-life."""
    waiting: deque[Turn] = field(default_factory=deque)


class FairQueue:
    def __init__(self, room: int, share: int) -> None:
        """`share` is the most that one tenant may hold. One that holds nothing may run a job of any cost."""
        self._free_room, self._share = room, share
        self._accounts: dict[str, _Account] = {}
        self._in_line: dict[str, _Account] = {}
        """Those with a job that waits."""
        self._halved = monotonic()

    def join(self, tenant: str, cost: int) -> Turn:
        """Adds a job, which begins at once if it can. The caller must `end` it."""
        turn, account = Turn(tenant, cost), self._account_of(tenant)
        if not self._in_line and cost <= self._free_room and self._is_within_share(account, turn):
            self._begin(turn)
        else:
            account.waiting.append(turn)
            self._in_line[tenant] = account
            self._hand_out()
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
                raise Refusal(*_ALL_FULL)
        except BaseException:  # also where the client has left
            self.end(turn)
            raise
        return turn

    def change_cost(self, turn: Turn, cost: int) -> None:
        """Corrects the cost of a running job. It never waits again, even if it now overdraws the room."""
        self._hold(turn.tenant, cost - turn.cost)
        turn.cost = cost
        self._hand_out()

    def end(self, turn: Turn) -> None:
        """Ends a job that runs or waits. To end it again does nothing."""
        if turn.is_over:
            return
        turn.is_over, now = True, monotonic()
        if turn.began is None:
            self._leave_the_line(turn)
        else:
            self._hold(turn.tenant, -turn.cost)
            self._accounts[turn.tenant].used += turn.cost * (now - turn.began)
        if now > self._halved + _HALF_LIFE_SECONDS:
            self._halve_the_use(now)
        self._hand_out()

    def _hand_out(self) -> None:
        while self._in_line:
            ready = [each for each in self._in_line.values() if self._is_within_share(each, each.waiting[0])]
            if not ready:
                return
            turn = min(ready, key=lambda each: (each.held, each.used + each.waiting[0].cost)).waiting[0]
            if turn.cost > self._free_room:
                return
            self._begin(turn)
            self._leave_the_line(turn)

    def _is_within_share(self, account: _Account, turn: Turn) -> bool:
        return not account.held or account.held + turn.cost <= self._share

    def _begin(self, turn: Turn) -> None:
        turn.began = monotonic()
        self._hold(turn.tenant, turn.cost)

    def _hold(self, tenant: str, cost: int) -> None:
        self._account_of(tenant).held += cost
        self._free_room -= cost

    def _leave_the_line(self, turn: Turn) -> None:
        waiting = self._in_line[turn.tenant].waiting
        waiting.remove(turn)
        if not waiting:
            del self._in_line[turn.tenant]
        if turn.wake:
            turn.wake.set_result(None)

    def _account_of(self, tenant: str) -> _Account:
        if tenant not in self._accounts:
            self._accounts[tenant] = _Account()
        return self._accounts[tenant]

    def _halve_the_use(self, now: float) -> None:
        self._halved = now
        for tenant, account in list(self._accounts.items()):
            account.used /= 2
            if not account.held and not account.waiting and account.used < 0.001:
                del self._accounts[tenant]
