"""Which clusters are vLLM and the sidecar, what can reach them, and what saltgate would refuse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from extproc.audit.check import effects, gates
from extproc.audit.check.config import Config
from extproc.audit.check.matching import may_take
from extproc.audit.check.rules import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.audit.check.view import View
from extproc.audit.check.ways import MANAGER, Way, addresses, find_ways
from extproc.isolation.endpoints import ENDPOINTS
from extproc.problem import Problem

_THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
Server = tuple[str, int]


@dataclass(frozen=True)
class Survey:
    config: Config
    named: Sequence[str] = ()

    @cached_property
    def ways(self) -> list[Way]:
        return list(find_ways(self.config))

    @cached_property
    def sidecars(self) -> set[str]:
        names = {way.service.envoy_grpc.cluster_name for way in self.ways if way.position is not None}
        return self._with_aliases(names - {""})

    @cached_property
    def engines(self) -> set[str]:
        clusters = self.config.clusters
        if missing := set(self.named) - {cluster.name for cluster in clusters}:
            raise Problem(f"The config has no cluster named {missing.pop()!r}. Check --cluster.")
        names = {*self.named, *(cluster.name for cluster in clusters if gates.has_gate(cluster))}
        if not self.named:
            routed = {way.cluster for way in self.ways if way.cluster}
            names |= {name for name in routed | {each.name for each in clusters} if "vllm" in name.lower()}
            names -= self.sidecars
        behind = {way.cluster for way in self.ways if way.cluster and way.position is not None} - self.sidecars
        return self._with_aliases(names or (behind if len(behind) == 1 else set()))

    @cached_property
    def to_vllm(self) -> list[Way]:
        return [way for way in self.ways if way.cluster is None or way.cluster in self.engines]

    @cached_property
    def guarded(self) -> list[Way]:
        return [way for way in self.to_vllm if way.position is not None]

    def ends(self, way: Way) -> list[View]:
        """The vLLM clusters that a way may end on."""
        names = self.engines if way.cluster is None else {way.cluster}
        return [cluster for cluster in self.config.clusters if cluster.name in names]

    def _with_aliases(self, names: set[str]) -> set[str]:
        """A cluster with one of the same addresses, or one that aggregates them, leads to the same servers."""
        servers = [(cluster, self.servers(cluster)) for cluster in self.config.clusters]
        known = {server for cluster, own in servers if cluster.name in names for server in own}
        more = {each.name for each, own in servers if own & known or any(map(each.cluster_type.mentions, names))}
        return names if more <= names else self._with_aliases(names | more)

    def servers(self, cluster: View) -> set[Server]:
        service = cluster.eds_cluster_config.service_name or cluster.name
        found = [each for each in self.config.assignments if each.cluster_name == service]
        servers = {_server(address) for each in (cluster.load_assignment, *found) for address in addresses(each)}
        return {*servers, (f"eds:{service}", 0)} if cluster.eds_cluster_config else servers


def _server(address: View) -> Server:
    if not address.socket_address:
        return address.pipe.path or f"listener:{address.envoy_internal_address.server_listener_name}", 0
    host = address.socket_address.address.lower().rstrip(".")
    return _THIS_HOST[0] if host in _THIS_HOST else host, address.socket_address.port_value


NO_VLLM_ROUTE = rule(
    "no-vllm-route",
    ERROR,
    "No route to a vLLM cluster was found, so nothing is shown to be protected.",
    "Name the cluster with --cluster.",
)
NO_SIDECAR = rule(
    "no-sidecar",
    ERROR,
    "This route can reach vLLM, and saltgate does not run on it: it is missing or disabled here.",
    "Run `saltgate patch`, which turns saltgate on for the routes to vLLM and for no others. "
    "If the route isn't meant for vLLM, give it a fixed cluster of its own.",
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


def routes(survey: Survey) -> Iterator[Finding]:
    if not survey.to_vllm:
        yield NO_VLLM_ROUTE.at(survey.config.bootstrap)
    yield from (NO_SIDECAR.at(way.route) for way in survey.to_vllm if way.position is None)
    yield from (SIDECAR_EXPOSED.at(way.route) for way in survey.ways if way.cluster in survey.sidecars)
    yield from (UNKNOWN_PATH.at(way.route, "The cluster varies.") for way in survey.guarded if way.cluster is None)


ROUTE_REFUSED = rule(
    "route-refused",
    ERROR,
    "Its own requests are refused. A request that saltgate admits there takes its salt and vLLM's key to that cluster.",
    "If the cluster is vLLM, name it with --cluster. If not, run saltgate and its gate on the routes to vLLM only, "
    "as `saltgate patch` and envoy/examples/shared-listener.yaml do.",
)
CLOSED_ROUTE = rule(
    "closed-route",
    WARNING,
    "saltgate or its gate refuses every request on this route.",
    "If it leads to vLLM, remove it, or correct saltgate-path-prefix. If it replies or redirects, run saltgate and "
    "its gate on the routes to vLLM only, as `saltgate patch` does.",
)


def refused(survey: Survey) -> Iterator[Finding]:
    for way in survey.ways:
        if way.cluster is None or way.cluster in survey.sidecars:
            continue
        if way.position is None and (way.cluster in survey.engines or not any(map(gates.is_gate, way.filters))):
            continue
        if way.cluster and way.cluster not in survey.engines:
            detail = f"This route passes saltgate or its gate, but leads to {way.cluster}, which isn't known as vLLM."
            yield ROUTE_REFUSED.at(way.route, detail)
        elif way.position is None or (way.first is way.layers and not _takes_an_endpoint(way)):
            yield CLOSED_ROUTE.at(way.route)


def _takes_an_endpoint(way: Way) -> bool:
    prefix = way.settings().path_prefix
    return any(may_take(way.route, prefix + each.path) for each in ENDPOINTS)


OTHER_PATH = rule(
    "other-path",
    ERROR,
    "This network filter reaches vLLM without saltgate or any gate.",
    "Remove it, and let its clients use a route that has saltgate.",
)


def other_paths(survey: Survey) -> Iterator[Finding]:
    judged = {way.chain.place for way in survey.guarded} | {way.listener.place for way in survey.guarded}
    unknown = "check doesn't know whether this lets a client choose the cluster."
    for listener, chain, network_filter in survey.config.network_filters():
        settings = network_filter.typed_config
        for each in listener.listener_filters if listener.place not in judged else ():
            if effects.of(each.typed_config, effects.LISTENER).unknown:
                yield UNKNOWN_PATH.at(each, unknown)
        if settings.extension == MANAGER:
            for each in settings.http_filters:
                names = survey.engines | (set() if _may_name_sidecar(each) else survey.sidecars)
                if each.typed_config.extension != "health_check" and any(map(each.typed_config.mentions, names)):
                    yield UNKNOWN_PATH.at(each, "This filter names the cluster of vLLM or of the sidecar.")
        elif _names(settings, survey.engines):
            yield OTHER_PATH.at(network_filter)
        elif _names(settings, survey.sidecars):
            yield SIDECAR_EXPOSED.at(network_filter)
        elif chain.place not in judged and effects.of(settings, effects.NETWORK).unknown:
            yield UNKNOWN_PATH.at(network_filter, unknown)


def _may_name_sidecar(declared: View) -> bool:
    """The sidecar's cluster is often named as the marker is, which the filters that check knows may read."""
    config = declared.typed_config
    return config.extension == "ext_proc" or not effects.of(config, effects.HTTP).unknown


