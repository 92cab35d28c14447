"""`make bench-limits`: what the worst requests cost, and what many keys and workers change."""

import time
from collections.abc import Callable
from statistics import median

import click
import httpx

from bench.bodies import BODIES, CHAT, chat, images
from bench.client import bystander, headers, post_at_once
from bench.rig import KEY, Rig
from bench.soak import soak
from bench.wrk import load
from extproc import keys
from extproc.files import write_atomically
from extproc.isolation.identity import Key
from extproc.isolation.limits import MAX_COMMAS, MAX_PARTS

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


def costly_bodies(engine: str) -> None:
    print("| Body | MB | Status | ms | Added MB, sidecar | Times its size | With Envoy | Bystander's worst ms |")
    for name, make in SHAPES.items():
        for size in (3_000_000, 30_000_000, FULL):
            body = make(size)
            with Rig() as rig:
                rig.saltgate(engine)
                post_at_once(rig, chat(1_100_000), [KEY])  # starts the helper
                times = []
                with bystander(rig) as others, rig.sampling() as memory:
                    for _ in range(5):
                        started = time.perf_counter()
                        (status,) = post_at_once(rig, body, [KEY])
                        times.append((time.perf_counter() - started) * 1000)
            added, in_all = (max(series) - series[0] for series in zip(*memory, strict=True))
            cells = f"{median(times):.0f} | {added:.0f} | {added * 1e6 / size:.1f} | {in_all * 1e6 / size:.1f}"
            print(f"| {name} | {size / 1e6:g} | {status} | {cells} | {max(ms for _, ms in others):.0f} |", flush=True)


def floods(engine: str) -> None:
    body = images(1, 30_000_000)
    for tenants, chunked in ((1, False), (1, True), (20, False), (20, True)):
        with Rig() as rig:
            for number in range(tenants):
                keys.add(rig.state.tenants, f"key-{number}", Key(f"t{number}"))
            rig.saltgate(engine)
            with bystander(rig) as others, rig.sampling() as memory:
                statuses = post_at_once(rig, body, [f"key-{number % tenants}" for number in range(60)], chunked)
            peak = max(in_all for _, in_all in memory)
            time.sleep(6)
            print(f"60 uploads of 30 MB, {tenants} tenants, {chunked=}: {dict(statuses)}, peak {peak:.0f} MB,", end=" ")
            print(f"then {rig.megabytes():.0f} MB; {_fate(others)}", flush=True)


def _fate(others: list[tuple[int, float]]) -> str:
    failed = sum(status != 200 for status, _ in others)
    return f"bystander: {failed} of {len(others)} failed, worst {max(ms for _, ms in others):.0f} ms"


def _rate_ratio(ours: Rig, theirs: Rig, connections: int = 8) -> str:
    rates = [[load(rig, *BODIES["1 KB chat"], connections, 2).rate for rig in (ours, theirs)] for _ in range(9)]
    ratios = [a / b for a, b in rates]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def many_keys(engine: str) -> None:
    with Rig() as few, Rig() as many:
        lines = "".join(f'      - {{sha256: "{number:064x}"}}\n' for number in range(100_000))
        write_atomically(many.state.tenants, many.state.tenants.read_bytes() + f"  many:\n    keys:\n{lines}".encode())
        print(
            "Requests a second with 100,000 keys, as a share of two:",
            _rate_ratio(many.saltgate(engine), few.saltgate(engine)),
        )
        for name, rig in (("two keys", few), ("100,000 keys", many)):
            with bystander(rig) as others, httpx.Client(base_url=rig.url, verify=rig.tls, trust_env=False) as client:
                keys.add(rig.state.tenants, "new", Key("new"))
                started = time.perf_counter()
                while not client.post(CHAT, content=b"{}", headers=headers("new")).is_success:
                    time.sleep(0.05)
                    if time.perf_counter() - started > 60:
                        raise TimeoutError("the new key never worked")
                print(f"A change to {name} takes effect in {time.perf_counter() - started:.1f} s;", end=" ")
            print(_fate(others))


def workers(engine: str) -> None:
    with Rig() as one, Rig() as two:
        ratio = _rate_ratio(two.saltgate(engine, workers=2), one.saltgate(engine), connections=32)
        seconds = [f"{sum(process.cpu_times()[:2]):.1f}" for process in two.processes(envoy=False)]
        print(f"Two workers, as a share of one: {ratio}; CPU seconds of the sidecar's processes: {', '.join(seconds)}")


PARTS = {part.__name__: part for part in (costly_bodies, floods, many_keys, workers, soak)}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PARTS)))
def main(names: tuple[str, ...]) -> None:
    with Rig() as rig:
        engine = rig.instant_engine()
        for name in names or PARTS:
            print(f"\n{name}", flush=True)
            PARTS[name](engine)


if __name__ == "__main__":
    main()
