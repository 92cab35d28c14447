"""A dead replica costs no request, and a sick one loses its conversations.

Affinity keeps sending a conversation to one replica, whatever comes back. It sends a retry there too, unless the retry
policy says otherwise. Envoy keeps the body of each request that it may retry, so only small ones are retried.
"""

from collections.abc import Iterator
from functools import partial

from extproc.check.findings import WARNING, Finding, rule
from extproc.envoy import shipped
from extproc.envoy.matching import takes_only_pinned
from extproc.envoy.model.clusters import Cluster, HealthCheck
from extproc.envoy.model.routes import RouteRetryPolicy
from extproc.envoy.requirements.affinity import hashes, to_fleets
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey

NO_REPLICA_RETRY = rule(
    "no-replica-retry",
    WARNING,
    "A request fails when one replica takes no connection, though another could serve it.",
    "Retry on connect-failure, with the retry_host_predicate and its 200 draws from envoy/envoy.yaml.",
)


def retries(survey: Survey) -> Iterator[Finding]:
    for path, cluster in to_fleets(survey):
        policy = path.final.retry_policy
        tries_another = bool(policy.retry_host_predicate) or not hashes(cluster)
        if not (_retries_connecting(policy) and tries_another) and not takes_only_pinned(path.route):
            yield NO_REPLICA_RETRY.at(path.route.route, autofix=partial(_retry_elsewhere, path))


def _retries_connecting(policy: RouteRetryPolicy) -> bool:
    return bool(policy.events & {"connect-failure", "5xx", "gateway-error", "reset"})


def _retry_elsewhere(path: RoutePath) -> None:
    policy, ours = _own_policy(path), shipped.ACTION.retry_policy
    if not _retries_connecting(policy):
        policy.retry_on = ",".join(filter(None, (policy.retry_on, ours.retry_on)))
    policy.fill(ours, RouteRetryPolicy.retry_host_predicate)


def _own_policy(path: RoutePath) -> RouteRetryPolicy:
    """The route's own retry policy, to change. It starts as a copy, since the host's may serve other applications."""
    action = path.route.route
    if not action.retry_policy:
        action.retry_policy = (path.final.host.retry_policy or shipped.ACTION.retry_policy).data
    return action.retry_policy


BODIES_KEPT = rule(
    "bodies-kept",
    WARNING,
    "Envoy keeps every body for a retry until its reply begins, so a slow vLLM fills Envoy's memory.",
    "Retry only bodies of up to 1 MiB, with the retriable_request_headers from envoy/envoy.yaml.",
)


def kept_bodies(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        policy = path.final.retry_policy
        if policy.retry_on and not policy.retriable_request_headers and not takes_only_pinned(path.route):
            yield BODIES_KEPT.at(path.route.route, autofix=partial(_retry_small_bodies, path))


def _retry_small_bodies(path: RoutePath) -> str:
    _own_policy(path).fill(shipped.ACTION.retry_policy, RouteRetryPolicy.retriable_request_headers)
    return f"{path.route.place} now retries only bodies of up to 1 MiB, so that Envoy need not keep the others."


NO_REPLICA_CHECK = rule(
    "no-replica-check",
    WARNING,
    "A replica that is dead or hangs keeps its conversations.",
    "Copy the cluster's health_checks from envoy/envoy.yaml, and give Envoy VLLM_API_KEY.",
)


def checks(survey: Survey) -> Iterator[Finding]:
    """Finds fleets without a health check. Any check of the operator's will do."""
    for path, cluster in to_fleets(survey):
        if not cluster.health_checks and not takes_only_pinned(path.route):
            yield NO_REPLICA_CHECK.at(cluster, autofix=partial(_add_check, cluster))


def _add_check(cluster: Cluster) -> str:
    cluster.health_checks = [check.data for check in shipped.ENGINE.health_checks]
    return f"Envoy now asks each replica of {cluster.name} for /health. Give Envoy vLLM's VLLM_API_KEY."


TOKEN_PROBE = rule(
    "token-probe",
    WARNING,
    "This check, from saltgate 0.2.0, asks for a token and waits in vLLM's queue, so it takes a busy replica for dead.",
    "Ask for /health instead, with the health_checks from envoy/envoy.yaml.",
)
_PROBE_BODY = b'{"prompt":"Are you well?","max_tokens":1,"cache_salt":"health"}'


def token_probes(survey: Survey) -> Iterator[Finding]:
    """Finds the health check of saltgate 0.2.0 by its body. A check with any other body is the operator's own."""
    for cluster in survey.clusters_named(survey.engines):
        for check in cluster.health_checks:
            if check.http_health_check.send.text.lower() == _PROBE_BODY.hex():
                yield TOKEN_PROBE.at(check, autofix=partial(_ask_for_health, cluster, check))


def _ask_for_health(cluster: Cluster, check: HealthCheck) -> str:
    """Turns the check into today's. What the operator has added, such as a host or another key, stays."""
    (ours,) = shipped.ENGINE.health_checks
    request = check.http_health_check
    request.path = request.path.removesuffix("/v1/completions") + ours.http_health_check.path
    del request.method, request.send, request.expected_statuses
    for added in request.request_headers_to_add:
        if added.header.key.lower() == "content-type":
            request.request_headers_to_add.discard(added)
    for member in (HealthCheck.timeout, HealthCheck.unhealthy_threshold, HealthCheck.unhealthy_edge_interval):
        member.set(check, ours.data[member.name])
    return f"Envoy now asks each replica of {cluster.name} for /health, and no longer for a token."


REQUIREMENTS = (retries, kept_bodies, checks, token_probes)
