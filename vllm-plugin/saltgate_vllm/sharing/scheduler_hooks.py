"""Applies turns.py and preemption.py to vLLM's scheduler.

vLLM's `schedule` serves its running requests in the order of their list, and then starts waiting ones while tokens,
slots and blocks last. We replace the queue of waiting requests, and prepare each step before it begins:

1. Find the *claimant*: the waiting request whose turn it is, if its tenant is behind every unfinished prompt's.
2. If it lacks a slot or blocks, preempt for it. If that isn't allowed, there is no claim in this step.
3. For a claim, make the unfinished prompts sit the step out, since they would use up its tokens.
4. Order the running requests: those that generate first, and then the unfinished prompts by their tenants' counters.

Nothing is preempted during a step. vLLM publishes a block's hash when it schedules the block, so taking a scheduled
request back would leave other requests a hit on whatever the block held before.
"""

import math
import time
from collections import Counter
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from saltgate_vllm.sharing import preemption
from saltgate_vllm.sharing.backoff import Backoff
from saltgate_vllm.sharing.cache_hooks import FairCache
from saltgate_vllm.sharing.room import Room
from saltgate_vllm.sharing.turns import Ticket, Turns
from saltgate_vllm.sharing.waiting_queue import WaitingQueue

_STEPS_BETWEEN_CHARGES = 8
"""Generated tokens are charged in one step of so many, at that multiple. It spares a pass over all that run."""


