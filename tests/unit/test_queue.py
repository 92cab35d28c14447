"""The fair queue, and uploads in it."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.isolation.refusal import Refusal
from extproc.sidecar.bounds import queue, uploads
from extproc.sidecar.bounds.queue import FairQueue
from extproc.sidecar.bounds.uploads import MIB, Uploads
from tests.unit.rules import no_more_time


def running(turns):
    return [turn for turn in turns if turn.began is not None and not turn.is_over]


def test_a_tenant_gets_its_share_and_one_job_of_any_cost():
    subject = FairQueue(room=10, share=4)
    turns = [subject.join(tenant, cost) for tenant, cost in (("a", 2), ("a", 2), ("a", 2), ("b", 6))]
    assert [turn.is_waiting for turn in turns] == [False, False, True, False]


def test_room_goes_to_the_tenant_that_holds_least_and_then_to_the_one_that_has_used_least(monkeypatch):
    monkeypatch.setattr(queue, "monotonic", iter(range(100)).__next__)
    monkeypatch.setattr(queue, "_HALF_LIFE_SECONDS", 100)
    subject = FairQueue(room=2, share=2)
    subject.end(subject.join("used", 1))
    subject.join("holder", 1)
    current, order = subject.join("x", 1), []
    waiting = [subject.join(tenant, 1) for tenant in ("holder", "used", "fresh")]
    for _ in waiting:
        subject.end(current)
        (current,) = running(waiting)
        order.append(current.tenant)
    assert order == ["fresh", "used", "holder"]


def test_small_jobs_do_not_overtake_a_large_one_whose_turn_it_is():
    subject = FairQueue(room=4, share=4)
    first, large, small = subject.join("a", 1), subject.join("b", 4), subject.join("a", 1)
    assert running([large, small]) == []
    subject.end(first)
    subject.end(small)
    assert running([large]) == [large]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 6), st.integers(0, 40), st.booleans()), max_size=40))
def test_the_room_is_never_exceeded_and_nothing_is_left_over(steps):
    subject, turns = FairQueue(room=8, share=4), []
    for tenant, cost, victim, stalls in steps:
        turns.append(subject.join(tenant, cost))
        if victim < len(turns) and stalls and running([turns[victim]]):
            subject.change_cost(turns[victim], 0)
        elif victim < len(turns):
            subject.end(turns[victim])
        assert sum(turn.cost for turn in running(turns)) <= 8
    while active := running(turns):
        subject.end(active[0])
    assert all(turn.is_over for turn in turns)
    assert not subject.join("d", 8).is_waiting


def test_a_long_wait_asks_envoy_for_time_and_ends_in_a_429(monkeypatch):
    monkeypatch.setattr(queue, "_SHORT_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(queue, "_PATIENCE_SECONDS", 0.01)
    subject, asked = FairQueue(room=1, share=1), []

    async def ask():
        asked.append(True)

    first = subject.join("a", 1)
    with pytest.raises(Refusal, match="all_uploads"):
        asyncio.run(subject.wait(subject.join("b", 1), ask))
    subject.end(first)
    assert (asked, subject.join("c", 1).is_waiting) == ([True], False)


def with_uploads(test):
    asyncio.run(asyncio.wait_for(test(Uploads(256 * MIB)), 30))


def test_a_small_upload_waits_for_nobody():
    async def test(subject):
        for tenant in "abc" * 8:
            subject.join(tenant, 32 * MIB)
        assert subject.join("a", MIB).turn is None
        assert subject.join("a", 1).turn is not None

    with_uploads(test)


def test_a_stalled_upload_gives_its_room_back(monkeypatch):
    monkeypatch.setattr(uploads, "_STALL_SECONDS", 0.01)

    async def test(subject):
        for tenant in "aabb":
            await subject.wait(subject.join(tenant, 32 * MIB), no_more_time)
        late = subject.join("c", 32 * MIB)
        assert late.turn.is_waiting
        await subject.wait(late, no_more_time)

    with_uploads(test)


def test_past_the_budget_the_tenant_with_the_most_loses_its_newest_upload():
    async def test(subject):
        flood = [subject.join("flood", 32 * MIB) for _ in range(9)]
        others = [subject.join(tenant, 32 * MIB) for tenant in "abcde"]
        assert not any(upload.turn.is_over for upload in (*flood[:7], *others))
        for upload, reason in zip(flood[7:], ("all_uploads", "tenant_uploads"), strict=True):
            with pytest.raises(Refusal, match=reason):
                await subject.wait(upload, no_more_time)

    with_uploads(test)


SIZES = st.sampled_from([None, MIB, 5 * MIB, 32 * MIB])


@given(st.lists(st.tuples(st.sampled_from("abcd"), SIZES, st.integers(0, 80), SIZES), max_size=60))
def test_the_budgets_hold_for_waiting_uploads_and_nothing_is_left_over(steps):
    async def test(subject):
        joined = []
        for tenant, declared, victim, size in steps:
            joined.append(new := subject.join(tenant, declared))
            if new.turn and new.turn.is_waiting:
                queued = [upload for upload in joined if upload.turn and not upload.turn.is_over]
                assert sum(upload.size for upload in queued) <= 384 * MIB
                assert sum(upload.size for upload in queued if upload.tenant == tenant) <= 256 * MIB
            if victim < len(joined) and size is None:
                subject.end(joined.pop(victim))
            elif victim < len(joined) and (turn := joined[victim].turn) and running([turn]):
                subject.arrived(joined[victim], size)
        for upload in joined:
            subject.end(upload)
        assert (subject._own, subject._lines, subject._free_budget) == ({}, {}, 384 * MIB)
        assert subject._queue._free_room == 128 * MIB

    with_uploads(test)


@pytest.mark.parametrize(("size", "left"), [(2 * MIB, 99), (20 * MIB, 11)], ids=["small", "large"])
def test_a_chunked_burst_stays_in_line_only_while_its_uploads_prove_small(size, left):
    async def test(subject):
        first, *rest = [subject.join("a", None) for _ in range(100)]
        subject.arrived(first, size)
        assert sum(not upload.turn.is_over for upload in rest) == left

    with_uploads(test)


def test_chunked_uploads_that_do_not_arrive_count_as_the_largest(monkeypatch):
    monkeypatch.setattr(uploads, "_TRUST_SECONDS", 0)

    async def test(subject):
        burst = [subject.join("a", None) for _ in range(100)]
        with pytest.raises(Refusal, match="tenant_uploads"):
            await subject.wait(burst[-1], no_more_time)
        assert sum(not upload.turn.is_over for upload in burst) == 8

    with_uploads(test)
