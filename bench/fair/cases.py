"""Workloads for the dry engine. Each returns its figure, for the benchmark to print or a test to judge."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from bench.fair.dry_engine import BLOCK, DryEngine, Job, Shape


def text(rng: random.Random, num_tokens: int) -> list[int]:
    """A prompt that shares no block with any other."""
    return [rng.randrange(100, 40_000) for _ in range(min(num_tokens, 4))] + [5] * (num_tokens - 4)


@dataclass(frozen=True)
class Noise:
    """A tenant that always has this many requests in the engine."""

    requests: int
    prompt_tokens: int
    max_tokens: int
    tenant: str = "noisy"
    weight: float = 1

    def top_up(self, engine: DryEngine, jobs: list[Job], rng: random.Random) -> None:
        jobs[:] = [job for job in jobs if not job.has_ended]
        while len(jobs) < self.requests:
            max_tokens = rng.randint(self.max_tokens // 2 + 1, self.max_tokens)
            job = Job(self.tenant, text(rng, self.prompt_tokens), max_tokens, self.weight, salt=str(rng.random()))
            jobs.append(engine.send(job))


def noises(shape: Shape) -> dict[str, Noise]:
    cache_tokens = shape.blocks * BLOCK
    return {
        "a batch": Noise(2 * shape.slots, 2 * shape.step_tokens, 8),
        "one very long prompt": Noise(1, cache_tokens * 95 // 100, 8),
        "generations in every slot": Noise(2 * shape.slots, 32, cache_tokens // shape.slots // 2),
        "generations in every block": Noise(shape.slots, cache_tokens // 8, shape.step_tokens // 2),
    }


def quiet_requests(engine: DryEngine, noise: Noise | None, count: int) -> list[Job]:
    """A tenant's short chats, which arrive at random and on average every 25 steps."""
    rng, noise_rng = random.Random(1), random.Random(2)
    quiet: list[Job] = []
    noisy: list[Job] = []
    while len(quiet) < count:
        if noise:
            noise.top_up(engine, noisy, noise_rng)
        if rng.random() < 1 / 25:
            quiet.append(engine.send(Job("quiet", text(rng, engine.shape.step_tokens // 20), max_tokens=16)))
        engine.step()
    while not all(job.has_ended for job in quiet):
        engine.step()
    return quiet


def p99(values: list[float]) -> float:
    return sorted(values)[int(0.99 * (len(values) - 1) + 0.5)]


def token_ratio(engine: DryEngine, heavy: Noise, light: Noise, steps: int) -> float:
    """The tokens of one tenant over another's, while both have work waiting. The lighter comes first."""
    rng = random.Random(3)
    heavy_jobs: list[Job] = []
    light_jobs: list[Job] = []
    for _ in range(20):
        light.top_up(engine, light_jobs, rng)
        engine.step()
    engine.computed.clear()
    for _ in range(steps):
        heavy.top_up(engine, heavy_jobs, rng)
        light.top_up(engine, light_jobs, rng)
        engine.step()
    return engine.computed[heavy.tenant] / engine.computed[light.tenant]


def mixed_jobs(shape: Shape, tenants: int, count: int) -> list[Job]:
    """Requests with heavy-tailed sizes, from tenants of unequal size."""
    rng = random.Random(4)
    jobs = []
    for tenant in rng.choices(range(tenants), [1 / (rank + 1) for rank in range(tenants)], k=count):
        num_tokens = min(int(rng.lognormvariate(0, 1.1) * shape.step_tokens) + 8, shape.blocks * BLOCK // 4)
        jobs.append(Job(f"t{tenant}", text(rng, num_tokens), max_tokens=min(int(rng.lognormvariate(4.5, 1)) + 1, 1000)))
    return jobs


def throughput(engine: DryEngine, jobs: list[Job], steps_between: float) -> float:
    """Prompt and output tokens a modelled second, until the last request has started. Recomputed ones don't count."""
    sent = []
    for number, job in enumerate(jobs):
        while engine.steps < number * steps_between:
            engine.step()
        sent.append(engine.send(replace(job, output=[])))
    while engine.scheduler.waiting:
        engine.step()
    done: int = sum(job.request.num_computed_tokens for job in sent)
    return done / engine.seconds


def schedule_of(engine: DryEngine, jobs: list[Job]) -> list[list[tuple[str, int]]]:
    """Which requests compute how many tokens in each step."""
    for job in jobs:
        engine.send(replace(job, output=[]))
    steps = []
    while engine.jobs:
        steps.append(list(engine.step().num_scheduled_tokens.items()))
    return steps


def cache_kept(engine: DryEngine, salt: Callable[[int], str], scope: str = "tenant") -> float:
    """The share of a quiet tenant's documents, a fifth of the cache, that outlasts a sweep of three times the cache."""
    rng = random.Random(5)
    cache_tokens = engine.shape.blocks * BLOCK
    documents = [text(rng, cache_tokens // 20 // BLOCK * BLOCK) for _ in range(4)]
    for document in documents:
        engine.send(Job("quiet", document))
    engine.drain()
    for number in range(60):
        engine.send(Job("noisy", text(rng, cache_tokens // 20), max_tokens=2, salt=salt(number), scope=scope))
    engine.drain()
    again = [engine.send(Job("quiet", [*document, 7])) for document in documents]
    engine.drain()
    return statistics.mean((job.cached_tokens or 0) / (len(job.prompt) - 1) for job in again)
