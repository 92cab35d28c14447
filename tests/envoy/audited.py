"""Stand-in engines and front ends for `saltgate verify` to audit, all on a modelled clock."""

import itertools
import json
import random
import re
from dataclasses import replace

import pytest
from aiohttp import web

from extproc.local.standin.cache import tokenize
from extproc.local.standin.engine import Engine, Job
from extproc.local.standin.server import make_app
from extproc.verify.prompts import shuffler
from tests.servers import serving
from tests.verify import verify

SMALL = ("--prompt-words", 90, "--repeats", 1)
ONE_REPLICA = ("--replicas", 1)
MESSAGES = ("--endpoint", "messages")
COUNTED = ("--endpoint", "responses", *MESSAGES)  # these two always have counts


class Clock:
    """What `verify` times with here. Only an engine's work moves it, so the machine's load changes no verdict."""

    seconds = 0.0


@pytest.fixture(autouse=True)
def modelled_time(monkeypatch, request):
    """The prompts are seeded too: by chance, two short ones share a block, and that changes the number of trials."""
    seeded = random.Random(request.node.nodeid)
    for name in ("random", "getrandbits", "randbytes"):
        monkeypatch.setattr(shuffler, name, getattr(seeded, name))
    monkeypatch.setattr(Clock, "seconds", 0.0)  # or earlier tests decide how times are rounded
    monkeypatch.setattr("extproc.verify.target.perf_counter", lambda: Clock.seconds)
    monkeypatch.setattr("extproc.verify.target.sleep", lambda _: None)
    monkeypatch.setattr("extproc.verify.fleet._MOST_AT_ONCE", 1)  # all the engines move one clock
    monkeypatch.setattr("extproc.verify.long_prompt.MOST_WORDS", 400)


class Faulty(Engine):
    """`loses_salt` says for which jobs."""

    def __init__(self, loses_salt=lambda job: False, hide_counts=False, **fields):
        super().__init__(**{"prefill_seconds": 0.001, "word_seconds": 0, **fields})
        self.loses_salt = loses_salt
        self.hide_counts = hide_counts

    async def spend(self, seconds):
        Clock.seconds += seconds

    async def prefill(self, job):
        cached = await super().prefill(replace(job, salt=None) if self.loses_salt(job) else job)
        return None if self.hide_counts else cached


class LosesSaltInTheExternalTier(Faulty):
    def tiers(self, job):
        return [super().tiers(job)[0], super().tiers(replace(job, salt=None))[1]]


class Replicas(Faulty):
    """A round robin."""

    def __init__(self, engines):
        super().__init__()
        self.turns = itertools.cycle(engines)

    async def prefill(self, job):
        return await next(self.turns).prefill(job)


def app_of(engine, *middlewares):
    """The stand-in, with two more endpoints that use its prefix cache."""

    async def prefill(request):
        body = await request.json()
        text = json.dumps(body.get("messages") or body.get("query"))
        cached = await engine.prefill(Job(request.path, tokenize(text), body.get("cache_salt"), 1, False))
        return web.json_response({"usage": {"prompt_tokens_details": {"cached_tokens": cached}}})

    app = make_app(engine)
    app.add_routes(web.post(path, prefill) for path in ("/v1/chat/completions/batch", "/v1/rerank"))
    app.middlewares.extend(middlewares)
    return app


@web.middleware
async def front(request, handler):
    """The least that a sound front end does. A client's own salt narrows the tenant's."""
    if not (key := request.headers.get("authorization")):
        return web.Response(status=401)
    if request.path.startswith("/v1/responses/resp_"):
        return web.Response(status=404)
    if request.can_read_body:
        body = await request.json()
        request._read_bytes = json.dumps(body | {"cache_salt": key + body.get("cache_salt", "")}).encode()
    return await handler(request)


def plain(site, engine, *middlewares, replicas=ONE_REPLICA):
    """Starts an engine behind `front`, without Envoy, and gives a function that verifies it."""
    url = f"http://127.0.0.1:{site.enter_context(serving(app_of(engine, *middlewares, front)))}"
    return lambda *flags, run=verify, **keys: run(url, *SMALL, *replicas, *flags, **keys)


def behind_saltgate(site, engine, *middlewares, config=None, replicas=ONE_REPLICA):
    """The same behind a real Envoy and the sidecar."""
    site.open(config, f"http://127.0.0.1:{site.enter_context(serving(app_of(engine, *middlewares)))}")
    return lambda *flags, run=verify, **keys: run(site.url, "--ca", site.state.ca, *SMALL, *replicas, *flags, **keys)


def row(result, name):
    (check,) = [check for check in result["cache"] + result["exposure"] if check["name"].startswith(name)]
    return check


def assert_the_estimate_is_near(result):
    estimate = int(re.search(r"takes about (\d+) requests", result["stderr"])[1])
    assert 0.8 * result["requests"] <= estimate <= 1.2 * result["requests"]
