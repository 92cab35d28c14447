import asyncio
from contextlib import AsyncExitStack

import pytest

from extproc.isolation.refusal import Refusal
from extproc.sidecar import budget as module
from extproc.sidecar import turns
from extproc.sidecar.budget import MIB, Budget


def holding(test, mib=256):
    async def run():
        async with AsyncExitStack() as stack:
            budget = Budget(mib * MIB)
            await test(budget, lambda tenant, size: stack.enter_async_context(budget.reserved(tenant, size)))

    asyncio.run(asyncio.wait_for(run(), 30))


def test_a_full_pool_refuses_further_uploads_but_no_tenants_first():
    async def test(_, hold):
        for tenant in "aaabbbcc":
            await hold(tenant, 32 * MIB)
        for tenant, reason in (("a", "tenant_uploads"), ("c", "all_uploads")):
            with pytest.raises(Refusal, match=reason):
                await hold(tenant, 2 * MIB)
        await hold("d", 2 * MIB)
        await hold("e", None)
        with pytest.raises(Refusal, match="all_uploads"):
            await hold("e", None)

    holding(test)


def test_small_uploads_count_against_their_own_tenant_only():
    async def test(_, hold):
        for tenant in "abcdefgh" * 32:
            await hold(tenant, MIB)
        with pytest.raises(Refusal, match="tenant_uploads"):
            await hold("a", 1)

    holding(test)


@pytest.mark.parametrize(("tenant", "size"), [("a", None), ("b", 20 * MIB)], ids=["a further chunked", "a first large"])
def test_an_upload_waits_for_room(monkeypatch, tenant, size):
    monkeypatch.setattr(module, "_CHUNKED_SECONDS", 60)
    monkeypatch.setattr(module, "_SECONDS_A_BYTE", 1)

    async def test(budget, hold):
        async with budget.reserved("a", None):
            waiting = asyncio.create_task(hold(tenant, size))
            await asyncio.sleep(0.02)
            assert not waiting.done()
        await waiting

    holding(test, 32)


def test_a_free_place_goes_to_the_tenant_that_has_used_the_least():
    async def run():
        subject, order = turns.Turns([None]), []

        async def job(tenant):
            await subject.take(tenant)
            order.append(tenant)
            await asyncio.sleep(0.01)
            subject.give_back(tenant)

        await asyncio.gather(job("a"), job("b"))
        await asyncio.gather(*map(job, "abac"))
        return order

    assert asyncio.run(run())[2:4] == ["a", "c"]


def test_a_wait_that_would_end_in_envoys_504_is_a_429_and_loses_no_place(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.01)

    async def run():
        subject = turns.Turns(["place"])
        await subject.take("a")
        with pytest.raises(Refusal, match="all_uploads"):
            await subject.take("b")
        late = asyncio.create_task(subject.take("c"))
        await asyncio.sleep(0)
        subject.give_back("a")
        late.cancel()
        await asyncio.wait([late])
        return await subject.take("d")

    assert asyncio.run(run()) == "place"
