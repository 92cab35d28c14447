"""Whose request starts next: the Virtual Token Counter of Sheng et al. (OSDI 2024), with weights.

Each tenant has a counter, `served`, of the tokens computed for it divided by its weight. Among the tenants that have
requests waiting, the one with the lowest counter goes first, and its own requests keep their order. So tenants that
always have work get tokens in proportion to their weights, and a tenant that is alone sees a plain queue.

A `clock` follows the lowest counter among the tenants that have a backlog, which is a request that waits or a prompt
that is only partly computed. It keeps the past from counting for too much:

- Idle time earns no credit, because a counter is lifted to the clock before it is used. It is lifted to one step's
  tokens short of the clock. With that head start a tenant that asks for little goes before all that ask for much, as
  a sparse flow does in FQ-CoDel. A tenant whose counter is behind the clock is *under its share*.
- Capacity that nobody else wanted leaves no debt, because a step that ends with no backlog levels all counters.

A request that has just come from such a tenant is *urgent*. One that has waited for some steps no longer is, because
then the engine is overloaded by many small tenants, and hurrying one would only delay another. A preempted request
resumes before all but the urgent ones, while its blocks are still cached. Those that pass it may take some of the
blocks, so that it must compute them again. While that waste is over 3% of all tokens, only short requests are urgent.

For example, with steps of 256 tokens, `batch` has a long queue and its counter and the clock are at 9,000. A request
of `chat` arrives, whose counter is lifted to 8,744, so it starts next. If it computes 1,000 tokens, the next request
of `chat` waits until `batch` has reached 9,744.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from saltgate_vllm.sharing.backoff import Backoff
from saltgate_vllm.sharing.ranking import Ranking

_URGENT_STEPS = 8
_WASTE_SHARE, _WASTE_BURST_STEPS = 0.03, 16


class Request(Protocol):
    """What the policies read of an engine's request. They never see its text."""

    request_id: str
    num_computed_tokens: int

    @property
    def num_tokens(self) -> int: ...


@dataclass(eq=False, slots=True)
class Account:
    """A tenant's counter and queue."""

    weight: float = 1.0
    served: float = -math.inf
    advance: float = 0.0
    """An estimate for what it has started in this step, so that one step is shared out too."""
    waiting: "deque[Ticket]" = field(default_factory=deque)

    @property
    def place(self) -> float:
        return self.served + self.advance


@dataclass(eq=False, slots=True)
class Ticket:
    """A request, and what the policies remember of it."""

    request: Request
    account: Account
    queued_in_step: int = 0
    has_lost_its_turn: bool = False
    """Whether it was last preempted because its tenant had got too far ahead."""
    passed_by: int = 0
    """The tokens of the urgent requests that have started while it waited to resume."""
    size_at_start: int = 0
    """Its tokens when it last started or resumed. It is 0 until then."""
    preempted_at: int = 0
    """The tokens that it had computed when it last made room for another tenant."""
    safe_until: int = 0
    """It doesn't make room again until it has computed more tokens than this."""
    claims: Backoff = field(default_factory=Backoff)
    """Counts the steps that were cleared for it in vain."""


