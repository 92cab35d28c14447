"""`saltgate serve`. This process follows the files and vLLM's models, serves the metrics, and keeps the workers alive.

Each worker has a socket of its own. Envoy keeps one connection a thread to an address, so on a shared socket most
workers would get nothing.
"""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from extproc.isolation.catalog import Catalog
from extproc.problem import Problem
from extproc.sidecar import log
from extproc.sidecar.config import Config, Orders
from extproc.sidecar.model_reader import ModelReader
from extproc.sidecar.process import Process
from extproc.sidecar.reload import SecretFile, TenantsFile
from extproc.upstream import Upstream

_ASK_SECONDS = 0.1
_UNHEALTHY_SECONDS = 2
_HUNG_SECONDS = 10
_START_SECONDS = 60
_FIRST_LIST_SECONDS = 2


@dataclass(frozen=True)
class Sources:
    """All that changes while the sidecar runs."""

    secret: SecretFile
    tenants: TenantsFile
    models: ModelReader


def serve(config: Config, upstreams: Sequence[Upstream]) -> None:
    secret = SecretFile(config.secret_file)
    for address in config.addresses:
        address.require_free("--listen")
    with ExitStack() as stack:
        if config.admin:
            config.admin.require_free("--admin")
            # prometheus_client adds up processes through files, if this is set before its import. A container with a
            # read-only root can still write to /dev/shm.
            parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-metrics-", dir=parent))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        _supervise(config, secret, ModelReader(upstreams, config.engine_key))


def _supervise(config: Config, secret: SecretFile, models: ModelReader) -> None:
    from extproc.sidecar import admin
    from extproc.sidecar.metrics import Metrics, StateMetrics

    metrics = Metrics(config.metrics_by_tenant)
    log.take_over(metrics.dropped_lines.inc)
    # A broken file stops us here.
    tenants = TenantsFile(config.tenants_file, metrics.failed_reloads.inc, knows_base_models=bool(models.catalog))
    if tenants.is_missing and config.defaults.tenant is None:
        log.log("warning", "no_tenants_file", message="No API key is valid until `saltgate keys add` has made one.")
    models.start(patience=_FIRST_LIST_SECONDS)
    sources = Sources(secret, tenants, models)
    keepers = [Keeper(config, index, sources, metrics.replaced.inc) for index in range(len(config.addresses))]

    def stop(signum: int, _frame: object = None) -> None:
        for keeper in keepers:
            keeper.stop_signal = signum

    def is_stale() -> bool:
        return tenants.is_stale or any(keeper.delivered is not tenants.snapshot for keeper in keepers)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if config.admin:
        registry = metrics.of_all_processes(StateMetrics(secret, tenants, models, is_stale))
        admin.start(config.admin, registry, lambda: all(keeper.is_healthy for keeper in keepers))
    for file in (tenants, secret):
        threading.Thread(target=file.follow, daemon=True).start()
    for keeper in keepers:
        keeper.start()
    while any(keeper.is_alive() for keeper in keepers):
        time.sleep(_ASK_SECONDS / 2)
        if any(keeper.problem for keeper in keepers):
            stop(signal.SIGINT)
    if problem := next((keeper.problem for keeper in keepers if keeper.problem), None):
        raise problem


class Keeper(threading.Thread):
    """Keeps one worker alive and up to date. The worker answers from its event loop, so silence means that it hangs."""

    def __init__(self, config: Config, index: int, sources: Sources, on_replace: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._start_worker = partial(Process, "extproc.sidecar.server:work", config, index)
        self._sources = sources
        self._on_replace = on_replace
        self._healthy_until = 0.0
        self._ever_served = False
        self._delivered_catalog: Catalog | None = None
        self.delivered: bytes | None = None
        self.stop_signal: int | None = None
        self.problem: Problem | None = None

    @property
    def is_healthy(self) -> bool:
        return not self.stop_signal and time.monotonic() < self._healthy_until

    def run(self) -> None:
        while not self.stop_signal and not self.problem:
            worker, self.delivered, self._delivered_catalog = self._start_worker(), None, None
            try:
                while True:
                    self._give_orders(worker)
                    time.sleep(_ASK_SECONDS)
            except Problem as problem:
                self.problem = problem
            except Exception as error:  # mostly because it died or fell silent
                cause = type(error).__name__
            self._healthy_until = 0
            status = worker.end(patience=0 if self.problem else 1)
            if not self._ever_served and not self.stop_signal:
                self.problem = self.problem or Problem(f"A worker could not start, and ended with status {status}.")
            elif not self.stop_signal and not self.problem:
                self._on_replace()
                log.log("error", "worker_replaced", status=status, cause=cause)

    def _give_orders(self, worker: Process) -> None:
        snapshot, catalog = self._sources.tenants.snapshot, self._sources.models.catalog
        orders = Orders(
            self._sources.secret.secret,
            None if snapshot is self.delivered else snapshot,
            None if catalog is self._delivered_catalog else catalog,
            self.stop_signal,
        )
        worker.call([orders], _HUNG_SECONDS if self.delivered else _START_SECONDS)
        self.delivered, self._delivered_catalog = snapshot, catalog
        self._ever_served, self._healthy_until = True, time.monotonic() + _UNHEALTHY_SECONDS
