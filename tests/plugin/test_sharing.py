"""What tenants get from vLLM's real scheduler with the plugin. These are the cases of `make bench-fair`, made small."""

import logging
import random
from dataclasses import replace

import pytest
from vllm.config import ObservabilityConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

import saltgate_vllm
from bench.fair import cases
from bench.fair.cases import Noise
from bench.fair.dry_engine import BLOCK, DryEngine, Job, Shape, make_config
from saltgate_vllm.hooks import CannotStart
from saltgate_vllm.sharing import cache_hooks, scheduler_hooks

saltgate_vllm.register()
SMALL = Shape(slots=8, step_tokens=256, blocks=640)
both_ways = pytest.mark.parametrize(
    "shape", [replace(SMALL, is_asynchronous=False), SMALL], ids=["synchronous", "asynchronous"]
)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger("vllm.saltgate"), "warning", lambda text, *values: said.append(text % values))
    return said


def fair(shape=SMALL, **fields):
    return DryEngine(shape, is_fair=True, **fields)


def stock(shape=SMALL):
    return DryEngine(shape, is_fair=False)


@both_ways
@pytest.mark.parametrize("name", cases.noises(SMALL))
def test_a_quiet_tenant_waits_three_steps_at_most(shape, name):
    def slowest(engine, noise):
        return max(job.first_token_steps for job in cases.quiet_requests(engine, noise, 30))

    noise = cases.noises(shape)[name]
    assert slowest(fair(shape), noise) <= slowest(fair(shape), None) + 3 < slowest(stock(shape), noise)


@both_ways
@pytest.mark.parametrize("heavy", [Noise(16, 500, 4), Noise(16, 20, 200)], ids=["prompts", "generations"])
@pytest.mark.parametrize("light", [Noise(16, 500, 4), Noise(16, 20, 200)], ids=["prompts", "generations"])
def test_tokens_follow_the_weights(shape, heavy, light):
    pair = replace(heavy, tenant="heavy", weight=3), replace(light, tenant="light")
    assert cases.token_ratio(fair(shape), *pair, steps=2500) == pytest.approx(3, rel=0.1)


@both_ways
def test_a_tenant_that_is_alone_gets_stock_vllms_steps_even_with_a_full_cache(shape):
    shape = replace(shape, blocks=200)
    jobs = cases.mixed_jobs(shape, tenants=1, count=80)
    assert cases.schedule_of(fair(shape), jobs) == cases.schedule_of(stock(shape), jobs)


@pytest.mark.parametrize("tenants", [2, 10, 200])
def test_preemption_does_not_thrash(tenants):
    jobs = cases.mixed_jobs(SMALL, tenants, count=250)
    assert cases.throughput(fair(), jobs, 12) >= 0.95 * cases.throughput(stock(), jobs, 12)


def test_cached_tokens_cost_nothing():
    engine, rng = fair(), random.Random(0)
    document = cases.text(rng, 40 * BLOCK)
    engine.send(Job("reader", document))
    engine.drain()
    for _ in range(60):
        engine.send(Job("writer", cases.text(rng, 40 * BLOCK)))
    readers = [engine.send(Job("reader", [*document, number])) for number in range(60)]
    while not all(job.has_ended for job in readers):
        engine.step()
    assert engine.computed["writer"] < 8 * 40 * BLOCK


def test_a_preempted_request_resumes_from_the_cache():
    engine = fair(replace(SMALL, slots=1))
    long = engine.send(Job("noisy", [1] * 2000, max_tokens=100, scope="request"))
    for _ in range(20):
        engine.step()
    quiet = engine.send(Job("quiet", [2] * 10, max_tokens=5))
    engine.drain()
    assert (quiet.first_token_steps, long.request.num_preemptions) == (2, 1)
    assert engine.computed["noisy"] <= 2100 + BLOCK


def test_when_generations_outgrow_the_cache_the_tenant_that_holds_most_loses_one():
    engine, rng = fair(), random.Random(0)
    noisy = [engine.send(Job("noisy", cases.text(rng, 1800), max_tokens=600)) for _ in range(5)]
    while not all(job.output for job in noisy):
        engine.step()
    quiet = engine.send(Job("quiet", [2] * 10, max_tokens=600))
    engine.drain()
    assert quiet.request.num_preemptions == 0 < sum(job.request.num_preemptions for job in noisy)


