"""Who sent the request: from an API key, or from what Envoy has already verified."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from msgspec import Struct

from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.scope import Scope

KEY_ID_LENGTH = 12
GENERATED_KEY = re.compile(r"sg-[A-Za-z0-9_-]{43}")


class Policy(Struct, frozen=True):
    """What the tenants file says about one tenant."""

    scope: Scope = Scope.none
    epoch: int = 0
    disabled: bool = False
    models: tuple[str, ...] | None = None
    """None allows any."""
    audit: bool = False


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


@dataclass(frozen=True, slots=True)
class Tenants:
    policies: Mapping[str, Policy] = field(default_factory=dict)
    keys: Mapping[str, Key] = field(default_factory=dict, repr=False)
    """By key_hash()."""


class Identity(Struct, frozen=True):
    tenant: str
    user: str | None = None
    policy: Policy = Policy()
    key_id: str | None = None
    user_header: str | None = None
    is_expired: bool = False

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


def identify(request: Request, tenants: Tenants, tenant_source: Source | None, user_source: Source | None) -> Identity:
    """Without a `tenant_source` the tenant comes from an API key."""
    if tenant_source is None:
        key_id, key = _known_key(request, tenants)
    elif tenant := tenant_source.read(request):
        key_id, key = None, Key(tenant)
    else:
        raise Refusal(401, "no_identity", "These credentials name no tenant. Its id must be one non-empty string.")

    policy = tenants.policies.get(key.tenant) or Policy()
    user = key.user
    if key.user_header:
        user = request.text(key.user_header)
    elif user is None and user_source:
        user = user_source.read(request)
    return Identity(key.tenant, user, policy, key_id, key.user_header, key.is_expired)


def _known_key(request: Request, tenants: Tenants) -> tuple[str, Key]:
    bearers, api_keys = request.headers.get("authorization", ()), request.headers.get("x-api-key", ())
    if len(bearers) > 1 or len(api_keys) > 1:
        raise Refusal(401, "ambiguous_key", "Send the Authorization or x-api-key header once.")
    offered = [value[7:].strip() for value in bearers if value[:7].lower() == b"bearer "] + list(api_keys)
    # Looking up a hash leaks no timing that helps to guess a key.
    known = [digest for digest in map(key_hash, filter(None, offered)) if digest in tenants.keys]
    if not known:
        raise Refusal(401, "no_key", "No valid API key. Send yours as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
    if len(known) > 1:
        if len({(key.tenant, key.user, key.user_header) for key in (tenants.keys[each] for each in known)}) > 1:
            raise Refusal(401, "ambiguous_key", "Authorization and x-api-key hold keys of different callers. Send one.")
        known.sort(key=lambda digest: tenants.keys[digest].is_expired)
    return known[0][:KEY_ID_LENGTH], tenants.keys[known[0]]
