"""Models of vLLM replicas, all in one process: a prefix cache and a service time each, and no language model.

    python -m bench.fleet.replicas CONTROL_PORT POOL_PORT REPLICA_PORT...

The pool is one replica with the cache and the speed of all the others together.
"""

import asyncio
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import uvloop
from aiohttp import web

BLOCK = 256
CACHE_BYTES = 2**20  # about 260,000 tokens
PREFILL_SECONDS_PER_BYTE = 1e-6  # one prompt at a time
DECODE_SECONDS, DECODE_SECONDS_PER_NEIGHBOUR = 0.08, 0.004


def prompt(body: dict[str, Any]) -> bytes:
    """In a chat template's order. As in vLLM, it has no billing line and no cache_control mark."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, str):
            if not value.startswith("x-anthropic-billing-header"):
                yield value
        elif isinstance(value, dict):
            for name in sorted(value.keys() - {"cache_control", "type"}):
                yield from texts(value[name])
        elif isinstance(value, list):
            for item in value:
                yield from texts(item)

    return "\n".join(
        texts([body.get(name) for name in ("system", "instructions", "tools", "messages", "input", "prompt")])
    ).encode()


@lru_cache(64)
def token_ids(body: bytes) -> bytes:
    """vllm-router asks every replica for these, for each request. A token here is 32 bytes."""
    text = prompt(msgspec.json.decode(body))
    tokens = np.frombuffer(text, np.uint32, len(text) // 32 * 8).reshape(-1, 8).sum(axis=1) % 99991
    return msgspec.json.encode({"token_ids": tokens.tolist()})


class Replica:
    def __init__(self, port: int, size: int = 1) -> None:
        self.port, self.size = port, size
        self.blocks: OrderedDict[int, None] = OrderedDict()
        self.prefill = asyncio.Semaphore(size)
        self.running = 0
        self.slowness = 1.0

    async def start(self) -> None:
        app = web.Application(client_max_size=2**25)
        app.router.add_get("/health", self.health)
        app.router.add_post("/v1/{api:.*}/render", self.render)
        app.router.add_post("/v1/{api:.*}", self.generate)
        self.runner = web.AppRunner(app, access_log=None)
        await self.runner.setup()
        self.site = web.TCPSite(self.runner, "127.0.0.1", self.port, backlog=1024)
        await self.site.start()

    async def die(self) -> int:
        """Drops its connections as a killed process would, and says how many requests it held."""
        held = self.running
        await self.site.stop()
        assert self.runner.server
        for connection in self.runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        return held

    async def health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def render(self, request: web.Request) -> web.Response:
        return web.Response(body=token_ids(await request.read()), content_type="application/json")

    async def generate(self, request: web.Request) -> web.Response:
        self.running += 1
        try:
            body = msgspec.json.decode(await request.read())
            text, link = prompt(body), hash(body["cache_salt"])
            chain = [link := hash((link, text[end - BLOCK : end])) for end in range(BLOCK, len(text) + 1, BLOCK)]
            async with self.prefill:
                cached = BLOCK * next((n for n, block in enumerate(chain) if block not in self.blocks), len(chain))
                await asyncio.sleep((len(text) - cached) * PREFILL_SECONDS_PER_BYTE * self.slowness)
                self.keep(chain)
            crowding = DECODE_SECONDS_PER_NEIGHBOUR * self.running / self.size
            first_token = time.monotonic()
            await asyncio.sleep((DECODE_SECONDS + crowding) * self.slowness)
        finally:
            self.running -= 1
        return web.json_response(
            {"replica": self.port, "cached": cached, "size": len(text), "first_token": first_token}
        )

    def keep(self, chain: list[int]) -> None:
        for block in reversed(chain):  # vLLM evicts a prompt from its end
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.size * CACHE_BYTES // BLOCK:
            self.blocks.popitem(last=False)


async def serve(control: int, pool: int, *ports: int) -> None:
    replicas = {port: Replica(port) for port in ports} | {pool: Replica(pool, len(ports))}

    async def reset(request: web.Request) -> web.Response:
        for replica in replicas.values():
            replica.blocks.clear()
            replica.slowness = float(request.query["slowness"])
        return web.Response()

    async def start(request: web.Request) -> web.Response:
        await replicas[int(request.query["port"])].start()
        return web.Response()

    async def kill(request: web.Request) -> web.Response:
        return web.json_response(await replicas[int(request.query["port"])].die())

    for replica in replicas.values():
        await replica.start()
    app = web.Application()
    app.add_routes([web.post("/reset", reset), web.post("/start", start), web.post("/kill", kill)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", control).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
