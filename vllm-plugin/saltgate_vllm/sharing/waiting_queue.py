"""turns.py behind the interface of vLLM's queue of waiting requests."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.v1.request import RequestStatus

from saltgate_vllm.caller import caller_of
from saltgate_vllm.sharing.turns import Ticket, Turns


class WaitingQueue:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.gate: Callable[[Ticket], bool] | None = None
        """While it is set, the queue looks empty to vLLM as soon as the gate refuses the next request."""
        self._skipped: list[Any] = []

    def __bool__(self) -> bool:
        if self.gate is None:
            return self._turns.num_waiting > 0
        ticket = self._turns.first()
        return ticket is not None and self.gate(ticket)

    def __len__(self) -> int:
        return self._turns.num_waiting + len(self._skipped)

    def __iter__(self) -> Iterator[Any]:
        return (ticket.request for ticket in self._turns.waiting())

    def add_request(self, request: Any) -> None:
        caller = caller_of(request)
        self._turns.append(self._turns.open(request, caller.tenant, caller.weight))

    def peek_request(self) -> Any:
        ticket = self._turns.first()
        if ticket is None:
            raise IndexError("no request is waiting")
        return ticket.request

    def pop_request(self) -> Any:
        return self._turns.take().request

    def prepend_request(self, request: Any) -> None:
        was_preempted = request.status == RequestStatus.PREEMPTED
        self._turns.prepend(self._turns.tickets[request.request_id], was_preempted=was_preempted)

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        """Takes back what vLLM has skipped in a step, such as a request whose grammar isn't compiled yet.

        They stay out until `restore_skipped`. They are no backlog, and so mustn't hold the clock back.
        """
        self._skipped += requests

    def restore_skipped(self) -> None:
        for request in self._skipped:
            self.prepend_request(request)
        self._skipped.clear()

    def remove_request(self, request: Any) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Any]) -> None:
        self._turns.remove({self._turns.tickets[request.request_id] for request in requests})
