"""Finds the Envoy configs in a file, and writes the file again with their changes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from extproc.common.problem import Problem
from extproc.envoy.message import Json, Message, Position, camel
from extproc.envoy.model import bootstrap as dumps
from extproc.envoy.model.bootstrap import Bootstrap
from extproc.envoy.model.clusters import Cluster, LoadAssignment
from extproc.envoy.model.common import Named
from extproc.envoy.model.listeners import FilterChain, Listener, Manager
from extproc.envoy.model.routes import RouteTable
from extproc.yamltext import reading
from extproc.yamltext.layout import Layout
from extproc.yamltext.reading import Mapping, SavedText
from extproc.yamltext.writing import rewritten, says

_RESOURCES = {spelling for name in ("static_resources", "dynamic_resources") for spelling in (name, camel(name))}


@dataclass
class Dumped:
    """What a dump lists besides the bootstrap."""

    root: Message
    listeners: list[Listener] = field(default_factory=list)
    clusters: list[Cluster] = field(default_factory=list)
    route_tables: list[RouteTable] = field(default_factory=list)
    assignments: list[LoadAssignment] = field(default_factory=list)
    is_whole: bool = False
    """Whether it has the listeners and clusters that came from a control plane. A dump can be asked to omit them."""


@dataclass
class Config:
    bootstrap: Bootstrap
    dump: Dumped | None = None

    @classmethod
    def of(cls, data: Json, name: str) -> "Config":
        return cls(Bootstrap(data, Position(name, line=getattr(data, "line", 1))))

    @property
    def listeners(self) -> list[Listener]:
        return self.dump.listeners if self.dump else self.bootstrap.static_resources.listeners

    @property
    def clusters(self) -> list[Cluster]:
        return self.dump.clusters if self.dump else self.bootstrap.static_resources.clusters

    def required_cluster(self, name: str) -> Cluster:
        if (cluster := self.cluster(name)) is None:
            raise Problem(f"The config has no cluster named {name!r}.")
        return cluster

    def cluster(self, name: str) -> Cluster | None:
        return next((cluster for cluster in self.clusters if cluster.name == name), None)

    def network_filters(self) -> Iterator[tuple[Listener, FilterChain, Named]]:
        for listener in self.listeners:
            for chain in (*listener.filter_chains, listener.default_filter_chain):
                for network_filter in chain.filters:
                    yield listener, chain, network_filter

    def managers(self) -> Iterator[tuple[Listener, FilterChain, Manager]]:
        for listener, chain, network_filter in self.network_filters():
            if manager := Manager.of(network_filter.typed_config):
                yield listener, chain, manager

    def tables_of(self, manager: Manager) -> list[RouteTable]:
        if manager.route_config:
            return [manager.route_config]
        tables = self.dump.route_tables if self.dump and manager.rds else []
        return [table for table in tables if table.name == manager.rds.route_config_name]


class ConfigFile:
    """A bootstrap or a dump, perhaps inside a ConfigMap, a List of those, or egctl's namespace and pod."""

    def __init__(self, content: bytes, name: str) -> None:
        if len(content) > reading.MAX_FILE_BYTES:
            raise Problem(f"{name} is over {reading.MAX_FILE_BYTES >> 20} MiB.")
        try:
            self._saved = SavedText.decode(content, json.detect_encoding(content))
        except UnicodeError:
            raise Problem(f"{name} is not text. Save it as UTF-8.") from None
        self._text = _Text(self._saved.text, name)
        if not self._text.roots:
            raise Problem(f"{name} is empty.")
        self.configs = self._text.configs
        if not self.configs:
            raise Problem(
                f"{name} is neither an Envoy bootstrap nor the output of its admin's /config_dump, and holds neither. "
                "From egctl or istioctl, check needs the output of `all`."
            )

    def content(self) -> bytes:
        return self._saved.encode(self._text.rewritten())


class _Text:
    """A whole file, or a file inside a ConfigMap."""

    def __init__(self, text: str, name: str, first_line: int = 1, has_own_lines: bool = True) -> None:
        self._text, self._name = text, name
        roots = reading.documents(text, name)
        self.roots = [(root, reading.data_of(root, name, first_line, has_own_lines)) for root in roots]
        self._inner: list[tuple[Json, str, _Text]] = []
        self.configs = list(self._search([data for _, data in self.roots]))

    def rewritten(self) -> str:
        for holder, key, inner in self._inner:
            holder[key] = inner.rewritten()
        text = rewritten(self._text, self.roots, Layout.of(self._text))
        try:
            roots = reading.documents(text, self._name)
        except Problem:
            roots = []
        if len(roots) != len(self.roots) or not all(map(says, roots, (data for _, data in self.roots))):
            raise Problem(
                f"The layout of {self._name} can't be kept. Convert it to JSON or plainer YAML, and try again."
            )
        return text

    def _search(self, value: Any) -> Iterator[Config]:
        if isinstance(value, list):
            for item in value:
                yield from self._search(item)
        elif not isinstance(value, Mapping):
            return
        elif value.get("kind") == "ConfigMap":
            yield from self._files(value.get("data"))
        elif _RESOURCES & value.keys():
            yield Config.of(value, self._name)
        elif isinstance(value.get("configs"), list):
            yield _dump(dumps.ConfigDump({"configs": value["configs"]}, Position(self._name, line=value.line)))
        elif "@type" not in value:  # one part of a dump shows too little
            yield from self._search(list(value.values()))

    def _files(self, files: object) -> Iterator[Config]:
        if not isinstance(files, Mapping):
            return
        for (key, text), (_, node) in zip(files.items(), files.node.value, strict=True):
            if isinstance(text, str) and any(word in text for word in _RESOURCES):
                has_own_lines = node.style == "|"
                inner = _Text(text, self._name, files.lines[key] + has_own_lines, has_own_lines)
                self._inner.append((files, key, inner))
                yield from inner.configs


def _dump(dump: dumps.ConfigDump) -> Config:
    parts = dump.configs
    needed = {*dumps.ListenersDump.kinds, *dumps.ClustersDump.kinds}
    found, bootstrap = Dumped(dump, is_whole=needed <= {part.kind for part in parts}), Bootstrap(None, dump.position)
    for part in parts:
        bootstrap = dumps.BootstrapDump.of(part).bootstrap or bootstrap
        listeners, clusters, hosts = (
            dumps.ListenersDump.of(part),
            dumps.ClustersDump.of(part),
            dumps.EndpointsDump.of(part),
        )
        states = [state for item in listeners.dynamic_listeners for state in (item.active_state, item.warming_state)]
        found.listeners += [item.listener for item in (*listeners.static_listeners, *states) if item]
        for items in (clusters.static_clusters, clusters.dynamic_active_clusters, clusters.dynamic_warming_clusters):
            found.clusters += [item.cluster for item in items]
        found.route_tables += [item.route_config for item in dumps.RoutesDump.of(part).dynamic_route_configs]
        for assignments in (hosts.static_endpoint_configs, hosts.dynamic_endpoint_configs):
            found.assignments += [item.endpoint_config for item in assignments]
    # `egctl x translate` lists the bootstrap's own resources nowhere else.
    static = bootstrap.static_resources
    listed = {"", *(listener.name for listener in found.listeners)}
    found.listeners += [listener for listener in static.listeners if listener.name not in listed]
    listed = {"", *(cluster.name for cluster in found.clusters)}
    found.clusters += [cluster for cluster in static.clusters if cluster.name not in listed]
    return Config(bootstrap, found)
