"""A dead replica costs no request, and a sick one loses its conversations.

Affinity keeps sending a conversation to one replica, whatever comes back. It sends a retry there too, unless the retry
policy says otherwise. Envoy keeps the body of each request that it may retry, so only small ones are retried.
"""

from collections.abc import Iterator
from functools import partial

from extproc.envoy import shipped
from extproc.envoy.matching import takes_only_pinned
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.routes import RouteRetryPolicy
from extproc.envoy.requirements.affinity import hashes, to_fleets
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.findings import WARNING, Finding, rule

NO_REPLICA_RETRY = rule(
    "no-replica-retry",
    WARNING,
    "A request fails when one replica takes no connection, though another could serve it.",
    "Retry on connect-failure, with the retry_host_predicate from envoy/envoy.yaml.",
)


def retries(survey: Survey) -> Iterator[Finding]:
    for path, cluster in to_fleets(survey):
        policy = path.final.retry_policy
        tries_another = bool(policy.retry_host_predicate) or not hashes(cluster)
        if not (_retries_connecting(policy) and tries_another) and not takes_only_pinned(path.route):
            yield NO_REPLICA_RETRY.at(path.route.route, mend=partial(_retry_elsewhere, path))


def _retries_connecting(policy: RouteRetryPolicy) -> bool:
    return bool(policy.events & {"connect-failure", "5xx", "gateway-error", "reset"})


def _retry_elsewhere(path: RoutePath) -> None:
    policy, ours = _own_policy(path), shipped.ACTION.retry_policy
    if not _retries_connecting(policy):
        policy.retry_on = ",".join(filter(None, (policy.retry_on, ours.retry_on)))
    policy.fill(ours, RouteRetryPolicy.host_selection_retry_max_attempts, RouteRetryPolicy.retry_host_predicate)


def _own_policy(path: RoutePath) -> RouteRetryPolicy:
    """The virtual host's policy may serve other applications too, so the route gets a copy."""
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
            yield BODIES_KEPT.at(path.route.route, mend=partial(_retry_small_bodies, path))


def _retry_small_bodies(path: RoutePath) -> str:
    _own_policy(path).fill(shipped.ACTION.retry_policy, RouteRetryPolicy.retriable_request_headers)
    return f"{path.route.place} now retries only bodies of up to 1 MiB, so that Envoy need not keep the others."


NO_REPLICA_CHECK = rule(
    "no-replica-check",
    WARNING,
    "A replica that fails or hangs on requests keeps its conversations, since /health doesn't show that.",
    "Copy the cluster's health_checks from envoy/envoy.yaml, and give Envoy VLLM_API_KEY.",
)


def checks(survey: Survey) -> Iterator[Finding]:
    """A check of anything but /health is the operator's own, and we take it that it tells."""
    for path, cluster in to_fleets(survey):
        is_shallow = all(check.http_health_check.path == "/health" for check in cluster.health_checks)
        if is_shallow and not takes_only_pinned(path.route):
            yield NO_REPLICA_CHECK.at(cluster, mend=partial(_ask_for_a_token, cluster))


def _ask_for_a_token(cluster: Cluster) -> str:
    cluster.health_checks = [check.data for check in shipped.ENGINE.health_checks]
    return f"Envoy now checks each replica of {cluster.name} by asking for one token. Give Envoy vLLM's VLLM_API_KEY."


REQUIREMENTS = (retries, kept_bodies, checks)
