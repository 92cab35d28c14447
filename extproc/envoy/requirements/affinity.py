"""All turns of a conversation go to the replica that has them cached.

The sidecar names the conversation in a header, and the cluster's balancer hashes that. An endpoint picker
balances by itself.
"""

from collections.abc import Iterator
from functools import partial

from extproc.check.findings import WARNING, Finding, rule
from extproc.envoy import shipped
from extproc.envoy.model.clusters import Cluster, CommonLbConfig
from extproc.envoy.model.routes import RouteAction
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey, is_fleet, takes_picked_host
from extproc.isolation.headers import AFFINITY

NO_AFFINITY = rule(
    "no-affinity",
    WARNING,
    "With several replicas, the turns of one conversation go to different ones, and miss the cache.",
    "Copy the route's hash_policy and the cluster's lb_policy and common_lb_config from envoy/envoy.yaml.",
)


def to_fleets(survey: Survey) -> list[tuple[RoutePath, Cluster]]:
    pairs = survey.guarded_with_ends()
    return [(path, cluster) for path, cluster in pairs if is_fleet(cluster) and not takes_picked_host(cluster)]


def hashes(cluster: Cluster) -> bool:
    return cluster.balancer in ("maglev", "ring_hash")


def hashed_names(survey: Survey) -> Iterator[Finding]:
    """The route hashes the conversation's name. The operator's own policies may come first, where they apply."""
    for path, cluster in to_fleets(survey):
        action = path.route.route
        if not _has_our_policy(action) and AFFINITY not in cluster.load_balancing_policy.strings():
            autofix = partial(_add_our_policy, action, theirs_work=hashes(cluster))
            yield NO_AFFINITY.at(action, f"It does not hash on {AFFINITY}.", autofix=autofix)


def _has_our_policy(action: RouteAction) -> bool:
    for policy in action.hash_policy:
        if policy.header.header_name.lower() == AFFINITY:
            return True
        if not policy.terminal:  # Envoy would mix its value with the next
            return False
    return False


def _add_our_policy(action: RouteAction, theirs_work: bool) -> str | None:
    theirs, ours = action.hash_policy, shipped.ACTION.hash_policy[0].data
    if theirs and not theirs_work:
        theirs.add(ours | {"terminal": True}, 0)
        return f"The hash_policy of {action.place} had no effect on that balancer. saltgate's now comes before it."
    for policy in theirs:
        policy.terminal = True
    theirs.add(ours)
    return f"Your hash_policy on {action.place} still comes first. saltgate's is for the rest." if theirs else None


def balancers(survey: Survey) -> Iterator[Finding]:
    for _, cluster in to_fleets(survey):
        if not hashes(cluster):
            is_tuned = cluster.load_balancing_policy or cluster.round_robin_lb_config or cluster.least_request_lb_config
            yield NO_AFFINITY.at(
                cluster, "Its balancer does not hash.", autofix=None if is_tuned else partial(_hash, cluster)
            )


def _hash(cluster: Cluster) -> str:
    before, cluster.lb_policy = cluster.lb_policy, shipped.ENGINE.lb_policy
    cluster.common_lb_config.fill(shipped.ENGINE.common_lb_config, CommonLbConfig.consistent_hashing_lb_config)
    return f"The cluster {cluster.name} now balances by conversation ({cluster.lb_policy}), in place of {before}."


REQUIREMENTS = (hashed_names, balancers)
