"""Prints the large cases, on vLLM's scheduler without a model: python -m bench.fair.dry [--trace PATH] [CASE...]"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.fair import cases, overhead, trace
from bench.fair.cases import Noise
from bench.fair.dry_engine import DryEngine, Shape

SHAPE = Shape()


def row(name: str, figure: Callable[[DryEngine], float], spelling: str) -> None:
    stock, fair = (figure(DryEngine(SHAPE, is_fair=is_fair)) for is_fair in (False, True))
    print(f"| {name} | {stock:{spelling}} | {fair:{spelling}} |", flush=True)


def first_tokens() -> None:
    def steps(engine: DryEngine, noise: Noise | None) -> float:
        return cases.p99([job.first_token_steps for job in cases.quiet_requests(engine, noise, 200)])

    for name, noise in {"nobody": None, **cases.noises(SHAPE)}.items():
        row(f"Steps to a quiet tenant's first token beside {name}", partial(steps, noise=noise), ",")


def weights() -> None:
    prompts, generations = Noise(128, 4000, 8), Noise(128, 100, 1000)
    for name, heavy, light in [
        ("both send long prompts", prompts, prompts),
        ("both generate", generations, generations),
        ("the heavier generates and the lighter sends long prompts", generations, prompts),
        ("the heavier sends long prompts and the lighter generates", prompts, generations),
    ]:
        ratio = partial(cases.token_ratio, heavy=replace(heavy, tenant="heavy", weight=3), light=light, steps=4000)
        row(f"Tokens at weights 3 and 1, when {name}", ratio, ".2f")


def throughputs() -> None:
    for tenants in (2, 10, 500):
        for name, steps_between in [("all at once", 0), ("arriving at capacity", 4)]:
            jobs = cases.mixed_jobs(SHAPE, tenants, 1000)
            stock, fair = (
                cases.throughput(DryEngine(SHAPE, is_fair=is_fair), jobs, steps_between) for is_fair in (False, True)
            )
            print(f"| Tokens a second, {tenants} tenants, {name} | 100% | {fair / stock:.1%} |", flush=True)
    jobs = cases.mixed_jobs(SHAPE, 1, 500)
    before, after = (cases.schedule_of(DryEngine(SHAPE, is_fair=is_fair), jobs) for is_fair in (False, True))
    print(f"| With one tenant, every step is the same | | {'yes' if before == after else 'NO'} |")


def sweeps() -> None:
    row("A quiet tenant's cache after a sweep", partial(cases.cache_kept, salt=lambda _: "one"), ".0%")
    row("The same, with a new salt for each request", partial(cases.cache_kept, salt=str), ".0%")


def costs() -> None:
    for waiting in (5_000, 50_000):
        stock, fair = overhead.milliseconds_a_step(waiting)
        print(f"| A step's `schedule` with 256 running and {waiting:,} waiting | {stock:.2f} ms | {fair:.2f} ms |")


def traces(path: Path) -> None:
    for blocks in (8_000, 24_000):
        shape = Shape(blocks=blocks, step_tokens=16_384, is_asynchronous=False)
        lru = trace.hits(DryEngine(shape, is_fair=False), path, sweep=0)
        for name, sweep, rereads in [("alone", 0, False), ("beside a sweeper", 3, False), ("that rereads", 3, True)]:
            stock = trace.hits(DryEngine(shape, is_fair=False), path, sweep, rereads) if sweep else lru
            fair = trace.hits(DryEngine(shape, is_fair=True), path, sweep, rereads)
            print(
                f"| Hits on the trace, {blocks:,} blocks, {name} | {stock / lru:.1%} | {fair / lru:.1%} |", flush=True
            )


def main() -> None:
    known = {case.__name__: case for case in (first_tokens, weights, throughputs, sweeps, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="Mooncake's conversation trace, as .jsonl.gz")
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(known)}")
    options = parser.parse_args()
    print("| Case | Stock vLLM | With the plugin |\n|---|--:|--:|")
    for name in options.cases or known:
        known[name]()
    if options.trace:
        traces(options.trace)


if __name__ == "__main__":
    main()
