"""A ninth replica joins under load, and then one of the first eight dies."""

import asyncio
import time
from collections import defaultdict
from statistics import mode

import uvloop

from bench.fleet.balancers import Fleet
from bench.fleet.load import OPEN_PER_CLIENT, Reply, play
from bench.fleet.workloads import chats

TURNS = 8  # of each conversation in each phase
NOTICE_SECONDS = 4.5  # Envoy's health checks have seen a change by then


def homes(replies: list[Reply]) -> dict[int, int]:
    """The replica that served most of each conversation's requests."""
    seen = defaultdict(list)
    for reply in replies:
        if not reply.error:
            seen[reply.conversation].append(reply.replica)
    return {conversation: mode(replicas) for conversation, replicas in seen.items()}


def report(clients: int) -> None:
    with Fleet(9) as fleet:
        front, rig = fleet.gateway()
        victim, newcomer = fleet.ports[0], fleet.ports[-1]
        fleet.tell("kill", port=newcomer)
        rig.envoy.wait_until(lambda: not rig.healthy())
        conversations = chats(clients * OPEN_PER_CLIENT, turns=220)
        replies: list[Reply] = []

        async def run() -> None:
            load = asyncio.create_task(play(front, conversations, clients, replies))

            async def settled() -> dict[int, int]:
                start = len(replies)
                while len(replies) < start + TURNS * len(conversations):
                    if load.done():
                        raise SystemExit(f"The load ended too soon: {load.exception()}")
                    await asyncio.sleep(0.05)
                return homes(replies[start:])

            print("| Event | Requests | Failed | Held by the replica | Failed and sent later | Moved | Its share |")
            print("|---|---|---|---|---|---|---|")
            before = await settled()
            for event, order, port in (("None", "", 0), ("Joins", "start", newcomer), ("Dies", "kill", victim)):
                start, held = len(replies), 0
                if order:
                    held = int((await asyncio.to_thread(fleet.tell, order, port=port)).text or 0)
                moment = time.monotonic()
                await asyncio.sleep(NOTICE_SECONDS if order else 0)
                after = await settled()
                failed = [reply for reply in replies[start:] if reply.error]
                late = sum(reply.sent > moment for reply in failed)
                moved = sum(before[number] != after[number] for number in before) / len(before)
                share = sum(port in (before[number], after[number]) for number in before) / len(before)
                cells = (event, len(replies) - start, len(failed), held, late, f"{moved:.0%}", f"{share:.0%}")
                print(f"| {' | '.join(map(str, cells))} |")
                before = after
            load.cancel()

        uvloop.run(run())
