"""A bootstrap or a /config_dump, as listeners, clusters and route tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from extproc.audit.check.view import View, message_type
from extproc.problem import Problem


@dataclass
class Config:
    bootstrap: View
    is_dump: bool
    unknown_fields: set[str]
    """Grows as the views are read."""
    listeners: list[View] = field(default_factory=list)
    clusters: list[View] = field(default_factory=list)
    route_tables: list[View] = field(default_factory=list)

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
    try:
        data = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise Problem(f"{path} is not valid YAML or JSON{f', at line {mark.line + 1}' if mark else ''}.") from None
    if not isinstance(data, dict) or not {"configs", "static_resources", "staticResources", "dynamic_resources"} & set(
        data
    ):
        raise Problem(f"{path} is neither an Envoy bootstrap nor the output of its admin's /config_dump.")

    unknown: set[str] = set()
    bootstrap_type = message_type("envoy.config.bootstrap.v3.Bootstrap")
    if "configs" not in data:
        bootstrap = View(bootstrap_type, data, "", unknown)
        return Config(
            bootstrap, False, unknown, bootstrap.static_resources.listeners, bootstrap.static_resources.clusters
        )

    config = Config(View(bootstrap_type, None, "", unknown), True, unknown)
    for part in View(message_type("envoy.admin.v3.ConfigDump"), data, "", unknown).configs:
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
    return config
