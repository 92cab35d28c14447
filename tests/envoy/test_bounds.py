"""What one tenant can cost the others. bench/limits.py measures the time and the memory."""

import asyncio
import io
import resource
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from aiohttp import web

from extproc.isolation.identity import Key
from extproc.tenants import keys
from tests.common import eventually, salt_of
from tests.configs import EnvoyConfig
from tests.envoy import raw
from tests.envoy.test_edge import heap
from tests.people import KEYS, bearer
from tests.servers import serving

LARGE = {"prompt": "x\n" * 700_000}
ACTIVE = "cluster.saltgate.upstream_rq_active"


def test_ten_million_empty_objects_are_refused(site):
    response = site.refused(body=b'{"messages":[{"uuid":1}' + b",{}" * 10_000_000 + b"]}")
    assert (response.status_code, response.json()["error"]["code"]) == (400, "too_complex")


def at_once(site, bodies, headers=None):
    """The statuses. A body that is a list is sent in chunks."""

    async def chunks(pieces):
        for piece in pieces:
            yield piece

    async def post(session, body):
        data = chunks(body) if isinstance(body, list) else io.BytesIO(body)
        async with session.post("/v1/completions", data=data, headers=raw.HEADERS | (headers or {})) as response:
            return response.status

    async def run():
        async with aiohttp.ClientSession(site.url, connector=aiohttp.TCPConnector(limit=0, ssl=site.tls())) as session:
            return Counter(await asyncio.gather(*(post(session, body) for body in bodies)))

    return asyncio.run(run())


def prompt(size):
    return b'{"prompt":"%s"}' % (b"x" * size)


@pytest.mark.parametrize("size", [100_000, 800_000, 2_000_000])
@pytest.mark.load
def test_a_hundred_parallel_uploads_are_all_served_chunked_or_not(site, size):
    assert at_once(site, [prompt(size)] * 100) == at_once(site, [[prompt(size)]] * 100) == {200: 100}
    assert len(site.engine.take()) == 200


def begin_upload(site, key, framing):
    connection = site.enter_context(raw.connect(site))
    connection.sendall(raw.head("POST", "/v1/completions", raw.HEADERS | framing | {"authorization": f"Bearer {key}"}))
    return connection


@pytest.mark.parametrize(
    "framing", [{"content-length": 32_000_000}, {"transfer-encoding": "chunked"}], ids=["length", "chunked"]
)
@pytest.mark.load
def test_uploads_past_a_tenants_budget_get_a_429_until_the_others_end(own, framing):
    own.open()
    uploads = [begin_upload(own, KEYS["acme"], framing) for _ in range(9)]
    eventually(lambda: "tenant_uploads" in own.log("sidecar"))
    response = raw.http1(own, "POST", "/v1/completions", raw.HEADERS | {"content-length": 32_000_000})
    assert (response.status, response.headers["retry-after"]) == (429, "1")
    assert b"tenant_uploads" in response.content
    assert own.passed().salt == salt_of("v1|prod|tenant|acme")
    assert own.passed(body=LARGE, who="globex").salt == salt_of("v1|prod|tenant|globex")
    assert own.passed(body=iter([b"{}"]), who="globex").salt == salt_of("v1|prod|tenant|globex")

    for upload in uploads:
        upload.close()
    eventually(lambda: own.stats(ACTIVE)[ACTIVE] == 0)
    assert own.post(body=iter([b"{}"])).status_code == 200
    assert '"fault"' not in own.log("sidecar")


@pytest.mark.load
def test_however_many_tenants_stall_another_gets_through(own):
    names = [f"t{number}" for number in range(12)]
    for name in names:
        keys.add(own.state.tenants, f"key-{name}", Key(name))
    own.open()
    body = prompt(2**21)
    slow = begin_upload(own, KEYS["acme"], {"content-length": len(body)})
    slow.sendall(body[:100])
    for name in names:
        for framing in [{"transfer-encoding": "chunked"}, *[{"content-length": 2**20}] * 4]:
            begin_upload(own, f"key-{name}", framing)
    eventually(lambda: own.stats(ACTIVE)[ACTIVE] >= 50)

    for size in (2**20 - 20, 20 * 2**20):
        for framed in (prompt(size), iter([prompt(size)])):
            assert own.passed(body=framed, who="globex").salt == salt_of("v1|prod|tenant|globex")
    slow.sendall(body[100:])
    assert raw.read_response(slow).status == 200


@pytest.mark.load
def test_an_upload_may_wait_for_longer_than_envoys_message_timeout(own):
    config = EnvoyConfig()
    config.ext_proc["message_timeout"] = "4s"
    own.open(config)
    for _ in range(14):  # each has its turn for a second, three at a time
        begin_upload(own, KEYS["acme"], {"content-length": 17 * 2**20})
    eventually(lambda: own.stats(ACTIVE)[ACTIVE] == 14)
    assert own.post(body=prompt(17 * 2**20)).status_code == 200
    assert any(own.stats("override_message_timeout_received").values())


@pytest.mark.load
def test_envoy_keeps_no_large_body_while_vllm_is_slow(own_envoy):
    waiting, release = [], threading.Event()

    async def answer(request):
        if len(await request.read()) > 1000:
            waiting.append(request)
            while not release.is_set():
                await asyncio.sleep(0.1)
        return web.Response()

    app = web.Application(client_max_size=2**27)
    app.router.add_route("*", "/{path:.*}", answer)
    site = own_envoy.open(upstream=f"http://127.0.0.1:{own_envoy.enter_context(serving(app))}")
    with ThreadPoolExecutor(1) as pool:
        statuses = pool.submit(at_once, site, [prompt(8_000_000)] * 12)
        try:
            eventually(lambda: len(waiting) == 12 and heap(site) < 48_000_000)
        finally:
            release.set()
    assert statuses.result() == {200: 12}


@pytest.mark.load
def test_with_2000_open_streams_the_sidecar_holds_no_call(own):
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    own.open()

    async def run():
        connector = aiohttp.TCPConnector(limit=0, ssl=own.tls())
        async with aiohttp.ClientSession(
            own.url, connector=connector, headers=bearer("acme") | {"x-hold": "1"}
        ) as session:
            streams = []
            for _ in range(100):  # few at a time, or on a busy host their handshakes time out
                streams += await asyncio.gather(*(session.post("/v1/completions", json={}) for _ in range(20)))
            engine = "cluster.vllm.upstream_rq_active"
            eventually(lambda: own.stats("upstream_rq_active").items() >= {ACTIVE: 0, engine: 2000}.items())
            own.engine.release.set()
            return {await stream.read() for stream in streams}

    assert asyncio.run(run()) == {b"first\nlast\n"}
