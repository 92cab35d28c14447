"""Prometheus metrics. No label takes its value from a client, so their number is bounded."""

import os
from collections.abc import Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess

from extproc.isolation.salt import Secret

_BYTES = [4**power for power in range(5, 13)] + [2**25]
_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics:
    def __init__(self, secret: Secret, by_tenant: bool = False) -> None:
        self.by_tenant = by_tenant
        own = self._registry = CollectorRegistry()

        def counter(name: str, text: str, labels: Sequence[str] = ()) -> Counter:
            return Counter(f"saltgate_{name}", text, labels, registry=own)

        labels = ["endpoint", "scope", "outcome", *(["tenant"] if by_tenant else [])]
        self.requests = cache(counter("requests", "Requests, admitted or refused.", labels).labels)
        self.refusals = counter("refusals", "Refusals.", ["reason"])
        self.dropped = counter("fields_dropped", "Requests that lost this field.", ["field"])
        self.session_fallbacks = counter("session_fallbacks", "Session scope without an id, served at request scope.")
        self.failed_reloads = counter("tenants_reload_failures", "Broken tenants files, counted by each worker.")
        self.body_bytes = Histogram("saltgate_body_bytes", "Bodies as sent.", buckets=_BYTES, registry=own)
        self.seconds = Histogram("saltgate_processing_seconds", "Less the upload.", buckets=_SECONDS, registry=own)
        fingerprint = secret.keyed("fingerprint").hex()[:12]
        info = Gauge(
            "saltgate_secret_info", "Replicas must agree.", ["fingerprint"], registry=own, multiprocess_mode="max"
        )
        info.labels(fingerprint).set(1)

    def of_all_workers(self) -> CollectorRegistry:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return self._registry
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return registry
