"""Each path from a listener to a cluster, with the filters and the overrides that apply on it.

Envoy settles a request's chain of filters by the first route that it matches. Under route_cache_action: CLEAR it
matches again after saltgate has run. So a path has two matches: `first` gives saltgate its settings, and `final`
chooses the cluster. They are mostly the same. requirements/rerouting.py deals with a change before saltgate.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

from extproc.envoy.config import Config
from extproc.envoy.matching import NAMESPACE, earlier_matches, needs_marker
from extproc.envoy.message import Extension, Field, Items, Message
from extproc.envoy.model.common import HeaderValue, HttpFilter, MirrorPolicy
from extproc.envoy.model.filters import ExtProc, ExtProcOptions, ExtProcPerRoute, GrpcService, Switch, WithMatcher
from extproc.envoy.model.listeners import FilterChain, Listener, Manager
from extproc.envoy.model.routes import (
    FilterConfig,
    Layer,
    Route,
    RouteRetryPolicy,
    RouteTable,
    VirtualHost,
    WeightedCluster,
)
from extproc.isolation.refusal import Refusal
from extproc.isolation.settings import Settings


@dataclass(frozen=True)
class Match:
    """A route that a request matches, with all that stands above it."""

    table: RouteTable
    host: VirtualHost
    route: Route
    weighted: WeightedCluster | None = None

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The parts that can configure a filter here, the most specific last."""
        return (self.table, self.host, self.route, *([self.weighted] if self.weighted else []))

    @property
    def mirrors(self) -> list[MirrorPolicy]:
        own = self.route.route.request_mirror_policies
        return own or self.host.request_mirror_policies or self.table.request_mirror_policies

    @property
    def retry_policy(self) -> RouteRetryPolicy:
        return self.route.route.retry_policy or self.host.retry_policy

    @property
    def routes_above(self) -> list[Route]:
        routes = self.host.routes
        return routes[: [route.place for route in routes].index(self.route.place)]


@dataclass(frozen=True)
class Filter:
    """An HTTP filter as it runs on one path."""

    declared: HttpFilter
    overrides: Sequence[Extension] = ()
    """Its per-route configs, the most specific last."""
    is_certain: bool = True
    """Whether it is sure to run. It isn't where only one of a request's two matches turns it on."""

    @property
    def config(self) -> Extension:
        return self.declared.typed_config

    @property
    def configs(self) -> list[tuple[Message, Extension]]:
        """Its own config and each override, with the place where a finding about it belongs."""
        return [(self.declared, self.config), *((override, override) for override in self.overrides)]

    @property
    def ext_proc(self) -> ExtProc:
        return ExtProc.of(self.config)

    def holder_of(self, member: Field[Any]) -> ExtProcOptions:
        """The ext_proc options whose value of this field is in force: a route's, or else the filter's own."""
        for override in reversed(self.overrides):
            if (options := ExtProcPerRoute.of(override).overrides).has(member):
                return options
        return self.ext_proc

    @cached_property
    def is_saltgate(self) -> bool:
        if not self.ext_proc:
            return False
        service = self.holder_of(ExtProc.grpc_service).grpc_service
        names = [service.envoy_grpc.cluster_name, *(entry.key for entry in service.initial_metadata)]
        names += self.holder_of(ExtProc.metadata_options).metadata_options.receiving_namespaces.untyped
        return any(name.startswith(NAMESPACE) for name in names)


def is_in_chain(declared: HttpFilter, layers: Iterable[Layer]) -> bool:
    """Whether Envoy makes the filter for a request that starts on these layers. Any entry for it turns it on."""
    entries = list(_entries(declared, layers))
    return not (FilterConfig.of(entries[-1]).disabled if entries else declared.disabled)


def configured(declared: HttpFilter, layers: Iterable[Layer]) -> Filter | None:
    """The filter with its overrides there, or None if those switch it off."""
    # A filter inside a matcher takes its overrides under the matcher's name.
    own = declared.typed_config
    families = {own.family, WithMatcher.of(own).extension_config.typed_config.family} - {""}
    overrides = [config for config in map(unwrapped, _entries(declared, layers)) if config.family in families]
    return None if overrides and Switch.of(overrides[-1]).disabled else Filter(declared, overrides)


def running(declared: HttpFilter, layers: Sequence[Layer]) -> Filter | None:
    return configured(declared, layers) if is_in_chain(declared, layers) else None


def with_every_override(declared: HttpFilter, layers: Iterable[Layer]) -> Filter:
    """The filter with each override on these layers, whether or not it runs there."""
    configs = [config for config in map(unwrapped, _entries(declared, layers)) if config.kind]
    return Filter(
        declared, [config for config in configs if not (Switch.of(config) and config.has_only(Switch.disabled))]
    )


def unwrapped(entry: Extension) -> Extension:
    return FilterConfig.of(entry).config if FilterConfig.of(entry) else entry


def _entries(declared: HttpFilter, layers: Iterable[Layer]) -> Iterator[Extension]:
    name = declared.name
    for layer in layers:
        if (entry := layer.typed_per_filter_config.get(name)) is not None:
            yield entry


