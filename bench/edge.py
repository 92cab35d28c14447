"""What clients that don't read, floods without a key and dead replicas cost the other tenants."""

import signal
import socket
import ssl
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from threading import Event

import h2.connection
import h2.events
import httpx

from bench.bodies import CHAT, chat
from bench.client import headers
from bench.rig import HERE, KEY, OTHER_KEY, Rig, read_config
from extproc.address import Address
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.local import listener
from extproc.local.child import free_port
from extproc.local.gateway import PYTHON
from extproc.upstream import Upstream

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


def _request(fields: dict[str, str]) -> list[tuple[str, str]]:
    return [(":method", "POST"), (":scheme", "https"), (":authority", "localhost"), (":path", CHAT), *fields.items()]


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


def _flood(rig: Rig, stop: Event) -> int:
    """Keeps up to 1,000 requests without a key open on one HTTP/2 connection."""
    connection, peer, sent = _connect(rig, "h2"), h2.connection.H2Connection(), 0
    peer.initiate_connection()
    while not stop.is_set():
        for _ in range(1000 - peer.open_outbound_streams):
            peer.send_headers(peer.get_next_available_stream_id(), _request({}), end_stream=True)
            sent += 1
        connection.sendall(peer.data_to_send())
        for event in peer.receive_data(connection.recv(2**20)):
            if isinstance(event, h2.events.DataReceived):
                peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
    return sent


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
        with Rig() as rig, ThreadPoolExecutor(1) as pool:
            client, stop = _open(rig, read_config(HERE.parent / "envoy" / name), engine), Event()
            quiet = _latencies(client, 1)
            flood = pool.submit(_flood, rig, stop)
            try:
                flooded = _latencies(client, 6)
            finally:
                stop.set()
            print(f"{name}: quiet: {quiet}; during {flood.result():,} keyless requests: {flooded}", flush=True)


def _dead_replicas() -> None:
    with Rig() as rig:
        ports, config = [free_port() for _ in range(3)], shipped.new_config()
        engines = [rig._server(f"engine-{port}", [*PYTHON, "-c", _LONG_REPLIES, port], port) for port in ports]
        replicas = [Upstream.parse(f"http://127.0.0.1:{port}") for port in ports]
        listener.set_replicas(config, config.required_cluster("vllm"), replicas)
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
