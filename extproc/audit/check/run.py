"""Finds the vLLM clusters and every way to them, and applies the rules."""

from collections.abc import Iterator, Sequence

from extproc.audit.check import connector, defaults, fleet, gates, processing, sources
from extproc.audit.check.config import Config
from extproc.audit.check.rules import Finding, Level, found
from extproc.audit.check.view import View
from extproc.audit.check.ways import MANAGER, Way, find_ways
from extproc.problem import Problem

_ON_EACH_WAY = (
    processing.ext_proc,
    processing.settings,
    processing.path,
    processing.neighbours,
    fleet.marker_routes,
    gates.on_listener,
    sources.identity,
    defaults.on_way,
)


def check(config: Config, named: Sequence[str] = (), connectors: Sequence[connector.Connector] = ()) -> list[Finding]:
    """The findings, the gravest first."""
    findings = dict.fromkeys(_findings(config, named, connectors))
    return sorted(findings, key=lambda finding: list(Level).index(finding.level))


def is_sound(findings: Sequence[Finding]) -> bool:
    return all(finding.level is Level.WARNING for finding in findings)


def _findings(config: Config, named: Sequence[str], connectors: Sequence[connector.Connector]) -> Iterator[Finding]:
    if missing := set(named) - {cluster.name for cluster in config.clusters}:
        raise Problem(f"The config has no cluster named {missing.pop()!r}. Check --cluster.")
    ways = list(find_ways(config))
    sidecars = _with_aliases(config, {way.service.envoy_grpc.cluster_name for way in ways if way.position is not None})
    engines = _with_aliases(config, set(named) or _likely_engines(config, ways) - sidecars)
    to_vllm = [way for way in ways if way.cluster is None or way.cluster in engines]
    guarded = [way for way in to_vllm if way.position is not None]

    if not to_vllm:
        yield found("no-vllm-route", "listeners")
    yield from (found("no-sidecar", way.route.place) for way in to_vllm if way.position is None)
    yield from (found("sidecar-exposed", way.route.place) for way in ways if way.cluster in sidecars)
    yield from (found("unknown-path", way.route.place, "The cluster varies.") for way in guarded if way.cluster is None)
    yield from (finding for way in guarded for rule in _ON_EACH_WAY for finding in rule(way))
    yield from (finding for way in guarded for finding in fleet.affinity(way, config.clusters))
    yield from (finding for way in guarded for finding in fleet.pinning(way, config.clusters))
    yield from sources.namespaces(guarded)
    for cluster in config.clusters:
        yield from _cluster(cluster, engines, sidecars)
    yield from _other_paths(config, engines, sidecars)
    yield from _unseen(config, engines)
    yield from defaults.on_bootstrap(config.bootstrap)
    yield from (finding for each in connectors for finding in connector.check(each, guarded))
    yield from (found("unknown-field", place.lstrip(".")) for place in sorted(config.unknown_fields))


def _likely_engines(config: Config, ways: Sequence[Way]) -> set[str]:
    names = {way.cluster for way in ways if way.cluster and way.position is not None}
    for cluster in config.clusters:
        if "vllm" in cluster.name.lower() or any(map(gates.is_gate, gates.upstream_filters(cluster))):
            names.add(cluster.name)
    return names


def _with_aliases(config: Config, names: set[str]) -> set[str]:
    """A cluster with one of the same addresses, or one that aggregates them, leads to the same servers."""

    def servers(cluster: View) -> set[tuple[object, ...]]:
        return set(map(_server, defaults.addresses(cluster)))

    known = {server for cluster in config.clusters if cluster.name in names for server in servers(cluster)}
    return names | {
        cluster.name
        for cluster in config.clusters
        if servers(cluster) & known or any(cluster.cluster_type.mentions(name) for name in names)
    }


def _server(address: View) -> tuple[object, ...]:
    host = address.socket_address.address.lower()
    return address.pipe.path, "127.0.0.1" if host == "localhost" else host, address.socket_address.port_value


def _cluster(cluster: View, engines: set[str], sidecars: set[str]) -> Iterator[Finding]:
    if cluster.name in engines:
        yield from gates.on_cluster(cluster)
        yield from processing.later_filters(gates.upstream_filters(cluster))
        yield from defaults.on_cluster(cluster)
    elif cluster.name in sidecars:
        yield from defaults.on_sidecar(cluster)
    elif cluster.cluster_type.typed_config.extension == "dynamic_forward_proxy" or (
        cluster.has("type") and cluster.type == "ORIGINAL_DST"
    ):
        yield found("unknown-path", cluster.place, "A client can choose this cluster's address.")


def _other_paths(config: Config, engines: set[str], sidecars: set[str]) -> Iterator[Finding]:
    for _, _, network_filter in config.network_filters():
        settings = network_filter.typed_config
        if settings.extension != MANAGER:
            if any(map(settings.mentions, engines)):
                yield found("other-path", network_filter.place)
            if any(map(settings.mentions, sidecars)):
                yield found("sidecar-exposed", network_filter.place)
            continue
        for each in settings.http_filters:
            if any(map(each.typed_config.mentions, engines)):
                yield found("unknown-path", each.place, "This filter names a vLLM cluster.")


def _unseen(config: Config, engines: set[str]) -> Iterator[Finding]:
    dynamic = config.bootstrap.dynamic_resources
    if not config.is_dump and (dynamic.lds_config or dynamic.cds_config):
        yield found("dynamic-config", dynamic.place)
    if engines - {cluster.name for cluster in config.clusters}:
        yield found("dynamic-config", "clusters", "A route names a cluster that isn't here.")
    for _, _, network_filter in config.network_filters():
        manager = network_filter.typed_config
        if not manager:
            yield found("dynamic-config", network_filter.place)
        elif manager.extension == MANAGER:
            tables = config.tables_of(manager)
            if not tables or any(table.vhds or any(host.matcher for host in table.virtual_hosts) for table in tables):
                yield found("dynamic-config", manager.place)
