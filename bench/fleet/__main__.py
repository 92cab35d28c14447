"""Cache hits and load on a fleet of model replicas, behind saltgate, vllm-router and round robin."""

import argparse
import time
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import uvloop

from bench.fleet import churn, workloads
from bench.fleet.balancers import Fleet, Front
from bench.fleet.load import Reply, play
from bench.fleet.plot import Score, draw

CLIENTS = 40


@dataclass
class Case:
    name: str
    conversations: list[workloads.Conversation]
    replicas: int = 8
    clients: int = CLIENTS


def cases(trace: list[workloads.Conversation]) -> list[Case]:
    return [
        Case("Claude Code", workloads.claude_code()),
        Case("Codex", workloads.codex()),
        Case("Long documents", workloads.documents()),
        Case("One hot prompt", workloads.hot_prompt()),
        *([Case("Mooncake trace", trace)] if trace else []),
        Case("Document as system prompt", workloads.system_documents(keyed=False)),
        Case("The same with prompt_cache_key", workloads.system_documents(keyed=True)),
        Case("Long documents, 64 replicas", workloads.documents(), 64),
        Case("The same with 320 clients", workloads.documents(400), 64, 320),
    ]


def measure(fleet: Fleet, front: Front, case: Case, slowness: float) -> Score:
    """Its hits are a share of the prompts' bytes."""
    # More clients get slower replicas, so that requests wait in the replicas and not for this machine's CPU.
    fleet.tell("reset", slowness=slowness * case.clients / CLIENTS)
    replies: list[Reply] = []
    uvloop.run(play(front, case.conversations, case.clients, replies))
    if errors := [reply.error for reply in replies if reply.error]:
        raise SystemExit(f"{case.name}: {len(errors)} requests to {front.url} failed. The first got {errors[0]}")
    busiest = max(Counter(reply.replica for reply in replies).values()) * case.replicas / len(replies)
    return Score(sum(reply.cached for reply in replies) / sum(reply.size for reply in replies), busiest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router", type=Path, required=True, help="the vllm-router program")
    parser.add_argument("--trace", type=Path, help="a Mooncake trace, .jsonl or .jsonl.gz")
    parser.add_argument("--plot", type=Path, default=Path("build/fleet.svg"))
    parser.add_argument("--balance-factor", type=int, nargs="+", default=[], help="try saltgate with these as well")
    parser.add_argument("--slowness", type=float, default=1, help="slow the replicas by this factor, on a busy machine")
    options, started = parser.parse_args(), time.monotonic()
    try:
        trace = workloads.mooncake(options.trace) if options.trace else []
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.trace} can't be read as a Mooncake trace, with hash_ids on each line: {error}")

    factors = {f"Factor {factor}": factor for factor in options.balance_factor}
    names = ["saltgate", "vllm-router", "Round robin", *factors]
    print("Hits as a share of one pooled cache's, and in brackets the busiest replica's requests over the mean.\n")
    print(f"| Workload | Requests | Pool's hit rate | {' | '.join(names)} |\n{'|---' * (3 + len(names))}|")
    scores: dict[str, dict[str, Score]] = {}
    for size, group in groupby(cases(trace), lambda case: case.replicas):
        with Fleet(size) as fleet:
            fronts = {"saltgate": fleet.gateway()[0], "Round robin": fleet.gateway(round_robin=True)[0]}
            fronts |= {name: fleet.gateway(balance_factor=factor)[0] for name, factor in factors.items()}
            for case in group:
                pooled = measure(fleet, fleet.pool, case, options.slowness).hits
                row = {name: measure(fleet, front, case, options.slowness) for name, front in fronts.items()}
                if size == 8:  # it sends each prompt to every replica, and one process can't take that 64 times over
                    with fleet.router(options.router) as front:
                        row["vllm-router"] = measure(fleet, front, case, options.slowness)
                scores[case.name] = row = {name: Score(raw.hits / pooled, raw.busiest) for name, raw in row.items()}
                cells = " | ".join(str(row.get(name, "not run")) for name in names)
                requests = sum(len(conversation.requests) for conversation in case.conversations)
                print(f"| {case.name} | {requests:,} | {pooled:.0%} | {cells} |", flush=True)
    draw(scores, options.plot)
    print("\nOne replica joins or dies behind saltgate.\n")
    churn.report(CLIENTS)
    print(f"\nThe plot is {options.plot}. The run took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
