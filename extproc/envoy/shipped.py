"""The parts of envoy/envoy.yaml that fixes copy. They are written there and nowhere else."""

from importlib import resources

from extproc.envoy.config import Config, ConfigFile
from extproc.envoy.model.filters import ExtProc, Lua, Rbac


def read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def new_config() -> Config:
    """A new copy of envoy/envoy.yaml, to change."""
    return ConfigFile(read("envoy.yaml").encode(), "envoy.yaml").configs[0]


_CONFIG = new_config()
LISTENER, _CHAIN, MANAGER = next(_CONFIG.managers())
NETWORK_FILTER = _CHAIN.filters[0]
HOST = MANAGER.route_config.virtual_hosts[0]
ACTION = HOST.routes[0].route
FILTERS = {http_filter.name: http_filter for http_filter in MANAGER.http_filters}
EXT_PROC_FILTER, GATE_FILTER = FILTERS["envoy.filters.http.ext_proc"], FILTERS["saltgate.gate"]
RATE_LIMIT_FILTER, ROUTER_FILTER = FILTERS["saltgate.rate_limit"], FILTERS["envoy.filters.http.router"]
EXT_PROC, GATE = ExtProc.of(EXT_PROC_FILTER.typed_config), Rbac.of(GATE_FILTER.typed_config)
SIDECAR, ENGINE = _CONFIG.clusters
CLUSTER_GATE_FILTER, CODEC_FILTER = ENGINE.http_options.http_filters
GATE_SCRIPT = Lua.of(CLUSTER_GATE_FILTER.typed_config).default_source_code.inline_string
USAGE_SCRIPT, LOOKUP_SCRIPT = read("usage.lua"), read("lookup.lua")
