"""Envoy's defaults that don't leak, but hurt an LLM service."""

import ipaddress
from collections.abc import Iterator
from datetime import timedelta

from extproc.audit.check.rules import Finding, found
from extproc.audit.check.view import View
from extproc.audit.check.ways import Way
from extproc.isolation.admission import MAX_BODY_BYTES

_LONG_GENERATION = timedelta(minutes=10)


def on_way(way: Way) -> Iterator[Finding]:
    manager, action = way.manager, way.route.route
    if (way.listener.per_connection_buffer_limit_bytes or 0) < MAX_BODY_BYTES:
        yield found("buffer-limit", way.listener.place)
    if (
        manager.codec_type != "HTTP1"
        and (manager.http2_protocol_options.initial_stream_window_size or 0) < MAX_BODY_BYTES
    ):
        yield found("buffer-limit", manager.http2_protocol_options.place)
    if (way.saltgate.config.message_timeout or timedelta()) < timedelta(seconds=5):
        yield found("message-timeout", way.saltgate.config.place)
    idle = manager.stream_idle_timeout if action.idle_timeout is None else action.idle_timeout
    if any(limit is None or timedelta() < limit < _LONG_GENERATION for limit in (action.timeout, idle)):
        yield found("response-timeout", action.place)
    escaped_slashes_pass = manager.path_with_escaped_slashes_action != "REJECT_REQUEST"
    if not manager.normalize_path or not manager.merge_slashes or escaped_slashes_pass:
        yield found("path-normalization", manager.place)
    if not way.service.retry_policy:
        yield found("no-retry", way.service.place)


def on_cluster(cluster: View) -> Iterator[Finding]:
    thresholds = cluster.circuit_breakers.thresholds
    if not thresholds or any(
        (getattr(thresholds[0], name) or 0) <= 1024 for name in ("max_requests", "max_pending_requests")
    ):
        yield found("circuit-breakers", cluster.place)


def on_sidecar(cluster: View) -> Iterator[Finding]:
    yield from on_cluster(cluster)
    if not cluster.health_checks:
        yield found("no-health-check", cluster.place)
    for address in addresses(cluster):
        yield from private(address)


def addresses(cluster: View) -> list[View]:
    return [each.endpoint.address for locality in cluster.load_assignment.endpoints for each in locality.lb_endpoints]


def private(address: View) -> Iterator[Finding]:
    if address.socket_address and not _is_loopback(address.socket_address.address):
        yield found("not-loopback", address.place)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
