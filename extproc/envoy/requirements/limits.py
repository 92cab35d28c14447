"""The timeouts, buffers and retries that are too small by default for long prompts, long generations or heavy load.

Each row of MINIMUMS is a field, the places where it matters, its least value and the reason. `check` warns below that
value. `patch` raises the field, unless it is the operator's choice and they have set it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from extproc.check.findings import WARNING, Finding, Rule, rule
from extproc.envoy import shipped
from extproc.envoy.message import Field, Message
from extproc.envoy.model.clusters import CircuitBreakers, Cluster, CommonLbConfig, HealthCheck
from extproc.envoy.model.filters import ExtProc, GrpcService
from extproc.envoy.model.listeners import Http2Options, Listener
from extproc.envoy.model.routes import Route, RouteAction, RouteRetryPolicy
from extproc.envoy.requirements.replicas import NO_REPLICA_RETRY
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.isolation.admission import MAX_BODY_BYTES

_LONG_GENERATION_SECONDS = 600

BUFFER_LIMIT = rule(
    "buffer-limit",
    WARNING,
    "Long prompts get a 413.",
    "On Envoy 1.40, set request_body_buffer_limit on this route to at least 33554432. On any version, you can set "
    "per_connection_buffer_limit_bytes and HTTP/2's two window sizes to that, which lets every application on the "
    "listener buffer as much.",
)
MESSAGE_TIMEOUT = rule(
    "message-timeout",
    WARNING,
    "Envoy gives up on a sidecar that is only busy.",
    "Set message_timeout: 60s and max_message_timeout: 120s, and give the sidecar's health check a timeout of 10s.",
)
RESPONSE_TIMEOUT = rule(
    "response-timeout", WARNING, "Long generations are cut.", "On this route, set timeout: 0s and idle_timeout: 3600s."
)
CIRCUIT_BREAKERS = rule(
    "circuit-breakers", WARNING, "Requests fail from about 1,024 at once.", "Raise the cluster's circuit_breakers."
)
PANIC_THRESHOLD = rule(
    "panic-threshold",
    WARNING,
    "Once half of this cluster's hosts are dead, Envoy sends requests to the dead ones too.",
    "Set common_lb_config.healthy_panic_threshold: {value: 1}.",
)
NO_RETRY = rule(
    "no-retry",
    WARNING,
    "Requests fail while the sidecar restarts.",
    "Set grpc_service.retry_policy as in envoy/envoy.yaml; under envoy_grpc it does nothing.",
)


@dataclass(frozen=True)
class Minimum:
    rule: Rule
    places: Callable[[Survey], Iterable[Message]]
    member: Field[Any]
    least: float
    value: object
    """What `patch` writes."""
    reason: str = ""
    """What the rule's own text leaves out."""
    amount: Callable[[Any], float] = float
    """Turns the field's value into a number to compare with `least`."""
    is_operators_choice: bool = False


def _seconds(limit: timedelta | None) -> float:
    return limit.total_seconds() if limit else 0


def _seconds_or_forever(limit: timedelta | None) -> float:
    """A route's timeout in seconds. There, 0s means no limit."""
    return math.inf if limit == timedelta() else _seconds(limit)


def _requests_at_once(breakers: CircuitBreakers) -> float:
    if not breakers.thresholds:
        return 0
    return min(breakers.thresholds[0].max_requests, breakers.thresholds[0].max_pending_requests)


def _buffered_by_listener(survey: Survey) -> list[RoutePath]:
    """The paths with no request_body_buffer_limit, which would replace the listener's limits."""
    return [
        path
        for path in survey.guarded
        if not path.route.request_body_buffer_limit and not path.final.host.request_body_buffer_limit
    ]


def _listeners(survey: Survey) -> Iterator[Message]:
    return (path.listener for path in _buffered_by_listener(survey))


def _http2_options(survey: Survey) -> Iterator[Message]:
    managers = (path.manager for path in _buffered_by_listener(survey))
    return (manager.http2_protocol_options for manager in managers if manager.codec_type != "HTTP1")


def _body_limits(survey: Survey) -> Iterator[Message]:
    for path in survey.guarded:
        if path.route.request_body_buffer_limit:
            yield path.route
        elif path.final.host.request_body_buffer_limit:
            yield path.final.host


def _ext_procs(survey: Survey) -> Iterator[Message]:
    return (path.saltgate.ext_proc for path in survey.guarded)


def _sidecar_services(survey: Survey) -> Iterator[Message]:
    return (path.service for path in survey.guarded)


def _sidecar_checks(survey: Survey) -> Iterator[Message]:
    return (check for cluster in survey.clusters_named(survey.sidecars) for check in cluster.health_checks)


