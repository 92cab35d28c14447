import asyncio
import itertools
import json
import time

import pytest

from extproc.isolation import rules
from extproc.isolation.refusal import Refusal
from extproc.sidecar import scheduler
from tests.common import salt_of
from tests.unit.rules import SECRET, admission

MEDIUM = b'{"prompt":"%s"}' % (b"x" * 10_000)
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
        subject, finished = scheduler.Scheduler(SECRET), []

        async def send(who):
            try:
                await subject.decide(content, admission("/pooling", who))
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
        subject = scheduler.Scheduler(SECRET)
        try:
            rewritten = await subject.decide(json.dumps(members, ensure_ascii=False).encode(), admission())
            return rewritten.body, subject.helper._socket is not None
        finally:
            subject.helper.release()

    result, used_the_helper = asyncio.run(run())
    assert used_the_helper == needs_the_helper
    assert json.loads(result)["cache_salt"] == salt_of("v1|prod|tenant|acme")
    assert b"uuid" not in result


def test_a_job_that_outstays_its_time_on_the_loop_moves_to_the_helper(monkeypatch):
    monkeypatch.setattr(scheduler, "_LOOP_SECONDS", 0.01)
    monkeypatch.setattr(rules, "RULES", [lambda _: time.sleep(20)])  # in this process only, and it sets no salt

    async def run():
        subject = scheduler.Scheduler(SECRET)
        try:
            return await subject.decide(MEDIUM, admission())
        finally:
            subject.helper.release()

    assert json.loads(asyncio.run(run()).body)["cache_salt"] == salt_of("v1|prod|tenant|acme")
