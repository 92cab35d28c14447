"""A tenant's rate, on a clock that the test moves."""

import multiprocessing

import pytest

from extproc.isolation.identity import UNLIMITED
from extproc.isolation.refusal import Refusal
from extproc.sidecar.bounds import rates as module
from extproc.sidecar.bounds.rates import Rates


class Clock:
    now = 10**15

    def advance(self, seconds):
        self.now += round(seconds * 10**9)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(module, "monotonic_ns", lambda: clock.now)
    return clock


@pytest.fixture
def rates():
    return Rates.create()


def retry_after(rates, tenant, rate, **how):
    """0 for a request that passes."""
    try:
        rates.charge(tenant, rate, **how)
    except Refusal as refusal:
        return refusal.retry_after
    return 0


def passing(rates, tenant, rate, tries=2000, **how):
    return [retry_after(rates, tenant, rate, **how) for _ in range(tries)].count(0)


@pytest.mark.parametrize(("rate", "burst"), [(5, 50), (3, 30), (0.7, 7), (0.25, 2), (0.01, 1), (UNLIMITED, 2000)])
def test_a_burst_is_ten_seconds_worth_and_idle_time_adds_nothing_to_it(rates, clock, rate, burst):
    assert passing(rates, "acme", rate) == burst
    clock.advance(86_400)
    assert passing(rates, "acme", rate) == burst


def test_a_steady_flood_gets_the_rate(rates, clock):
    passing(rates, "acme", 5)
    passed = 0
    for _ in range(6000):
        clock.advance(0.01)
        passed += passing(rates, "acme", 5, tries=1)
    assert passed == 300


@pytest.mark.parametrize(("rate", "seconds"), [(5, 1), (0.25, 2), (0.01, 100)])
def test_retry_after_is_the_first_whole_second_at_which_a_request_passes(rates, clock, rate, seconds):
    passing(rates, "acme", rate)
    assert retry_after(rates, "acme", rate) == seconds
    clock.advance(seconds - 1)
    assert retry_after(rates, "acme", rate) == 1
    clock.advance(1)
    assert retry_after(rates, "acme", rate) == 0


def test_a_new_rate_gives_no_new_burst_and_holds_at_once(rates, clock):
    passing(rates, "acme", 0.001)
    assert passing(rates, "acme", 5) == 0
    clock.advance(1)
    assert passing(rates, "acme", 5) == 5


def test_ten_thousand_tenants_each_have_their_own_count(rates, clock):
    names = [f"tenant {number}" for number in range(10_000)]
    assert {retry_after(rates, name, 0.1) for name in names} == {0}
    assert {retry_after(rates, name, 0.1) for name in names} == {10}


def test_a_dry_run_spends_nothing_of_the_real_allowance(rates, clock):
    assert [passing(rates, "acme", 1, is_dry_run=is_dry_run) for is_dry_run in (True, False)] == [10, 10]


def spend(rates, start, results):
    module.monotonic_ns = lambda: Clock.now
    start.wait()
    results.put(passing(rates, "acme", 3000, tries=20_000))


@pytest.mark.load
def test_processes_that_race_share_one_burst(rates):
    spawn = multiprocessing.get_context("spawn")
    start, results = spawn.Barrier(3), spawn.Queue()
    for _ in range(3):
        spawn.Process(target=spend, args=(rates, start, results), daemon=True).start()
    assert sum(results.get(timeout=60) for _ in range(3)) == 30_000
