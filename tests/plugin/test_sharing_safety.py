"""Seeded random workloads on vLLM's real schedulers. Sharing must never make an answer wrong, or lose a request."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

import saltgate_vllm
from bench.fair.dry_engine import BLOCK, DryEngine, Job, Shape
from saltgate_vllm import public_prompts
from saltgate_vllm.sharing.scheduler_hooks import FairScheduler
from tests.plugin.ledger import PUBLIC, LedgerEngine, WrongRead

saltgate_vllm.register()
SEEDS = range(int(os.environ.get("SHARING_SEEDS", 6)))
WEIGHTS = {"a": 1, "b": 3, "c": 1, "d": 0.5}


@pytest.fixture(autouse=True)
def declare_public(monkeypatch):
    DryEngine(Shape(blocks=64), is_fair=False)  # the first engine declares the prompts of the file
    monkeypatch.setattr(public_prompts, "declared", [PUBLIC])


def random_jobs(rng, openings):
    """One request, or the several that `n` above 1 makes. Tenants send the same openings, which they mustn't share."""
    (tenant,) = rng.choices(list(WEIGHTS), [8, 3, 1, 1])
    prompt = rng.choice(openings) + [rng.randrange(100) for _ in range(rng.choice([1, 5, BLOCK, 40, 130]))]
    scope, salt = rng.choice(
        [("tenant", tenant), ("user", f"{tenant}{rng.randrange(2)}"), ("request", f"r{rng.getrandbits(64)}")]
    )
    job = Job(tenant, prompt, rng.choice([1, 2, 20, 100]), WEIGHTS[tenant], salt, scope)
    return [replace(job, output=[]) for _ in range(rng.choice([1, 1, 1, 3]))]


def run(seed, is_asynchronous, window=None, with_connector=False):
    rng = random.Random(seed)
    shape = Shape(
        slots=rng.choice([2, 4, 12]),
        step_tokens=rng.choice([32, 48, 256]),
        blocks=rng.choice([24, 36]) + (16 if window else 0),
        is_asynchronous=is_asynchronous,
        window=window,
        long_prefill_threshold=rng.choice([0, 0, 24]),
    )
    engine = LedgerEngine(shape, rng, with_connector)
    openings = [[], PUBLIC, PUBLIC[:20], *([rng.randrange(100) for _ in range(size)] for size in (BLOCK * 2, 70))]
    sent, aborted = [], set()
    for _ in range(400):
        if rng.random() < 0.12:
            sent += map(engine.send, random_jobs(rng, openings))
        if engine.jobs and rng.random() < 0.03:
            aborted.add(job := rng.choice(list(engine.jobs.values())))
            engine.abort(job)
        engine.step()
    engine.drain(most_steps=20_000)
    while engine.pending_loads:
        engine.step()

    for job in sent:
        expected = [job.token_at(len(job.prompt) + number) for number in range(job.max_tokens)]
        assert job.output == (expected[: len(job.output)] if job in aborted else expected)
    assert_nothing_is_left(engine)
    return engine.seen


def assert_nothing_is_left(engine):
    for _ in range(3):
        engine.step()
    pool = engine.scheduler.kv_cache_manager.block_pool
    free = pool.free_block_queue.get_all_free_blocks()
    assert sorted(block.block_id for block in free) == list(range(1, engine.shape.blocks))
    assert pool.get_num_free_blocks() == len(free)
    assert not any(block.ref_cnt for block in free)
    fair = engine.sharing
    assert (fair.turns.tickets, fair.turns.num_waiting) == ({}, 0)
    assert all(fair.cache.eviction.is_idle(block.block_id) for block in free if block.block_hash)


@pytest.mark.parametrize("is_asynchronous", [False, True], ids=["synchronous", "asynchronous"])
@pytest.mark.parametrize("window", [None, 40], ids=["full", "hybrid"])
@pytest.mark.parametrize("with_connector", [False, True], ids=["alone", "late connector"])
def test_a_request_reads_only_its_own_or_public_slots_and_ends(is_asynchronous, window, with_connector):
    seen = sum((run(seed, is_asynchronous, window, with_connector) for seed in SEEDS), Counter())
    assert seen["preemptions"] > seen["our preemptions"] > 10, "both vLLM and the plugin must have preempted"
    assert seen["hits"] > 10
    assert seen["public reads"] > 0
    assert bool(seen["loads"]) == with_connector


def test_the_ledger_catches_a_preemption_of_what_the_step_has_scheduled(monkeypatch):
    """This is the fault that vLLM's priority policy has, and the reason why the plugin preempts only between steps."""
    after_step = FairScheduler._after_step

    def take_back(fair, output, started):
        after_step(fair, output, started)
        if (
            fair._scheduler.current_step > 20
            and started
            and not started[-1].num_preemptions
            and output.scheduled_new_reqs
        ):
            request = fair._scheduler.requests[output.scheduled_new_reqs.pop().req_id]
            request.num_in_flight_tokens -= output.num_scheduled_tokens.pop(request.request_id)
            fair._preempt(fair.turns.tickets[request.request_id])
            fair._scheduler.reset_preempted_req_ids.clear()

    monkeypatch.setattr(FairScheduler, "_after_step", take_back)
    with pytest.raises(WrongRead):
        run(0, is_asynchronous=False)


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_a_prompt_that_yields_keeps_its_adapters_place(is_asynchronous):
    """vLLM stops with an assertion if more adapters run than it has places for."""
    shape = Shape(slots=4, step_tokens=32, blocks=200, is_asynchronous=is_asynchronous)
    engine = DryEngine(shape, is_fair=True, lora_config=LoRAConfig(max_loras=1))
    long = engine.send(Job("noisy", [1] * 500, max_tokens=20), lora_request=LoRARequest("one", 1, "/one"))
    engine.step()
    plain = engine.send(Job("quiet", [2] * 4, max_tokens=40))
    other = engine.send(Job("third", [3] * 4, max_tokens=40), lora_request=LoRARequest("two", 2, "/two"))
    while not long.has_ended:
        engine.step()
        assert len({request.lora_request for request in engine.scheduler.running} - {None}) <= 1
    engine.drain()
    assert plain.first_token_steps <= 2
    assert other.has_ended