class Turns:
    """The waiting requests of all tenants, and the counters that order them."""

    def __init__(self, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self.clock = 0.0
        self.accounts: dict[str, Account] = {}
        self.tickets: dict[str, Ticket] = {}
        """Of every request, by its id. The engine deletes those that have ended."""
        self.num_waiting = 0
        self._line: Ranking[Account] = Ranking()
        """The accounts that have requests waiting. A key may lag behind its counter until it leads."""
        self._advanced: set[Account] = set()
        self._lifted: set[Account] = set()
        """Those that have been active since the counters were last levelled."""
        self._resuming: deque[Ticket] = deque()
        self._step = 0
        self._may_waste: float = _WASTE_BURST_STEPS * step_tokens

    def open(self, request: Request, tenant: str, weight: float) -> Ticket:
        account = self.accounts.get(tenant)
        if account is None:
            account = self.accounts[tenant] = Account()
        account.weight = weight
        ticket = self.tickets[request.request_id] = Ticket(request, account)
        return ticket

    def is_urgent(self, ticket: Ticket) -> bool:
        if ticket.account.place >= self.clock or self._step - ticket.queued_in_step > _URGENT_STEPS:
            return False
        return self._may_waste > 0 or ticket.request.num_tokens <= self.step_tokens / 4

    def note_start(self, ticket: Ticket, cached_tokens: int) -> None:
        """Counts what a request has lost to those that passed it."""
        self._may_waste -= min(ticket.passed_by, ticket.request.num_tokens - cached_tokens)
        ticket.passed_by = 0

    def tenants_waiting(self) -> set[Account]:
        return {*self._line, *(ticket.account for ticket in self._resuming)}

    def append(self, ticket: Ticket) -> None:
        """Queues a request behind its tenant's others."""
        ticket.queued_in_step = self._step
        self._lift(ticket.account, head_start=self.step_tokens)
        self._join_line(ticket.account)
        ticket.account.waiting.append(ticket)
        self.num_waiting += 1

    def prepend(self, ticket: Ticket, *, was_preempted: bool) -> None:
        """Queues a request before its tenant's others. Being preempted ends a head start."""
        self._lift(ticket.account, head_start=0 if was_preempted else self.step_tokens)
        if was_preempted and not ticket.has_lost_its_turn:
            self._resuming.appendleft(ticket)
        else:
            self._join_line(ticket.account)
            ticket.account.waiting.appendleft(ticket)
        self.num_waiting += 1

    def _lift(self, account: Account, head_start: int) -> None:
        account.served = max(account.served, self.clock - head_start / account.weight)
        self._lifted.add(account)

    def _join_line(self, account: Account) -> None:
        if not account.waiting:
            self._line.put(account, account.place)

    def remove(self, tickets: set[Ticket]) -> None:
        """Takes requests out of the queue. Those that aren't in it are ignored."""
        accounts = {ticket.account for ticket in tickets}
        for queue in [self._resuming, *(account.waiting for account in accounts)]:
            kept = [ticket for ticket in queue if ticket not in tickets]
            self.num_waiting -= len(queue) - len(kept)
            queue.clear()
            queue.extend(kept)
        for account in accounts:
            if not account.waiting:
                self._line.discard(account)

    def waiting(self) -> Iterator[Ticket]:
        """All waiting requests: those that resume, and then tenant by tenant."""
        yield from self._resuming
        for account in self._line:
            yield from account.waiting

    def first(self) -> Ticket | None:
        """The request whose turn it is."""
        ticket = self._first_in_line()
        if not self._resuming or (ticket and self._may_pass(ticket, self._resuming[0])):
            return ticket
        return self._resuming[0]

    def _first_in_line(self) -> Ticket | None:
        while leader := self._line.first():
            account, key = leader
            if key == account.place:
                return account.waiting[0]
            self._line.put(account, account.place)
        return None

    def _may_pass(self, ticket: Ticket, resuming: Ticket) -> bool:
        return self.is_urgent(ticket) and ticket.account is not resuming.account

    def first_that(self, can_start: Callable[[Ticket], bool]) -> Ticket | None:
        """The first request that can start. Of each tenant's queue, it looks only at the head."""
        passed_over = []
        while (ticket := self._first_in_line()) and not can_start(ticket):
            passed_over.append(ticket.account)
            self._line.discard(ticket.account)
        for account in passed_over:
            self._line.put(account, account.place)
        resuming = next(filter(can_start, self._resuming), None)
        if resuming is None or (ticket and self._may_pass(ticket, resuming)):
            return ticket
        return resuming

    def take(self) -> Ticket:
        """Takes out the request whose turn it is."""
        ticket = self.first()
        if ticket is None:
            raise IndexError("no request is waiting")
        account = ticket.account
        if self._resuming and ticket is self._resuming[0]:
            self._resuming.popleft()
        else:
            account.waiting.popleft()
            if not account.waiting:
                self._line.discard(account)
            for resuming in self._resuming:
                resuming.passed_by += ticket.request.num_tokens
        self.num_waiting -= 1
        account.advance += min(ticket.request.num_tokens, self.step_tokens) / account.weight
        self._advanced.add(account)
        return ticket

    def end_step(self, charges: Mapping[str, int], prefills: Iterable[Ticket]) -> None:
        """Charges a step's tokens, by request id. `prefills` are the prompts that the step leaves unfinished."""
        self._step += 1
        earned = _WASTE_SHARE * sum(charges.values())
        self._may_waste = min(self._may_waste + earned, _WASTE_BURST_STEPS * self.step_tokens)
        backlog = [*prefills, *self._resuming]
        if backlog or self.num_waiting:
            self._charge(charges)
        for account in self._advanced:
            account.advance = 0.0
            if account.waiting:
                self._line.put(account, account.place)
        self._advanced.clear()

        if first := self._first_in_line():
            backlog.append(first)
        if backlog:
            self.clock = max(self.clock, min(ticket.account.served for ticket in backlog))
            return
        for account in self._lifted:
            account.served = -math.inf
        self._lifted.clear()

    def _charge(self, charges: Mapping[str, int]) -> None:
        for request_id, tokens in charges.items():
            account = self.tickets[request_id].account
            if account.served < self.clock:
                self._lift(account, head_start=self.step_tokens)
            account.served += tokens / account.weight
