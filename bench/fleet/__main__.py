"""Cache hits, prefill, load and waits on a fleet of model replicas, behind saltgate, vllm-router and round robin."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import mean, quantiles

import uvloop

from bench.fleet import churn, moves, workloads
from bench.fleet.balancers import Fleet, Front
from bench.fleet.load import Reply, play
from bench.fleet.plot import Score, draw
from bench.fleet.workloads import Conversation

CLIENTS, REPLICAS = 40, 8
WARM_UP = 0.25  # this share of the requests fills the caches, and isn't counted
WORKLOADS: dict[str, Callable[[], list[Conversation]]] = {
    "Claude Code, generated": workloads.claude_code,
    "Codex, generated": workloads.codex,
    "A document in the user's turn": workloads.documents,
    "A document as the system prompt": workloads.system_documents,
    "Notes that change at each turn": workloads.changing_notes,
    "One worked example for all": workloads.worked_example,
    "A history that slides": workloads.sliding_history,
    "A growing completions prompt": workloads.growing_completions,
    "One hot prompt": workloads.hot_prompt,
}


def measure(fleet: Fleet, front: Front, conversations: list[Conversation], slowness: float) -> list[Reply]:
    fleet.tell("reset", slowness=slowness)
    replies: list[Reply] = []
    uvloop.run(play(front, conversations, CLIENTS, replies))
    if errors := [reply.error for reply in replies if reply.error]:
        raise SystemExit(f"{len(errors)} requests to {front.urls[0]} failed. The first got {errors[0]}")
    return sorted(replies, key=lambda reply: reply.sent)[int(len(replies) * WARM_UP) :]


def hit_rate(replies: list[Reply]) -> float:
    return sum(reply.cached for reply in replies) / sum(reply.size for reply in replies)


def score(replies: list[Reply], pooled: float, replicas: int = REPLICAS) -> Score:
    busiest = max(Counter(reply.replica for reply in replies).values()) * replicas / len(replies)
    waits, hits = [(reply.first_token - reply.sent) * 1000 for reply in replies], hit_rate(replies)
    return Score(hits / pooled, (1 - hits) / (1 - pooled), busiest, mean(waits), quantiles(waits, n=100)[-1])


def compare(loads: dict[str, list[Conversation]], options: argparse.Namespace) -> dict[str, dict[str, Score]]:
    print("| Workload | Pool's hit rate | Balancer | Hits | Prefill | Busiest | First token, mean ms | p99 ms |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    scores: dict[str, dict[str, Score]] = {}
    with Fleet(REPLICAS) as fleet:
        fronts = {"saltgate": fleet.gateway()[0], "Two gateways of two workers": fleet.two_gateways()}
        fronts |= {f"Factor {factor}": fleet.gateway(balance_factor=factor)[0] for factor in options.balance_factor}
        fronts |= {"Round robin": fleet.gateway(round_robin=True)[0]} if options.round_robin else {}
        for name, load in loads.items():
            pooled = hit_rate(measure(fleet, fleet.pool, load, options.slowness))
            with fleet.router(options.router) as router:
                scores[name] = {
                    balancer: score(measure(fleet, front, load, options.slowness), pooled)
                    for balancer, front in (fronts | {"vllm-router": router}).items()
                }
            for balancer, result in scores[name].items():
                print(f"| {name} | {pooled:.0%} | {balancer} | {result} |", flush=True)
    return scores


def hot_prompt_on_two() -> None:
    with Fleet(2) as fleet:
        front, varied = fleet.gateway()[0], workloads.hot_prompt()[:400]
        for name, load in (("with a new question each time", varied), ("unchanged", varied[:1] * 400)):
            shares = sorted(Counter(reply.replica for reply in measure(fleet, front, load, 1)).values())
            print(f"One hot prompt, {name}: the two replicas got {shares}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router", type=Path, required=True, help="the vllm-router program")
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, .jsonl or .jsonl.gz")
    parser.add_argument("--sessions", type=Path, help="traced Claude Code sessions, .jsonl or .jsonl.gz")
    parser.add_argument("--only", default="", help="run only the workloads with this in their name")
    parser.add_argument("--plot", type=Path, default=Path("build/fleet.svg"))
    parser.add_argument("--round-robin", action="store_true", help="try that as well")
    parser.add_argument("--balance-factor", type=int, nargs="+", default=[], help="try saltgate with these as well")
    parser.add_argument("--slowness", type=float, default=1, help="slow the replicas by this factor, on a busy machine")
    options, started = parser.parse_args(), time.monotonic()
    loads = {name: make() for name, make in WORKLOADS.items()}
    for name, path, read in (
        ("Mooncake's chat trace", options.trace, workloads.mooncake),
        ("Claude Code, real sessions", options.sessions, workloads.real_sessions),
    ):
        try:
            loads |= {name: read(path)} if path else {}
        except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} can't be read in the format that bench/fleet/workloads.py describes: {error!r}")

    draw(compare({name: load for name, load in loads.items() if options.only in name}, options), options.plot)
    if not options.only:
        hot_prompt_on_two()
        print("\nFollow-ups that go to another replica than the turn before.\n")
        moves.report(REPLICAS)
        print("\nOne replica joins or dies behind saltgate.\n")
        churn.report(CLIENTS)
    print(f"\nThe plot is {options.plot}. The run took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
