"""What clients that don't read, bursts, floods and dead replicas cost the other tenants."""

import asyncio
import json
import resource
import signal
import socket
import ssl
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice, repeat, takewhile
from statistics import median
from threading import Event

import aiohttp
import h2.connection
import h2.events
import httpx
import uvloop

from bench.bodies import CHAT, chat
from bench.client import bystander, fate, headers
from bench.rig import HERE, KEY, OTHER_KEY, Rig, read_config
from extproc.common.address import Address
from extproc.common.upstream import Upstream
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.gateway import listener
from extproc.envoy.gateway.replicas import set_replicas
from extproc.envoy.patch import Options, apply_options
from extproc.local.child import free_port
from extproc.local.gateway import PYTHON

Fields = dict[str, str]
"""A request's headers."""

_EMBEDDINGS, _CHUNK = "/v1/embeddings", json.dumps({"input": "word " * 200}).encode()
_LONG_REPLIES = """
import sys
from aiohttp import web
reply = bytes(24 * 2**20)
async def answer(request):
    return web.Response(body=reply if "x-long" in request.headers else b"{}")
app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
"""


def edge(engine: str) -> None:
    _unread_replies()
    _keyless_flood(engine)
    _dead_replicas()


def shield(engine: str) -> None:
    """What one key's burst, and its steady flood, cost another tenant. One worker, and the config of `up`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    _bursts(engine)
    _steady_floods(engine)


def _bursts(engine: str) -> None:
    print("| 3,000 requests at once | Statuses | Seconds | Failed checks of the sidecar | Other tenant |")
    for name, send in (("A connection each", partial(_on_http1, connections=3000)), ("On HTTP/2", _on_http2)):
        with Rig() as rig:
            rig.saltgate(engine, like_up=True, limits_rate=True)
            with bystander(rig) as others:
                started = time.monotonic()
                statuses = send(rig, repeat(headers(KEY), 3000))
                seconds = time.monotonic() - started
            failed = sum(rig.stats(r"^cluster\.saltgate\.health_check\.failure$").values())
            print(f"| {name} | {dict(statuses)} | {seconds:.1f} | {failed} | {fate(others)} |", flush=True)


def _steady_floods(engine: str) -> None:
    """A flood is steady once it has spent its burst, and those requests have been served."""
    print("| 1,000 requests kept open | Statuses | Other tenant at first | Its median ms once steady | Once steady |")
    for name, send, vary in (
        ("A connection each", partial(_on_http1, connections=1000), False),
        ("On HTTP/2", _on_http2, False),
        ("On HTTP/2, with a new junk api-key in each", _on_http2, True),
    ):
        with Rig() as rig, ThreadPoolExecutor(1) as pool:
            rig.saltgate(engine, like_up=True, limits_rate=True)
            stop = Event()
            try:
                with bystander(rig) as at_first:
                    flood = pool.submit(send, rig, _until(stop, _with_junk() if vary else repeat(headers(KEY))))
                    _await_refusals(rig, 3000)
                with bystander(rig) as steady:
                    time.sleep(10)
            finally:
                stop.set()
            cells = f"{fate(at_first)} | {median(ms for _, ms in steady):.0f} | {fate(steady)}"
            print(f"| {name} | {dict(flood.result())} | {cells} |", flush=True)


def _await_refusals(rig: Rig, number: int) -> None:
    """Gives up after a minute, as it must where the sidecar is slower than the shield's rate."""
    deadline = time.monotonic() + 60
    while sum(rig.stats(r"local_rate_limit\.rate_limited$").values()) < number and time.monotonic() < deadline:
        time.sleep(0.5)


def _with_junk() -> Iterator[Fields]:
    return (headers(KEY) | {"api-key": f"sg-{number:043}"} for number in count())


def _until(stop: Event, requests: Iterator[Fields]) -> Iterator[Fields]:
    return takewhile(lambda _: not stop.is_set(), requests)


def _on_http1(rig: Rig, requests: Iterator[Fields], connections: int) -> Counter[int | str]:
    """Each connection sends the next embedding request as soon as it has an answer."""
    statuses = Counter[int | str]()

    async def keep_sending(session: aiohttp.ClientSession) -> None:
        for fields in requests:
            try:
                async with session.post(_EMBEDDINGS, data=_CHUNK, headers=fields) as response:
                    await response.read()
                    statuses[response.status] += 1
            except aiohttp.ClientError as error:
                statuses[type(error).__name__] += 1

    async def run() -> None:
        connector, patience = aiohttp.TCPConnector(limit=0, ssl=rig.tls), aiohttp.ClientTimeout(total=300)
        async with aiohttp.ClientSession(rig.url, connector=connector, timeout=patience) as session:
            await asyncio.gather(*(keep_sending(session) for _ in range(connections)))

    uvloop.run(run())
    return statuses


def _on_http2(rig: Rig, requests: Iterator[Fields]) -> Counter[int | str]:
    """Keeps 1,000 embedding requests open on one connection."""
    connection, peer, statuses = _connect(rig, "h2"), h2.connection.H2Connection(), Counter[int | str]()
    peer.initiate_connection()
    while True:
        room = min(1000 - peer.open_outbound_streams, peer.outbound_flow_control_window // len(_CHUNK))
        for fields in islice(requests, room):
            stream = peer.get_next_available_stream_id()
            peer.send_headers(stream, _request(fields | {"content-length": str(len(_CHUNK))}, _EMBEDDINGS))
            peer.send_data(stream, _CHUNK, end_stream=True)
        if room and not peer.open_outbound_streams:
            return statuses
        connection.sendall(peer.data_to_send())
        if not (data := connection.recv(2**20)):
            return statuses + Counter({"cut off": peer.open_outbound_streams})
        for event in peer.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived):
                statuses[int(dict(event.headers)[b":status"])] += 1
            elif isinstance(event, h2.events.DataReceived):
                peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)


