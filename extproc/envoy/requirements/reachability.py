"""Only saltgate's routes reach vLLM, only its filter reaches the sidecar, and no other application gets a salt."""

from collections.abc import Iterator
from itertools import product

from extproc.check.findings import ERROR, UNPROVEN, Finding, rule
from extproc.envoy import effects
from extproc.envoy.gate_forms import is_gate
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.filters import ExtProc
from extproc.envoy.model.listeners import Manager
from extproc.envoy.requirements.path_prefix import CLOSED_ROUTE, is_closed
from extproc.envoy.requirements.picker import lets_requests_choose
from extproc.envoy.route_paths import Elsewhere
from extproc.envoy.survey import Server, Survey

NO_VLLM_ROUTE = rule(
    "no-vllm-route",
    ERROR,
    "No HTTP route takes a request to a vLLM cluster, so nothing is shown to be protected.",
    "Name the cluster with --cluster.",
)
SIDECAR_EXPOSED = rule(
    "sidecar-exposed",
    ERROR,
    "Clients can reach the sidecar, and ask it for any tenant's salt.",
    "Let only the ext_proc filter use that cluster.",
)
UNKNOWN_PATH = rule(
    "unknown-path",
    UNPROVEN,
    "This may reach vLLM or the sidecar without saltgate's filter.",
    "Make sure that both are out of its reach, and then --accept it.",
)
ROUTE_REFUSED = rule(
    "route-refused",
    ERROR,
    "Its own requests are refused. A request that saltgate admits there takes its salt and vLLM's key to that cluster.",
    "If the cluster is vLLM, name it with --cluster. If not, run saltgate and its gate on the routes to vLLM only, "
    "as envoy/examples/shared-listener.yaml does.",
)


def routes(survey: Survey) -> Iterator[Finding]:
    if not survey.to_vllm:
        yield NO_VLLM_ROUTE.at(survey.config.bootstrap)
    elif all(path.runs_saltgate and is_closed(path) for path in survey.to_vllm):
        fix = "Route a prefix such as /v1/ to vLLM, and let saltgate-path-prefix name what stands before that."
        yield NO_VLLM_ROUTE.at(survey.to_vllm[0].route, "saltgate serves none of its routes' paths.", fix=fix)
    for path in survey.paths:
        is_filtered = path.runs_saltgate or any(map(is_gate, path.filters))
        if path.destination in survey.sidecars:
            yield SIDECAR_EXPOSED.at(path.route)
        elif path.destination is Elsewhere.ANY_CLUSTER and path.runs_saltgate:
            yield UNKNOWN_PATH.at(path.route, "The cluster varies.")
        elif path.destination is Elsewhere.REPLY and is_filtered and (not path.runs_saltgate or is_closed(path)):
            yield CLOSED_ROUTE.at(path.route)
        elif isinstance(path.destination, str) and path.destination not in survey.engines and is_filtered:
            detail = f"This route passes saltgate or its gate, but leads to {path.destination}, which isn't vLLM."
            yield ROUTE_REFUSED.at(path.route, detail)


OTHER_PATH = rule(
    "other-path",
    ERROR,
    "This network filter reaches vLLM without saltgate or any gate.",
    "Remove it, and let its clients use a route that has saltgate.",
)


def other_paths(survey: Survey) -> Iterator[Finding]:
    judged = {part.place for path in survey.guarded for part in (path.listener, path.chain)}
    unknown = "check doesn't know whether this lets a client choose the cluster."
    for listener, chain, network_filter in survey.config.network_filters():
        for declared in listener.listener_filters:
            if listener.place not in judged and effects.of(declared.typed_config, effects.LISTENER).is_unknown:
                yield UNKNOWN_PATH.at(declared, unknown)
        config = network_filter.typed_config
        if manager := Manager.of(config):
            yield from _calls_of_filters(survey, manager)
        elif effects.names_cluster(config, effects.NETWORK, survey.engines):
            yield OTHER_PATH.at(network_filter)
        elif effects.names_cluster(config, effects.NETWORK, survey.sidecars):
            yield SIDECAR_EXPOSED.at(network_filter)
        elif chain.place not in judged and effects.of(config, effects.NETWORK).is_unknown:
            yield UNKNOWN_PATH.at(network_filter, unknown)


def _calls_of_filters(survey: Survey, manager: Manager) -> Iterator[Finding]:
    for declared in manager.http_filters:
        if ext_proc := ExtProc.of(declared.typed_config):
            calls_one = not survey.engines.isdisjoint(ext_proc.strings_under("cluster"))
        else:
            calls_one = effects.names_cluster(declared.typed_config, effects.HTTP, survey.engines | survey.sidecars)
        if calls_one:
            yield UNKNOWN_PATH.at(declared, "This filter names the cluster of vLLM or of the sidecar.")


