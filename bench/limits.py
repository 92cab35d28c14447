"""`make bench-limits`: what the worst requests cost, and what many keys and workers change."""

import logging
import time
from collections.abc import Callable
from itertools import product
from statistics import median
from typing import NamedTuple

import click

from bench.bodies import CHAT, chat, images
from bench.bursts import LISTENERS, bursts, slow_engine, small_floods
from bench.client import bystander, fate, post_at_once
from bench.edge import edge, shield
from bench.neighbours import abandoned_uploads, costly_senders, stalls
from bench.reloads import many_keys, rate_ratio
from bench.rig import KEY, Rig
from bench.soak import soak
from bench.wrk import load
from extproc.sidecar.bounds.complexity import MAX_COMMAS, MAX_PARTS

FULL = 33_500_000


def _costly(size: int, opening: bytes) -> bytes:
    """The most objects and values that the limits allow, and one string that an emoji makes four bytes a character."""
    parts, values = MAX_PARTS * size // FULL - 20, MAX_COMMAS * size // FULL - 20
    objects = b"".join(b'{"%x":0},' % number for number in range(parts // 2))
    head = b'{%s"messages":[%s%s{"uuid":0,"content":"\\n' % (opening, objects, b"257," * (values - parts // 2))
    return head + b"x" * (size - len(head) - 8) + '🙂"}]}'.encode()


SHAPES: dict[str, Callable[[int], bytes]] = {
    "chat": chat,
    "images with uuids": lambda size: images(size // 1_000_000, 1_000_000, uuids=True),
    "costliest standard JSON": lambda size: _costly(size, b""),
    "costliest with NaN": lambda size: _costly(size, b'"a":NaN,'),
    "empty objects and a uuid": lambda size: b'{"messages":[{"uuid":1}' + b",{}" * (size // 3 - 10) + b"]}",
}


_STARTS_THE_HELPER = b'{"a":NaN,"b":"%s"}' % (b"x" * 40_000)


def costly_bodies(engine: str) -> None:
    print("| Body | Status | ms at 3 MB | at 30 MB | Growth | MB at 3 MB | at 30 MB | Growth |", end=" ")
    print("At 32 MiB, times its size (with Envoy) | Other tenant's worst ms |")
    for name, make in SHAPES.items():
        small, large, full = map(make, (3_000_000, 30_000_000, FULL))
        with Rig() as rig:
            (status,) = post_at_once(rig.saltgate(engine), large, [KEY])
            times = [(_milliseconds(rig, small), _milliseconds(rig, large)) for _ in range(15)]
        little, much, most = (_footprint(engine, body) for body in (small, large, full))
        cells = [
            *(f"{median(each):,.0f}" for each in zip(*times, strict=True)),
            f"{median(slow / quick for quick, slow in times):.1f}",
            f"{little.sidecar:.0f} | {much.sidecar:.0f} | {much.sidecar / little.sidecar:.1f}",
            f"{most.sidecar * 1e6 / FULL:.1f} ({most.with_envoy * 1e6 / FULL:.1f})",
            f"{max(each.worst_ms for each in (little, much, most)):.0f}",
        ]
        print(f"| {name} | {status} | {' | '.join(cells)} |", flush=True)


def _milliseconds(rig: Rig, body: bytes) -> float:
    started = time.perf_counter()
    post_at_once(rig, body, [KEY])
    return (time.perf_counter() - started) * 1000


class Footprint(NamedTuple):
    """The peak megabytes that a body adds, and the longest that another tenant's small request takes meanwhile."""

    sidecar: float
    with_envoy: float
    worst_ms: float


def _footprint(engine: str, body: bytes) -> Footprint:
    with Rig() as rig:
        post_at_once(rig.saltgate(engine), _STARTS_THE_HELPER, [KEY])
        with bystander(rig) as others, rig.sampling() as memory:
            for _ in range(5):
                post_at_once(rig, body, [KEY])
    sidecar, with_envoy = (max(series) - series[0] for series in zip(*memory, strict=True))
    return Footprint(sidecar, with_envoy, max(ms for _, ms in others))


def crowding(engine: str) -> None:
    """One tenant sends, without a pause, the costliest bodies that still run on the event loop."""
    crowds = {
        "110,000 top-level keys": (b"{%s}" % b",".join(b'"%x":0' % number for number in range(110_000)), 32),
        "30 KB of empty objects and a NaN": (b'{"a":NaN,"messages":[%s{}]}' % (b"{}," * 10_000), 200),
        "60,000 tiny images": (b'{"messages":[%s{}]}' % (b'{"image_pil":[]},' * 60_000), 32),
        "1 KB chat": (chat(1000), 200),
    }
    with Rig() as rig:
        rig.saltgate(engine)
        for name, (body, connections) in crowds.items():
            with bystander(rig) as others:
                load(rig, CHAT, body, connections, 10)
            print(f"{name}, on {connections} connections: {fate(others)}", flush=True)


def floods(engine: str) -> None:
    body = images(1, 30_000_000)
    for name, chunked, (tenants, uploads) in product(LISTENERS, (False, True), ((1, 60), (20, 60), (200, 200))):
        with Rig() as rig:
            keys = rig.add_tenants(tenants)
            rig.saltgate(engine, like_up=name == "up")
            with bystander(rig) as others, rig.sampling() as memory:
                statuses = post_at_once(rig, body, [keys[number % tenants] for number in range(uploads)], chunked)
            envoy, sidecar = max(in_all - ours for ours, in_all in memory), max(ours for ours, _ in memory)
            print(f"{name}, {uploads} uploads of 30 MB, {tenants} tenants, {chunked=}: {dict(statuses)};", end=" ")
            print(f"Envoy {envoy:.0f} MB, the sidecar {sidecar:.0f} MB; {fate(others)}", flush=True)


def workers(engine: str) -> None:
    with Rig() as one, Rig() as two:
        ratio = rate_ratio(two.saltgate(engine, workers=2), one.saltgate(engine), connections=32)
        seconds = [f"{sum(process.cpu_times()[:2]):.1f}" for process in two.processes(envoy=False)]
        print(f"Two workers, as a share of one: {ratio}; CPU seconds of the sidecar's processes: {', '.join(seconds)}")


PARTS = {
    part.__name__: part
    for part in (
        costly_bodies,
        crowding,
        bursts,
        small_floods,
        slow_engine,
        floods,
        stalls,
        costly_senders,
        abandoned_uploads,
        edge,
        shield,
        many_keys,
        workers,
        soak,
    )
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PARTS)))
def main(names: tuple[str, ...]) -> None:
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # it warns of each write to a connection that Envoy has closed
    with Rig() as rig:
        engine = rig.instant_engine()
        for name in names or PARTS:
            print(f"\n{name}", flush=True)
            PARTS[name](engine)


if __name__ == "__main__":
    main()
