"""Loopback servers that run inside the test process."""

import asyncio
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from aiohttp import web

from extproc.local.child import free_port


@contextmanager
def serving(app, ssl_context=None, port=None):
    """Yields the port on which an aiohttp application runs."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
    port = port or free_port()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, ssl_context=ssl_context, backlog=4096).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield port
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def is_health_check(request):
    return request.path == "/health" or request.headers.get("user-agent") == "Envoy/HC"


@dataclass
class Seen:
    method: str
    path: str
    headers: object
    body: bytes = b""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def salt(self):
        return self.json.get("cache_salt")


class Recorder:
    """An engine that notes every request as soon as its headers arrive. Under x-hold it streams until `release`."""

    def __init__(self):
        self.seen = []
        self.healthy = True
        self.is_queueing = False
        """While it is set, everything but /health waits."""
        self.is_silent = False
        """While it is set, /health waits."""
        self.checked_as = set()
        self.checked_with = set()
        self.reply_headers = {}
        self.release = threading.Event()
        self._watching_release = asyncio.Lock()
        self.app = web.Application(client_max_size=2**27)
        self.app.router.add_route("*", "/{path:.*}", self._handle)

    def _must_wait(self, request):
        return self.is_silent if request.path == "/health" else self.is_queueing

    async def _handle(self, request):
        while self._must_wait(request):
            await asyncio.sleep(0.05)
        if "x-fail" in request.headers:
            return web.Response(status=500)
        if is_health_check(request):
            self.checked_as.add(request.host)
            self.checked_with.add((request.method, request.path, request.headers.get("authorization")))
            return web.Response(status=200 if self.healthy else 503)
        if request.path == "/v1/models" and "x-request-id" not in request.headers:  # the sidecar's own, not Envoy's
            return web.json_response({"data": [{"id": "m"}]})
        seen = Seen(request.method, request.raw_path, request.headers)
        self.seen.append(seen)
        seen.body = await request.read()
        if "x-hold" not in request.headers:
            return web.json_response({"ok": True}, headers=self.reply_headers)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        async with self._watching_release:  # one stream looks for all: thousands would starve the test
            while not self.release.is_set():
                await asyncio.sleep(0.2)
        await response.write(b"last\n")
        return response

    def take(self):
        seen, self.seen = self.seen, []
        return seen

    def one(self):
        (seen,) = self.take()
        return seen