def _open(rig: Rig, config: Config, engine: str) -> httpx.Client:
    """The client is a good tenant at another address."""
    rig.start_sidecar()
    rig._envoy(config, engine)
    transport = httpx.HTTPTransport(verify=rig.tls, local_address="127.0.0.2")
    return rig.enter_context(
        httpx.Client(base_url=rig.url, transport=transport, headers=headers(OTHER_KEY), timeout=30)
    )


def _connect(rig: Rig, protocol: str) -> ssl.SSLSocket:
    context = ssl.create_default_context(cafile=rig.state.ca)
    context.set_alpn_protocols([protocol])
    plain = socket.create_connection(("127.0.0.1", httpx.URL(rig.url).port), 30)
    return rig.enter_context(context.wrap_socket(plain, server_hostname="localhost"))


def _request(fields: Fields, path: str = CHAT) -> list[tuple[str, str]]:
    return [(":method", "POST"), (":scheme", "https"), (":authority", "localhost"), (":path", path), *fields.items()]


def _ask_and_never_read(rig: Rig, protocol: str) -> None:
    fields = headers(KEY) | {"x-long": "1", "content-length": "2"}
    if protocol == "h2":
        peer = h2.connection.H2Connection()
        peer.initiate_connection()
        peer.send_headers(1, _request(fields))
        peer.send_data(1, b"{}", end_stream=True)
        request = peer.data_to_send()
    else:
        lines = "".join(f"{name}: {text}\r\n" for name, text in fields.items())
        request = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n{{}}".encode()
    _connect(rig, protocol).sendall(request)


def _unread_replies() -> None:
    print("| Listener | Protocol | Clients | Envoy's MB before | at the peak | after 12 s | Small requests |")
    for name, clients in (("up", 20), ("envoy.yaml", 20), ("envoy.yaml", 60), ("up", 600)):
        for protocol in ("http/1.1", "h2"):
            with Rig() as rig:
                port, config = free_port(), shipped.new_config()
                rig._server("engine", [*PYTHON, "-c", _LONG_REPLIES, port], port)
                if name == "up":
                    listener.shrink_buffers(config)
                client = _open(rig, config, f"http://127.0.0.1:{port}")
                before, statuses = rig.megabytes(), Counter[int]()
                for tick in range(120):
                    for _ in range(clients // 60 or 1) if tick < min(clients, 60) else ():
                        _ask_and_never_read(rig, protocol)
                    statuses[client.post(CHAT, content=b"{}").status_code] += 1
                    time.sleep(0.1)
                sizes = " | ".join(f"{size:.0f}" for size in (before, rig.peak_megabytes(), rig.megabytes()))
                print(f"| {name} | {protocol} | {clients} | {sizes} | {dict(statuses)} |", flush=True)


def _latencies(client: httpx.Client, seconds: float) -> str:
    times, failed, deadline = [], 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        response = client.post(CHAT, content=chat(1000))
        times.append(response.elapsed.total_seconds() * 1000)
        failed += response.status_code != 200
        time.sleep(0.03)
    return f"median {median(times):.0f} ms, worst {max(times):.0f} ms, {failed} of {len(times)} failed"


def _keyless_flood(engine: str) -> None:
    for name in ("envoy.yaml", "examples/rate-limits.yaml"):
        config = read_config(HERE.parent / "envoy" / name)
        apply_options(config, Options(["vllm"]))
        with Rig() as rig, ThreadPoolExecutor(1) as pool:
            client, stop = _open(rig, config, engine), Event()
            quiet = _latencies(client, 1)
            flood = pool.submit(_on_http2, rig, _until(stop, repeat({})))
            try:
                flooded = _latencies(client, 6)
            finally:
                stop.set()
            print(f"{name}: quiet: {quiet}; during {flood.result().total():,} keyless requests: {flooded}", flush=True)


def _dead_replicas() -> None:
    with Rig() as rig:
        ports, config = [free_port() for _ in range(3)], shipped.new_config()
        engines = [rig._server(f"engine-{port}", [*PYTHON, "-c", _LONG_REPLIES, port], port) for port in ports]
        replicas = [Upstream.parse(f"http://127.0.0.1:{port}") for port in ports]
        set_replicas(config, config.required_cluster("vllm"), replicas)
        rig.start_sidecar()
        rig.start_envoy(config, Address("127.0.0.1", free_port()))
        tls = ssl.create_default_context(cafile=rig.state.ca)
        with httpx.Client(base_url=rig.url, verify=tls, headers=headers(KEY), trust_env=False) as client:
            for engine in engines[1:]:
                engine.stop(signal.SIGKILL)
            for moment in ("at once", "after the checks"):
                statuses = Counter(client.post(CHAT, content=b"{}").status_code for _ in range(30))
                print(f"Two of three replicas killed, {moment}: {dict(statuses)}", flush=True)
                time.sleep(3)
