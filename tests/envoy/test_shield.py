"""Envoy's limit on each credential shields the sidecar from a flood, and lets an honest burst through."""

import asyncio
import json
import resource
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import h2.connection
import h2.events
import pytest

from tests.check import named
from tests.common import salt_of
from tests.configs import EnvoyConfig, fit_to_envoy
from tests.people import KEYS, bearer

ALLOWANCE = 3
EMBEDDINGS = [json.dumps({"input": f"Chunk {number}. " * 100}).encode() for number in range(3000)]
HEADERS = bearer("acme") | {"content-type": "application/json"}


@pytest.fixture
def tight(own_envoy):
    config = EnvoyConfig()
    limit = named(config, "saltgate.rate_limit")["typed_config"]
    for bucket in (limit["token_bucket"], limit["descriptors"][0]["token_bucket"]):
        bucket.update(max_tokens=ALLOWANCE, tokens_per_fill=1, fill_interval="1000s")
    return own_envoy.open(config)


def ways_to_send(key):
    """The sidecar finds the key in each."""
    junk = (f"sg-{number:043}" for number in range(100))
    return [
        {"authorization": f"Bearer {key}"},
        {"authorization": f"bEARER {key}"},
        {"authorization": f"Bearer    {key}"},
        {"authorization": f"Bearer \t {key}"},
        {"authorization": f"Bearer {key}", "api-key": "junk"},
        {"authorization": f"Bearer {key}", "api-key": next(junk)},
        {"authorization": f"Bearer {key}", "x-api-key": next(junk), "api-key": next(junk)},
        {"authorization": f"Bearer {key}", "x-api-key": b"\xff" * 20},
        {"x-api-key": key},
        {"x-api-key": key, "authorization": f"Bearer {next(junk)}"},
        {"x-api-key": key, "authorization": f"Basic {key}"},
        {"api-key": key},
        {"api-key": key, "x-api-key": next(junk), "authorization": f"Bearer {next(junk)}"},
    ]


def status(site, headers, **options):
    return site.post(who=None, headers=headers, **options).status_code


def test_the_sidecar_takes_a_key_in_each_of_these_ways(site):
    assert {status(site, headers) for headers in ways_to_send(KEYS["acme"])} == {200}


def test_a_key_has_one_allowance_however_it_is_sent(tight):
    assert [tight.post().status_code for _ in range(ALLOWANCE + 1)] == [200] * ALLOWANCE + [429]
    for headers in ways_to_send(KEYS["acme"]):
        assert status(tight, headers, client=tight.new_client()) == 429, headers
    assert tight.stats("saltgate.upstream_rq_total") == {"cluster.saltgate.upstream_rq_total": ALLOWANCE}

    response = tight.post()
    assert (response.headers["retry-after"], response.json()["error"]["code"]) == ("1", "rate_limited")
    assert tight.post("/v1/messages").json()["error"]["type"] == "rate_limit_error"


def test_callers_who_share_a_connection_and_a_placeholder_share_no_allowance(tight):
    callers = [
        *({"x-api-key": KEYS[who], "authorization": "Bearer EMPTY"} for who in ("acme", "alice")),
        *({"api-key": KEYS[who], "authorization": "Bearer <missing API key>"} for who in ("bob", "globex-alice")),
        *(bearer(who) | {"x-api-key": "EMPTY"} for who in ("globex", "nurse")),
    ]
    for headers in callers:
        assert [status(tight, headers) for _ in range(ALLOWANCE + 1)] == [200] * ALLOWANCE + [429], headers


def test_requests_without_a_key_count_by_their_connection(tight):
    """They have no body, because Envoy closes a connection whose upload is refused before its end."""
    for client in (tight.new_client(), tight.new_client()):
        replies = [client.get("/v1/models", headers={"api-key": str(number)}) for number in range(ALLOWANCE + 1)]
        assert [reply.status_code for reply in replies] == [401] * ALLOWANCE + [429]
        assert tight.post(client=client).status_code == 200


def each_on_its_own_connection(site):
    async def post(session, body):
        async with session.post("/v1/embeddings", data=body) as response:
            return response.status

    async def run():
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=site.tls())
        patience = aiohttp.ClientTimeout(total=240)
        async with aiohttp.ClientSession(site.url, connector=connector, headers=HEADERS, timeout=patience) as session:
            return await asyncio.gather(*(post(session, body) for body in EMBEDDINGS))

    return asyncio.run(run())


def on_one_http2_connection(site, bodies=EMBEDDINGS):
    """Opens as many streams as Envoy allows, and the next as soon as one ends."""
    context, peer, unsent, statuses = site.tls(), h2.connection.H2Connection(), list(bodies), []
    context.set_alpn_protocols(["h2"])
    start = {":method": "POST", ":scheme": "https", ":authority": "localhost", ":path": "/v1/embeddings"}
    plain = socket.create_connection(("127.0.0.1", site.port), 120)
    with context.wrap_socket(plain, server_hostname="localhost") as link:
        peer.initiate_connection()
        while len(statuses) < len(bodies):
            link.sendall(peer.data_to_send())
            data = link.recv(2**20)
            assert data, "Envoy closed the connection"
            for event in peer.receive_data(data):
                assert not isinstance(event, h2.events.StreamReset | h2.events.ConnectionTerminated)
                if isinstance(event, h2.events.ResponseReceived):
                    statuses.append(int(dict(event.headers)[b":status"]))
                elif isinstance(event, h2.events.DataReceived):
                    peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            room = peer.remote_settings.max_concurrent_streams - peer.open_outbound_streams
            while unsent and room > 0 and peer.outbound_flow_control_window >= len(unsent[-1]):
                stream, body, room = peer.get_next_available_stream_id(), unsent.pop(), room - 1
                peer.send_headers(stream, (start | HEADERS | {"content-length": str(len(body))}).items())
                peer.send_data(stream, body, end_stream=True)
    return statuses


def on_three_http2_connections(site):
    with ThreadPoolExecutor(3) as pool:
        parts = pool.map(lambda first: on_one_http2_connection(site, EMBEDDINGS[first::3]), range(3))
        return [status for part in parts for status in part]


@pytest.fixture
def many_files():
    """Each request has a connection at the client and one at the engine, and both run in this process."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 10_000), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.load
@pytest.mark.parametrize("send", [each_on_its_own_connection, on_one_http2_connection, on_three_http2_connections])
def test_3000_requests_at_once_with_one_key_are_all_served_and_so_is_a_neighbour(own, many_files, send):
    fit_to_envoy(config := EnvoyConfig())
    site, neighbour = own.open(config), []
    with ThreadPoolExecutor(1) as pool:
        burst = pool.submit(send, site)
        while not burst.done():
            neighbour.append(site.post(who="globex").status_code)
    assert (Counter(burst.result()), set(neighbour)) == ({200: 3000}, {200})
    served = [seen for seen in site.engine.take() if seen.path == "/v1/embeddings"]
    assert len({seen.json["input"] for seen in served}) == len(served) == 3000
    assert {seen.salt for seen in served} == {salt_of("v1|prod|tenant|acme")}