def _names(settings: View, clusters: set[str]) -> bool:
    return any(map(settings.mentions, clusters))


UPSTREAM_CHOSEN = rule(
    "upstream-chosen",
    ERROR,
    "A client can choose this cluster's address, and so receive its own salt and vLLM's key.",
    "List the addresses, with the type STATIC, STRICT_DNS or EDS.",
)
UNKNOWN_CLUSTER = rule(
    "unknown-cluster",
    UNPROVEN,
    "check can't tell where this cluster sends requests, or who else sees them.",
    "Use the type STATIC, STRICT_DNS or EDS, over plain TCP or TLS. Or make sure of it, and --accept it.",
)
_KNOWN_SOCKETS = ("", "tls", "raw_buffer", "quic")


def cluster_types(survey: Survey) -> Iterator[Finding]:
    for way in (way for way in survey.guarded if way.service.google_grpc):
        yield UNKNOWN_CLUSTER.at(
            way.service, "With google_grpc, check can't tell whether a route leads to the sidecar."
        )
    routed = {way.cluster for way in survey.ways}
    proxies = [each for *_, each in survey.config.network_filters() if each.typed_config.extension != MANAGER]
    ours = survey.engines | survey.sidecars
    known = {server for each in survey.config.clusters if each.name in ours for server in survey.servers(each)}
    for cluster in survey.config.clusters:
        kind = cluster.cluster_type.typed_config.extension or cluster.cluster_type.name
        chosen = "dynamic_forward_proxy" in kind or "original_dst" in kind or _type(cluster) == "ORIGINAL_DST"
        if cluster.name not in ours:
            used = routed & {cluster.name, None} or any(
                each.mentions(cluster.name) for each in (*proxies, *(c.cluster_type for c in survey.config.clusters))
            )
            if chosen and used:
                yield UNKNOWN_PATH.at(cluster, "A client can choose this cluster's address.")
            elif used and any(_may_be_one(*pair) for pair in product(survey.servers(cluster), known)):
                yield UNKNOWN_PATH.at(cluster, "Its host name is a longer or shorter form of theirs, on the same port.")
        elif chosen:
            yield UPSTREAM_CHOSEN.at(cluster)
        elif (cluster.cluster_type and kind != "dns") or cluster.upstream_config:
            yield UNKNOWN_CLUSTER.at(cluster)
        else:
            sockets = (cluster.transport_socket, *(each.transport_socket for each in cluster.transport_socket_matches))
            yield from (
                UNKNOWN_CLUSTER.at(each) for each in sockets if each.typed_config.extension not in _KNOWN_SOCKETS
            )
            inner = [each for each in addresses(cluster.load_assignment) if each.envoy_internal_address]
            yield from map(UNKNOWN_CLUSTER.at, inner)


