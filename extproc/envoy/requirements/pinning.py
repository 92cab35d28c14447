"""A stored response is in one replica's memory, so a request for it must find that replica.

The sidecar marks such a request as `pinned`. Envoy then matches the routes again, and finds a twin of the route that
leads to a twin of the cluster. The twin has the same replicas, but neither overflow nor health checks, so the first
replica that it picks is nearly always the right one. If that one is unreachable or answers 404, as after the fleet has
changed, Envoy asks the others. lookup.lua turns the last 404 into a 503 unless they all gave one.
"""

from collections.abc import Iterator
from functools import partial

import yaml

from extproc.check.findings import WARNING, Finding, rule
from extproc.envoy import scripts, shipped
from extproc.envoy.matching import NAMESPACE, reads_marker, takes_only_pinned, takes_the_pinned_of
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.filters import Lua
from extproc.envoy.model.routes import Route
from extproc.envoy.requirements import affinity, rerouting
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Server, Survey, takes_picked_host
from extproc.isolation.endpoints import STORED_RESPONSES
from extproc.isolation.headers import AFFINITY

SUFFIX = "-pinned"
_IS_PINNED = {"filter": NAMESPACE, "path": [{"key": "pinned"}], "value": {"bool_match": True}}
_SEARCH = yaml.safe_load(shipped.read("lookup.yaml")) | {
    "retry_host_predicate": [predicate.data for predicate in shipped.ACTION.retry_policy.retry_host_predicate]
}
_LOOKUP = {
    "name": "saltgate.lookup",
    "typed_config": Lua.new(default_source_code={"inline_string": shipped.LOOKUP_SCRIPT}),
}

UNPINNED_RESPONSES = rule(
    "unpinned-responses",
    WARNING,
    "A request for a stored response can go to a replica that doesn't have it, and gets a 404 there.",
    "Add a route and a cluster for pinned requests.",
)


def twins(survey: Survey) -> Iterator[Finding]:
    for path, cluster in survey.guarded_with_ends():
        if STORED_RESPONSES in path.settings.open and takes_picked_host(cluster):
            yield UNPINNED_RESPONSES.at(path.route, "An endpoint picker chooses.", fix=f"Close {STORED_RESPONSES}.")
    for path, cluster in affinity.to_fleets(survey):
        has_twin = any(takes_the_pinned_of(earlier, path.route) for earlier in path.final.routes_above)
        if STORED_RESPONSES not in path.settings.open or (has_twin and path.matches_twice):
            continue
        if not takes_only_pinned(path.route):
            can_copy = path.route.route.cluster and affinity.hashes(cluster)
            yield UNPINNED_RESPONSES.at(path.route, autofix=partial(_add_twins, survey, path) if can_copy else None)
        elif cause := _why_it_strays(path, cluster):
            is_ours = cluster.name.endswith(SUFFIX)
            autofix = partial(_make_it_search, path.route, cluster)
            yield UNPINNED_RESPONSES.at(path.route, cause, autofix=autofix if is_ours else None)


def _why_it_strays(path: RoutePath, cluster: Cluster) -> str | None:
    policy, first_hashed = path.final.retry_policy, path.route.route.hash_policy[:1]
    if not affinity.hashes(cluster) or [policy.header.header_name.lower() for policy in first_hashed] != [AFFINITY]:
        return "It has no affinity."
    if cluster.anywhere("hash_balance_factor"):
        return "Its cluster passes requests on under load."
    if cluster.health_checks or cluster.outlier_detection:
        return "Its cluster skips a replica that seems unhealthy."
    if "404" not in policy.retriable_status_codes or not policy.retry_host_predicate or not _has_lookup(cluster):
        return "It does not search the other replicas."
    return None


def _has_lookup(cluster: Cluster) -> bool:
    return any(scripts.is_lookup(declared.typed_config) for declared in cluster.http_options.http_filters)


