"""The blocks of envoy/envoy.yaml that `patch` copies. They are written there and nowhere else."""

from importlib import resources

import yaml

from extproc.patch.tree import Json, named

TYPE = "type.googleapis.com/envoy.extensions."
HTTP_OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"

_SHIPPED = yaml.load(resources.files("extproc.local").joinpath("envoy.yaml").read_bytes(), yaml.CSafeLoader)
LISTENER: Json = _SHIPPED["static_resources"]["listeners"][0]
NETWORK_FILTER: Json = LISTENER["filter_chains"][0]["filters"][0]
MANAGER: Json = NETWORK_FILTER["typed_config"]
HOST: Json = MANAGER["route_config"]["virtual_hosts"][0]
ACTION: Json = HOST["routes"][0]["route"]
EXT_PROC = named(MANAGER["http_filters"], "envoy.filters.http.ext_proc")
GATE = named(MANAGER["http_filters"], "saltgate.gate")
ROUTER = named(MANAGER["http_filters"], "envoy.filters.http.router")
SIDECAR = named(_SHIPPED["static_resources"]["clusters"], "saltgate")
ENGINE = named(_SHIPPED["static_resources"]["clusters"], "vllm")
CLUSTER_GATE, CODEC = ENGINE["typed_extension_protocol_options"][HTTP_OPTIONS]["http_filters"]
LARGEST_BODY: int = MANAGER["http2_protocol_options"]["initial_stream_window_size"]
