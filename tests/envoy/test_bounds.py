"""What one tenant can cost the others. bench/limits.py measures the time and the memory."""

import asyncio
import resource

import aiohttp
import pytest

from extproc.isolation.identity import Key
from extproc.tenants import keys
from tests.common import eventually, salt_of
from tests.envoy import raw
from tests.people import bearer

LARGE = {"prompt": "x\n" * 700_000}
ACTIVE = "cluster.saltgate.upstream_rq_active"


def test_ten_million_empty_objects_are_refused(site):
    response = site.refused(body=b'{"messages":[{"uuid":1}' + b",{}" * 10_000_000 + b"]}")
    assert (response.status_code, response.json()["error"]["code"]) == (400, "too_complex")


@pytest.mark.parametrize(
    "framing", [{"content-length": 30_000_000}, {"transfer-encoding": "chunked"}], ids=["length", "chunked"]
)
def test_uploads_past_a_tenants_share_get_a_429_until_the_others_end(own, framing):
    own.open()
    uploads = [own.enter_context(raw.connect(own)) for _ in range(3)]
    for upload in uploads:
        upload.sendall(raw.head("POST", "/v1/completions", raw.HEADERS | framing))
    answered = "http.https.ext_proc.stream_msgs_received"
    eventually(lambda: own.stats(answered)[answered] == 3)

    response = raw.http1(own, "POST", "/v1/completions", raw.HEADERS | framing)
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


def test_however_many_tenants_stall_one_with_nothing_in_flight_gets_through(own):
    names = [f"t{number}" for number in range(12)]
    for name in names:
        keys.add(own.state.tenants, f"key-{name}", Key(name))
    own.start_sidecar("--upload-budget", 32)
    own.open()
    slow = own.enter_context(raw.connect(own))
    body = b'{"prompt":"%s"}' % (b"x" * 2**21)
    slow.sendall(raw.head("POST", "/v1/completions", raw.HEADERS | {"content-length": len(body)}) + body[:100])
    for name in names:
        for framing in [{"transfer-encoding": "chunked"}, *[{"content-length": 2**20}] * 4]:
            headers = raw.HEADERS | framing | {"authorization": f"Bearer key-{name}"}
            own.enter_context(raw.connect(own)).sendall(raw.head("POST", "/v1/completions", headers))
    answered = "http.https.ext_proc.stream_msgs_received"
    eventually(lambda: own.stats(answered)[answered] == 61)

    for size in (2**20 - 20, 20 * 2**20):
        content = b'{"prompt":"%s"}' % (b"x" * size)
        for framed in (content, iter([content])):
            assert own.passed(body=framed, who="globex").salt == salt_of("v1|prod|tenant|globex")
    slow.sendall(body[100:])
    assert raw.read_response(slow).status == 200
    assert "refused" not in own.log("sidecar")


def test_with_2000_open_streams_the_sidecar_holds_no_call(own):
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    own.open()

    async def run():
        connector = aiohttp.TCPConnector(limit=0, ssl=own.tls())
        async with aiohttp.ClientSession(
            own.url, connector=connector, headers=bearer("acme") | {"x-hold": "1"}
        ) as session:
            streams = []
            for _ in range(40):  # few at a time, or on a busy host their handshakes time out
                streams += await asyncio.gather(*(session.post("/v1/completions", json={}) for _ in range(50)))
            engine = "cluster.vllm.upstream_rq_active"
            eventually(lambda: own.stats("upstream_rq_active").items() >= {ACTIVE: 0, engine: 2000}.items())
            own.engine.release.set()
            return {await stream.read() for stream in streams}

    assert asyncio.run(run()) == {b"first\nlast\n"}
