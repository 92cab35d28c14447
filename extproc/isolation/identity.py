"""Who sent the request: from an API key, a token, or what else Envoy has already verified."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Final, Literal

from msgspec import Struct

from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Scope
from extproc.isolation.tokens import Tokens, caller_of, is_token

KEY_ID_LENGTH = 12
GENERATED_KEY = re.compile(r"sg-[A-Za-z0-9_-]{43}")
KEY_HEADERS = ("authorization", "x-api-key", "api-key")
ALL_MODELS: Final = "all"
UNLIMITED = math.inf
"""The rate of a tenant that has none."""
_DISTINCT_KEY_BYTES = 16  # a shorter key could be part of any header by chance


class Policy(Struct, frozen=True):
    """What the tenants file says about one tenant."""

    scope: Scope | None = None
    """None leaves it to the defaults."""
    epoch: int = 0
    disabled: bool = False
    models: tuple[str, ...] | None = None
    """None allows the common models."""
    audit: bool = False
    weight: float | None = None
    """None leaves it to the defaults."""
    rate: float | None = None
    """None leaves it to the defaults."""
    former_models: tuple[str, ...] = ()
    """What removed tenants of this name had listed. It grants nothing."""


class Defaults(Struct, frozen=True):
    """The values that a tenant inherits. They also hold for a tenant that Envoy names and that has no entry."""

    models: tuple[str, ...] | Literal["all"] | None = None
    """The common models. None stands for vLLM's base models."""
    scope: Scope = Scope.none
    unlisted: Literal["admit", "refuse"] = "admit"
    weight: float = 1
    """A tenant's share of a busy engine, relative to the others'."""
    rate: float = UNLIMITED
    """Requests a second."""


class Key(Struct, frozen=True):
    """Whom an API key stands for."""

    tenant: str
    user: str | None = None
    user_header: str | None = None
    label: str | None = None
    created: date | None = None
    expires: date | None = None
    """It stops working at the start of this day, UTC."""

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and self.expires <= today()


@dataclass(frozen=True)
class Tenants:
    policies: Mapping[str, Policy] = field(default_factory=dict)
    keys: Mapping[str, Key] = field(default_factory=dict, repr=False)
    """By key_hash()."""
    defaults: Defaults = field(default_factory=Defaults)
    removed: Mapping[str, Policy] = field(default_factory=dict)
    """The names that are out of use, each with what its next owner starts from."""

    @cached_property
    def listed_models(self) -> frozenset[str]:
        """The models that may be somebody's adapter, also where that tenant has been removed."""
        policies = (*self.policies.values(), *self.removed.values())
        return frozenset(name for policy in policies for name in (*(policy.models or ()), *policy.former_models))

    def welcomes(self, tenant: str) -> bool:
        """Whether a tenant that Envoy names may be served.

        A token may outlive its tenant, so a removed name is refused even where unlisted tenants are admitted.
        """
        return tenant in self.policies or (self.defaults.unlisted == "admit" and tenant not in self.removed)


class Identity(Struct, frozen=True):
    tenant: str
    user: str | None = None
    policy: Policy = Policy()
    scope: Scope = Scope.none
    """The tenant's own choice, or else the default's."""
    key_id: str | None = None
    headers: tuple[str, ...] = ()
    """Those that hold the caller's key or name its user."""
    is_expired: bool = False
    is_unwelcome: bool = False
    """It has been removed, or has no entry in a tenants file that refuses such tenants."""
    weight: float = 1
    rate: float = UNLIMITED

    def for_the_marker(self) -> dict[str, str | bool]:
        values = {"tenant": self.tenant, "user": self.user, "key": self.key_id}
        return {name: value for name, value in values.items() if value}


@dataclass(frozen=True, slots=True)
class Source:
    """Where Envoy puts an id."""

    kind: str
    names: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Source":
        kind, _, rest = text.partition(":")
        match kind, rest.split():
            case ("metadata", [_, _, *_] as names) | ("attribute", [_] as names):
                return cls(kind, tuple(names))
            case "header", [name]:
                return cls(kind, (header_name(name),))
        raise ValueError("must be a source: metadata:NAMESPACE KEY [KEY...], attribute:NAME or header:NAME")

    def read(self, request: Request) -> str | None:
        if self.kind == "header":
            return request.text(self.names[0])
        value: object = request.metadata if self.kind == "metadata" else request.attributes
        for name in self.names:
            if not isinstance(value, Mapping) or name not in value:
                return None
            value = value[name]
        # Envoy turns numbers into doubles, so two large numeric ids could collide.
        return value if isinstance(value, str) and value else None


