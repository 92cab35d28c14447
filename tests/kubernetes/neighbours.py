"""What runs beside the gateway, in pods of its image. The arguments are `engine MODEL [https]` or `issuer`."""

import os
import ssl
import sys
from pathlib import Path

from aiohttp import web

from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app

FILES = Path(__file__).parent


def tls():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(FILES / "tls.crt", FILES / "tls.key")
    return context


@web.middleware
async def guard(request, handler):
    """Asks for vLLM's key, as the plugin does. The private cluster enforces no network policy."""
    if request.path != "/health" and request.headers.get("authorization") != f"Bearer {os.environ['VLLM_API_KEY']}":
        raise web.HTTPUnauthorized
    return await handler(request)


async def keys(_):
    return web.Response(body=(FILES / "jwks.json").read_bytes(), content_type="application/json")


def engine(model, scheme="http"):
    app = make_app(Engine(model=model))
    app.middlewares.append(guard)
    web.run_app(app, port=8000, ssl_context=tls() if scheme == "https" else None, shutdown_timeout=1)


def issuer():
    app = web.Application()
    app.router.add_get("/keys", keys)
    web.run_app(app, port=8000, ssl_context=tls(), shutdown_timeout=1)


if __name__ == "__main__":
    {"engine": engine, "issuer": issuer}[sys.argv[1]](*sys.argv[2:])
