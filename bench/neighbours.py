"""What a well-behaved tenant sees while others stall, send costly bodies, or abandon their uploads."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from ssl import SSLSocket

import httpx

from bench.bodies import CHAT, chat
from bench.client import headers, post_at_once
from bench.rig import OTHER_KEY, Rig

_FLOAT, _INTEGER = b"2.2250738585072011e-308,", b"9" * 4300 + b","
_COSTLY = {
    "a million hard floats": (_FLOAT * 1_000_000, 3),
    "7,000 long integers": (_INTEGER * 7000, 3),
    "2 MB of long integers": (_INTEGER * 480, 3),
    "2 MB of long integers, ten senders": (_INTEGER * 480, 10),
}


def _start(rig: Rig, engine: str, tenants: int) -> list[str]:
    names = rig.add_tenants(tenants)
    rig.saltgate(engine)
    return names


def _begin_upload(rig: Rig, key: str, framing: str) -> SSLSocket:
    connection = rig.tls.wrap_socket(
        socket.create_connection(("127.0.0.1", httpx.URL(rig.url).port or 0)), server_hostname="localhost"
    )
    lines = [f"POST {CHAT} HTTP/1.1", "host: a", framing, *(f"{name}: {text}" for name, text in headers(key).items())]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


def _timed(rig: Rig, body: bytes, chunked: bool = False) -> tuple[int | str, float]:
    started = time.perf_counter()
    (status,) = post_at_once(rig, body, [OTHER_KEY], chunked)
    return status, time.perf_counter() - started


@contextmanager
def _each_repeating(names: list[str], action: Callable[[str], object]) -> Iterator[None]:
    stop = threading.Event()

    def repeat(name: str) -> None:
        deadline = time.monotonic() + 60
        while not stop.is_set() and time.monotonic() < deadline:
            action(name)

    with ThreadPoolExecutor(len(names)) as pool:
        jobs = [pool.submit(repeat, name) for name in names]
        try:
            yield
        finally:
            stop.set()
    for job in jobs:
        job.result()


def stalls(engine: str) -> None:
    with Rig() as rig:
        for name in _start(rig, engine, 20):
            for framing in ("transfer-encoding: chunked", *["content-length: 1048576"] * 32):
                rig.enter_context(_begin_upload(rig, name, framing))
        time.sleep(1)
        for size in (1_000_000, 20 * 2**20):
            for chunked in (False, True):
                status, seconds = _timed(rig, chat(size), chunked)
                print(f"20 tenants stall; {size:,} bytes, {chunked=}: {status} in {seconds:.2f} s")


def costly_senders(engine: str) -> None:
    def send(rig: Rig, body: bytes, theirs: Counter[int | str], name: str) -> None:
        theirs.update(post_at_once(rig, body, [name]))

    for label, (values, senders) in _COSTLY.items():
        with Rig() as rig:
            body, theirs, ours = b'{"a":NaN,"x":[%s0]}' % values, Counter[int | str](), []
            with _each_repeating(_start(rig, engine, senders), partial(send, rig, body, theirs)):
                for _ in range(15):
                    time.sleep(0.4)
                    ours.append(_timed(rig, chat(1_600_000)))
            statuses, worst = dict(Counter(status for status, _ in ours)), max(seconds for _, seconds in ours)
            print(f"{label}: they got {dict(theirs)}; a 1.6 MB chat got {statuses}, in {worst:.2f} s at worst")


def abandoned_uploads(engine: str) -> None:
    body = b'{"a":NaN,"x":[%s0]}' % (_INTEGER * 7000)

    def abandon(name: str) -> None:
        with _begin_upload(rig, name, f"content-length: {len(body)}") as connection, suppress(OSError):
            connection.sendall(body)
            time.sleep(0.3)

    with Rig() as rig:
        names = _start(rig, engine, 1)
        with rig.sampling() as memory, _each_repeating(names, abandon):
            time.sleep(15)
        peak = max(ours for ours, _ in memory)
        print(
            f"15 s of abandoned 30 MB uploads took all the sidecar's processes from {memory[0][0]:.0f} to {peak:.0f} MB"
        )
