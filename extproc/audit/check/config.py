"""A bootstrap or a /config_dump, as listeners, clusters and route tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from extproc.audit.check.document import Mapping, parse
from extproc.audit.check.view import Source, View, camel, message_type
from extproc.problem import Problem

_RESOURCES = {name for each in ("static_resources", "dynamic_resources") for name in (each, camel(each))}


@dataclass
class Config:
    bootstrap: View
    shows_dynamic: bool
    """Whether it holds the listeners and clusters that came from a control plane. A dump can be asked to omit them."""
    listeners: list[View] = field(default_factory=list)
    clusters: list[View] = field(default_factory=list)
    route_tables: list[View] = field(default_factory=list)
    assignments: list[View] = field(default_factory=list)
    """The endpoints from EDS, where a dump includes them."""

    def network_filters(self) -> Iterator[tuple[View, View, View]]:
        """(listener, filter chain, filter)"""
        for listener in self.listeners:
            for chain in (*listener.filter_chains, listener.default_filter_chain):
                for each in chain.filters:
                    yield listener, chain, each

    def tables_of(self, manager: View) -> list[View]:
        if manager.route_config:
            return [manager.route_config]
        return [table for table in self.route_tables if manager.rds and table.name == manager.rds.route_config_name]


def load(path: Path) -> Config:
    """For a file that holds one config."""
    first, *others = read(path.read_bytes(), str(path))
    if others:
        raise Problem(f"{path} holds {len(others) + 1} Envoy configs.")
    return first


def read(data: bytes, name: str) -> list[Config]:
    """Every Envoy config in a file."""
    documents = parse(data, name)
    if not documents:
        raise Problem(f"{name} is empty.")
    if configs := list(_search(documents, name)):
        return configs
    raise Problem(
        f"{name} is neither an Envoy bootstrap nor the output of its admin's /config_dump, and holds neither. "
        "From egctl or istioctl, check needs the output of `all`."
    )


def _search(value: object, name: str) -> Iterator[Config]:
    """Kubernetes puts a config into a ConfigMap, and that into a List. egctl puts it under a namespace and a pod."""
    if isinstance(value, list):
        for item in value:
            yield from _search(item, name)
    elif not isinstance(value, Mapping):
        return
    elif value.get("kind") == "ConfigMap":
        yield from _search(list(_files(value.get("data"), name)), name)
    elif _RESOURCES & value.keys():
        bootstrap = _view("envoy.config.bootstrap.v3.Bootstrap", value, name)
        yield Config(bootstrap, False, bootstrap.static_resources.listeners, bootstrap.static_resources.clusters)
    elif isinstance(value.get("configs"), list):
        yield _dump(_view("envoy.admin.v3.ConfigDump", {"configs": value["configs"]}, name))
    elif "@type" not in value:  # one part of a dump shows too little
        yield from _search(list(value.values()), name)


def _files(data: object, name: str) -> Iterator[object]:
    if isinstance(data, Mapping):
        for key, text in data.items():
            if isinstance(text, str) and any(word in text for word in _RESOURCES):
                yield parse(text, f"{key} in {name}", data.lines[key], key in data.blocks)


def _view(kind: str, data: object, name: str) -> View:
    return View(message_type(kind), data, "", Source(name), getattr(data, "line", 1))


def _dump(dump: View) -> Config:
    kinds = {part.kind.removeprefix("envoy.admin.v3.") for part in dump.configs}
    bootstrap = View(message_type("envoy.config.bootstrap.v3.Bootstrap"), None, "", dump.source, dump.line)
    config = Config(bootstrap, kinds >= {"ListenersConfigDump", "ClustersConfigDump"})
    for part in dump.configs:
        match part.kind.removeprefix("envoy.admin.v3."):
            case "BootstrapConfigDump":
                config.bootstrap = part.bootstrap
            case "ListenersConfigDump":
                states = [state for each in part.dynamic_listeners for state in (each.active_state, each.warming_state)]
                config.listeners += [each.listener for each in (*part.static_listeners, *states) if each]
            case "ClustersConfigDump":
                lists = (*part.static_clusters, *part.dynamic_active_clusters, *part.dynamic_warming_clusters)
                config.clusters += [each.cluster for each in lists]
            case "RoutesConfigDump":
                config.route_tables += [each.route_config for each in part.dynamic_route_configs]
            case "EndpointsConfigDump":
                lists = (*part.static_endpoint_configs, *part.dynamic_endpoint_configs)
                config.assignments += [each.endpoint_config for each in lists]
    # `egctl x translate` lists the bootstrap's own resources nowhere else.
    static = config.bootstrap.static_resources
    for listed, own in ((config.listeners, static.listeners), (config.clusters, static.clusters)):
        names = {each.name for each in listed}
        listed += [each for each in own if each.name and each.name not in names]
    return config
