"""Each way from a listener to a cluster, with the filters and the overrides that apply on it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from extproc.audit.check.config import Config
from extproc.audit.check.matching import NAMESPACE, first_matches, needs_marker
from extproc.audit.check.view import View
from extproc.isolation.refusal import Refusal
from extproc.isolation.settings import Settings

MANAGER = "http_connection_manager"
_FILTER_CONFIG = "envoy.config.route.v3.FilterConfig"
_WITH_MATCHER = "envoy.extensions.common.matching.v3.ExtensionWithMatcher"


@dataclass(frozen=True)
class Filter:
    declared: View
    overrides: list[View]
    """Its per-route configs, the most specific last."""
    certain: bool = True
    """False where only one of a request's two routes turns it on."""

    @property
    def config(self) -> View:
        config: View = self.declared.typed_config
        return config

    def effective(self, name: str) -> View:
        """The ext_proc message whose field `name` is in force: a route's overrides, or the filter's own."""
        return next((each.overrides for each in reversed(self.overrides) if each.overrides.has(name)), self.config)

    @property
    def configs(self) -> list[tuple[View, View]]:
        """Its own and each override, with the place where a finding about it belongs."""
        return [(self.declared, self.config), *((each, each) for each in self.overrides)]

    @property
    def is_saltgate(self) -> bool:
        if self.config.extension != "ext_proc":
            return False
        service = self.effective("grpc_service").grpc_service
        names = [service.envoy_grpc.cluster_name, *(entry.key for entry in service.initial_metadata)]
        names += self.effective("metadata_options").metadata_options.receiving_namespaces.untyped
        return any(name.startswith(NAMESPACE) for name in names)


def running(declared: View, layers: tuple[View, ...]) -> Filter | None:
    off, overrides = declared.disabled, []
    own = declared.typed_config
    # A filter inside a matcher takes its overrides under the matcher's name.
    extensions = {own.extension, *([own.extension_config.typed_config.extension] if own.kind == _WITH_MATCHER else [])}
    for layer in layers:
        if (config := layer.typed_per_filter_config.get(declared.name)) is None:
            continue
        off, config = _unwrapped(config)
        if config.kind and config.extension in extensions:
            overrides.append(config)
    return (
        None
        if off or any(each.has("disabled") and each.disabled for each in overrides[-1:])
        else Filter(declared, overrides)
    )


def anywhere(declared: View, layers: Iterable[View]) -> Filter:
    """With every override in `layers`, whether or not it runs there."""
    found = (layer.typed_per_filter_config.get(declared.name) for layer in layers)
    configs = (_unwrapped(each)[1] for each in found if each is not None)
    return Filter(declared, [each for each in configs if each.kind and not _only_disables(each)])


def _unwrapped(config: View) -> tuple[bool, View]:
    """Whether a route's entry switches the filter off, and the override in it."""
    return (config.disabled, config.config) if config.kind == _FILTER_CONFIG else (False, config)


def _only_disables(override: View) -> bool:
    return override.given.keys() == {"disabled"}


def upstream_filters(cluster: View) -> list[View]:
    options = _http_options(cluster)
    return options.http_filters if options else []


def _http_options(cluster: View) -> View | None:
    options: dict[str, View] = cluster.typed_extension_protocol_options
    return options.get("envoy.extensions.upstreams.http.v3.HttpProtocolOptions")


def addresses(assignment: View) -> list[View]:
    endpoints = [each.endpoint for locality in assignment.endpoints for each in locality.lb_endpoints]
    return [holder.address for each in endpoints for holder in (each, *each.additional_addresses)]