def _may_be_one(one: Server, other: Server) -> bool:
    """A DNS search list makes vllm and vllm.llm.svc one host."""
    short, long = sorted((one[0], other[0]), key=len)
    return one[1] == other[1] != 0 and long.startswith(f"{short}.")


def _type(cluster: View) -> str:
    return str(cluster.type) if cluster.has("type") else ""


DYNAMIC_CONFIG = rule(
    "dynamic-config",
    UNPROVEN,
    "Part of the config comes from elsewhere, or has a form that check does not follow.",
    "Check the admin's whole /config_dump, or write it inline as plain routes.",
)


def unseen(survey: Survey) -> Iterator[Finding]:
    config = survey.config
    dynamic = config.bootstrap.dynamic_resources
    if not config.shows_dynamic and (dynamic.lds_config or dynamic.cds_config):
        yield DYNAMIC_CONFIG.at(dynamic)
    for name in sorted(survey.engines - {cluster.name for cluster in config.clusters}):
        yield DYNAMIC_CONFIG.at(config.bootstrap, f"A route names the cluster {name}, which isn't here.")
    yield from (DYNAMIC_CONFIG.at(each.fcds_config) for each in config.listeners if each.fcds_config)
    for _, _, network_filter in config.network_filters():
        if (manager := network_filter.typed_config).extension == MANAGER:
            tables = config.tables_of(manager)
            if not tables or any(table.vhds or any(host.matcher for host in table.virtual_hosts) for table in tables):
                yield DYNAMIC_CONFIG.at(manager)
