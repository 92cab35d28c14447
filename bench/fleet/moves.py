"""How often a conversation changes its replica: on an idle fleet, beside others' bursts, and among 500 tenants."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import uvloop

from bench.fleet.balancers import Fleet, Front
from bench.fleet.load import Reply, play
from bench.fleet.workloads import MANY_TENANTS, TENANTS, Conversation, shared_system_prompt, tiny_requests

_BURST, _BURST_CLIENTS = 1200, 60
_QUICK = 0.05  # the replicas' slowness, so that one client is soon done


def report(replicas: int) -> None:
    cases = {
        "30 chats with one system prompt, on an idle fleet": (shared_system_prompt(TENANTS[:1], 30), 0),
        "60 such chats, beside two tenants' bursts": (shared_system_prompt(TENANTS[:1], 60), _BURST),
        "1,000 such chats of 500 tenants": (shared_system_prompt(MANY_TENANTS, 1000), 0),
    }
    print("| Case | Follow-ups | Moved | Busiest |\n|---|--:|--:|--:|")
    for name, (chats, burst) in cases.items():
        with Fleet(replicas) as fleet:
            fleet.tell("reset", slowness=_QUICK)
            replies = uvloop.run(_play_by_turns(fleet.gateway()[0], chats, burst))
        if errors := [reply.error for reply in replies if reply.error]:
            raise SystemExit(f"{len(errors)} requests failed. The first got {errors[0]}")
        in_order = sorted(replies, key=lambda reply: (reply.conversation, reply.sent))
        steps = [(last, this) for last, this in pairwise(in_order) if last.conversation == this.conversation]
        moved = sum(last.replica != this.replica for last, this in steps)
        busiest = max(Counter(reply.replica for reply in replies).values()) * replicas / len(replies)
        print(f"| {name} | {len(steps):,} | {moved:,} | {busiest:.2f} |", flush=True)


async def _play_by_turns(front: Front, chats: list[Conversation], burst: int) -> list[Reply]:
    """Sends every chat's first turn, then a burst, then every second turn, and so on.

    The chats send one request at a time, so that Envoy never passes one on for load, and only a new name moves it.
    """
    replies: list[Reply] = []
    for turn in range(max(len(chat.requests) for chat in chats)):
        await play(front, [replace(chat, requests=chat.requests[turn : turn + 1]) for chat in chats], 1, replies)
        await play(front, tiny_requests(TENANTS[1:3], burst), _BURST_CLIENTS, [])
    return replies