def _actions(survey: Survey) -> Iterator[Message]:
    return (path.route.route for path in survey.guarded)


def _idle_limits(survey: Survey) -> Iterator[Message]:
    """The routes whose idle_timeout matters. One without it has its listener's, which may be long enough."""
    for path in survey.guarded:
        inherited = _seconds_or_forever(path.manager.stream_idle_timeout)
        if path.route.route.idle_timeout is not None or inherited < _LONG_GENERATION_SECONDS:
            yield path.route.route


def _retries_elsewhere(survey: Survey) -> Iterator[Message]:
    return (path.final.retry_policy for path in survey.guarded if path.final.retry_policy.retry_host_predicate)


def _clusters(survey: Survey) -> list[Cluster]:
    return survey.clusters_named(survey.engines | survey.sidecars)


def _checked_balancers(survey: Survey) -> Iterator[Message]:
    return (cluster.common_lb_config for cluster in _clusters(survey) if cluster.health_checks)


_WINDOW = shipped.MANAGER.http2_protocol_options.data["initial_stream_window_size"]

MINIMUMS = (
    Minimum(BUFFER_LIMIT, _listeners, Listener.per_connection_buffer_limit_bytes, MAX_BODY_BYTES, MAX_BODY_BYTES),
    Minimum(BUFFER_LIMIT, _http2_options, Http2Options.initial_stream_window_size, MAX_BODY_BYTES, _WINDOW),
    Minimum(
        BUFFER_LIMIT, _http2_options, Http2Options.initial_connection_window_size, MAX_BODY_BYTES, _WINDOW,
        "A connection's window is smaller than a body.",
    ),
    Minimum(
        BUFFER_LIMIT, _body_limits, Route.request_body_buffer_limit, MAX_BODY_BYTES, _WINDOW, is_operators_choice=True
    ),
    Minimum(
        MESSAGE_TIMEOUT, _ext_procs, ExtProc.message_timeout, 60, "60s",
        "A large body, or one in a burst, gets a 504.", _seconds,
    ),
    Minimum(
        MESSAGE_TIMEOUT, _ext_procs, ExtProc.max_message_timeout, 120, "120s",
        "A body can't wait for its turn.", _seconds,
    ),
    Minimum(
        MESSAGE_TIMEOUT, _sidecar_checks, HealthCheck.timeout, 10, "10s",
        "The health check waits behind a burst of requests.", _seconds,
    ),
    Minimum(
        NO_RETRY, _sidecar_services, GrpcService.retry_policy, 1, shipped.EXT_PROC.grpc_service.retry_policy.data,
        amount=bool,
    ),
    Minimum(
        RESPONSE_TIMEOUT, _actions, RouteAction.timeout, _LONG_GENERATION_SECONDS, "0s",
        "Its timeout is short.", _seconds_or_forever, is_operators_choice=True,
    ),
    Minimum(
        RESPONSE_TIMEOUT, _idle_limits, RouteAction.idle_timeout, _LONG_GENERATION_SECONDS, "3600s",
        "Silence ends it soon.", _seconds_or_forever, is_operators_choice=True,
    ),
    Minimum(
        NO_REPLICA_RETRY, _retries_elsewhere, RouteRetryPolicy.host_selection_retry_max_attempts, 200, 200,
        "With few draws, some conversations find only dead replicas.",
    ),
    Minimum(
        CIRCUIT_BREAKERS, _clusters, Cluster.circuit_breakers, 1025, shipped.ENGINE.circuit_breakers.data,
        amount=_requests_at_once, is_operators_choice=True,
    ),
    Minimum(PANIC_THRESHOLD, _checked_balancers, CommonLbConfig.healthy_panic_threshold, 1, {"value": 1}, amount=bool),
)  # fmt: skip


def minimums(survey: Survey) -> Iterator[Finding]:
    for row in MINIMUMS:
        for place in row.places(survey):
            if row.amount(getattr(place, row.member.name)) < row.least:
                stays = row.is_operators_choice and place.has(row.member)
                autofix = None if stays else partial(_raise, row, place)
                yield row.rule.at(place, row.reason, member=row.member.name, autofix=autofix)


def _raise(row: Minimum, place: Message) -> str | None:
    """Writes the row's value. The operator is told where it replaces one, or holds for other applications too."""
    before = place.data.get(place.key_of(row.member.name))
    row.member.set(place, row.value)
    if isinstance(place, Listener):
        return f"The buffers of {place.place} now fit a prompt of 32 MiB. They hold for all of its routes."
    return None if before is None else f"{place.place}.{row.member.name} rises from {before} to {row.value}."


REQUIREMENTS = (minimums,)
