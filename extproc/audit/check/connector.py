"""vLLM's --kv-transfer-config."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from extproc.audit.check.rules import Finding, found
from extproc.audit.check.ways import Way
from extproc.isolation.scope import Scope

_IGNORE_THE_SALT = ("LMCacheConnectorV1", "HF3FSKVConnector", "ExampleConnector")
_KEEP_THE_SALT = ("LMCacheMPConnector", "OffloadingConnector", "MooncakeStoreConnector")
_ADP = "FusIOnXConnector"


class Connector(msgspec.Struct):
    kv_connector: str
    kv_connector_module_path: str | None = None
    kv_connector_extra_config: dict[str, Any] = {}

    @property
    def parts(self) -> list["Connector"]:
        if self.kv_connector != "MultiConnector":
            return [self]
        inner = msgspec.convert(self.kv_connector_extra_config.get("connectors"), list[Connector])
        return [part for each in inner for part in each.parts]


def parse(text: str) -> list[Connector]:
    try:
        return msgspec.json.decode(text, type=Connector).parts
    except msgspec.DecodeError as error:
        raise ValueError(f"must be the JSON that vLLM gets: {error}") from None


def check(connector: Connector, ways: Sequence[Way]) -> Iterator[Finding]:
    name, extra = connector.kv_connector, connector.kv_connector_extra_config
    place = f"--kv-transfer-config[{name}]"
    if name in _IGNORE_THE_SALT:
        yield found("connector-ignores-salt", place)
    elif name != _ADP and (name not in _KEEP_THE_SALT or connector.kv_connector_module_path):
        yield found("unknown-connector", place)
    namespace = extra.get("key_namespace") or ""
    if not isinstance(namespace, str) or len(namespace.encode()) > 64:
        yield found("key-namespace", place)
    if name == _ADP:
        unsalted = [way for way in ways if way.settings().scope is Scope.none]
        if extra.get("require_cache_salt") is True:
            yield from (found("unsalted-route", way.route.place) for way in unsalted)
        elif not unsalted:
            yield found("require-cache-salt", place)