@dataclass(frozen=True)
class Way:
    listener: View
    chain: View
    manager: View
    layers: tuple[View, ...]
    """The route table, the virtual host, the route, and perhaps one of its weighted clusters."""
    cluster: str | None
    """None where a header or a plugin chooses it, and empty where the route itself replies."""
    first: tuple[View, ...]
    """The layers that matched before saltgate ran. They differ from `layers` only under route_cache_action: CLEAR."""

    @property
    def route(self) -> View:
        return self.layers[2]

    @property
    def first_route(self) -> View:
        return (self.first or self.layers)[2]

    @cached_property
    def filters(self) -> list[Filter]:
        """Those that run. Up to saltgate they have the first route's configs, and after it the final route's."""
        filters: list[Filter] = []
        for declared in self.manager.http_filters:
            early, late = running(declared, self.first), running(declared, self.layers)
            if not any(each.is_saltgate for each in filters):
                filters += [early] if early else []
            elif either := late or early:
                filters.append(replace(either, certain=bool(early and late)))
        return filters

    @cached_property
    def position(self) -> int | None:
        return next((index for index, each in enumerate(self.filters) if each.is_saltgate), None)

    # The rest is for ways on which saltgate runs.

    @property
    def saltgate(self) -> Filter:
        return self.filters[self.position or 0]

    @property
    def before(self) -> list[Filter]:
        return self.filters[: self.position]

    @property
    def after(self) -> list[Filter]:
        return self.filters[(self.position or 0) + 1 :]

    @property
    def matches_twice(self) -> bool:
        return self.position is not None and self.saltgate.config.route_cache_action == "CLEAR"

    @property
    def service(self) -> View:
        service: View = self.saltgate.effective("grpc_service").grpc_service
        return service

    @property
    def setting_layers(self) -> list[list[View]]:
        routes = [each.overrides.grpc_initial_metadata for each in self.saltgate.overrides]
        return [self.service.initial_metadata, *routes]

    def settings(self, layers: int | None = None) -> Settings:
        """As far as they are valid. `layers=1` gives the listener's own."""
        settings = Settings()
        for layer in self.setting_layers[:layers]:
            for entry in layer:
                try:
                    settings = settings.override([(entry.key.lower(), entry.value)])
                except Refusal:
                    continue
        return settings


def find_ways(config: Config) -> Iterator[Way]:
    mirrors = {
        each.name: options.request_mirror_policies for each in config.clusters if (options := _http_options(each))
    }
    for listener, chain, network_filter in config.network_filters():
        if (manager := network_filter.typed_config).extension != MANAGER:
            continue
        for table in config.tables_of(manager):
            for host in table.virtual_hosts:
                routes = host.routes
                for route in routes:
                    for extra, cluster in _destinations(table, host, route.route, mirrors):
                        layers = (table, host, route, *extra)
                        direct = Way(listener, chain, manager, layers, cluster, layers)
                        rerouted = list(_rerouted(direct, routes))
                        if not (rerouted and needs_marker(route)):
                            yield direct
                        yield from rerouted


def _rerouted(direct: Way, routes: list[View]) -> Iterator[Way]:
    """The ways that start on another route, and come to this one when saltgate's filter has Envoy match again."""
    if not any(each.typed_config.has("route_cache_action") for each in direct.manager.http_filters):
        return
    for route in first_matches(routes, direct.route):
        extras = [(each,) for each in route.route.weighted_clusters.clusters] if route else []
        for extra in extras or [()]:
            way = replace(direct, first=(*direct.layers[:2], route, *extra) if route else ())
            if way.matches_twice:
                yield way


def _destinations(
    table: View, host: View, action: View, cluster_mirrors: dict[str, list[View]]
) -> Iterator[tuple[tuple[View, ...], str | None]]:
    if not action:
        yield (), ""
        return
    mirrors = action.request_mirror_policies or host.request_mirror_policies or table.request_mirror_policies
    weighted = [((each,), None if each.cluster_header else each.name) for each in action.weighted_clusters.clusters]
    for extra, cluster in weighted or [((), action.cluster or None)]:
        yield extra, cluster
        yield from ((extra, each.cluster or None) for each in (*mirrors, *cluster_mirrors.get(cluster or "", ())))
