"""`saltgate verify` where there are several replicas, or may be."""

import asyncio
import re
from dataclasses import replace
from functools import partial

import pytest
from aiohttp import web

from extproc.local.standin.cache import ExternalTier, MemoryTier
from extproc.verify.target import Target
from tests.common import ROOT
from tests.configs import EnvoyConfig
from tests.envoy.audited import (
    MESSAGES,
    SMALL,
    Faulty,
    Replicas,
    app_of,
    assert_the_estimate_is_near,
    behind_saltgate,
    modelled_time,  # noqa: F401
    plain,
    row,
)
from tests.people import KEYS, TENANTS
from tests.servers import serving
from tests.site import Site, configured
from tests.verify import invoke, named, verify


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    """Here acme and globex are audit tenants."""
    with Site(tmp_path_factory.mktemp("audit")) as site:
        site.state.tenants.write_text(re.sub(r"(  (acme|globex):\n)", r"\1    audit: true\n", TENANTS))
        site.start_sidecar()
        yield site.sidecar_addresses


@pytest.fixture
def fleet(own, sidecar):
    """Gives a function that verifies the engines behind a real Envoy, and their addresses."""

    def start(engines, config=None):
        own.sidecar_addresses = sidecar
        addresses = [f"127.0.0.1:{own.enter_context(serving(app_of(engine)))}" for engine in engines]
        own.open(config, [f"http://{address}" for address in addresses])
        return partial(verify, own.url, "--ca", own.state.ca, *SMALL, *MESSAGES), addresses

    return start


def test_one_leaking_replica_of_eight_is_found_and_named(fleet):
    run, addresses = fleet([Faulty(lambda job, number=number: number == 5) for number in range(8)])
    result = run("--replicas", 8)
    assert result["replicas"] == sorted(addresses)
    assert {check["replica"] for check in result["cache"] if check["verdict"] == "leak"} == {addresses[5]}
    assert addresses[5] not in {check["replica"] for check in result["cache"] if check["verdict"] == "isolated"}


def test_without_counts_each_leaking_replica_is_still_timed_once_and_named(fleet):
    run, addresses = fleet([Faulty(lambda job: True, hide_counts=True) for _ in range(2)])
    result = run("--replicas", 2)
    assert [check["replica"] for check in result["cache"] if check["verdict"] == "leak"] == sorted(addresses)


def test_replicas_are_probed_side_by_side_and_each_gets_one_request_at_a_time(fleet, monkeypatch):
    """Each replica holds its first long prompt back until all have one."""
    waiting, overlaps = set(), []

    class Waiting(Faulty):
        is_busy = False

        async def prefill(self, job):
            if len(job.tokens) < 80:  # a greeting, or Envoy's health check
                return await super().prefill(job)
            overlaps.append(self.is_busy)
            self.is_busy = True
            waiting.update([id(self)] * (len(job.tokens) > 300))
            while id(self) in waiting and len(waiting) < 3:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.002)
            self.is_busy = False
            return await super().prefill(job)

    monkeypatch.setattr("extproc.verify.fleet._MOST_AT_ONCE", 16)
    monkeypatch.setattr("extproc.verify.trials.LOOKS", (1,))  # the modelled clock says nothing here
    result = fleet([Waiting() for _ in range(3)])[0]("--replicas", 3)
    assert len([check for check in result["cache"] if "replicas share" in check["name"]]) == 3
    assert (len(waiting), any(overlaps)) == (3, False)


def test_a_sound_fleet_needs_no_assumption_but_each_replica_must_be_seen(fleet):
    run, addresses = fleet([Faulty(), Faulty()])
    result = run("--strict", "--replicas", 2)
    assert (result["verdict"], result["assumptions"], result["replicas"]) == ("isolated", [], sorted(addresses))
    assert_the_estimate_is_near(result)
    result = run("--replicas", 3)
    assert result["stated_replicas"] == 3
    assert (result["verdict"], named(result, "inconclusive")) == ("inconclusive", ["every replica is tested"])


@pytest.mark.parametrize("leaks", [False, True])
def test_a_leak_only_through_a_cache_that_replicas_share(fleet, leaks):
    class Sharing(Faulty):
        """Its own blocks are salted. Those that it takes from its peer may not be."""

        async def prefill(self, job):
            self.outbox.store(super().tiers(shared := replace(job, salt=None) if leaks else job)[0][1])
            self.borrowed = super().tiers(shared)[0][1]
            return await super().prefill(job)

        def tiers(self, job):
            own = super().tiers(job)
            if self.borrowed and self.borrowed[-1] in self.inbox:
                self.memory.store(own[0][1])
            return own

    one, two = Sharing(), Sharing()
    one.outbox = two.inbox = MemoryTier()
    two.outbox = one.inbox = MemoryTier()
    result = fleet([one, two])[0]()
    assert result["verdict"] == ("leak" if leaks else "isolated")
    assert [check["verdict"] for check in result["cache"] if "replicas share" in check["name"]] == [
        result["verdict"]
    ] * 2
    assert all("replicas share" in name for name in named(result, "leak"))


