"""Envoy's defaults that don't leak, but hurt an LLM service."""

import ipaddress
import re
from collections.abc import Iterator
from datetime import timedelta

from extproc.audit.check.matching import only_pinned
from extproc.audit.check.rules import WARNING, Finding, rule
from extproc.audit.check.view import View
from extproc.audit.check.ways import Way, addresses
from extproc.isolation.admission import MAX_BODY_BYTES

_LONG_GENERATION = timedelta(minutes=10)
# A log's operator for a request header or the path, with no length after it.
_UNCUT = re.compile(r"%(PATH|(PATH|REQ|REQUEST_HEADER|REQ_WITHOUT_QUERY)\([^)]*\))%")


MESSAGE_TIMEOUT = rule("message-timeout", WARNING, "Large bodies get a 504.", "Set message_timeout: 10s.")
RESPONSE_TIMEOUT = rule(
    "response-timeout", WARNING, "Long generations are cut.", "On this route, set timeout: 0s and idle_timeout: 3600s."
)
PATH_NORMALIZATION = rule(
    "path-normalization",
    WARNING,
    "Paths pass as typed, so Envoy's routes and vLLM can read one path differently.",
    "On a listener for vLLM alone, set normalize_path and merge_slashes. "
    "On a shared listener leave them, because they change the other applications' paths too: "
    "saltgate refuses each path that it doesn't know letter for letter.",
)
NO_RETRY = rule(
    "no-retry",
    WARNING,
    "Requests fail while the sidecar restarts.",
    "Set grpc_service.retry_policy as in envoy/envoy.yaml; under envoy_grpc it does nothing.",
)


def _calls(way: Way) -> Iterator[Finding]:
    manager, action = way.manager, way.route.route
    if (way.saltgate.config.message_timeout or timedelta()) < timedelta(seconds=5):
        yield MESSAGE_TIMEOUT.at(way.saltgate.config)
    idle = manager.stream_idle_timeout if action.idle_timeout is None else action.idle_timeout
    if any(limit is None or timedelta() < limit < _LONG_GENERATION for limit in (action.timeout, idle)):
        yield RESPONSE_TIMEOUT.at(action)
    if not manager.normalize_path or not manager.merge_slashes:
        yield PATH_NORMALIZATION.at(manager)
    if not way.service.retry_policy:
        yield NO_RETRY.at(way.service)


BUFFER_LIMIT = rule(
    "buffer-limit",
    WARNING,
    "Long prompts get a 413.",
    "On Envoy 1.40, set request_body_buffer_limit on this route to at least 33554432. Before 1.40, set "
    "per_connection_buffer_limit_bytes and HTTP/2's initial_stream_window_size to that, which lets every "
    "application on the listener buffer as much.",
)


def _buffers(way: Way) -> Iterator[Finding]:
    http2 = way.manager.http2_protocol_options
    own = way.route.request_body_buffer_limit or way.layers[1].request_body_buffer_limit
    if (own or way.listener.per_connection_buffer_limit_bytes or 0) < MAX_BODY_BYTES:
        yield BUFFER_LIMIT.at(way.listener)
    if way.manager.codec_type != "HTTP1" and (own or http2.initial_stream_window_size or 0) < MAX_BODY_BYTES:
        yield BUFFER_LIMIT.at(http2)


SILENT_CONNECTIONS = rule(
    "silent-connections",
    WARNING,
    "A connection that sends nothing stays open for an hour or for good.",
    "Set transport_socket_connect_timeout, request_headers_timeout and common_http_protocol_options.idle_timeout. "
    "They hold for every application on the listener.",
)
CERTIFICATE_READ_ONCE = rule(
    "certificate-read-once",
    WARNING,
    "A renewed certificate is not served until Envoy restarts.",
    "Use tls_certificate_sds_secret_configs, as envoy/envoy.yaml does.",
)


def _edge(way: Way) -> Iterator[Finding]:
    manager = way.manager
    tls = way.chain.transport_socket.typed_config
    if tls.extension == "tls":
        if not way.chain.transport_socket_connect_timeout:
            yield SILENT_CONNECTIONS.at(way.chain)
        if tls.common_tls_context.tls_certificates:
            yield CERTIFICATE_READ_ONCE.at(tls.common_tls_context)
    if not manager.common_http_protocol_options.idle_timeout or not manager.request_headers_timeout:
        yield SILENT_CONNECTIONS.at(manager)


HTTP1_CLIENTS = rule(
    "http1-clients",
    WARNING,
    "Envoy refuses HTTP/1.0, which nginx sends by default, or a request that only offers an upgrade.",
    "Copy http_protocol_options from envoy/envoy.yaml, unless another application on this listener needs an upgrade "
    "other than WebSocket.",
)
NO_REQUEST_ID = rule(
    "no-request-id",
    WARNING,
    "A client gets no request id to quote.",
    "Set always_set_request_id_in_response: true. Every application on the listener then sends one.",
)
LONG_LOG_VALUES = rule(
    "long-log-values",
    WARNING,
    "A client can write tens of kilobytes to this log with each request.",
    "Give the path and each header a length, as in %REQ(:METHOD):16%.",
)