class Elsewhere(Enum):
    """Where a path ends, if not at a cluster that the route names."""

    REPLY = "the route itself replies"
    ANY_CLUSTER = "a header or a plugin chooses the cluster"


@dataclass(frozen=True)
class RoutePath:
    listener: Listener
    chain: FilterChain
    manager: Manager
    first: Match | None
    """The match before saltgate has run, if any route matches then."""
    final: Match
    destination: str | Elsewhere
    is_mirror: bool = False

    @property
    def route(self) -> Route:
        return self.final.route

    @property
    def first_layers(self) -> tuple[Layer, ...]:
        return self.first.layers if self.first else ()

    @property
    def first_route(self) -> Route:
        return (self.first or self.final).route

    @property
    def is_rerouted(self) -> bool:
        return self.first is not self.final

    @cached_property
    def filters(self) -> list[Filter]:
        """The filters that run. Up to saltgate they have the first match's overrides, and after it the final's."""
        filters: list[Filter] = []
        for declared in self.manager.http_filters:
            early = running(declared, self.first_layers)
            if not any(earlier.is_saltgate for earlier in filters):
                if early:
                    filters.append(early)
                continue
            late = running(declared, self.final.layers) if self.is_rerouted else early
            if either := late or early:
                filters.append(replace(either, is_certain=bool(early and late)))
        return filters

    @property
    def runs_saltgate(self) -> bool:
        return any(candidate.is_saltgate for candidate in self.filters)

    # The rest is for paths that run saltgate.

    @cached_property
    def _index(self) -> int:
        return [candidate.is_saltgate for candidate in self.filters].index(True)

    @property
    def saltgate(self) -> Filter:
        return self.filters[self._index]

    @property
    def before(self) -> list[Filter]:
        return self.filters[: self._index]

    @property
    def after(self) -> list[Filter]:
        return self.filters[self._index + 1 :]

    @property
    def matches_twice(self) -> bool:
        return self.runs_saltgate and self.saltgate.ext_proc.route_cache_action == "CLEAR"

    @property
    def service(self) -> GrpcService:
        return self.saltgate.holder_of(ExtProc.grpc_service).grpc_service

    @property
    def setting_layers(self) -> list[Items[HeaderValue]]:
        """The listener's settings, and then those of each override."""
        overrides = [ExtProcPerRoute.of(override).overrides for override in self.saltgate.overrides]
        return [self.service.initial_metadata, *(override.grpc_initial_metadata for override in overrides)]

    @cached_property
    def settings(self) -> Settings:
        return settings_of(entry for layer in self.setting_layers for entry in layer)


def settings_of(entries: Iterable[HeaderValue]) -> Settings:
    """The settings in these entries. Invalid ones are skipped, and requirements/settings.py reports them."""
    settings = Settings()
    for entry in entries:
        with suppress(Refusal):
            settings = settings.override([(entry.key.lower(), entry.value)])
    return settings


def matches_of(table: RouteTable, host: VirtualHost, route: Route) -> list[Match]:
    weighted: Sequence[WeightedCluster | None] = route.route.weighted_clusters.clusters or [None]
    return [Match(table, host, route, cluster) for cluster in weighted]


def find_paths(config: Config) -> Iterator[RoutePath]:
    mirrors = {cluster.name: cluster.http_options.request_mirror_policies for cluster in config.clusters}
    for listener, chain, manager in config.managers():
        for table in config.tables_of(manager):
            for host in table.virtual_hosts:
                routes = host.routes
                matches = [match for route in routes for match in matches_of(table, host, route)]
                for match in matches:
                    direct = RoutePath(listener, chain, manager, match, match, _destination(match))
                    for path in (direct, *_mirrored(direct, mirrors)):
                        yield from _direct_and_rerouted(path, routes)


def _mirrored(direct: RoutePath, mirrors_of_clusters: Mapping[str, Sequence[MirrorPolicy]]) -> Iterator[RoutePath]:
    """The paths of the copies that a route, or its cluster, sends elsewhere."""
    if direct.route.route:
        for mirror in (*direct.final.mirrors, *mirrors_of_clusters.get(str(direct.destination), ())):
            yield replace(direct, destination=mirror.cluster or Elsewhere.ANY_CLUSTER, is_mirror=True)


def _destination(match: Match) -> str | Elsewhere:
    if not match.route.route:
        return Elsewhere.REPLY
    if match.weighted:
        return Elsewhere.ANY_CLUSTER if match.weighted.cluster_header else match.weighted.name
    return match.route.route.cluster or Elsewhere.ANY_CLUSTER


def _direct_and_rerouted(direct: RoutePath, routes: Sequence[Route]) -> list[RoutePath]:
    """The paths that end on this route: from the route itself, and from each other that a request may match first."""
    rerouted: list[RoutePath] = []
    if any(ExtProc.of(declared.typed_config).route_cache_action == "CLEAR" for declared in direct.manager.http_filters):
        for route in earlier_matches(routes, direct.route):
            firsts: Sequence[Match | None] = (
                matches_of(direct.final.table, direct.final.host, route) if route else [None]
            )
            rerouted += [path for first in firsts if (path := replace(direct, first=first)).matches_twice]
    return rerouted if rerouted and needs_marker(direct.route) else [direct, *rerouted]