UNKNOWN_CLUSTER = rule(
    "unknown-cluster",
    UNPROVEN,
    "check can't tell where this cluster sends requests, or who else sees them.",
    "Use the type STATIC, STRICT_DNS or EDS, over plain TCP or TLS. Or make sure of it, and --accept it.",
)
_KNOWN_SOCKETS = ("", "tls", "raw_buffer", "quic")


def our_clusters(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        if path.service.google_grpc:
            detail = "With google_grpc, check can't tell whether a route leads to the sidecar."
            yield UNKNOWN_CLUSTER.at(path.service, detail)
    for cluster in survey.clusters_named(survey.engines | survey.sidecars):
        has_own_type = cluster.cluster_type and cluster.cluster_type.typed_config.family != "dns"
        if cluster.upstream_config or (has_own_type and not lets_requests_choose(cluster)):
            yield UNKNOWN_CLUSTER.at(cluster)
        for socket in (
            cluster.transport_socket,
            *(match.transport_socket for match in cluster.transport_socket_matches),
        ):
            if socket.typed_config.family not in _KNOWN_SOCKETS:
                yield UNKNOWN_CLUSTER.at(socket)
        for address in cluster.load_assignment.addresses:
            if address.envoy_internal_address:
                yield UNKNOWN_CLUSTER.at(address)


def other_clusters(survey: Survey) -> Iterator[Finding]:
    ours = survey.engines | survey.sidecars
    known = {server for cluster in survey.clusters_named(ours) for server in survey.servers(cluster)}
    for cluster in survey.clusters:
        if cluster.name in ours:
            continue
        if lets_requests_choose(cluster):
            detail = "A client can choose this cluster's address."
        elif any(_may_be_one(*pair) for pair in product(survey.servers(cluster), known)):
            detail = "Its host name is a longer or shorter form of theirs, on the same port."
        else:
            continue
        if _is_used(survey, cluster):
            yield UNKNOWN_PATH.at(cluster, detail)


def _is_used(survey: Survey, cluster: Cluster) -> bool:
    proxies = [proxy for *_, proxy in survey.config.network_filters() if not Manager.of(proxy.typed_config)]
    users = (*proxies, *(other.cluster_type for other in survey.clusters))
    is_routed = any(path.destination in (cluster.name, Elsewhere.ANY_CLUSTER) for path in survey.paths)
    return is_routed or any(cluster.name in user.strings() for user in users)


def _may_be_one(one: Server, other: Server) -> bool:
    """Whether two servers may be the same. A DNS search list makes vllm and vllm.llm.svc one host."""
    short, long = sorted((one[0], other[0]), key=len)
    return one[1] == other[1] != 0 and long.startswith(f"{short}.")


DYNAMIC_CONFIG = rule(
    "dynamic-config",
    UNPROVEN,
    "Part of the config comes from elsewhere, or has a form that check does not follow.",
    "Check the admin's whole /config_dump, or write it inline as plain routes.",
)


def unseen_routes(survey: Survey) -> Iterator[Finding]:
    config = survey.config
    if config.bootstrap.dynamic_resources.lds_config and not (config.dump and config.dump.is_whole):
        yield DYNAMIC_CONFIG.at(config.bootstrap.dynamic_resources, "Listeners come from a control plane (lds_config).")
    for source in filter(None, (listener.fcds_config for listener in config.listeners)):
        yield DYNAMIC_CONFIG.at(source, "Filter chains come from a control plane.")
    for _, _, manager in config.managers():
        tables = config.tables_of(manager)
        has_matcher = any(host.matcher for table in tables for host in table.virtual_hosts)
        if not tables or has_matcher or any(table.vhds for table in tables) or (manager.rds and manager.route_config):
            yield DYNAMIC_CONFIG.at(manager, "Its routes come from RDS, VHDS, scopes or a matcher.")


def unseen_clusters(survey: Survey) -> Iterator[Finding]:
    config = survey.config
    if config.bootstrap.dynamic_resources.cds_config and not (config.dump and config.dump.is_whole):
        yield DYNAMIC_CONFIG.at(config.bootstrap.dynamic_resources, "Clusters come from a control plane (cds_config).")
    for name in sorted(survey.engines - {cluster.name for cluster in survey.clusters}):
        yield DYNAMIC_CONFIG.at(config.bootstrap, f"A route names the cluster {name}, which isn't here.")


REQUIREMENTS = (routes, other_paths, our_clusters, other_clusters, unseen_routes, unseen_clusters)
