"""Which clusters are vLLM and the sidecar, and which paths lead there. A survey is out of date after any change."""

import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from extproc.common.problem import Problem
from extproc.envoy.config import Config
from extproc.envoy.gate_forms import has_gate
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.common import Address
from extproc.envoy.route_paths import Elsewhere, Filter, RoutePath, find_paths

_THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
Server = tuple[str, int]


@dataclass(frozen=True)
class Survey:
    config: Config
    named: Sequence[str] = ()
    """The clusters that the operator says are vLLM."""

    @cached_property
    def paths(self) -> list[RoutePath]:
        return list(find_paths(self.config))

    @cached_property
    def clusters(self) -> list[Cluster]:
        return self.config.clusters

    @cached_property
    def sidecars(self) -> set[str]:
        names = {path.service.envoy_grpc.cluster_name for path in self.paths if path.runs_saltgate}
        return self._with_aliases(names - {""})

    @cached_property
    def declared_engines(self) -> set[str]:
        """The clusters that are known to be vLLM: those that the operator named, and those that have the gate."""
        if missing := set(self.named) - {cluster.name for cluster in self.clusters}:
            known = ", ".join(repr(cluster.name) for cluster in self.clusters[:20]) or "none"
            raise Problem(f"The config has no cluster named {min(missing)!r}. It has {known}. Check --cluster.")
        return {*self.named, *(cluster.name for cluster in self.clusters if has_gate(cluster))}

    @cached_property
    def engines(self) -> set[str]:
        """The clusters that are taken for vLLM.

        These are the declared ones, and any with vllm in its name unless the operator has named some. If that finds
        none, it is the one cluster behind saltgate's filter.
        """
        routed = [(path, path.destination) for path in self.paths if isinstance(path.destination, str)]
        names = set(self.declared_engines)
        if not self.named:
            candidates = {name for _, name in routed} | {cluster.name for cluster in self.clusters}
            names = (names | {name for name in candidates if "vllm" in name.lower()}) - self.sidecars
        behind = {name for path, name in routed if path.runs_saltgate} - self.sidecars
        return self._with_aliases(names or (behind if len(behind) == 1 else set()))

    @cached_property
    def to_vllm(self) -> list[RoutePath]:
        return [path for path in self.paths if path.destination in (Elsewhere.ANY_CLUSTER, *self.engines)]

    @cached_property
    def guarded(self) -> list[RoutePath]:
        """The paths to vLLM on which saltgate runs."""
        return [path for path in self.to_vllm if path.runs_saltgate]

    def clusters_named(self, names: set[str]) -> list[Cluster]:
        return [cluster for cluster in self.clusters if cluster.name in names]

    def ends_of(self, path: RoutePath) -> list[Cluster]:
        """The vLLM clusters that a path may end on."""
        return self.clusters_named({path.destination} if isinstance(path.destination, str) else self.engines)

    def guarded_with_ends(self) -> Iterator[tuple[RoutePath, Cluster]]:
        return ((path, cluster) for path in self.guarded for cluster in self.ends_of(path))

    def picker_of(self, path: RoutePath) -> Filter | None:
        """An endpoint picker: the last other ext_proc filter, on a path to a cluster that takes its host from one."""
        if not any(map(takes_picked_host, self.ends_of(path))):
            return None
        return next((other for other in reversed(path.filters) if other.ext_proc and not other.is_saltgate), None)

    def is_shared(self, path: RoutePath) -> bool:
        """Whether its listener has routes to other applications too."""
        neighbours = (other for other in self.paths if other.manager.place == path.manager.place)
        return any(other.destination not in self.engines for other in neighbours if not other.is_mirror)

    def servers(self, cluster: Cluster) -> set[Server]:
        service = cluster.eds_cluster_config.service_name or cluster.name
        from_eds = [
            item for item in (self.config.dump.assignments if self.config.dump else ()) if item.cluster_name == service
        ]
        servers = {_server(address) for item in (cluster.load_assignment, *from_eds) for address in item.addresses}
        return {*servers, (f"eds:{service}", 0)} if cluster.eds_cluster_config else servers

    def _with_aliases(self, names: set[str]) -> set[str]:
        """These clusters, and each other that leads to their servers: by one of their addresses, or by their names."""
        known = {server for cluster in self.clusters_named(names) for server in self.servers(cluster)}
        more = {
            cluster.name
            for cluster in self.clusters
            if self.servers(cluster) & known or not names.isdisjoint(cluster.cluster_type.strings())
        }
        return names if more <= names else self._with_aliases(names | more)


def takes_picked_host(cluster: Cluster) -> bool:
    by_header = cluster.type == "ORIGINAL_DST" and cluster.original_dst_lb_config.use_http_header
    return by_header or cluster.balancer == "override_host"


def is_fleet(cluster: Cluster) -> bool:
    """Whether a cluster has, or may get, several replicas."""
    hosts = [address.socket_address.address for address in cluster.load_assignment.addresses]
    by_dns = cluster.type in ("STRICT_DNS", "LOGICAL_DNS") or "dns" in cluster.cluster_type.name
    return len(hosts) > 1 or cluster.type == "EDS" or (by_dns and not all(map(_is_one_host, hosts)))


def _is_one_host(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return host == "localhost"


def _server(address: Address) -> Server:
    if not address.socket_address:
        return address.pipe.path or f"listener:{address.envoy_internal_address.server_listener_name}", 0
    host = address.socket_address.address.lower().rstrip(".")
    return _THIS_HOST[0] if host in _THIS_HOST else host, int(address.socket_address.port_value)
