"""The rules on vLLM's --kv-transfer-config: whether each connector keeps tenants apart."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import msgspec

from extproc.check.findings import ERROR, UNPROVEN, WARNING, Finding, Place, rule
from extproc.isolation.connectors import ADP, CONNECTORS, LMCACHE_MODES_WITHOUT_TAGS, Salt
from extproc.isolation.scope import Scope
from extproc.isolation.settings import Settings


class GuardedRoute(Protocol):
    """A route to vLLM in Envoy's config, with the settings that saltgate has on it."""

    @property
    def route(self) -> Place: ...
    @property
    def settings(self) -> Settings: ...


class Connector(msgspec.Struct):
    kv_connector: str
    kv_connector_module_path: str | None = None
    kv_connector_extra_config: dict[str, Any] = {}
    behind_proxy: bool = False
    """Whether it stands beside a connector that needs a proxy to write kv_transfer_params. `parse` sets it."""

    @property
    def salt(self) -> Salt | None:
        """What a connector of this name does with it."""
        known = CONNECTORS.get(self.kv_connector)
        return known.salt if known else None

    @property
    def parts(self) -> list["Connector"]:
        if self.kv_connector != "MultiConnector" or self.kv_connector_module_path is not None:
            return [self]
        inner = msgspec.convert(self.kv_connector_extra_config.get("connectors"), list[Connector])
        return [part for each in inner for part in each.parts]


def parse(text: str) -> list[Connector]:
    try:
        parts = msgspec.json.decode(text, type=Connector).parts
    except msgspec.DecodeError as error:
        raise ValueError(f"must name the connector as vLLM's JSON does: {error}") from None
    proxied = any(part.salt is Salt.NOT_NEEDED for part in parts)
    return [msgspec.structs.replace(part, behind_proxy=proxied) for part in parts]


CONNECTOR_IGNORES_SALT = rule(
    "connector-ignores-salt",
    ERROR,
    "This connector keys blocks by tokens alone, so tenants hit each other's prompts whatever the salt.",
    "Use one that keeps the salt: LMCacheMPConnector, OffloadingConnector or MooncakeStoreConnector.",
)
UNKNOWN_CONNECTOR = rule(
    "unknown-connector",
    UNPROVEN,
    "It isn't known whether this connector keeps the salt.",
    "Run `saltgate verify` with --save, restart vLLM, and run it with --resume.",
)
TRANSFER_PROXY = rule(
    "transfer-proxy",
    WARNING,
    "This connector moves one request's blocks, steered by a proxy that check can't see.",
    "Put that proxy after saltgate, and run `saltgate verify` to see that it passes the salt on.",
)
RETURNS_ADDRESS = rule(
    "returns-address",
    ERROR,
    "With bidirectional_kv_xfer, a request that saltgate keeps out of external caches pins its blocks, and its reply "
    "gives the client an internal host, a port and block ids.",
    "Turn bidirectional_kv_xfer off.",
)
KEY_NAMESPACE = rule(
    "key-namespace", ERROR, "The connector takes text of at most 64 bytes as key_namespace.", "Shorten it."
)
UNSALTED_ROUTE = rule(
    "unsalted-route",
    WARNING,
    "With require_cache_salt, this route at scope none gets nothing from the external cache.",
    "Accept that, or turn require_cache_salt off.",
)
REQUIRE_CACHE_SALT = rule(
    "require-cache-salt",
    WARNING,
    "A request that reaches vLLM without a salt would read and write the shared external cache.",
    "Set require_cache_salt: true in kv_connector_extra_config.",
)


def check(connector: Connector, paths: Sequence[GuardedRoute]) -> Iterator[Finding]:
    name, extra = connector.kv_connector, connector.kv_connector_extra_config
    place = f"--kv-transfer-config[{name}]"
    if connector.salt is Salt.IGNORED:
        yield CONNECTOR_IGNORES_SALT.at(place)
    elif name not in CONNECTORS or connector.kv_connector_module_path not in CONNECTORS[name].modules:
        yield UNKNOWN_CONNECTOR.at(place)
    elif connector.salt is Salt.NOT_NEEDED:
        yield TRANSFER_PROXY.at(place)
    if name.startswith("Nixl") and extra.get("bidirectional_kv_xfer"):
        yield RETURNS_ADDRESS.at(place)
    if connector.salt is Salt.NEEDS_TAG:
        yield from _lmcache_v1(connector, paths, place)
    namespace = extra.get("key_namespace") or ""
    if not isinstance(namespace, str) or len(namespace.encode()) > 64:
        yield KEY_NAMESPACE.at(place)
    if name == ADP:
        unsalted = [path for path in paths if path.settings.scope is Scope.none]
        if extra.get("require_cache_salt") is True:
            yield from (UNSALTED_ROUTE.at(path.route) for path in unsalted)
        elif not unsalted:
            yield REQUIRE_CACHE_SALT.at(place)


LMCACHE_MODE = rule(
    "lmcache-mode",
    ERROR,
    "In layerwise and blending mode, LMCache stores blocks without saltgate's tag.",
    "Set lmcache.use_layerwise and lmcache.enable_blending to false, or use LMCacheMPConnector.",
)
UNKNOWN_LMCACHE_MODE = rule(
    "unknown-lmcache-mode",
    UNPROVEN,
    "LMCache's own file or variables may turn on layerwise or blending mode, which lose saltgate's tag.",
    "Set lmcache.use_layerwise and lmcache.enable_blending to false in kv_connector_extra_config.",
)
LMCACHE_STORAGE = rule(
    "lmcache-storage",
    WARNING,
    "The tag is in LMCache's keys, but the config doesn't show whether its storage backend uses the whole key.",
    "Run `saltgate verify` with --save, restart vLLM, and run it with --resume.",
)


def _lmcache_v1(connector: Connector, paths: Sequence[GuardedRoute], place: str) -> Iterator[Finding]:
    # A route at scope none counts too: it salts for a tenant or a client that asks for a narrower scope.
    untagged = [path.route.place for path in paths if path.settings.connector != "lmcache-v1"]
    modes = [connector.kv_connector_extra_config.get(name) for name in LMCACHE_MODES_WITHOUT_TAGS]
    if untagged:
        yield CONNECTOR_IGNORES_SALT.at(place, f"{untagged[0]} lacks saltgate-connector: lmcache-v1.")
    elif any(mode is True for mode in modes):
        yield LMCACHE_MODE.at(place)
    elif any(mode is not False for mode in modes):
        yield UNKNOWN_LMCACHE_MODE.at(place)
    elif connector.behind_proxy:
        yield UNKNOWN_CONNECTOR.at(place, "The proxy between prefill and decode may overwrite the tag.")
    else:
        yield LMCACHE_STORAGE.at(place)
