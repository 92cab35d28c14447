"""Lets an endpoint picker choose among the default servers. requirements/picker.py has the rules that make it safe."""

import yaml

from extproc.common.address import Address
from extproc.common.upstream import Upstream
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.gateway.description import Picker
from extproc.envoy.gateway.replicas import tls_to
from extproc.envoy.message import Json
from extproc.envoy.model.clusters import Cluster

_ENVOYS_OWN_CHOICE = (
    "load_assignment",
    "health_checks",
    "common_lb_config",
    "dns_lookup_family",
    "dns_refresh_rate",
    "ignore_health_on_host_removal",
)


def add_picker(config: Config, picker: Picker, replica: Upstream) -> None:
    """Lets an endpoint picker choose the server.

    Every server that the picker names is reached as `replica` is: with its TLS, or without.
    """
    blocks = yaml.safe_load(shipped.read("gateway/picker.yaml"))
    _add_cluster(config, picker, blocks)

    engine = config.required_cluster(shipped.ENGINE.name)
    for name in _ENVOYS_OWN_CHOICE:
        del engine.data[name]
    engine.to_change().update(blocks["engine"])
    if replica.ca:
        engine.transport_socket = tls_to(replica)

    _, _, manager = next(config.managers())
    manager.http_filters.add(blocks["filter"], -1)
    for declared in manager.http_filters:  # Envoy no longer checks these servers, so /healthz can't ask about them
        for minimums in declared.typed_config.anywhere("cluster_min_healthy_percentages"):
            minimums.pop(engine.name, None)
    for route in manager.route_config.virtual_hosts[0].routes:
        if route.route.cluster == engine.name:
            del route.route.hash_policy, route.route.retry_policy
        else:
            route.typed_per_filter_config.put(blocks["filter"]["name"], blocks["silent"])


def _add_cluster(config: Config, picker: Picker, blocks: Json) -> None:
    config.bootstrap.static_resources.clusters.add(blocks["cluster"])
    cluster = config.clusters[-1]
    host = {"endpoint": {"address": Address(picker.host, picker.port).for_envoy()}}
    cluster.load_assignment = {"cluster_name": cluster.name, "endpoints": [{"lb_endpoints": [host]}]}
    cluster.fill(shipped.SIDECAR, Cluster.circuit_breakers, Cluster.typed_extension_protocol_options)
    if picker.tls:
        cluster.transport_socket = blocks["tls"]
