"""vLLM's side of a gateway: a cluster for each group of servers, and the routes by which a model finds its pool."""

from collections.abc import Sequence

import yaml

from extproc.common.address import Address
from extproc.common.upstream import Upstream
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.matching import NAMESPACE
from extproc.envoy.message import TYPE_URL, Json
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.common import EXTENSIONS
from extproc.envoy.requirements.pinning import SUFFIX
from extproc.envoy.survey import Survey


def add_pool(config: Config, name: str, models: Sequence[str]) -> None:
    """Copies the default cluster, and its route once for each model. The marker has the model that saltgate judged."""
    clusters = config.bootstrap.static_resources.clusters
    clusters.insert_copy(len(clusters), config.required_cluster(shipped.ENGINE.name))
    config.clusters[-1].name = config.clusters[-1].load_assignment.cluster_name = name
    host = next(config.managers())[2].route_config.virtual_hosts[0]
    for model in models:
        default = [route.route.cluster for route in host.routes].index(shipped.ENGINE.name)
        host.routes.insert_copy(default, host.routes[default])
        route = host.routes[default]
        route.route.cluster = name
        route.match.dynamic_metadata.add(_marked("model", {"string_match": {"exact": model}}))


def refuse_storing_in_pools(config: Config) -> None:
    """Makes Envoy refuse to store a response in a pool.

    A request for a stored response has no model, and goes to the default cluster. It would never find a pool's.
    """
    blocks = yaml.safe_load(shipped.read("gateway/unstored.yaml"))
    _, _, manager = next(config.managers())
    host = manager.route_config.virtual_hosts[0]
    for route in host.routes:
        if route.route.cluster != shipped.ENGINE.name:
            conditions = [*route.match.data["dynamic_metadata"], _marked("pinned", {"bool_match": True})]
            match = route.match.data | {"dynamic_metadata": conditions}
            host.routes.add({"match": match, "direct_response": blocks["reply"]}, 0)
            manager.local_reply_config.mappers.add(blocks["mapper"], 1)


def _marked(key: str, value: Json) -> Json:
    return {"filter": NAMESPACE, "path": [{"key": key}], "value": value}


def set_replicas(config: Config, cluster: Cluster, upstreams: Sequence[Upstream]) -> None:
    """Sets a cluster's servers. Each gets its own Host header and its own TLS name."""
    cluster.load_assignment.endpoints = [{"lb_endpoints": list(map(_replica, upstreams))}]
    if sockets := [_socket_match(upstream) for upstream in upstreams if upstream.ca]:
        cluster.transport_socket_matches = sockets
    for path in Survey(config).paths:
        if path.destination == cluster.name and not path.is_mirror:
            path.route.route.auto_host_rewrite = True


def use_pinned_services(config: Config) -> None:
    """Points the pinned clusters at the Services named HOST-pinned.

    A pod that fails a probe leaves its usual Service, but still has its stored responses. HOST-pinned lists it.
    """
    for cluster in config.clusters:
        if cluster.name.endswith(SUFFIX):
            for address in cluster.load_assignment.addresses:
                address.socket_address.address += SUFFIX


def tls_to(upstream: Upstream) -> Json:
    """A transport socket that verifies the server's authority and its name."""
    name = upstream.tls_name
    is_named = Address(name, upstream.port).is_named
    matcher = {"san_type": "DNS" if is_named else "IP_ADDRESS", "matcher": {"exact": name}}
    validation = {"trusted_ca": {"filename": str(upstream.ca)}, "match_typed_subject_alt_names": [matcher]}
    context = {
        "@type": f"{TYPE_URL}{EXTENSIONS}transport_sockets.tls.v3.UpstreamTlsContext",
        "sni": name if is_named else "",
        "common_tls_context": {
            "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
            "validation_context": validation,
        },
    }
    return {"name": "envoy.transport_sockets.tls", "typed_config": context}


def _socket_match(upstream: Upstream) -> Json:
    label = str(upstream.address)
    return {"name": label, "match": {"replica": label}, "transport_socket": tls_to(upstream)}


def _replica(upstream: Upstream) -> Json:
    endpoint = {
        "address": upstream.address.for_envoy(),
        "hostname": upstream.authority,
        "health_check_config": {"hostname": upstream.authority},
    }
    label = {"envoy.transport_socket_match": {"replica": str(upstream.address)}}
    return {"endpoint": endpoint, "metadata": {"filter_metadata": label}}
