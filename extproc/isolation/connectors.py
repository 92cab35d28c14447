"""What we know of vLLM's KV connectors, which copy cached blocks to other memory and build their own keys for them."""

from dataclasses import dataclass, field
from enum import Enum


class Salt(Enum):
    KEPT = "its keys cover the salt"
    IGNORED = "its keys are made of tokens alone"
    NEEDS_TAG = "it ignores the salt, but keys on the tag that saltgate-connector: lmcache-v1 adds"
    NOT_NEEDED = "it moves one request's blocks, and looks nothing up"


@dataclass(frozen=True)
class Known:
    salt: Salt
    modules: tuple[str | None, ...] = (None,)
    """None stands for vLLM's own. vLLM prefers the module's path, so under another one the name says nothing."""
    store_nothing: dict[str, object] = field(default_factory=dict)
    """Its switch in kv_transfer_params."""


ADP = "FusIOnXConnector"
LMCACHE_TAG = "lmcache.tag.saltgate"
LMCACHE_MODES_WITHOUT_TAGS = ("lmcache.use_layerwise", "lmcache.enable_blending")
_LMCACHE = "lmcache.integration.vllm."

CONNECTORS = {
    ADP: Known(Salt.KEPT, (None, "xkv_vllm_connector.fusionx_connector"), {"xkv_store": False}),
    "OffloadingConnector": Known(Salt.KEPT, store_nothing={"max_offload_tokens": 0}),
    "MooncakeStoreConnector": Known(Salt.KEPT, store_nothing={"max_offload_tokens": 0}),  # from vLLM 0.35
    "LMCacheMPConnector": Known(
        Salt.KEPT, (None, _LMCACHE + "lmcache_mp_connector"), {"lmcache.max_offload_tokens": 0}
    ),
    "SimpleCPUOffloadConnector": Known(Salt.KEPT),
    "UMBPStoreConnector": Known(Salt.KEPT),
    "LMCacheConnectorV1": Known(Salt.NEEDS_TAG, store_nothing={"lmcache.skip_save": True}),
    "LMCacheConnectorV1Dynamic": Known(
        Salt.NEEDS_TAG, (_LMCACHE + "lmcache_connector_v1",), {"lmcache.skip_save": True}
    ),
    "HF3FSKVConnector": Known(Salt.IGNORED),
    "ExampleConnector": Known(Salt.IGNORED),
    "NixlConnector": Known(Salt.NOT_NEEDED),
    "NixlPullConnector": Known(Salt.NOT_NEEDED),
    "NixlPushConnector": Known(Salt.NOT_NEEDED),
    "MooncakeConnector": Known(Salt.NOT_NEEDED),
    "MooncakePullConnector": Known(Salt.NOT_NEEDED),
}
STORE_NOTHING = {name: value for known in CONNECTORS.values() for name, value in known.store_nothing.items()}
"""All the switches at once. Each connector ignores those of the others."""