def header_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", text):
        raise ValueError("must name a header, in letters, digits and hyphens")
    if text.lower() in ("authorization", "x-api-key", "host"):
        raise ValueError("must name a header that holds an id, not a credential or the host")
    return text.lower()


def today() -> date:
    return datetime.now(UTC).date()


def key_hash(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def identify(
    request: Request, tenants: Tenants, tenant_source: Source | Tokens | None, user_source: Source | None
) -> Identity:
    """Finds who sent the request. Without a `tenant_source`, the tenant comes from an API key."""
    if not isinstance(tenant_source, Source):
        key_id, key, headers = _by_credentials(request, tenants, tenant_source)
    elif tenant := tenant_source.read(request):
        key_id, key, headers = None, Key(tenant), []
    else:
        raise Refusal(401, "no_identity", "These credentials name no tenant. Its id must be one non-empty string.")

    user = key.user
    if key.user_header:
        user = request.text(key.user_header)
        headers.append(key.user_header)
    elif user is None and user_source:
        user = user_source.read(request)
    policy, defaults = tenants.policies.get(key.tenant) or Policy(), tenants.defaults
    return Identity(
        key.tenant,
        user,
        policy,
        scope=defaults.scope if policy.scope is None else policy.scope,
        key_id=key_id,
        headers=tuple(headers),
        is_expired=key.is_expired,
        is_unwelcome=not tenants.welcomes(key.tenant),
        weight=policy.weight or defaults.weight,
        rate=policy.rate or defaults.rate,
    )


def _by_credentials(request: Request, tenants: Tenants, tokens: Tokens | None) -> tuple[str | None, Key, list[str]]:
    """The API key's id if there is one, whom the credentials stand for, and the headers that hold them.

    What is neither a known key nor shaped like a token is a placeholder, which SDKs send in their unused header.
    """
    takes_keys = tokens is None or tokens.or_api_keys
    known: dict[str, bytes] = {}  # by their hashes: looking one up leaks no timing that helps to guess a key
    token = None
    headers: list[str] = []
    for value in _credentials(request):
        if takes_keys and (digest := key_hash(value)) in tenants.keys:
            known[digest] = value
        elif tokens and is_token(value):
            if token not in (None, value):
                raise Refusal(401, "ambiguous_key", "The headers hold different tokens. Send one.")
            token = value
        else:
            continue
        headers += _headers_with(value, request)

    if known:
        digest = _key_in_force(known, tenants)
        key = tenants.keys[digest]
        return digest[:KEY_ID_LENGTH], _with_token(key, token, request) if token else key, headers
    if token:
        return None, Key(*caller_of(token, request)), headers
    if tokens is None:
        raise Refusal(401, "no_key", "No valid API key. Send yours as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
    wanted = "API key or token" if takes_keys else "token"
    raise Refusal(401, "no_key", f"No valid {wanted}. Send yours after 'Authorization: Bearer', or in 'x-api-key'.")


def _with_token(key: Key, token: bytes, request: Request) -> Key:
    """The caller of a request that has both a key and a token.

    Both must be good, and they must agree. The token names the user if the key doesn't.
    """
    tenant, user = caller_of(token, request)
    keys_user = request.text(key.user_header) if key.user_header else key.user
    if tenant != key.tenant or keys_user not in (None, user):
        raise Refusal(401, "ambiguous_key", "The headers hold a key and a token of different callers. Send one.")
    return key if keys_user else Key(tenant, user, expires=key.expires)


def _credentials(request: Request) -> list[bytes]:
    values = []
    for name in KEY_HEADERS:
        if name not in request.headers:
            continue
        value, *repeats = request.headers[name]
        if repeats:
            raise Refusal(401, "ambiguous_key", f"Send the {name} header once.")
        if name == "authorization":
            value = value[7:].strip() if value[:7].lower() == b"bearer " else b""
        if value:
            values.append(value)
    return values


def _key_in_force(known: Mapping[str, bytes], tenants: Tenants) -> str:
    if len(known) == 1:
        return next(iter(known))
    keys = [tenants.keys[digest] for digest in known]
    if len({(key.tenant, key.user, key.user_header) for key in keys}) > 1:
        raise Refusal(401, "ambiguous_key", "The headers hold keys of different callers. Send one.")
    return min(known, key=lambda digest: tenants.keys[digest].is_expired)


def _headers_with(secret: bytes, request: Request) -> list[str]:
    is_distinct = len(secret) >= _DISTINCT_KEY_BYTES
    names = []
    for name, values in request.headers.items():
        for value in values:
            if secret in value and (is_distinct or secret in value.split()):
                names.append(name)
    return names
