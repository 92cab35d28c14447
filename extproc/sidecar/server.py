"""One worker's gRPC server: it owns the socket, the health service and the way down."""

import asyncio
import pickle
import signal
import socket
import threading
from functools import partial
from typing import Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc.sidecar import process, transport, tuning
from extproc.sidecar.bounds.rates import Rates
from extproc.sidecar.bounds.scheduler import Scheduler
from extproc.sidecar.bounds.uploads import Uploads
from extproc.sidecar.config import Config, WorkerUpdate
from extproc.sidecar.journal import Journal
from extproc.sidecar.log import die, flush, log, log_fault, take_over
from extproc.sidecar.processor import Processor, Snapshot, Stream
from extproc.sidecar.tally import Tally
from extproc.tenants.file import collector_paused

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
_HEALTH_SECONDS = 0.25
_UPLOAD_SECONDS = 20
_LAST_CALLS_SECONDS = 3


def work(supervisor: socket.socket, config: Config, index: int, rates: Rates) -> None:
    tuning.apply()
    try:
        uvloop.run(Worker(config, index, rates).run(supervisor))
    except Exception as error:
        die(error)
    flush()


class Worker:
    def __init__(self, config: Config, index: int, rates: Rates) -> None:
        self.tally = Tally()
        take_over(partial(self.tally.count, "log_lines_dropped"))
        self.config = config
        self.address = config.addresses[index]
        self.processor = Processor(
            config.defaults,
            Scheduler(),
            Uploads(config.upload_budget),
            rates,
            Journal(self.tally, config.metrics_by_tenant),
            config.engine_key,
        )
        self.calls: set[asyncio.Task[Any] | None] = set()
        self._server: Any = None
        self._checks: Any = None

    async def run(self, supervisor: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._stop_signal: asyncio.Future[int] = loop.create_future()

        def take_update(update: WorkerUpdate) -> Tally:
            return asyncio.run_coroutine_threadsafe(self._take_update(update), loop).result()

        threading.Thread(target=process.answer, args=(supervisor, take_update), daemon=True).start()
        async with asyncio.TaskGroup() as tasks:  # if one fails, the worker ends
            chores = [tasks.create_task(chore) for chore in (tuning.keep_trimming(), self._report_health())]
            if await self._stop_signal == signal.SIGTERM:
                await self._drain()
            await self._server.stop(_LAST_CALLS_SECONDS)
            for chore in chores:
                chore.cancel()
        self.processor.scheduler.close()

    async def _take_update(self, update: WorkerUpdate) -> Tally:
        """The first update brings the tenants, so no request is served without them."""
        catalog = self.processor.snapshot.catalog if self._server else None
        with collector_paused():
            tenants = pickle.loads(update.tenants) if update.tenants else self.processor.snapshot.tenants
        self.processor.snapshot = Snapshot(update.secret, tenants, update.catalog or catalog, update.expires)
        if update.tenants:
            if self._server is None:
                await self._listen()
                log("info", "serving", listen=str(self.address), keys=len(tenants.keys))
            else:
                log("info", "tenants_reloaded", tenants=len(tenants.policies), keys=len(tenants.keys))
        if update.stop_signal and not self._stop_signal.done():
            self._stop_signal.set_result(update.stop_signal)
        return self.tally.hand_over()

    async def _report_health(self) -> None:
        """Fails Envoy's health check while the snapshot is expired, so that Envoy turns to another sidecar."""
        was_current, statuses = True, health_pb2.HealthCheckResponse
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            if self._checks and (is_current := self.processor.snapshot.is_current) != was_current:
                was_current = is_current
                log(*(("info", "up_to_date") if is_current else ("error", "out_of_date")))
                await self._checks.set("", statuses.SERVING if is_current else statuses.NOT_SERVING)

    async def _process(self, _requests: object, stream: Stream) -> bytes:
        self.calls.add(task := asyncio.current_task())
        try:
            return await self.processor.process(stream)
        except Exception as error:  # gRPC would send the exception's text, and Envoy would log it
            log_fault(error)
            raise RuntimeError("saltgate failed") from None
        finally:
            self.calls.discard(task)

    async def _listen(self) -> None:
        server = self._server = grpc.aio.server(options=_OPTIONS)
        # The method streams both ways, and the processor writes its first reply itself. Declared like this, the last
        # reply and the end of the call leave in one write.
        handler = grpc.stream_unary_rpc_method_handler(self._process)
        server.add_registered_method_handlers(SERVICE, {"Process": handler})
        self._checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, server)
        transport.bind(server, self.address, self.config.socket_mode, self.config.tls)
        await server.start()

    async def _drain(self) -> None:
        """Fails the health check, and waits for the open calls. Envoy can't retry one that has had its first reply."""
        log("info", "draining", calls=len(self.calls))
        await self._checks.enter_graceful_shutdown()
        await asyncio.sleep(_NOTICE_SECONDS)
        if open_calls := [call for call in self.calls if call]:
            await asyncio.wait(open_calls, timeout=_UPLOAD_SECONDS)
