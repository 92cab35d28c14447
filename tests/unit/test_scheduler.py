import asyncio
import itertools
import json
import multiprocessing
import os
import signal

import pytest

from extproc.isolation import rules
from extproc.isolation.refusal import Refusal
from extproc.sidecar.bounds import helper, scheduler
from tests.common import salt_of
from tests.unit.rules import SECRET, admission, no_more_time

MEDIUM = b'{"prompt":"%s"}' % (b"x" * 40_000)
IMAGE = "data:image/png;base64," + "A" * 2_000_000


@pytest.fixture(autouse=True)
def a_busy_machine_sets_off_no_alarm(monkeypatch):
    monkeypatch.setattr(scheduler, "_LOOP_SECONDS", 60)


@pytest.fixture
def each_job_is_slow(monkeypatch):
    monkeypatch.setattr(scheduler, "perf_counter", itertools.count(step=0.02).__next__)


@pytest.mark.parametrize("content", [MEDIUM, b'{"data":1,' + MEDIUM[1:]], ids=["rewritten", "refused"])
def test_a_tenant_with_many_slow_bodies_lets_another_through(each_job_is_slow, content):
    async def run():
        subject, finished = scheduler.Scheduler(), []

        async def send(who):
            try:
                await subject.rewrite(content, admission("/pooling", who), SECRET, no_more_time)
            finally:
                finished.append(who)

        outcomes = await asyncio.gather(*map(send, ["acme", "acme", "acme", "globex"]), return_exceptions=True)
        assert all(isinstance(each, Refusal) != (content == MEDIUM) for each in outcomes)
        return finished

    assert asyncio.run(asyncio.wait_for(run(), 30)) == ["acme", "globex", "acme", "acme"]


@pytest.mark.parametrize(
    ("members", "needs_the_helper"),
    [
        ({"messages": [{"uuid": "u", "image_url": IMAGE}]}, False),
        ({"prompt": "\n" * 600_000}, True),
        ({"prompt": "é" * 600_000}, True),
        ({"prompt": [1] * 600_000}, True),
        ({"prompt": IMAGE, "temperature": float("nan")}, True),
    ],
    ids=["image", "escapes", "not ASCII", "many values", "image and NaN"],
)
def test_of_large_bodies_only_plain_base64_stays_on_the_event_loop(members, needs_the_helper):
    async def run():
        subject = scheduler.Scheduler()
        try:
            rewritten = await subject.rewrite(
                json.dumps(members, ensure_ascii=False).encode(), admission(), SECRET, no_more_time
            )
            return rewritten.decision.body, bool(multiprocessing.active_children())
        finally:
            subject.close()

    result, used_the_helper = asyncio.run(run())
    assert used_the_helper == needs_the_helper
    assert json.loads(result)["cache_salt"] == salt_of("v1|prod|tenant|acme")
    assert b'"u"' not in result


def test_a_job_that_outstays_its_time_on_the_loop_moves_to_the_helper(monkeypatch):
    monkeypatch.setattr(scheduler, "_LOOP_SECONDS", 0.01)
    monkeypatch.setattr(
        rules, "RULES", [lambda _: any(False for _ in range(10**8))]
    )  # in this process only, and it sets no salt

    async def run():
        subject = scheduler.Scheduler()
        try:
            return await subject.rewrite(MEDIUM, admission(), SECRET, no_more_time)
        finally:
            subject.close()

    assert json.loads(asyncio.run(run()).decision.body)["cache_salt"] == salt_of("v1|prod|tenant|acme")


ODD = b'{"a":NaN,"b":"%s"}' % (b"x" * 40_000)  # only a helper takes it
COSTLY = b'{"a":NaN,"x":[%s0]}' % ((b"9" * 4300 + b",") * 450)


def with_a_scheduler(test):
    """Runs a coroutine on a scheduler that has one helper running."""

    async def run():
        subject = scheduler.Scheduler()
        try:
            await subject.rewrite(ODD, admission(), SECRET, no_more_time)
            (process,) = multiprocessing.active_children()
            await test(subject, process)
            assert (await subject.rewrite(ODD, admission(), SECRET, no_more_time)).decision.marker["admitted"]
        finally:
            subject.close()

    asyncio.run(asyncio.wait_for(run(), 60))


def test_a_job_past_its_cpu_time_is_refused(monkeypatch):
    monkeypatch.setattr(scheduler, "_CPU_SECONDS", [(2**25, 0.03)])

    async def test(subject, _):
        with pytest.raises(Refusal, match="too long to parse"):
            await subject.rewrite(COSTLY, admission(), SECRET, no_more_time)

    with_a_scheduler(test)


def test_an_idle_helpers_death_costs_no_request():
    async def test(_, process):
        process.kill()
        process.join()

    with_a_scheduler(test)


def test_a_hung_helper_is_ended_and_replaced(monkeypatch):
    async def test(subject, process):
        os.kill(process.pid, signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(helper, "_HUNG_SECONDS", 0.2)
            await subject.rewrite(ODD, admission(), SECRET, no_more_time)
        assert process.exitcode == -signal.SIGKILL

    with_a_scheduler(test)


def test_a_stuck_job_holds_up_no_other_tenant_whatever_its_size():
    async def test(subject, process):
        os.kill(process.pid, signal.SIGSTOP)
        stuck = asyncio.create_task(subject.rewrite(ODD, admission(), SECRET, no_more_time))
        await asyncio.sleep(0)
        await asyncio.gather(
            subject.rewrite(ODD, admission(who="globex"), SECRET, no_more_time),
            subject.rewrite(ODD + b" " * 2**21, admission(who="nurse"), SECRET, no_more_time),
        )
        assert process.is_alive()
        os.kill(process.pid, signal.SIGCONT)
        await asyncio.gather(stuck, return_exceptions=True)

    with_a_scheduler(test)


def test_abandoned_work_is_dropped_if_it_waits_and_keeps_its_caller_while_it_runs():
    async def test(subject, process):
        os.kill(process.pid, signal.SIGSTOP)
        running, waiting = (
            asyncio.create_task(subject.rewrite(ODD, admission(), SECRET, no_more_time)) for _ in range(2)
        )
        while len(subject._idle) == len(subject._helpers) or not subject._helper_queue._in_line:
            await asyncio.sleep(0)
        running.cancel()
        waiting.cancel()
        await asyncio.wait([waiting])
        assert not running.done()
        os.kill(process.pid, signal.SIGCONT)
        await asyncio.wait([running])

    with_a_scheduler(test)
