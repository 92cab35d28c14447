"""Envoy's defaults refuse long prompts, cut long generations and fail under load. What the operator has set stays."""

from collections.abc import Iterator
from datetime import timedelta
from functools import partial

from extproc.check.findings import WARNING, Finding, rule
from extproc.envoy import shipped
from extproc.envoy.model.clusters import Cluster, CommonLbConfig
from extproc.envoy.model.filters import ExtProc
from extproc.envoy.model.routes import RouteAction
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.isolation.admission import MAX_BODY_BYTES

_LONG_GENERATION = timedelta(minutes=10)

BUFFER_LIMIT = rule(
    "buffer-limit",
    WARNING,
    "Long prompts get a 413.",
    "On Envoy 1.40, set request_body_buffer_limit on this route to at least 33554432. On any version, you can set "
    "per_connection_buffer_limit_bytes and HTTP/2's initial_stream_window_size to that, which lets every "
    "application on the listener buffer as much.",
)


def buffers(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        http2 = path.manager.http2_protocol_options
        if own := path.route.request_body_buffer_limit or path.final.host.request_body_buffer_limit:
            if own < MAX_BODY_BYTES:
                yield BUFFER_LIMIT.at(path.route)
            continue
        if path.listener.per_connection_buffer_limit_bytes < MAX_BODY_BYTES:
            yield BUFFER_LIMIT.at(path.listener, autofix=partial(_raise_http1_buffer, path))
        if path.manager.codec_type != "HTTP1" and http2.initial_stream_window_size < MAX_BODY_BYTES:
            yield BUFFER_LIMIT.at(http2, autofix=partial(_raise_http2_windows, path))


def _raise_http1_buffer(path: RoutePath) -> str:
    path.listener.per_connection_buffer_limit_bytes = int(shipped.LISTENER.per_connection_buffer_limit_bytes)
    return f"The buffers of {path.listener.place} now fit a prompt of 32 MiB. They hold for all of its routes."


def _raise_http2_windows(path: RoutePath) -> None:
    http2, window = (
        path.manager.http2_protocol_options,
        shipped.MANAGER.http2_protocol_options.initial_stream_window_size,
    )
    http2.initial_stream_window_size = int(window)
    http2.initial_connection_window_size = int(max(window, http2.initial_connection_window_size))


MESSAGE_TIMEOUT = rule(
    "message-timeout", WARNING, "Large bodies get a 504.", "Set message_timeout: 60s, max_message_timeout: 120s."
)
RESPONSE_TIMEOUT = rule(
    "response-timeout", WARNING, "Long generations are cut.", "On this route, set timeout: 0s and idle_timeout: 3600s."
)


def timeouts(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        config, action = path.saltgate.ext_proc, path.route.route
        if (config.message_timeout or timedelta()) < timedelta(seconds=5):
            autofix = partial(config.fill, shipped.EXT_PROC, ExtProc.message_timeout)
            yield MESSAGE_TIMEOUT.at(config, autofix=autofix if config.message_timeout is None else None)
        if (config.max_message_timeout or timedelta()) < (shipped.EXT_PROC.max_message_timeout or timedelta()):
            autofix = partial(config.fill, shipped.EXT_PROC, ExtProc.max_message_timeout)
            detail = "A body can't wait for its turn."
            yield MESSAGE_TIMEOUT.at(config, detail, autofix=autofix if config.max_message_timeout is None else None)
        if _cuts_generations(action.timeout):
            autofix = partial(action.fill, shipped.ACTION, RouteAction.timeout)
            yield RESPONSE_TIMEOUT.at(
                action, "Its timeout is short.", autofix=autofix if action.timeout is None else None
            )
        if action.idle_timeout is not None and _cuts_generations(action.idle_timeout):
            yield RESPONSE_TIMEOUT.at(action, "Its idle_timeout is short.")
        elif action.idle_timeout is None and _cuts_generations(path.manager.stream_idle_timeout):
            yield RESPONSE_TIMEOUT.at(action, "Silence ends it soon.", autofix=partial(_allow_silence, action))


def _cuts_generations(limit: timedelta | None) -> bool:
    """Envoy's defaults are short, and 0 means no limit."""
    return limit is None or timedelta() < limit < _LONG_GENERATION


def _allow_silence(action: RouteAction) -> None:
    action.idle_timeout = f"{(shipped.MANAGER.stream_idle_timeout or timedelta()).total_seconds():.0f}s"


CIRCUIT_BREAKERS = rule(
    "circuit-breakers", WARNING, "Requests fail from about 1,024 at once.", "Raise the cluster's circuit_breakers."
)
PANIC_THRESHOLD = rule(
    "panic-threshold",
    WARNING,
    "Once half of this cluster's hosts are dead, Envoy sends requests to the dead ones too.",
    "Set common_lb_config.healthy_panic_threshold: {value: 1}.",
)


def clusters(survey: Survey) -> Iterator[Finding]:
    for cluster in survey.clusters_named(survey.engines | survey.sidecars):
        thresholds, common = cluster.circuit_breakers.thresholds, cluster.common_lb_config
        if not thresholds or min(thresholds[0].max_requests, thresholds[0].max_pending_requests) <= 1024:
            autofix = partial(cluster.fill, shipped.ENGINE, Cluster.circuit_breakers)
            yield CIRCUIT_BREAKERS.at(cluster, autofix=None if cluster.circuit_breakers else autofix)
        if cluster.health_checks and not common.healthy_panic_threshold:
            autofix = partial(common.fill, shipped.ENGINE.common_lb_config, CommonLbConfig.healthy_panic_threshold)
            yield PANIC_THRESHOLD.at(cluster, autofix=autofix)


REQUIREMENTS = (buffers, timeouts, clusters)