class FairScheduler:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.turns = Turns(scheduler.max_num_scheduled_tokens)
        self.cache = FairCache(scheduler)
        self._queue = WaitingQueue(self.turns)
        self._room = Room(scheduler)
        self._prefills: list[Ticket] = []
        """The running requests whose prompts are unfinished."""
        self._search = Backoff()
        """A search for victims reads every running request. After one that has failed, only urgent ones start soon."""
        self._stock_schedule, self._stock_free = scheduler.schedule, scheduler._free_request

    def attach(self) -> None:
        scheduler = self._scheduler
        if getattr(scheduler, "queued_workload_tally", None) is None:
            scheduler.waiting = self._queue
        else:  # a wrapper that counts for vLLM's log
            scheduler.waiting._queue = self._queue
        scheduler.schedule, scheduler._free_request = self._schedule, self._free_request
        self.cache.attach()

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.cache.note_end(request)
        return self._stock_free(request, *args, **kwargs)

    def _schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._prefills = _unfinished(self._prefills)
        claimant = self._before_step() if len(self.turns.accounts) > 1 else None
        num_running = len(self._scheduler.running)
        output = self._stock_schedule(*args, **kwargs)
        self._after_step(output, started=self._scheduler.running[num_running:])
        if claimant and claimant.request.request_id not in output.num_scheduled_tokens:
            # vLLM has reasons of its own not to start a request. Prefills mustn't yield to it in vain for ever.
            claimant.claims.fail(self._scheduler.current_step)
        return output

    def _before_step(self) -> Ticket | None:
        """Returns the claimant, if the step has been cleared for one."""
        prefills = self._prefills
        claimant = self._claimant(prefills)
        victims = self._victims_for(claimant, prefills) if claimant else None
        if claimant is None or victims is None:
            self._order_running(prefills)
            return None
        for victim in victims:
            preemption.note_preemption(victim, loses_its_turn=not self.turns.is_urgent(claimant))
            self._preempt(victim)
        prefills = self._prefills = _unfinished(prefills)
        if prefills or victims:
            self._clear_step(claimant, prefills, victims)
        self._order_running(prefills)
        return claimant

    def _claimant(self, prefills: list[Ticket]) -> Ticket | None:
        if self._scheduler.pause_state != PauseState.UNPAUSED:
            return None
        # vLLM starts the requests whose blocks a connector has loaded before any other.
        loaded = (self.turns.tickets[request.request_id] for request in self._scheduler.kv_holding_waiting)
        claimant = next(filter(self._can_start, loaded), None) or self.turns.first_that(self._can_start)
        if claimant and all(claimant.account.served < prefill.account.served for prefill in prefills):
            return claimant
        return None

    def _can_start(self, ticket: Ticket) -> bool:
        """Whether vLLM would start the request, given room."""
        request: Any = ticket.request
        if request.num_stale_output_tokens or not ticket.claims.is_over(self._scheduler.current_step):
            return False
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            is_ready = request.request_id in self._scheduler.finished_recving_kv_req_ids
        elif request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            grammar = request.structured_output_request.grammar
            is_ready = grammar is not None and not isinstance(grammar, Exception)
        else:
            is_ready = request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
        return is_ready and self._room.has_adapter_slot(request)

    def _victims_for(self, claimant: Ticket, prefills: list[Ticket]) -> list[Ticket] | None:
        """Whom to preempt so that the claimant fits. None means that it must wait."""
        scheduler, room = self._scheduler, self._room
        spare_blocks = self._spare_blocks(claimant, prefills)
        has_slot = room.has_slot()
        if has_slot and room.most_blocks_for(claimant.request.num_tokens) <= spare_blocks:
            return []
        if not (self.turns.is_urgent(claimant) or self._search.is_over(scheduler.current_step)):
            return None
        missing_blocks = room.blocks_for(claimant.request, spare_blocks) - spare_blocks
        if has_slot and missing_blocks <= 0:
            return []

        measure = preemption.tokens if missing_blocks > 0 else preemption.slots
        running = [self.turns.tickets[request.request_id] for request in scheduler.running]
        victims, released = [], Counter[int]()
        for victim in preemption.victims(self.turns, claimant, running, measure):
            if room.is_preemptible(victim.request):
                victims.append(victim)
                missing_blocks -= room.blocks_freed_by(victim.request, released)
                if missing_blocks <= 0:
                    self._search.reset()
                    return victims
        self._search.fail(scheduler.current_step)
        return None

    def _spare_blocks(self, ticket: Ticket, prefills: list[Ticket]) -> int:
        """The blocks that a request may start in. Only an urgent one may use those that prefills still need."""
        spare = self._room.free_blocks()
        if not self.turns.is_urgent(ticket):
            for prefill in prefills:
                spare -= self._room.most_blocks_for(prefill.request.num_tokens - prefill.request.num_computed_tokens)
        return spare

    def _preempt(self, victim: Ticket) -> None:
        scheduler = self._scheduler
        scheduler.running.remove(victim.request)
        scheduler._preempt_request(victim.request, time.monotonic(), drop_stale_output=scheduler.requires_kv_delivery)

    def _clear_step(self, claimant: Ticket, prefills: list[Ticket], victims: list[Ticket]) -> None:
        """Makes the prefills yield, and keeps what they and the victims give up for requests that come before them."""
        for prefill in prefills:
            request: Any = prefill.request
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, self._scheduler.current_step + 2)
        limit = min((ticket.account.served for ticket in [*prefills, *victims]), default=math.inf)

        def may_start(ticket: Ticket) -> bool:
            if ticket is claimant:
                return True
            if ticket in victims or ticket.account.place >= limit:
                return False
            fits = self._room.most_blocks_for(ticket.request.num_tokens) <= self._spare_blocks(ticket, prefills)
            return fits and self._room.has_adapter_slot(ticket.request)

        self._queue.gate = may_start

    def _order_running(self, prefills: list[Ticket]) -> None:
        scheduler, tickets = self._scheduler, self.turns.tickets
        for prefill in sorted(prefills, key=lambda prefill: prefill.account.served):
            self._move_to_end(prefill)
        if scheduler.running and self._room.may_run_out(bool(prefills)):  # vLLM then preempts from the end
            self._move_to_end(preemption.last_resort([tickets[request.request_id] for request in scheduler.running]))

    def _move_to_end(self, ticket: Ticket) -> None:
        self._scheduler.running.remove(ticket.request)
        self._scheduler.running.append(ticket.request)

    def _after_step(self, output: Any, started: list[Any]) -> None:
        turns, scheduled = self.turns, output.num_scheduled_tokens
        self._queue.gate = None
        for request in started:
            ticket = turns.tickets[request.request_id]
            cached_tokens = request.num_computed_tokens - scheduled[request.request_id]
            turns.note_start(ticket, cached_tokens)
            preemption.note_start(ticket, cached_tokens, turns.step_tokens)
            self.cache.note_start(request, cached_tokens)
            self._prefills.append(ticket)

        charges = {}
        if self._scheduler.current_step % _STEPS_BETWEEN_CHARGES == 0:
            charges = {request_id: tokens * _STEPS_BETWEEN_CHARGES for request_id, tokens in scheduled.items()}
        for prefill in self._prefills:
            charges[prefill.request.request_id] = scheduled.get(prefill.request.request_id, 0)
        turns.end_step(charges, _unfinished(self._prefills))
        self._queue.restore_skipped()
        for request_id in output.finished_req_ids:
            ended: Any = turns.tickets.get(request_id)
            if ended and ended.request.is_finished():  # or else a new request has the same id
                del turns.tickets[request_id]


def _unfinished(prefills: list[Any]) -> list[Ticket]:
    return [each for each in prefills if each.request.is_prefill_chunk and each.request.status == RequestStatus.RUNNING]
