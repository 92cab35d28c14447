"""Prometheus metrics, in the supervisor. No label takes its value from a client, so their number is bounded."""

from calendar import timegm
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from extproc import __version__
from extproc.sidecar.model_reader import ModelReader
from extproc.sidecar.reload import SecretFile, TenantsFile
from extproc.sidecar.tally import Tally

_BYTES = [4**power for power in range(5, 13)] + [2**25]
_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics:
    def __init__(self, by_tenant: bool) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        counters: dict[str, tuple[str, list[str]]] = {
            "requests": ("Requests, admitted or refused.", ["endpoint", "scope", "outcome", *["tenant"] * by_tenant]),
            "refusals": ("Refusals.", ["reason"]),
            "rate_limited": ("Requests that were refused for their tenant's rate.", ["tenant"]),
            "fields_dropped": ("Requests that lost this field.", ["field"]),
            "session_fallbacks": ("Session scope without an id, served at request scope.", []),
            "unscoped_media": ("Media parts that passed without being scoped.", []),
            "tenants_reload_failures": ("Broken or unreadable tenants files.", []),
            "log_lines_dropped": ("Log lines that could not be written.", []),
            "workers_replaced": ("Workers that died or hung.", []),
        }
        self.counters = {
            name: Counter(f"saltgate_{name}", text, labels, registry=registry)
            for name, (text, labels) in counters.items()
        }
        self._bytes = Histogram("saltgate_body_bytes", "Bodies as sent.", buckets=_BYTES, registry=registry)
        self._seconds = Histogram(
            "saltgate_processing_seconds", "Less the upload.", buckets=_SECONDS, registry=registry
        )

    def add(self, tally: Tally) -> None:
        for (name, *labels), count in tally.counts.items():
            counter = self.counters[name]
            (counter.labels(*labels) if labels else counter).inc(count)
        for size in tally.body_bytes:
            self._bytes.observe(size)
        for seconds in tally.seconds:
            self._seconds.observe(seconds)


@dataclass(frozen=True)
class StateMetrics(Collector):
    """The metrics on the secret, the tenants and the models.

    They are worked out at each scrape, so that they are true even if reloading is stuck.
    """

    secret: SecretFile
    tenants: TenantsFile
    models: ModelReader
    tenants_are_stale: Callable[[], bool]

    def collect(self) -> Iterator[Metric]:
        yield _gauge("build_info", "The release.", "version", {__version__: 1})
        yield _gauge("secret_info", "Replicas must agree.", "fingerprint", {self.secret.secret.fingerprint: 1})
        stale = "The file in force is not the file on disk."
        yield GaugeMetricFamily("saltgate_secret_stale", stale, self.secret.is_stale)
        yield GaugeMetricFamily("saltgate_tenants_stale", stale, self.tenants_are_stale())
        yield GaugeMetricFamily("saltgate_models_stale", "A cluster's list can't be read.", self.models.is_stale)
        expiries = {tenant: timegm(day.timetuple()) for tenant, day in self.tenants.next_expiries().items()}
        text = "When the first of a tenant's working keys stops."
        yield _gauge("key_next_expiry_timestamp_seconds", text, "tenant", expiries)


def _gauge(name: str, text: str, label: str, values: dict[str, int]) -> Metric:
    gauge = GaugeMetricFamily(f"saltgate_{name}", text, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