def _clients(way: Way) -> Iterator[Finding]:
    manager = way.manager
    if manager.codec_type != "HTTP2":
        http1 = manager.http_protocol_options
        if not http1.accept_http_10 or not http1.ignore_http_11_upgrade:
            yield HTTP1_CLIENTS.at(http1)
    if not manager.always_set_request_id_in_response:
        yield NO_REQUEST_ID.at(manager)
    for log in manager.access_log:
        settings = log.typed_config
        by_default = settings.extension in ("stream", "file") and not settings.log_format
        if by_default or any(map(_UNCUT.search, settings.strings())):
            yield LONG_LOG_VALUES.at(log)


SERVICE_TIME = rule(
    "service-time",
    WARNING,
    "Replies tell tenants how long vLLM took, without the network's noise.",
    "List x-envoy-upstream-service-time in response_headers_to_remove on the routes to vLLM.",
)
NO_REPLICA_RETRY = rule(
    "no-replica-retry",
    WARNING,
    "A request fails when one replica takes no connection, though another could serve it.",
    "Give the route the retry_policy from envoy/envoy.yaml.",
)


def _replicas(way: Way) -> Iterator[Finding]:
    host = way.layers[1]
    removed = {name.lower() for layer in way.layers for name in layer.response_headers_to_remove}
    suppressed = any(each.config.extension == "router" and each.config.suppress_envoy_headers for each in way.after)
    if "x-envoy-upstream-service-time" not in removed and not suppressed:
        yield SERVICE_TIME.at(host)
    policy = way.route.route.retry_policy or host.retry_policy
    retries = {"connect-failure", "5xx", "gateway-error"} & {word.strip() for word in policy.retry_on.split(",")}
    if not retries and not only_pinned(way.route):
        yield NO_REPLICA_RETRY.at(way.route.route)


ON_EACH_WAY = (_calls, _buffers, _edge, _clients, _replicas)


NO_CONNECTION_CAP = rule(
    "no-connection-cap",
    WARNING,
    "Clients can open connections until Envoy has no memory or file descriptors left.",
    "Add the global_downstream_max_connections monitor to overload_manager.",
)
NO_MEMORY_BOUND = rule(
    "no-memory-bound",
    WARNING,
    "Replies that clients don't read can fill Envoy's memory.",
    "Copy overload_manager from envoy/envoy.yaml.",
)


def on_bootstrap(bootstrap: View) -> Iterator[Finding]:
    yield from private(bootstrap.admin.address)
    overload = bootstrap.overload_manager
    if not any(each.typed_config.extension == "downstream_connections" for each in overload.resource_monitors):
        yield NO_CONNECTION_CAP.at(overload)
    if not any(each.name == "envoy.overload_actions.reset_high_memory_stream" for each in overload.actions):
        yield NO_MEMORY_BOUND.at(overload)


PANIC_THRESHOLD = rule(
    "panic-threshold",
    WARNING,
    "Once half of this cluster's hosts are dead, Envoy sends requests to the dead ones too.",
    "Set common_lb_config.healthy_panic_threshold: {value: 1}.",
)
CIRCUIT_BREAKERS = rule(
    "circuit-breakers", WARNING, "Requests fail from about 1,024 at once.", "Raise the cluster's circuit_breakers."
)


def on_cluster(cluster: View) -> Iterator[Finding]:
    panic = cluster.common_lb_config.healthy_panic_threshold
    if cluster.health_checks and (not panic or panic.value > 1):
        yield PANIC_THRESHOLD.at(cluster)
    thresholds = cluster.circuit_breakers.thresholds
    if not thresholds or any(
        (getattr(thresholds[0], name) or 0) <= 1024 for name in ("max_requests", "max_pending_requests")
    ):
        yield CIRCUIT_BREAKERS.at(cluster)


NO_HEALTH_CHECK = rule(
    "no-health-check",
    WARNING,
    "Envoy can't tell that the sidecar is down or draining, and /healthz stays 200.",
    "Add a grpc_health_check to the cluster.",
)


def on_sidecar(cluster: View) -> Iterator[Finding]:
    yield from on_cluster(cluster)
    if not cluster.health_checks:
        yield NO_HEALTH_CHECK.at(cluster)
    for address in addresses(cluster.load_assignment):
        yield from private(address)


NOT_LOOPBACK = rule(
    "not-loopback",
    WARNING,
    "Whoever reaches the admin port controls Envoy, and whoever reaches the sidecar can ask for any salt.",
    "Use loopback or a unix socket, or close the port to all but Envoy.",
)


def private(address: View) -> Iterator[Finding]:
    if address.socket_address and not _is_loopback(address.socket_address.address):
        yield NOT_LOOPBACK.at(address)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
