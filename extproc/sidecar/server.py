"""The gRPC server: it owns the socket, the health service and the way down."""

import asyncio
import signal
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2_grpc

from extproc import tenants
from extproc.address import Address
from extproc.isolation.identity import Tenants
from extproc.isolation.salt import Secret
from extproc.isolation.settings import Settings
from extproc.problem import Problem
from extproc.sidecar import reload
from extproc.sidecar.log import log
from extproc.sidecar.processor import Processor, Stream

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
GRPC_OPTIONS = (
    # Above our own limit, so that a body just over it gets a 413 and not a broken call.
    ("grpc.max_receive_message_length", 64 * 2**20),
    ("grpc.so_reuseport", 0),
    # The defaults cancel calls when a few thousand open at once.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


@dataclass(frozen=True)
class Config:
    listen: Address
    secret: Secret
    defaults: Settings
    tenants_file: Path | None
    engine_key: str | None = field(repr=False)


def serve(config: Config) -> None:
    config.listen.require_free("--listen")
    uvloop.run(_serve(config))


async def _serve(config: Config) -> None:
    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)

    processor = Processor(config.secret, config.defaults, Tenants(), config.engine_key)
    if path := config.tenants_file:
        loaded = reload.stamp(path)
        processor.tenants = tenants.load(path)
        follower = asyncio.create_task(reload.follow(path, loaded, lambda fresh: setattr(processor, "tenants", fresh)))
    elif config.defaults.tenant is None:
        log("warning", "no_tenants_file", message="Without --tenants no API key is valid.")

    async def process(_requests: object, stream: Stream) -> None:
        await processor.process(stream)

    server = grpc.aio.server(options=GRPC_OPTIONS)
    server.add_registered_method_handlers(SERVICE, {"Process": grpc.stream_stream_rpc_method_handler(process)})
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    try:
        server.add_insecure_port(str(config.listen))
    except RuntimeError:
        raise Problem(f"Can't listen on {config.listen}. Check that its folder exists and can be written.") from None
    await server.start()
    log("info", "serving", listen=str(config.listen), keys=len(processor.tenants.keys))

    await stop.wait()
    await server.stop(grace=1)
    if path:
        follower.cancel()
