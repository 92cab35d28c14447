"""Ways to break envoy/envoy.yaml. The Envoy tests run them, and the tests of `check` must find them."""

import copy

from tests.configs import EnvoyConfig

TYPE = "type.googleapis.com/envoy.extensions."
EXT_PROC = "envoy.filters.http.ext_proc"


def edited(*edits):
    config = EnvoyConfig()
    for edit in edits:
        edit(config)
    return config


def per_route(config, route=0, **fields):
    settings = {"@type": TYPE + "filters.http.ext_proc.v3.ExtProcPerRoute", **fields}
    config.routes[route]["typed_per_filter_config"] = {EXT_PROC: settings}


def cluster_options(config, name="vllm"):
    return next(iter(config.cluster(name)["typed_extension_protocol_options"].values()))


def no_listener_gate(config):
    config.manager["http_filters"] = [
        each for each in config.manager["http_filters"] if each["name"] != "saltgate.gate"
    ]


def no_cluster_gate(config):
    del cluster_options(config)["http_filters"]


def body_mode(mode):
    return lambda config: config.ext_proc["processing_mode"].update(request_body_mode=mode)


def headers_skipped(config):
    config.ext_proc["processing_mode"]["request_header_mode"] = "SKIP"


def route_mode_without_body(config):
    per_route(config, overrides={"processing_mode": {"request_header_mode": "SEND"}})


def observability_mode(config):
    config.ext_proc["observability_mode"] = True
    config.ext_proc["processing_mode"]["request_body_mode"] = "STREAMED"


def disabled_on_route(config):
    per_route(config, disabled=True)


def failure_mode_allow(config):
    config.ext_proc["failure_mode_allow"] = True


def upgrade_with_own_filters(config):
    config.manager["upgrade_configs"] = [{"upgrade_type": "websocket", "filters": config.manager["http_filters"][-1:]}]


def second_listener(port):
    def edit(config):
        manager = {key: copy.deepcopy(config.manager[key]) for key in ("@type", "stat_prefix", "route_config")}
        manager["http_filters"] = config.manager["http_filters"][-1:]
        config.bootstrap["static_resources"]["listeners"].append(
            {
                "name": "second",
                "address": {"socket_address": {"address": "127.0.0.1", "port_value": port}},
                "filter_chains": [{"filters": [{"name": "manager", "typed_config": manager}]}],
            }
        )

    return edit


def setting(key, value):
    def edit(config):
        service = config.ext_proc["grpc_service"]
        others = [entry for entry in service["initial_metadata"] if entry["key"] != key]
        service["initial_metadata"] = [*others, {"key": key, "value": value}]

    return edit


def impatient(config):
    """Not a mistake: it spares the tests the waits that bridge a restart."""
    del config.ext_proc["grpc_service"]["retry_policy"]
    config.ext_proc["message_timeout"] = "4s"
