"""The clients' side of a gateway: its address, its certificate, its limits and who the client is."""

import json
from pathlib import Path

from extproc.common.address import Address
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.gateway.description import RateLimit, Tls
from extproc.envoy.message import TYPE_URL, Json
from extproc.envoy.model.common import EXTENSIONS
from extproc.envoy.model.listeners import DownstreamTls, TextLog
from extproc.envoy.model.other_filters import LocalRateLimit
from extproc.envoy.survey import Survey

_SMALL_BUFFER = 256 * 1024


def set_admin(config: Config, address: Address) -> None:
    config.bootstrap.admin = {"address": address.for_envoy(), "ignore_global_conn_limit": True}


def listen(config: Config, address: Address, certificate: Path | Tls | None) -> None:
    """Sets the listener's address and its certificate.

    A path names a file that `certificate_file` made, and Envoy follows it. None stands for plain HTTP.
    """
    listener, chain, _ = next(config.managers())
    config.bootstrap.node = {"id": "saltgate", "cluster": "saltgate"}
    listener.address = address.for_envoy()
    if certificate is None:
        del chain.transport_socket, chain.data["transport_socket_connect_timeout"]
        return
    tls = DownstreamTls.of(chain.transport_socket.typed_config).common_tls_context
    del tls.tls_certificates, tls.tls_certificate_sds_secret_configs
    if isinstance(certificate, Tls):
        tls.tls_certificates = [_files(certificate)]
    else:
        source = {"path_config_source": {"path": str(certificate)}}
        tls.tls_certificate_sds_secret_configs = [{"name": "certificate", "sds_config": source}]


def certificate_file(pair: Tls, watched: Path | None = None) -> bytes:
    """The content of the file from which Envoy reads its certificate.

    Envoy loads the pair again when something is renamed into its folder, or into `watched` if that is given.
    """
    files = _files(pair) | ({"watched_directory": {"path": str(watched)}} if watched else {})
    kind = f"{TYPE_URL}{EXTENSIONS}transport_sockets.tls.v3.Secret"
    secret = {"@type": kind, "name": "certificate", "tls_certificate": files}
    return json.dumps({"resources": [secret]}, indent=2, ensure_ascii=False).encode()


def _files(pair: Tls) -> Json:
    return {"certificate_chain": {"filename": pair.cert}, "private_key": {"filename": pair.key}}


def keep_port(config: Config) -> None:
    """Makes the port this Envoy's alone. By default, a second gateway on the host would share it in silence."""
    config.listeners[0].enable_reuse_port = False


def take_ipv4_too(config: Config) -> None:
    """Lets listeners on [::] take IPv4 as well. Envoy's would take IPv6 alone."""
    for listener in config.listeners:
        if listener.address.socket_address.address == "::":
            listener.address.socket_address.to_change()["ipv4_compat"] = True


def log_client(config: Config, proxies: int) -> None:
    """Adds the client's address to the access log.

    Each proxy in front adds its peer to x-forwarded-for. Whatever stands before theirs is the client's own word.
    """
    _, _, manager = next(config.managers())
    if proxies:
        manager.to_change()["xff_num_trusted_hops"] = proxies
    fields = TextLog.of(manager.access_log[0].typed_config).log_format.json_format
    fields.to_change()["client"] = "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"


def set_shield(config: Config, limit: RateLimit) -> None:
    _, _, manager = next(config.managers())
    (declared,) = [each for each in manager.http_filters if each.name == shipped.RATE_LIMIT_FILTER.name]
    shield = LocalRateLimit.of(declared.typed_config)
    for bucket in (shield.token_bucket, shield.descriptors[0].token_bucket):
        bucket.max_tokens = limit.burst or int(bucket.max_tokens)
        bucket.tokens_per_fill = limit.per_second or int(bucket.tokens_per_fill)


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
