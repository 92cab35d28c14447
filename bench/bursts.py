"""Honest bursts, floods of small requests, and bodies that wait for a slow vLLM."""

import re
import shutil
import subprocess
from statistics import median

from bench.bodies import CHAT, chat, images
from bench.client import bystander, fate, post_at_once
from bench.rig import KEY, Rig
from extproc.local.child import free_port
from extproc.local.gateway import PYTHON

LISTENERS = ("up", "envoy.yaml")
_SLOW_ENGINE = """
import asyncio, sys
from aiohttp import web
async def answer(request):
    async for _ in request.content.iter_any():
        pass
    await asyncio.sleep(15 if (request.content_length or 0) > 10_000 else 0)
    return web.Response(body=b"{}")
app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=1024)
"""


def bursts(engine: str) -> None:
    print("| 100 requests at once | With a length | Chunked | On one HTTP/2 connection | Peak MB | Other tenant |")
    for size in (100_000, 800_000, 1_200_000, 2_000_000, 20_000_000):
        with Rig() as rig:
            rig.saltgate(engine, like_up=True)
            with bystander(rig) as others, rig.sampling() as memory:
                cells = [str(dict(post_at_once(rig, chat(size), [KEY] * 100, chunked))) for chunked in (False, True)]
                cells.append(_h2load(rig, chat(size), [KEY], "-n100", "-m100")[0])
            peak = max(in_all for _, in_all in memory)
            print(f"| {size:,} bytes | {' | '.join(cells)} | {peak:.0f} | {fate(others)} |", flush=True)


def small_floods(engine: str) -> None:
    print("| 16 connections with 1,000 chats open on each | The flood | Its mean ms | Other tenant's median ms | |")
    for size, tenants in ((100, 1), (1000, 1), (100, 10)):
        with Rig() as rig:
            keys = rig.add_tenants(tenants)
            rig.saltgate(engine, like_up=True, limits_rate=True)
            with bystander(rig) as others:
                statuses, mean = _h2load(rig, chat(size + 100), keys, "-D8", "-m1000", f"-c{max(16 // tenants, 2)}")
            cells = f"{statuses} | {mean} | {median(ms for _, ms in others):.0f} | {fate(others)}"
            print(f"| {size:,} bytes, {tenants} tenants | {cells} |", flush=True)


def _h2load(rig: Rig, body: bytes, keys: list[str], *flags: str) -> tuple[str, str]:
    """One h2load for each key. Gives the first one's statuses, and its mean time for a request."""
    if not shutil.which("h2load"):
        raise SystemExit("This part needs h2load, from the package nghttp2-client.")
    (file := rig.sockets / "body").write_bytes(body)
    command = ["h2load", *flags, "-d", str(file), "-H", "content-type: application/json", rig.url + CHAT]
    runs = [
        subprocess.Popen([*command, "-H", f"authorization: Bearer {key}"], stdout=subprocess.PIPE, text=True)
        for key in keys
    ]
    report, *_ = [run.communicate()[0] for run in runs]
    return re.findall("status codes: (.*)", report)[0], re.findall("time for request:(.*)", report)[0].split()[2]


def slow_engine(_engine: str) -> None:
    for name in LISTENERS:
        for count, size, tenants in ((220, 8_000_000, 1), (220, 30_000_000, 10)):
            with Rig() as rig:
                keys, port = rig.add_tenants(tenants), free_port()
                rig._server("engine", [*PYTHON, "-c", _SLOW_ENGINE, port], port)
                rig.saltgate(f"http://127.0.0.1:{port}", like_up=name == "up")
                senders = [keys[number % tenants] for number in range(count)]
                with bystander(rig) as others, rig.sampling() as memory:
                    statuses = post_at_once(rig, images(1, size), senders, pause=size / 200e6)
                envoy = max(in_all - ours for ours, in_all in memory)
                sizes = f"Envoy {envoy:.0f} MB, the sidecar {max(ours for ours, _ in memory):.0f} MB"
                load = f"{count} bodies of {size:,} bytes from {tenants} tenants"
                print(f"{name}, {load}: {dict(statuses)}; {sizes}; {fate(others)}", flush=True)