def test_audit_tenants_on_a_listener_without_a_hash_policy_are_never_isolated(fleet):
    text = (ROOT / "envoy/envoy.yaml").read_text()
    config = EnvoyConfig(re.sub(r" +hash_policy:.*\n.*\n", "", text))
    result = fleet([Faulty() for _ in range(6)], config)[0]()
    assert (result["verdict"], row(result, "every replica")["verdict"]) == ("inconclusive", "inconclusive")


def test_replicas_that_were_seen_but_not_met_on_are_no_matter_for_an_assumption(fleet):
    result = fleet([Faulty(), Faulty()])[0]("--replicas", 1, b=KEYS["nurse"])
    assert (result["verdict"], named(result, "inconclusive")) == ("inconclusive", ["every replica is tested"])


def test_a_restart_of_a_fleet_is_claimed_for_one_replica(fleet, tmp_path):
    engines = [Faulty(external=ExternalTier(tmp_path / name)) for name in "ab"]
    run, addresses = fleet(engines)
    run("--save", tmp_path / "saved.json")
    for engine in engines:
        engine.memory = MemoryTier()
    result = run("--resume", tmp_path / "saved.json")
    check = row(result, "messages, after the restart")
    assert (check["verdict"], check["replica"] in addresses) == ("isolated", True)
    assert "the restart, on all replicas but one" in [each["name"] for each in result["untested"]]


class ByTenant(Faulty):
    """No salt counts, but each tenant has a replica to itself."""

    def __init__(self):
        super().__init__()
        self.replicas = [Faulty(lambda job: True) for _ in "ab"]

    async def prefill(self, job):
        return await self.replicas["globex" in job.salt].prefill(job)


def verdict_line(run):
    return run.exit_code, run.stdout.splitlines()[-1]


def test_a_balancer_that_keeps_the_tenants_apart_passes_only_on_a_stated_assumption(own):
    run = partial(plain(own, ByTenant(), replicas=()), *MESSAGES, run=invoke)
    code, line = verdict_line(run("--no-strict"))
    assert code == 0
    assert re.match("Verdict: isolated, assuming .* same replica.* nothing shows that saltgate is on the path", line)
    assert run().exit_code == run("--no-strict", "--replicas", 2).exit_code == 3


def test_ordinary_keys(own_envoy):
    run = partial(behind_saltgate(own_envoy, Faulty(), replicas=()), *MESSAGES, run=invoke)
    code, line = verdict_line(run("--no-strict"))
    assert (code, "assuming" in line, "nothing shows" in line) == (0, True, False)
    assert run().exit_code == run("--strict").exit_code == 3
    code, line = verdict_line(run("--strict", "--replicas", 1))
    assert (code, "assuming" in line) == (0, False)


def test_scope_none_is_a_leak_even_where_the_tenants_never_meet(own_envoy):
    class Apart(Faulty):
        def tiers(self, job):
            return super().tiers(replace(job, salt=self.tenant))

    @web.middleware
    async def by_tenant(request, handler):
        engine.tenant = senders[-1] if senders else ""
        return await handler(request)

    def ask(target, caller, *more):
        senders.append(caller.name)
        return real(target, caller, *more)

    engine, senders, real = Apart(), [], Target.ask
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "ask", ask)
        result = behind_saltgate(own_envoy, engine, by_tenant, config=configured(scope="none"))(*MESSAGES)
    assert (named(result, "leak"), named(result, "leak", "exposure")) == ([], ["both tenants are salted"])


@pytest.mark.parametrize(("repeats", "verdicts"), [(3, ["leak"]), (1, ["leak", "inconclusive"])])
def test_leaky_replicas_are_never_called_isolated(own, repeats, verdicts):
    replicas = Replicas([Faulty(lambda job: True) for _ in range(3)])
    assert (
        plain(own, replicas, replicas=())("--no-strict", "--endpoint", "messages", "--repeats", repeats)["verdict"]
        in verdicts
    )


def test_a_tenants_hit_on_its_own_long_prompt_is_no_leak_where_the_controls_go_to_other_replicas(own):
    result = plain(own, Replicas([Faulty() for _ in range(8)]), replicas=())(*MESSAGES)
    assert row(result, "messages, a prompt of")["verdict"] == result["verdict"] == "inconclusive"
