"""Each way from a listener to a cluster, with the filters and the overrides that apply on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from extproc.audit.check.config import Config
from extproc.audit.check.view import View
from extproc.isolation.refusal import Refusal
from extproc.isolation.settings import Settings

MANAGER = "http_connection_manager"
NAMESPACE = "saltgate"


@dataclass(frozen=True)
class Filter:
    declared: View
    overrides: list[View]
    """Its per-route configs, the most specific last."""

    @property
    def config(self) -> View:
        config: View = self.declared.typed_config
        return config

    def effective(self, name: str) -> View:
        """The ext_proc message whose field `name` is in force: a route's overrides, or the filter's own."""
        return next((each.overrides for each in reversed(self.overrides) if each.overrides.has(name)), self.config)

    def mentions(self, text: str) -> bool:
        return any(each.mentions(text) for each in (self.config, *self.overrides))

    @property
    def is_saltgate(self) -> bool:
        if self.config.extension != "ext_proc":
            return False
        service = self.effective("grpc_service").grpc_service
        names = [service.envoy_grpc.cluster_name, *(entry.key for entry in service.initial_metadata)]
        names += self.effective("metadata_options").metadata_options.receiving_namespaces.untyped
        return any(name.startswith(NAMESPACE) for name in names)


@dataclass(frozen=True)
class Way:
    listener: View
    chain: View
    manager: View
    layers: tuple[View, ...]
    """The route table, the virtual host, the route, and perhaps one of its weighted clusters."""
    cluster: str | None
    """None where a header or a plugin chooses it."""

    @property
    def route(self) -> View:
        return self.layers[2]

    @cached_property
    def filters(self) -> list[Filter]:
        """Those that run on this route."""
        return [each for declared in self.manager.http_filters if (each := self._running(declared))]

    def _running(self, declared: View) -> Filter | None:
        off, overrides = declared.disabled, []
        for layer in self.layers:
            if (config := layer.typed_per_filter_config.get(declared.name)) is None:
                continue
            off = False
            if config.kind.endswith(".FilterConfig"):
                off, config = config.disabled, config.config
            if config.kind and config.extension == declared.typed_config.extension:
                off = off or (config.has("disabled") and config.disabled)
                overrides.append(config)
        return None if off else Filter(declared, overrides)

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
    for listener, chain, network_filter in config.network_filters():
        if (manager := network_filter.typed_config).extension != MANAGER:
            continue
        for table in config.tables_of(manager):
            for host in table.virtual_hosts:
                for route in host.routes:
                    for extra, cluster in _destinations(table, host, route.route):
                        yield Way(listener, chain, manager, (table, host, route, *extra), cluster)


def _destinations(table: View, host: View, action: View) -> Iterator[tuple[tuple[View, ...], str | None]]:
    if not action:
        return
    for weighted in action.weighted_clusters.clusters:
        yield (weighted,), None if weighted.cluster_header else weighted.name
    if not action.weighted_clusters:
        yield (), action.cluster or None
    for mirror in action.request_mirror_policies or host.request_mirror_policies or table.request_mirror_policies:
        yield (), mirror.cluster or None
