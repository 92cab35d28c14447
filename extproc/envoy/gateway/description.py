"""A gateway, as gateway.yaml describes it. Each class is one mapping of that file, and an invalid one can't be built.

A value that could not take effect is a ValueError, whose sentence starts with the field's name.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from extproc.common.address import Address
from extproc.common.upstream import Upstream, parse_replicas
from extproc.envoy.gateway.tokens import Issuer
from extproc.isolation.endpoints import STORED_RESPONSES
from extproc.isolation.settings import SETTINGS, parse_setting
from extproc.tenants.file import check_model

Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]
FileName = Annotated[str, Meta(min_length=1)]
SETTING_NAMES = [name for name in SETTINGS if name != "shadow"]  # a dry run is for an Envoy that already serves
_HOST = re.compile(r"[\w.-]+|[0-9A-Fa-f:.]+", re.ASCII)


class Section(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """One mapping of the file."""


@contextmanager
def _field(name: str) -> Iterator[None]:
    """Puts a field's name before a parser's error, which continues a sentence."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _require_host(text: str) -> None:
    if not _HOST.fullmatch(text):
        raise ValueError("must name a host or an IP address")


def _require_address(name: str, text: str) -> None:
    with _field(name):
        _require_host(Address.parse_tcp(text).host)


class Tls(Section, frozen=True):
    cert: FileName
    key: FileName


class Replicas(Section, frozen=True, kw_only=True):
    """vLLM servers that have the same models."""

    upstreams: tuple[str, ...] = ()
    ca: FileName | None = None
    server_name: str | None = None
    """The name in their certificates, where that isn't the host in their URLs."""

    def __post_init__(self) -> None:
        if any(len(url.split()) != 1 for url in self.upstreams):
            raise ValueError("upstreams must have one URL in each item")
        with _field("upstreams"):
            has_tls = any(replica.ca for replica in parse_replicas(self.upstreams, None))
        for name, value in (("ca", self.ca), ("serverName", self.server_name)):
            if value is not None and not has_tls:
                raise ValueError(f"{name} has no effect unless one of the upstreams is https")
        if self.server_name is not None:
            with _field("serverName"):
                _require_host(self.server_name)

    def replicas(self, system_ca: Path | None = None) -> list[Upstream]:
        """The servers. Without `ca` and `system_ca`, this host's authorities are trusted."""
        ca = Path(self.ca) if self.ca else system_ca
        return [Upstream.parse(url.strip(), ca, self.server_name) for url in self.upstreams]


class Pool(Replicas, frozen=True, kw_only=True):
    """The servers of some models. Every other model goes to the gateway's own `upstreams`."""

    name: str
    models: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch("[a-z0-9][a-z0-9-]*", self.name) or self.name.split("-")[-1] == "pinned":
            raise ValueError("name must be lower-case letters, digits and hyphens, and its last word not 'pinned'")
        if not self.models or not self.upstreams:
            raise ValueError("models and upstreams must each list at least one")
        with _field("each of the models"):
            for model in self.models:
                check_model(model)


class Picker(Section, frozen=True):
    """An endpoint picker, such as llm-d's. Its certificate is not verified, since llm-d's signs its own."""

    host: str
    port: Annotated[int, Meta(ge=1, le=65535)] = 9002
    tls: bool = True

    def __post_init__(self) -> None:
        with _field("host"):
            _require_host(self.host)


class Usage(Section, frozen=True):
    enabled: bool = False
    listen: str | None = None

    def __post_init__(self) -> None:
        if self.listen is not None:
            _require_address("listen", self.listen)
            if not self.enabled:
                raise ValueError("listen has no effect without enabled: true")

    @property
    def address(self) -> Address | None:
        return Address.parse_tcp(self.listen or "127.0.0.1:9902") if self.enabled else None


class RateLimit(Section, frozen=True):
    """The shield for the sidecar. What is left out stays as in envoy.yaml."""

    burst: Count | None = None
    per_second: Count | None = None


class Sidecar(Section, frozen=True):
    listen: str | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    admin: str | None = None
    metrics_by_tenant: bool = False

    def __post_init__(self) -> None:
        if self.listen is not None:
            with _field("listen"):
                Address.parse(self.listen)
        if self.admin is not None:
            _require_address("admin", self.admin)

    @property
    def address(self) -> Address:
        """The address of the first worker."""
        return Address.parse(self.listen or "unix:/run/saltgate/sidecar.sock")

    @property
    def admin_address(self) -> Address | None:
        return Address.parse_tcp(self.admin) if self.admin else None


