"""Fits envoy/envoy.yaml, or one of the examples, to this host."""

import json
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from extproc.address import Address
from extproc.isolation.identity import Source
from extproc.isolation.settings import PREFIX, parse_setting
from extproc.upstream import Upstream

Json = dict[str, Any]
_TYPE = "type.googleapis.com/envoy.extensions."
_SMALL_BUFFER = 256 * 1024


class EnvoyConfig:
    def __init__(self, text: str | None = None) -> None:
        text = text or resources.files(__package__).joinpath("envoy.yaml").read_text()
        # Through JSON, so that parts which share a YAML anchor become separate and can be changed alone.
        self.bootstrap: Json = json.loads(json.dumps(yaml.load(text, yaml.CSafeLoader)))

    @property
    def listener(self) -> Json:
        listener: Json = self.bootstrap["static_resources"]["listeners"][0]
        return listener

    @property
    def tls(self) -> Json:
        tls: Json = self.listener["filter_chains"][0]["transport_socket"]["typed_config"]["common_tls_context"]
        return tls

    @property
    def manager(self) -> Json:
        manager: Json = self.listener["filter_chains"][0]["filters"][0]["typed_config"]
        return manager

    @property
    def routes(self) -> list[Json]:
        routes: list[Json] = self.manager["route_config"]["virtual_hosts"][0]["routes"]
        return routes

    @property
    def ext_proc(self) -> Json:
        ext_proc: Json = _named(self.manager["http_filters"], "envoy.filters.http.ext_proc")["typed_config"]
        return ext_proc

    def cluster(self, name: str) -> Json:
        return _named(self.bootstrap["static_resources"]["clusters"], name)

    def listen(self, address: Address, certificate: Path, admin: Address) -> None:
        """`certificate` is a file in the form of envoy/certificate.yaml."""
        self.bootstrap["admin"] = {"address": admin.for_envoy(), "ignore_global_conn_limit": True}
        self.bootstrap.setdefault("node", {"id": "saltgate", "cluster": "saltgate"})
        self.listener["address"] = address.for_envoy()
        self.listener["enable_reuse_port"] = False  # or a second gateway would share the port in silence
        self.tls.pop("tls_certificates", None)
        self.tls["tls_certificate_sds_secret_configs"] = [
            {"name": "certificate", "sds_config": {"path_config_source": {"path": str(certificate)}}}
        ]

    def shrink_buffers(self) -> None:
        """Keeps the limit on a body, but holds little of a reply that isn't read. It needs Envoy 1.40."""
        http2 = self.manager["http2_protocol_options"]
        for host in self.manager["route_config"]["virtual_hosts"]:
            host["request_body_buffer_limit"] = http2["initial_stream_window_size"]
        http2["initial_stream_window_size"] = _SMALL_BUFFER
        for holder in (self.listener, self.cluster("vllm")):
            holder["per_connection_buffer_limit_bytes"] = _SMALL_BUFFER

    def point(self, cluster: str, addresses: Iterable[Address]) -> None:
        endpoints = [{"endpoint": {"address": address.for_envoy()}} for address in addresses]
        self.cluster(cluster)["load_assignment"]["endpoints"] = [{"lb_endpoints": endpoints}]

    def set_upstream(self, *upstreams: Upstream) -> None:
        """One for each replica. Each gets its own Host header and its own TLS name."""
        cluster = self.cluster("vllm")
        cluster["load_assignment"]["endpoints"] = [{"lb_endpoints": list(map(_replica, upstreams))}]
        if sockets := [_tls_to(upstream) for upstream in upstreams if upstream.ca]:
            cluster["transport_socket_matches"] = sockets
        for route in self.routes:
            if route.get("route", {}).get("cluster") == "vllm":
                route["route"]["auto_host_rewrite"] = True

    def set_settings(self, settings: Mapping[str, str]) -> None:
        """Writes saltgate-* settings into the listener, with what each needs of Envoy."""
        service = self.ext_proc["grpc_service"]
        merged = {entry["key"]: entry["value"] for entry in service["initial_metadata"]}
        merged |= {PREFIX + name: text for name, text in settings.items()}
        service["initial_metadata"] = [{"key": key, "value": text} for key, text in merged.items()]
        for name, text in settings.items():
            value = parse_setting(name, text)
            if name == "path-prefix" and value:
                (route,) = self.routes
                rewriting = {"match": {"prefix": value + "/"}, "route": route["route"] | {"prefix_rewrite": "/"}}
                self.routes.insert(0, rewriting)
            elif isinstance(value, Source) and value.kind == "header":
                self.manager.setdefault("early_header_mutation_extensions", []).append(_stripping(value.names[0]))

    def dump(self) -> bytes:
        note = "# Written by `saltgate up` at each start. The commented original is envoy/envoy.yaml.\n"
        return (
            note
            + yaml.dump(json.loads(json.dumps(self.bootstrap)), Dumper=yaml.CSafeDumper, sort_keys=False, width=200)
        ).encode()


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
        "@type": _TYPE + "transport_sockets.tls.v3.UpstreamTlsContext",
        "sni": host if upstream.address.is_named else "",
        "common_tls_context": {"validation_context": validation},
    }
    return {
        "name": str(upstream.address),
        "match": {"replica": str(upstream.address)},
        "transport_socket": {"name": "envoy.transport_sockets.tls", "typed_config": context},
    }


def _stripping(header: str) -> Json:
    config = {
        "@type": _TYPE + "http.early_header_mutation.header_mutation.v3.HeaderMutation",
        "mutations": [{"remove": header}],
    }
    return {"name": f"strip-{header}", "typed_config": config}


def _named(items: list[Json], name: str) -> Json:
    return next(item for item in items if item["name"] == name)
