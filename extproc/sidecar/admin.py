"""/metrics and /healthz on --admin. It has threads of its own, so it answers even when a worker hangs."""

import threading
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry, MetricsHandler

from extproc.address import Address


def start(address: Address, registry: CollectorRegistry, workers: Sequence[Address]) -> None:
    class Handler(MetricsHandler.factory(registry)):  # type: ignore[misc]
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            else:
                _reply(self, 404 if path != "/healthz" else 200 if all(map(_is_serving, workers)) else 503)

    class Server(ThreadingHTTPServer):
        address_family = address.family

        def handle_error(self, *_: object) -> None:
            """A scraper that hangs up must not put a traceback among the JSON lines."""

    threading.Thread(target=Server((address.host, address.port or 0), Handler).serve_forever, daemon=True).start()


def _reply(handler: BaseHTTPRequestHandler, status: int) -> None:
    handler.send_response(status)
    handler.end_headers()


def _is_serving(worker: Address) -> bool:
    with grpc.insecure_channel(str(worker), [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=2)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