def _make_it_search(route: Route, cluster: Cluster) -> None:
    route.route.hash_policy = [shipped.ACTION.hash_policy[0].data]
    route.route.retry_policy = _SEARCH
    del cluster.common_lb_config.consistent_hashing_lb_config, cluster.health_checks, cluster.outlier_detection
    if not _has_lookup(cluster):
        cluster.http_options.http_filters.add(_LOOKUP, -1)


def _add_twins(survey: Survey, path: RoutePath) -> None:
    """Adds the route and the cluster for pinned requests, as copies of the usual ones that search the replicas."""
    rerouting.match_twice(path)
    name, routes = path.route.route.cluster, path.final.host.routes
    index = [route.data is path.route.data for route in routes].index(True)
    if not any(takes_the_pinned_of(earlier, path.route) for earlier in routes[:index]):
        routes.insert_copy(index, path.route)
        twin = path.final.host.routes[index]
        twin.match.dynamic_metadata.add(_IS_PINNED)
        twin.route.cluster = name + SUFFIX
        del twin.name
    clusters = survey.config.bootstrap.static_resources.clusters
    if name + SUFFIX not in (names := [cluster.name for cluster in clusters]):
        clusters.insert_copy(names.index(name) + 1, clusters[names.index(name)])
        _make_twin(survey.config.clusters[names.index(name) + 1])
    for route in path.final.host.routes:
        if route.route.cluster == name + SUFFIX:
            _make_it_search(route, survey.config.required_cluster(name + SUFFIX))


def _make_twin(cluster: Cluster) -> None:
    if cluster.eds_cluster_config and not cluster.eds_cluster_config.service_name:
        cluster.eds_cluster_config.service_name = cluster.name
    cluster.name += SUFFIX
    if cluster.load_assignment:
        cluster.load_assignment.cluster_name = cluster.name


def same_replicas(survey: Survey) -> Iterator[Finding]:
    by_name = {cluster.name: cluster for cluster in survey.clusters_named(survey.engines)}
    for name, original in by_name.items():
        twin = by_name.get(name + SUFFIX)
        if twin and twin.load_assignment and _plain(survey.servers(twin)) != _plain(survey.servers(original)):
            autofix = partial(_copy_replicas, original, twin)
            yield UNPINNED_RESPONSES.at(
                twin, f"Its replicas differ from {name}'s.", fix="List the same.", autofix=autofix
            )


def _plain(servers: set[Server]) -> set[Server]:
    """The servers without the suffix. On Kubernetes the twin has a Service of its own, which lists unready pods too."""
    return {(host.removesuffix(SUFFIX), port) for host, port in servers}


def _copy_replicas(original: Cluster, twin: Cluster) -> None:
    twin.load_assignment = original.load_assignment.data
    twin.load_assignment.cluster_name = twin.name


UNUSED_PINNING = rule(
    "unused-pinning",
    WARNING,
    "Stored responses are closed, so no request takes this route, but Envoy still matches every request twice.",
    "Remove the route and its cluster.",
)


def leftovers(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        neighbours = (other for other in survey.guarded if other.manager.place == path.manager.place)
        if takes_only_pinned(path.route) and not any(STORED_RESPONSES in other.settings.open for other in neighbours):
            yield UNUSED_PINNING.at(path.route, autofix=partial(_remove_twins, survey, path))


def _remove_twins(survey: Survey, path: RoutePath) -> None:
    path.final.host.routes.discard(path.route)
    rest = Survey(survey.config).paths
    cluster = survey.config.cluster(path.route.route.cluster)
    if cluster and cluster.name.endswith(SUFFIX) and not any(other.destination == cluster.name for other in rest):
        survey.config.bootstrap.static_resources.clusters.discard(cluster)
    if not any(reads_marker(other.route) for other in rest if other.manager.place == path.manager.place):
        del path.saltgate.ext_proc.route_cache_action


REQUIREMENTS = (twins, same_replicas)
