"""Affinity, and routes that choose a cluster by the marker."""

import ipaddress
from collections.abc import Iterator, Sequence
from itertools import takewhile

from extproc.audit.check.matching import reads_marker, takes_pinned
from extproc.audit.check.rules import ERROR, WARNING, Finding, rule
from extproc.audit.check.view import View
from extproc.audit.check.ways import Filter, Way, addresses, running
from extproc.isolation.affinity import HEADER
from extproc.isolation.endpoints import STORED_RESPONSES

NO_AFFINITY = rule(
    "no-affinity",
    WARNING,
    "With several replicas, the turns of one conversation go to different ones, and miss the cache.",
    "Copy the route's hash_policy and the cluster's lb_policy and common_lb_config from envoy/envoy.yaml.",
)


def affinity(way: Way, clusters: Sequence[View]) -> Iterator[Finding]:
    for cluster in clusters:
        if not _is_fleet(cluster):
            continue
        typed = [each.typed_extension_config.typed_config for each in cluster.load_balancing_policy.policies][:1]
        if (typed[0].extension if typed else cluster.lb_policy.lower()) not in ("maglev", "ring_hash"):
            yield NO_AFFINITY.at(cluster, "Its balancer does not hash.")
        policies = way.route.route.hash_policy
        if not (policies and policies[0].header.header_name.lower() == HEADER) and not (
            typed and typed[0].mentions(HEADER)
        ):
            yield NO_AFFINITY.at(way.route.route, f"It does not hash on {HEADER}.")


UNPINNED_RESPONSES = rule(
    "unpinned-responses",
    WARNING,
    "A request for a stored response can go to a replica that doesn't have it, and gets a 404 there.",
    "Copy route_cache_action, the route on pinned and its cluster from envoy/examples/stored-responses.yaml.",
)


def pinning(way: Way, clusters: Sequence[View]) -> Iterator[Finding]:
    if STORED_RESPONSES not in way.settings().open:
        return
    host, action = way.layers[1], way.route.route
    earlier = takewhile(lambda route: route.place != way.route.place, host.routes)
    if way.matches_twice and any(takes_pinned(route, way.route) for route in earlier):
        return
    for cluster in clusters:
        if not _is_fleet(cluster):
            continue
        retries = action.retry_policy or host.retry_policy
        if cluster.anywhere("hash_balance_factor"):
            yield UNPINNED_RESPONSES.at(way.route, "Its cluster passes requests on under load.")
        elif retries.retry_host_predicate or retries.retry_priority:
            yield UNPINNED_RESPONSES.at(way.route, "It retries on another replica.")
        elif any(affinity(way, [cluster])):
            yield UNPINNED_RESPONSES.at(way.route, "It has no affinity.")


def _is_fleet(cluster: View) -> bool:
    hosts = [address.socket_address.address for address in addresses(cluster.load_assignment)]
    kind = cluster.type if cluster.has("type") else ""
    by_dns = kind in ("STRICT_DNS", "LOGICAL_DNS") or "dns" in cluster.cluster_type.name
    return len(hosts) > 1 or kind == "EDS" or (by_dns and not all(map(_is_one_host, hosts)))


def _is_one_host(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return host == "localhost"


MARKER_ROUTE_UNUSED = rule(
    "marker-route-unused",
    ERROR,
    "Envoy chooses the route before the marker is set, so requests go to another cluster than this route means.",
    "Set route_cache_action: CLEAR on saltgate's ext_proc filter.",
)
ROUTE_SETTINGS_IGNORED = rule(
    "route-settings-ignored",
    ERROR,
    "This can't follow the marker. The route that matches before the marker is set decides which filters run, and "
    "gives the settings of saltgate and of the filters before it.",
    "Put it on the listener, or on a route that matches without the marker, such as by a path prefix.",
)


def marker_routes(way: Way) -> Iterator[Finding]:
    if reads_marker(way.route) and not way.matches_twice:
        yield MARKER_ROUTE_UNUSED.at(way.route)
    early = True
    for declared in way.manager.http_filters:
        first, final = running(declared, way.first), running(declared, way.layers)
        if bool(first) != bool(final) or (early and _configs(first) != _configs(final)):
            for own in (way.first[2:], way.layers[2:]):
                configs = [config for layer in own if (config := layer.typed_per_filter_config.get(declared.name))]
                if configs and reads_marker(own[0]):
                    yield ROUTE_SETTINGS_IGNORED.at(configs[-1])
        early = early and not (first and first.is_saltgate)


def _configs(each: Filter | None) -> list[object]:
    return [override.given for override in each.overrides] if each else []
