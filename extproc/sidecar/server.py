"""One worker's gRPC server: it owns the socket, the health service and the way down."""

import asyncio
import signal
from collections.abc import Callable
from typing import Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2_grpc

from extproc.address import Address
from extproc.isolation.identity import Tenants
from extproc.problem import Problem
from extproc.sidecar import admin, tuning
from extproc.sidecar.budget import Budget
from extproc.sidecar.config import Config
from extproc.sidecar.journal import Journal
from extproc.sidecar.log import log, log_fault
from extproc.sidecar.metrics import Metrics
from extproc.sidecar.processor import Processor, Stream
from extproc.sidecar.reload import TenantsFile
from extproc.sidecar.scheduler import Scheduler

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
_OPTIONS = (
    # Above what Envoy buffers, so that a body over our limit gets a 413 and not a broken call.
    ("grpc.max_receive_message_length", 64 * 2**20),
    ("grpc.so_reuseport", 0),
    # The defaults cancel calls when a few thousand open at once.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)
_NOTICE_SECONDS = 1.5  # two of Envoy's health checks, and a margin
_UPLOAD_SECONDS = 20
_LAST_CALLS_SECONDS = 3


class Worker:
    def __init__(self, config: Config, index: int) -> None:
        self.config = config
        self.index = index
        self.metrics = Metrics(config.secret, config.metrics_by_tenant)
        self.tenants = TenantsFile(config.tenants_file, self.metrics.failed_reloads.inc)
        self.processor = Processor(
            config.defaults,
            self.tenants.current,
            Scheduler(config.secret),
            Budget(config.upload_budget),
            Journal(self.metrics),
            config.engine_key,
        )
        self.calls: set[asyncio.Task[Any] | None] = set()
        if index == 0 and not config.tenants_file and config.defaults.tenant is None:
            log("warning", "no_tenants_file", message="Without --tenants no API key is valid.")

    def run(self, on_stop: Callable[[int], None]) -> None:
        """Until SIGTERM, which drains, or SIGINT, which doesn't."""
        tuning.apply()
        try:
            uvloop.run(self._run(on_stop))
        finally:
            self.processor.scheduler.helper.release()

    def _use(self, tenants: Tenants) -> None:
        self.processor.tenants = tenants

    async def _process(self, _requests: object, stream: Stream) -> bytes:
        self.calls.add(task := asyncio.current_task())
        try:
            return await self.processor.process(stream)
        except Exception as error:  # gRPC would send the exception's text, and Envoy would log it
            log_fault(error)
            raise RuntimeError("saltgate failed") from None
        finally:
            self.calls.discard(task)

    async def _run(self, on_stop: Callable[[int], None]) -> None:
        signals: asyncio.Queue[int] = asyncio.Queue()
        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, signals.put_nowait, each)
        chores = [asyncio.create_task(each) for each in (self.tenants.follow(self._use), tuning.keep_trimming())]
        address = self.config.addresses[self.index]
        server, checks = await self._listen(address)
        if self.index == 0 and self.config.admin:
            admin.start(self.config.admin, self.metrics.of_all_workers(), self.config.addresses)
        log("info", "serving", listen=str(address), keys=len(self.tenants.current.keys))

        on_stop(signum := await signals.get())
        if signum == signal.SIGTERM:
            await self._drain(checks)
        await server.stop(_LAST_CALLS_SECONDS)
        for chore in chores:
            chore.cancel()

    async def _listen(self, address: Address) -> tuple[Any, Any]:
        server = grpc.aio.server(options=_OPTIONS)
        # The method streams both ways, and the processor writes its first reply itself. Declared like this, the last
        # reply and the end of the call leave in one write.
        handler = grpc.stream_unary_rpc_method_handler(self._process)
        server.add_registered_method_handlers(SERVICE, {"Process": handler})
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        try:
            server.add_insecure_port(str(address))
        except RuntimeError:
            raise Problem(f"Can't listen on {address}. Check that its folder exists and can be written.") from None
        await server.start()
        return server, checks

    async def _drain(self, checks: Any) -> None:
        """Envoy can't retry a call that has had its first reply, so those must finish before the server stops."""
        log("info", "draining", calls=len(self.calls))
        await checks.enter_graceful_shutdown()
        await asyncio.sleep(_NOTICE_SECONDS)
        if open_calls := [call for call in self.calls if call]:
            await asyncio.wait(open_calls, timeout=_UPLOAD_SECONDS)
