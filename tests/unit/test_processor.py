"""The processor under grpcio-testing, which drives synchronous servicers only."""

import asyncio
import json
import math

import grpc
import grpc_testing
import pytest

from extproc.isolation import rules
from extproc.isolation.settings import Settings
from extproc.sidecar.bounds.rates import Rates
from extproc.sidecar.bounds.scheduler import Scheduler
from extproc.sidecar.bounds.uploads import Uploads
from extproc.sidecar.journal import Journal
from extproc.sidecar.log import flush
from extproc.sidecar.processor import Processor, Snapshot
from extproc.sidecar.tally import Tally
from extproc.sidecar.wire import ext_proc_pb2 as wire
from tests.common import salt_of
from tests.people import HASHES, bearer
from tests.unit.rules import SECRET, TENANTS

SERVICE = wire.DESCRIPTOR.services_by_name["ExternalProcessor"]
RATES = Rates.create()


class SynchronousServicer:
    def __init__(self):
        self.scheduler = Scheduler()

    def Process(self, requests, context):
        replies = []

        class Stream:
            invocation_metadata = context.invocation_metadata

            async def read(self):
                request = next(requests, None)
                return grpc.aio.EOF if request is None else request.SerializeToString()

            async def write(self, reply):
                replies.append(wire.ProcessingResponse.FromString(reply))

        uploads = Uploads(2**25)
        processor = Processor(Settings(), self.scheduler, uploads, RATES, Journal(Tally()))
        processor.snapshot = Snapshot(SECRET, TENANTS, None, expires=math.inf)
        last_reply = asyncio.run(processor.process(Stream()))
        assert (uploads._own, uploads._lines, uploads._queue._free_room) == ({}, {}, 2**25)  # however it ended
        yield from [*replies, wire.ProcessingResponse.FromString(last_reply)]


def call(*requests, replies, metadata=(), close=False):
    """Returns the replies, and checks that the processor ends the call by itself."""
    server = grpc_testing.server_from_dictionary({SERVICE: SynchronousServicer()}, grpc_testing.strict_real_time())
    rpc = server.invoke_stream_stream(SERVICE.methods_by_name["Process"], metadata, 30)
    for request in requests:
        rpc.send_request(request)
    if close:
        rpc.requests_closed()
    taken = [rpc.take_response() for _ in range(replies)]
    assert rpc.termination()[1] is grpc.StatusCode.OK
    flush()
    return taken


def headers(mode="BUFFERED", end_of_stream=False, observability_mode=False, **changes):
    values = {":method": "POST", ":path": "/v1/completions", "content-type": "application/json", **bearer("acme")}
    pairs = [{"key": name, "raw_value": text.encode()} for name, text in (values | changes).items()]
    return wire.ProcessingRequest(
        request_headers={"headers": {"headers": pairs}, "end_of_stream": end_of_stream},
        protocol_config=mode and {"request_body_mode": mode},
        observability_mode=observability_mode,
    )


BODY = wire.ProcessingRequest(request_body={"body": b'{"prompt": "x", "cache_salt": "mine"}'})


def marker(reply):
    return dict(reply.dynamic_metadata["saltgate"].items()) if "saltgate" in reply.dynamic_metadata else None


def status(reply):
    assert (marker(reply)["refused"], marker(reply).get("admitted")) == (True, None)
    return reply.immediate_response.status.code


def test_the_marker_comes_with_the_new_body_and_no_sooner():
    first, second = call(headers(), BODY, replies=2)
    assert marker(first) is None

    response = second.request_body.response
    assert response.header_mutation.remove_headers == ["authorization"]
    assert json.loads(response.body_mutation.body) == {"prompt": "x", "cache_salt": salt_of("v1|prod|tenant|acme")}
    *_, length = response.header_mutation.set_headers
    assert (length.header.key, int(length.header.raw_value)) == ("content-length", len(response.body_mutation.body))
    assert marker(second) == {"admitted": True, "tenant": "acme", "scope": "tenant", "key": HASHES["acme"][:12]}


def test_an_opened_get_has_the_marker_in_its_only_reply():
    request = headers(end_of_stream=True, **{":method": "GET", ":path": "/v1/models"})
    (reply,) = call(request, replies=1, metadata=[("saltgate-open", "models")])
    assert reply.HasField("request_headers")
    assert marker(reply) == {"admitted": True, "tenant": "acme", "key": HASHES["acme"][:12]}


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (headers(authorization="Bearer no"), 401),
        (headers(end_of_stream=True), 400),
        (headers(upgrade="WebSocket"), 426),
        (headers(**{"content-length": str(2**25 + 1)}), 413),
        (headers(**{"content-type": "application/json;a,text/plain"}), 415),
        *((headers(mode=mode), 500) for mode in (None, "NONE", "STREAMED", "BUFFERED_PARTIAL", 4)),
        (headers(observability_mode=True), 500),
        (wire.ProcessingRequest(request_body={"body": b"{}"}, protocol_config={"request_body_mode": "BUFFERED"}), 500),
    ],
)
def test_what_the_first_message_settles_is_refused_at_once(request_, expected):
    assert status(*call(request_, replies=1)) == expected


def test_a_bad_setting_is_a_500_and_the_log_names_it(capfd):
    assert status(*call(headers(), replies=1, metadata=[("saltgate-scoop", "user")])) == 500
    assert "saltgate-scoop" in json.loads(capfd.readouterr().err.splitlines()[-1])["message"]


def test_anything_but_a_body_after_the_headers_is_refused():
    assert status(call(headers(), headers(), replies=2)[1]) == 400
    assert status(call(headers(), replies=2, close=True)[1]) == 400


def test_a_fault_is_a_500_that_quotes_nothing(monkeypatch, capfd):
    def broken(body, *_):
        raise KeyError(body.encode())

    monkeypatch.setattr(rules, "apply", broken)
    reply = call(headers(), BODY, replies=2)[1]
    log = capfd.readouterr().err
    assert status(reply) == 500
    assert "KeyError" in log
    assert "mine" not in log + str(reply)


def test_a_head_probe_is_refused_without_a_line_in_the_log(capfd):
    for method, lines in (("HEAD", 0), ("GET", 1)):
        assert status(*call(headers(end_of_stream=True, **{":method": method, ":path": "/"}), replies=1)) == 404
        assert len(capfd.readouterr().err.splitlines()) == lines


@pytest.mark.parametrize(
    ("opened", "drop", "twins"),
    [
        ("none", "none", ["x-vllm-priority"]),
        ("priority", "none", []),
        ("priority", "priority", ["x-vllm-priority"]),
        ("priority", "session_id", ["x-session-id"]),
    ],
)
def test_a_dropped_field_takes_its_header_twin_along(opened, drop, twins):
    sent = dict.fromkeys(["x-vllm-priority", "x-session-id", "x-prefiller-host-port", "upgrade"], "1")
    reply = call(headers(**sent), BODY, replies=2, metadata=[("saltgate-open", opened), ("saltgate-drop", drop)])[1]
    removed = reply.request_body.response.header_mutation.remove_headers
    assert list(removed) == ["authorization", *twins, "x-prefiller-host-port", "upgrade"]


def test_a_repeated_content_type_reaches_vllm_once():
    reply = call(headers(**{"content-type": "application/json; a=b, Application/JSON"}), BODY, replies=2)[1]
    first = reply.request_body.response.header_mutation.set_headers[0].header
    assert (first.key, first.raw_value) == ("content-type", b"application/json")
