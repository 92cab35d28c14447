"""Prometheus metrics. No label takes its value from a client, so their number is bounded."""

from calendar import timegm
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from extproc.isolation.salt import Secret

_BYTES = [4**power for power in range(5, 13)] + [2**25]
_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics:
    def __init__(self, secret: Secret, by_tenant: bool = False) -> None:
        self.by_tenant = by_tenant
        own = CollectorRegistry()

        def counter(name: str, text: str, labels: Sequence[str] = ()) -> Counter:
            return Counter(f"saltgate_{name}", text, labels, registry=own)

        labels = ["endpoint", "scope", "outcome", *(["tenant"] if by_tenant else [])]
        self.requests = cache(counter("requests", "Requests, admitted or refused.", labels).labels)
        self.refusals = counter("refusals", "Refusals.", ["reason"])
        self.dropped = counter("fields_dropped", "Requests that lost this field.", ["field"])
        self.session_fallbacks = counter("session_fallbacks", "Session scope without an id, served at request scope.")
        self.unscoped_media = counter("unscoped_media", "Media parts that passed without being scoped.")
        self.failed_reloads = counter("tenants_reload_failures", "Broken or unreadable tenants files.")
        self.dropped_lines = counter("log_lines_dropped", "Log lines that could not be written.")
        self.replaced = counter("workers_replaced", "Workers that died or hung.")
        self.body_bytes = Histogram("saltgate_body_bytes", "Bodies as sent.", buckets=_BYTES, registry=own)
        self.seconds = Histogram("saltgate_processing_seconds", "Less the upload.", buckets=_SECONDS, registry=own)
        fingerprint = secret.keyed("fingerprint").hex()[:12]
        info = Gauge(
            "saltgate_secret_info", "Replicas must agree.", ["fingerprint"], registry=own, multiprocess_mode="max"
        )
        info.labels(fingerprint).set(1)

    def of_all_processes(self, own: Collector) -> CollectorRegistry:
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        registry.register(own)
        return registry


@dataclass(frozen=True)
class FileMetrics(Collector):
    """Worked out at each scrape, so that they are true even if reloading is stuck."""

    is_stale: Callable[[], bool]
    next_expiries: Callable[[], Mapping[str, date]]

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("saltgate_tenants_stale", "The file in force is not the file on disk.", self.is_stale())
        name = "saltgate_key_next_expiry_timestamp_seconds"
        expiry = GaugeMetricFamily(name, "When the first of a tenant's working keys stops.", labels=["tenant"])
        for tenant, day in self.next_expiries().items():
            expiry.add_metric([tenant], timegm(day.timetuple()))
        yield expiry
