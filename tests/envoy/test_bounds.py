"""What one tenant can cost the others. bench/limits.py measures the time and the memory."""

import asyncio
import os
import resource
import signal

import aiohttp
import psutil
import pytest

from tests.common import eventually, salt_of
from tests.envoy import raw
from tests.people import bearer

LARGE = {"prompt": "x\n" * 700_000}
ACTIVE = "cluster.saltgate.upstream_rq_active"


def helpers(site):
    return [each for each in psutil.Process(site.sidecar.process.pid).children() if "spawn_main" in str(each.cmdline())]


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
    assert "fault" not in own.log("sidecar")


def test_heavy_bodies_are_not_on_the_event_loop_and_a_dead_helper_is_replaced(own):
    own.open()
    heavy = {"messages": [{"uuid": 1}] * 100_000}
    assert own.passed(body=heavy).json["messages"] == [{}] * 100_000
    (helper,) = helpers(own)
    os.kill(helper.pid, signal.SIGSTOP)
    with raw.connect(own) as stuck:
        body = b'{"a":NaN,"b":"%s"}' % (b"x" * 40_000)
        stuck.sendall(raw.head("POST", "/v1/completions", raw.HEADERS | {"content-length": len(body)}) + body)
        sent = "http.https.ext_proc.stream_msgs_sent"
        eventually(lambda: own.stats(sent)[sent] == 4)
        assert own.passed(who="globex").salt == salt_of("v1|prod|tenant|globex")
        helper.kill()
        assert raw.read_response(stuck).status == 500
    assert own.passed(body=LARGE).salt == salt_of("v1|prod|tenant|acme")
    (helper,) = helpers(own)
    own.sidecar.stop(signal.SIGKILL)
    eventually(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)


def test_with_2000_open_streams_the_sidecar_holds_no_call(own):
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    own.open()

    async def run():
        connector = aiohttp.TCPConnector(limit=0, ssl=own.tls())
        async with aiohttp.ClientSession(
            own.url, connector=connector, headers=bearer("acme") | {"x-hold": "1"}
        ) as session:
            streams = []
            for _ in range(8):
                streams += await asyncio.gather(*(session.post("/v1/completions", json={}) for _ in range(250)))
            engine = "cluster.vllm.upstream_rq_active"
            eventually(lambda: own.stats("upstream_rq_active").items() >= {ACTIVE: 0, engine: 2000}.items())
            own.engine.release.set()
            return {await stream.read() for stream in streams}

    assert asyncio.run(run()) == {b"first\nlast\n"}
