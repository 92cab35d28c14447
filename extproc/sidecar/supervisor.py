"""`saltgate serve`. This process follows the files and vLLM's models, serves the metrics, and keeps the workers alive.

Each worker has a socket of its own. Envoy keeps one connection a thread to an address, so on a shared socket most
workers would get nothing. Several times a second each worker gets an update, and answers with what it has counted.
An update expires, so a worker stops serving if this process, or its look at a file, hangs.
"""

import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from extproc.common.problem import Problem
from extproc.common.upstream import Upstream
from extproc.isolation.catalog import Catalog
from extproc.sidecar import admin, log
from extproc.sidecar.bounds.rates import Rates
from extproc.sidecar.config import Config, WorkerUpdate
from extproc.sidecar.metrics import Metrics, StateMetrics
from extproc.sidecar.model_reader import ModelReader
from extproc.sidecar.process import Process
from extproc.sidecar.reload import SecretFile, TenantsFile

_ASK_SECONDS = 0.1
_UNHEALTHY_SECONDS = 2
_HUNG_SECONDS = 10
_START_SECONDS = 60
_FIRST_LIST_SECONDS = 2
_TRUST_SECONDS = 20  # a file of 100,000 tenants takes a third of that to load
_RESTART_PAUSE_SECONDS = 1


@dataclass(frozen=True)
class Sources:
    """All that changes while the sidecar runs."""

    secret: SecretFile
    tenants: TenantsFile
    models: ModelReader

    @property
    def expires(self) -> float:
        return min(self.secret.checked, self.tenants.checked) + _TRUST_SECONDS


def serve(config: Config, clusters: Sequence[Sequence[Upstream]]) -> None:
    secret = SecretFile(config.secret_file)
    for address in config.addresses:
        address.require_free("--listen")
    if config.admin:
        config.admin.require_free("--admin")
    models, metrics = ModelReader(clusters, config.engine_key), Metrics(config.metrics_by_tenant)
    log.take_over(metrics.counters["log_lines_dropped"].inc)
    # A broken file stops us here.
    count_failure = metrics.counters["tenants_reload_failures"].inc
    tenants = TenantsFile(config.tenants_file, count_failure, knows_base_models=bool(models.catalog))
    if tenants.is_missing and config.defaults.tenant is None:
        log.log("warning", "no_tenants_file", message="No API key is valid until `saltgate keys add` has made one.")
    models.start(patience=_FIRST_LIST_SECONDS)
    sources, rates = Sources(secret, tenants, models), Rates.create()
    keepers = [Keeper(config, index, rates, sources, metrics) for index in range(len(config.addresses))]

    def stop(signum: int, _frame: object = None) -> None:
        for keeper in keepers:
            keeper.stop_signal = signum

    def is_stale() -> bool:
        return tenants.is_stale or any(keeper.delivered is not tenants.snapshot for keeper in keepers)

    def gather_counts() -> None:
        asked = time.monotonic()
        for keeper in keepers:
            keeper.await_counts(asked)

    signal.signal(signal.SIGINT, stop)
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:  # `up` has it ignored, and stops us after its own drain
        signal.signal(signal.SIGTERM, stop)
    if config.admin:
        metrics.registry.register(StateMetrics(secret, tenants, models, is_stale))
        admin.start(config.admin, metrics.registry, gather_counts, lambda: all(keeper.is_healthy for keeper in keepers))
    for file in (tenants, secret):
        threading.Thread(target=file.follow, daemon=True).start()
    for keeper in keepers:
        keeper.start()
    while alive := [keeper for keeper in keepers if keeper.is_alive()]:
        alive[0].join(timeout=1)
        if any(keeper.problem for keeper in keepers):
            stop(signal.SIGINT)
    if problem := next((keeper.problem for keeper in keepers if keeper.problem), None):
        raise problem


class Keeper(threading.Thread):
    """Keeps one worker alive and up to date. The worker answers from its event loop, so silence means that it hangs."""

    def __init__(self, config: Config, index: int, rates: Rates, sources: Sources, metrics: Metrics) -> None:
        super().__init__(daemon=True)
        self._start_worker = partial(Process, "extproc.sidecar.server:work", config, index, rates)
        self._sources = sources
        self._metrics = metrics
        self._counted_until = 0.0
        self._healthy_until = 0.0
        self._ever_served = False
        self._delivered_catalog: Catalog | None = None
        self.delivered: bytes | None = None
        self.stop_signal: int | None = None
        self.problem: Problem | None = None

    @property
    def is_healthy(self) -> bool:
        return not self.stop_signal and time.monotonic() < self._healthy_until

    def await_counts(self, moment: float) -> None:
        """Waits until the metrics hold all that the worker had counted by then, unless it is slow to answer."""
        while self._counted_until < moment and time.monotonic() < moment + 1:
            time.sleep(_ASK_SECONDS / 10)

    def run(self) -> None:
        while not self.stop_signal and not self.problem:
            next_start = time.monotonic() + _RESTART_PAUSE_SECONDS
            worker, self.delivered, self._delivered_catalog = self._start_worker(), None, None
            try:
                while True:
                    self._update(worker)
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
                self._metrics.counters["workers_replaced"].inc()
                log.log("error", "worker_replaced", status=status, cause=cause)
                time.sleep(max(next_start - time.monotonic(), 0))  # one that dies at once must not spin

    def _update(self, worker: Process) -> None:
        snapshot, catalog = self._sources.tenants.snapshot, self._sources.models.catalog
        update = WorkerUpdate(
            self._sources.secret.secret,
            None if snapshot is self.delivered else snapshot,
            None if catalog is self._delivered_catalog else catalog,
            self._sources.expires,
            self.stop_signal,
        )
        asked = time.monotonic()
        self._metrics.add(worker.call([update], _HUNG_SECONDS if self.delivered else _START_SECONDS))
        self._counted_until = asked
        self.delivered, self._delivered_catalog = snapshot, catalog
        self._ever_served, self._healthy_until = True, min(time.monotonic() + _UNHEALTHY_SECONDS, update.expires)
