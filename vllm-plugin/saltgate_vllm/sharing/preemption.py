"""Whose running request makes room, when it is a waiting request's turn and others hold every slot or every block.

The waiting request is the *claimant*. A tenant's *load* is what it holds of the scarce thing, divided by its weight.
The tenant with the highest load gives way first, with the request that has computed least.

A preempted request resumes from the cache, but may find part of it gone. Four rules keep that waste small:

- Room goes from a higher load to a lower one, so two tenants can't take it from each other back and forth.
- An urgent claimant (see turns.py) gets room at once. It doesn't get a tenant's last running request while some other
  tenant has none, which would only move the wait around.
- Any other claimant gets room only from a tenant that is ahead of it by four times the victim's prompt and a step's
  tokens. If it has nothing running, the loads don't matter, so that more tenants than slots take turns.
- A request that has resumed is safe until it has passed the point where it was preempted. If it had more than a step
  to compute again, it is safe for that much longer. So every request ends.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from saltgate_vllm.sharing.turns import Account, Ticket, Turns

Measure = Callable[[Ticket], int]
_LEAD = 4


def slots(ticket: Ticket) -> int:
    return 1


def tokens(ticket: Ticket) -> int:
    """Stands for a request's blocks."""
    return ticket.request.num_tokens


def victims(turns: Turns, claimant: Ticket, running: Iterable[Ticket], measure: Measure) -> Iterator[Ticket]:
    """The requests that may make room for the claimant, in order. The caller takes as many as it needs."""
    account = claimant.account

    def lead(ticket: Ticket) -> float:
        """How many tokens its tenant is ahead of the claimant's."""
        return (ticket.account.served - account.served) * ticket.account.weight

    if not turns.is_urgent(claimant):
        running = [
            ticket for ticket in running if ticket.account is account or lead(ticket) >= _LEAD * turns.step_tokens
        ]
    holders = _by_account(running)
    own = holders.pop(account, [])
    another_is_shut_out = bool(turns.tenants_waiting() - {account, *holders})
    claimed_load = sum(map(measure, [*own, claimant])) / account.weight

    def may_take(victim: Ticket, load: float, is_last: bool) -> bool:
        if victim.request.num_computed_tokens <= victim.safe_until:
            return False
        if turns.is_urgent(claimant):
            evens_out = load > claimed_load or (load == claimed_load and not own)
            return evens_out and not (is_last and another_is_shut_out)
        return lead(victim) >= _LEAD * (victim.size_at_start + turns.step_tokens) and (load > claimed_load or not own)

    rivals: list[tuple[float, int, list[Ticket]]] = []
    for rival, tickets in holders.items():
        rivals.append((-sum(map(measure, tickets)) / rival.weight, len(rivals), tickets))
    heapq.heapify(rivals)
    while rivals:
        negated_load, number, tickets = heapq.heappop(rivals)
        allowed = [ticket for ticket in tickets if may_take(ticket, -negated_load, len(tickets) == 1)]
        if allowed:
            victim = min(reversed(allowed), key=lambda ticket: ticket.request.num_computed_tokens)
            yield victim
            tickets.remove(victim)
            heapq.heappush(rivals, (negated_load + measure(victim) / victim.account.weight, number, tickets))


def last_resort(running: Sequence[Ticket]) -> Ticket:
    """The request to lose when the running ones outgrow the cache: the newest whose tenant holds its share or more."""
    held: dict[Account, int] = defaultdict(int)
    for ticket in running:
        held[ticket.account] += ticket.request.num_computed_tokens
    mean_load = sum(held.values()) / sum(account.weight for account in held)
    for ticket in reversed(running):
        if held[ticket.account] / ticket.account.weight >= mean_load:
            return ticket
    return running[-1]


def note_preemption(ticket: Ticket, *, loses_its_turn: bool) -> None:
    ticket.preempted_at = ticket.request.num_computed_tokens
    ticket.has_lost_its_turn = loses_its_turn


def note_start(ticket: Ticket, cached_tokens: int, step_tokens: int) -> None:
    ticket.size_at_start = ticket.request.num_tokens
    ticket.has_lost_its_turn = False
    lost = ticket.preempted_at - cached_tokens
    ticket.safe_until = ticket.preempted_at + max(0, lost - step_tokens)


def _by_account(tickets: Iterable[Ticket]) -> dict[Account, list[Ticket]]:
    groups = defaultdict(list)
    for ticket in tickets:
        groups[ticket.account].append(ticket)
    return groups