class Description(Replicas, frozen=True, kw_only=True):
    listen: str = "127.0.0.1:8443"
    tls: Tls | bool = True
    """True stands for a certificate from a CA of our own."""
    trusted_proxies: Annotated[int, Meta(ge=0, le=10)] | None = None
    settings: dict[str, Any] = {}
    pools: tuple[Pool, ...] = ()
    pinned_services: bool = False
    picker: Picker | None = None
    api_keys: bool | None = None
    jwt: tuple[Issuer, ...] = ()
    usage: Usage = Usage()
    rate_limit: RateLimit = RateLimit()
    sidecar: Sidecar = Sidecar()

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_address("listen", self.listen)
        self._check_settings()
        self._check_identity()
        self._check_pools()
        self._check_picker()
        self._check_pinned_services()
        self._check_ports()

    @property
    def address(self) -> Address:
        return Address.parse_tcp(self.listen)

    @property
    def proxies_in_front(self) -> int:
        if self.trusted_proxies is not None:
            return self.trusted_proxies
        return 0 if self.tls else 1

    @property
    def takes_keys(self) -> bool:
        return not self.jwt if self.api_keys is None else self.api_keys

    @property
    def stores_responses(self) -> bool:
        return STORED_RESPONSES in parse_setting("open", self.settings.get("open", "none"))

    @property
    def path_prefix(self) -> str:
        return str(parse_setting("path-prefix", self.settings.get("path-prefix", "none")))

    @property
    def clusters(self) -> dict[str, Replicas]:
        """Each group of servers, by the name of its cluster in Envoy."""
        return {"vllm": self, **{f"vllm-{pool.name}": pool for pool in self.pools}}

    def _check_settings(self) -> None:
        for name, text in self.settings.items():
            if name not in SETTING_NAMES:
                raise ValueError(f"settings has no field {name!r}. Its fields are {', '.join(SETTING_NAMES)}")
            if not isinstance(text, str):
                raise ValueError(f"settings.{name} must be text. Put it in quotes, with commas between several names")
            with _field(f"settings.{name}"):
                parse_setting(name, text)

    def _check_identity(self) -> None:
        if not self.jwt and not self.takes_keys:
            raise ValueError("apiKeys can't be false without jwt, or nobody could call")
        if not self.jwt and re.fullmatch(r"(.*,)?\s*token\s*(,.*)?", self.settings.get("tenant", "")):
            raise ValueError("settings.tenant can't take tokens without jwt")
        for name in ("tenant", "user"):
            if self.jwt and name in self.settings:
                raise ValueError(f"settings.{name} has no effect beside jwt. Remove it, and use jwt's {name}Claim")

    def _check_pools(self) -> None:
        if self.pools and not self.upstreams:
            raise ValueError("upstreams must name the servers of the models that are in none of the pools")
        names = [f"the name {pool.name!r}" for pool in self.pools]
        models = [f"the model {model!r}" for pool in self.pools for model in pool.models]
        for what, count in Counter(names + models).items():
            if count > 1:
                raise ValueError(f"pools has {what} more than once")

    def _check_picker(self) -> None:
        if not self.picker:
            return
        if self.stores_responses:
            raise ValueError("picker and stored_responses in settings.open both choose the replica. Remove one")
        if not self.upstreams:
            raise ValueError("upstreams must name the picker's servers, from which the sidecar reads the models")
        if len({replica.tls_name if replica.ca else None for replica in self.replicas()}) > 1:
            raise ValueError("upstreams beside picker must all be http, or all https with one serverName")

    def _check_pinned_services(self) -> None:
        if not self.pinned_services:
            return
        if not self.stores_responses:
            raise ValueError("pinnedServices has no effect unless settings.open has stored_responses")
        hosts = [replica.address.host for replica in self.replicas()]
        if not hosts or any("." in host or ":" in host for host in hosts):
            raise ValueError("pinnedServices needs upstreams whose hosts are names of Services, without dots")

    def _check_ports(self) -> None:
        addresses = {"listen": self.address, "usage.listen": self.usage.address}
        addresses["sidecar.admin"] = self.sidecar.admin_address
        taken: dict[Address, str] = {}
        for name, address in addresses.items():
            if address and taken.setdefault(address, name) != name:
                raise ValueError(f"{name} and {taken[address]} are both {address}")
