"""Mixed requests from 50 tenants, to an engine that checks each salt."""

import asyncio
import base64
import hashlib
import hmac
import json
import random
from collections import Counter

import aiohttp
import uvloop
from aiohttp import web

from bench.bodies import BODIES
from bench.client import headers
from bench.rig import Rig
from extproc.isolation.identity import Key
from extproc.local.child import free_port
from extproc.tenants import keys

REQUESTS, TENANTS = 200_000, 50
_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings")
_FORGED = b'{"cache_salt": "mine", "messages": [{"content": [{"uuid": "u"}]}]}'
_MIX = {
    BODIES["1 KB chat"][1]: 700,
    _FORGED: 150,
    _FORGED.decode().encode("utf-16"): 30,
    b'{"broken': 30,
    BODIES["16 KB chat"][1]: 85,
    BODIES["500 KB chat with code"][1]: 3,
    BODIES["500 KB with media uuids"][1]: 2,
    BODIES["8 MB image"][1]: 0.1,
}


async def _engine(request: web.BaseRequest) -> web.Response:
    if request.method == "GET":
        return web.Response()
    salt, expected = json.loads(await request.content.read())["cache_salt"], request.headers["x-expected"]
    return web.Response(status=200 if salt == expected or (expected == "random" and len(salt) == 43) else 409)


def _request(chooser: random.Random, secret: bytes) -> dict[str, str]:
    tenant, session = f"t{chooser.randrange(TENANTS)}", str(chooser.getrandbits(64))
    wish, scope_and_id = chooser.choice(
        [
            ({}, f"tenant|{tenant}"),
            ({"x-cache-scope": "user"}, f"user|{tenant}/u"),
            ({"x-cache-session": session}, f"session|{tenant}/u/{session}"),
            ({"x-cache-scope": "request"}, ""),
        ]
    )
    digest = hmac.digest(secret, f"v1|prod|{scope_and_id}".encode(), hashlib.sha256)
    expected = base64.urlsafe_b64encode(digest).decode().rstrip("=") if scope_and_id else "random"
    return headers(f"key-{tenant}") | wish | {"x-expected": expected}


async def _soak(rig: Rig) -> None:
    runner, port = web.ServerRunner(web.Server(_engine)), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    # The engine must answer Envoy's checks meanwhile. The pool's thread stays, as Child asks.
    await asyncio.to_thread(rig.saltgate, f"http://127.0.0.1:{port}")
    secret, chooser = bytes.fromhex(rig.state.secret.read_text()), random.Random(0)
    outcomes = Counter[str]()

    async def send(session: aiohttp.ClientSession, count: int) -> None:
        for body in chooser.choices(list(_MIX), list(_MIX.values()), k=count):
            async with session.post(chooser.choice(_PATHS), data=body, headers=_request(chooser, secret)) as response:
                expected = 400 if body == b'{"broken' else 200
                outcomes[f"{'right' if response.status == expected else 'WRONG'} {response.status}"] += 1

    async with aiohttp.ClientSession(rig.url, connector=aiohttp.TCPConnector(ssl=rig.tls)) as session:
        for _ in range(10):
            await asyncio.gather(*(send(session, REQUESTS // 100) for _ in range(10)))
            await asyncio.sleep(0.2)
            sidecar = rig.megabytes(envoy=False)
            print(f"  {dict(outcomes)}: sidecar {sidecar:.0f} MB, Envoy {rig.megabytes() - sidecar:.0f} MB", flush=True)
    await runner.cleanup()


def soak(_engine_url: str) -> None:
    with Rig() as rig:
        for number in range(TENANTS):
            keys.add(rig.state.tenants, f"key-t{number}", Key(f"t{number}", "u"))
        uvloop.run(_soak(rig))
