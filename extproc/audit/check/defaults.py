"""Envoy's defaults that don't leak, but hurt an LLM service."""

import ipaddress
import re
from collections.abc import Iterator
from datetime import timedelta

from extproc.audit.check.matching import only_pinned
from extproc.audit.check.rules import Finding, found
from extproc.audit.check.view import View
from extproc.audit.check.ways import Way
from extproc.isolation.admission import MAX_BODY_BYTES

_LONG_GENERATION = timedelta(minutes=10)
# A log's operator for a request header or the path, with no length after it.
_UNCUT = re.compile(r"%(PATH|(PATH|REQ|REQUEST_HEADER|REQ_WITHOUT_QUERY)\([^)]*\))%")


def on_way(way: Way) -> Iterator[Finding]:
    manager, action = way.manager, way.route.route
    yield from _buffers(way)
    yield from _edge(way)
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


def _buffers(way: Way) -> Iterator[Finding]:
    http2 = way.manager.http2_protocol_options
    own = way.route.request_body_buffer_limit or way.layers[1].request_body_buffer_limit
    if (own or way.listener.per_connection_buffer_limit_bytes or 0) < MAX_BODY_BYTES:
        yield found("buffer-limit", way.listener.place)
    if way.manager.codec_type != "HTTP1" and (own or http2.initial_stream_window_size or 0) < MAX_BODY_BYTES:
        yield found("buffer-limit", http2.place)


def _edge(way: Way) -> Iterator[Finding]:
    manager, host = way.manager, way.layers[1]
    tls = way.chain.transport_socket.typed_config
    if tls.extension == "tls":
        if not way.chain.transport_socket_connect_timeout:
            yield found("silent-connections", way.chain.place)
        if tls.common_tls_context.tls_certificates:
            yield found("certificate-read-once", tls.common_tls_context.place)
    if not manager.common_http_protocol_options.idle_timeout or not manager.request_headers_timeout:
        yield found("silent-connections", manager.place)
    if manager.codec_type != "HTTP2":
        http1 = manager.http_protocol_options
        if not http1.accept_http_10 or not http1.ignore_http_11_upgrade:
            yield found("http1-clients", http1.place)
    if not manager.always_set_request_id_in_response:
        yield found("no-request-id", manager.place)
    for log in manager.access_log:
        settings = log.typed_config
        by_default = settings.extension in ("stream", "file") and not settings.log_format
        if by_default or any(map(_UNCUT.search, settings.strings())):
            yield found("long-log-values", log.place)

    removed = {name.lower() for layer in way.layers for name in layer.response_headers_to_remove}
    suppressed = any(each.config.extension == "router" and each.config.suppress_envoy_headers for each in way.after)
    if "x-envoy-upstream-service-time" not in removed and not suppressed:
        yield found("service-time", host.place)
    policy = way.route.route.retry_policy or host.retry_policy
    retries = {"connect-failure", "5xx", "gateway-error"} & {word.strip() for word in policy.retry_on.split(",")}
    if not retries and not only_pinned(way.route):
        yield found("no-replica-retry", way.route.route.place)


def on_bootstrap(bootstrap: View) -> Iterator[Finding]:
    yield from private(bootstrap.admin.address)
    overload = bootstrap.overload_manager
    if not any(each.typed_config.extension == "downstream_connections" for each in overload.resource_monitors):
        yield found("no-connection-cap", overload.place)
    if not any(each.name == "envoy.overload_actions.reset_high_memory_stream" for each in overload.actions):
        yield found("no-memory-bound", overload.place)


def on_cluster(cluster: View) -> Iterator[Finding]:
    panic = cluster.common_lb_config.healthy_panic_threshold
    if cluster.health_checks and (not panic or panic.value > 1):
        yield found("panic-threshold", cluster.place)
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