def test_a_request_that_vllm_will_not_start_holds_up_nobody():
    engine = fair()
    long = engine.send(Job("noisy", [1] * 5000))
    engine.step()
    stuck = engine.send(Job("stuck", [2] * 10))
    allocate = engine.scheduler.kv_cache_manager.allocate_slots
    engine.scheduler.kv_cache_manager.allocate_slots = lambda request, *args, **kwargs: (
        None if request is stuck.request else allocate(request, *args, **kwargs)
    )
    for _ in range(30):
        engine.step()
    assert long.has_ended


def test_a_request_that_waits_for_its_grammar_preempts_nobody_and_earns_no_credit():
    engine, rng, noisy = fair(), random.Random(0), []
    blocked = engine.send(Job("blocked", [2] * 10))
    blocked.request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    blocked.request.structured_output_request = type("Compiling", (), {"grammar": None})()
    for _ in range(200):
        Noise(16, 200, 4).top_up(engine, noisy, rng)
        assert not engine.step().preempted_req_ids
    engine.computed.clear()
    for _ in range(100):
        engine.send(Job("blocked", cases.text(rng, 200)))
    for _ in range(40):
        Noise(16, 200, 4).top_up(engine, noisy, rng)
        engine.step()
    assert engine.computed["blocked"] == pytest.approx(engine.computed["noisy"], rel=0.25)


@pytest.mark.parametrize(("salt", "scope"), [(lambda _: "one", "tenant"), (str, "user"), (str, "request")])
def test_a_sweep_leaves_a_quiet_tenants_cache(salt, scope):
    assert cases.cache_kept(stock(), salt, scope) == 0
    assert cases.cache_kept(fair(), salt, scope) == 1


def test_blocks_of_request_scope_go_before_their_own_tenants_older_ones():
    engine, rng = fair(), random.Random(0)
    engine.send(Job("acme", document := cases.text(rng, 400 * BLOCK)))
    for number in range(30):
        engine.drain()
        engine.send(Job("acme", cases.text(rng, 100 * BLOCK), salt=str(number), scope="request"))
    again = engine.send(Job("acme", [*document, 7]))
    engine.drain()
    assert again.cached_tokens == len(document)


def test_the_cache_can_be_reset():
    engine = fair()
    cases.cache_kept(engine, str)
    assert engine.scheduler.reset_prefix_cache()
    assert cases.cache_kept(engine, lambda number: f"again {number}") == 1


def test_vllms_log_of_iterations_still_counts_the_queue():
    engine = DryEngine(
        SMALL,
        is_fair=True,
        keeps_stats=True,
        observability_config=ObservabilityConfig(enable_logging_iteration_details=True),
    )
    assert cases.quiet_requests(engine, Noise(16, 20, 200), 3)[-1].first_token_steps == 2
    assert engine.scheduler.make_stats().num_waiting_reqs == len(list(engine.scheduler.waiting)) > 0


def test_an_engine_does_not_start_under_the_priority_policy():
    config = make_config(SMALL)
    config.scheduler_config.policy = "priority"
    with pytest.raises(CannotStart, match="another tenant's blocks"):
        StructuredOutputManager(config)


def test_a_scheduler_that_we_do_not_know_serves_as_usual_and_says_so_once(warnings):
    config = make_config(SMALL)
    config.scheduler_config.scheduler_cls = type("Custom", (Scheduler,), {})
    StructuredOutputManager(config)
    assert "schedule" not in vars(stock().scheduler)
    (warning,) = [line for line in warnings if "share" in line]
    assert "Custom" in warning


@pytest.mark.parametrize(
    ("owner", "hook", "fault"),
    [
        (scheduler_hooks.FairScheduler, "_preempt", "got no slot"),
        (scheduler_hooks.FairScheduler, "_clear_step", "didn't yield"),
        (cache_hooks.FairCache, "attach", "was evicted"),
    ],
)
def test_a_hook_that_has_no_effect_is_found_at_the_start(owner, hook, fault, monkeypatch, warnings):
    monkeypatch.setattr(owner, hook, lambda *_: None)
    engine = DryEngine(SMALL, is_fair=True)
    (warning,) = [line for line in warnings if "share" in line]
    assert fault in warning
    assert not engine.sharing
    job = engine.send(Job("acme", [1] * 10))
    engine.drain()
    assert job.has_ended
