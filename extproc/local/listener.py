"""Fits an Envoy config to this host: its addresses, its certificate and its replicas."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from extproc.address import Address
from extproc.envoy.config import Config
from extproc.envoy.message import TYPE_URL, Json
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.common import EXTENSIONS
from extproc.envoy.model.listeners import DownstreamTls
from extproc.envoy.survey import Survey
from extproc.upstream import Upstream
from extproc.yamltext.reading import Bare, copied

_SMALL_BUFFER = 256 * 1024


def set_admin(config: Config, address: Address) -> None:
    config.bootstrap.admin = {"address": address.for_envoy(), "ignore_global_conn_limit": True}


def listen(config: Config, address: Address, certificate: Path) -> None:
    """`certificate` is a file in the form of envoy/certificate.yaml."""
    listener, chain, _ = next(config.managers())
    config.bootstrap.node = {"id": "saltgate", "cluster": "saltgate"}
    listener.address = address.for_envoy()
    listener.enable_reuse_port = False  # or a second gateway would share the port in silence
    tls = DownstreamTls.of(chain.transport_socket.typed_config).common_tls_context
    del tls.tls_certificates
    source = {"path_config_source": {"path": str(certificate)}}
    tls.tls_certificate_sds_secret_configs = [{"name": "certificate", "sds_config": source}]


def shrink_buffers(config: Config) -> None:
    """Keeps the limit on a body, but holds little of a reply that isn't read. It needs Envoy 1.40."""
    listener, _, manager = next(config.managers())
    http2 = manager.http2_protocol_options
    for host in manager.route_config.virtual_hosts:
        host.request_body_buffer_limit = int(http2.initial_stream_window_size)
    http2.initial_stream_window_size = listener.per_connection_buffer_limit_bytes = _SMALL_BUFFER
    survey = Survey(config)
    for cluster in survey.clusters_named(survey.engines):
        cluster.per_connection_buffer_limit_bytes = _SMALL_BUFFER


def serve_under(config: Config, prefix: str) -> None:
    """The route that takes everything stays behind the new one, so that saltgate words the 404 for other paths."""
    host = next(config.managers())[2].route_config.virtual_hosts[0]
    host.routes.insert_copy(0, host.routes[-1])
    host.routes[0].match.prefix = f"{prefix}/"
    host.routes[0].route.prefix_rewrite = "/"


def set_replicas(config: Config, cluster: Cluster, upstreams: Sequence[Upstream]) -> None:
    """Each gets its own Host header and its own TLS name."""
    cluster.load_assignment.endpoints = [{"lb_endpoints": list(map(_replica, upstreams))}]
    if sockets := [_tls_to(upstream) for upstream in upstreams if upstream.ca]:
        cluster.transport_socket_matches = sockets
    for path in Survey(config).paths:
        if path.destination == cluster.name and not path.is_mirror:
            path.route.route.auto_host_rewrite = True


def dump(config: Config) -> bytes:
    note = "# Written by `saltgate up` at each start. The commented original is envoy/envoy.yaml.\n"
    return (note + yaml.dump(copied(config.bootstrap.data), Dumper=_Dumper, sort_keys=False, width=200)).encode()


class _Dumper(yaml.CSafeDumper):
    """What had no quotes gets none, such as 0.9."""


def _bare(dumper: _Dumper, text: Bare) -> yaml.Node:
    return yaml.ScalarNode(dumper.resolve(yaml.ScalarNode, text, (True, False)), str(text))  # type: ignore[no-untyped-call]


_Dumper.add_representer(Bare, _bare)


def _replica(upstream: Upstream) -> Json:
    endpoint = {
        "address": upstream.address.for_envoy(),
        "hostname": upstream.authority,
        "health_check_config": {"hostname": upstream.authority},
    }
    label = {"envoy.transport_socket_match": {"replica": str(upstream.address)}}
    return {"endpoint": endpoint, "metadata": {"filter_metadata": label}}


def _tls_to(upstream: Upstream) -> Json:
    host = upstream.address.host
    name = {"san_type": "DNS" if upstream.address.is_named else "IP_ADDRESS", "matcher": {"exact": host}}
    validation = {"trusted_ca": {"filename": str(upstream.ca)}, "match_typed_subject_alt_names": [name]}
    context = {
        "@type": f"{TYPE_URL}{EXTENSIONS}transport_sockets.tls.v3.UpstreamTlsContext",
        "sni": host if upstream.address.is_named else "",
        "common_tls_context": {"validation_context": validation},
    }
    return {
        "name": str(upstream.address),
        "match": {"replica": str(upstream.address)},
        "transport_socket": {"name": "envoy.transport_sockets.tls", "typed_config": context},
    }
