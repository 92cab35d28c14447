"""Whom a JWT stands for. Envoy verifies the token, and this module reads the result.

1. Envoy copies the first credential that is shaped like a token into TOKEN_HEADER, and verifies that header alone.
2. It writes a good token's claims into metadata, where no client can write. Their key there is the issuer's `Grant`,
   which says what that issuer may name. So a request with an API key carries no list of issuers.
3. It passes a bad token on without claims, so that an API key can get by as well. Refusing that token is left to us.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote

import msgspec
from msgspec import Struct

from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request

NAMESPACE = "envoy.filters.http.jwt_authn"
TOKEN_HEADER = "x-saltgate-token"
GRANT_PREFIX = "saltgate:"
FAILURE_KEY = "saltgate-failure"
SHAPE = r"e[wy][-\w=]+\.[-\w=]+\.[-\w=]*"
"""Three parts in base64url, of which the first begins a JSON object. A placeholder such as `not.a.key` doesn't."""
_SHAPE = re.compile(SHAPE.encode())
_NO_KEYS = "Jwks remote fetch is failed"  # Envoy's words
_QUALIFIED = "iss="


@dataclass(frozen=True, slots=True)
class Tokens:
    """The setting that takes tenants from tokens."""

    or_api_keys: bool


class Grant(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one issuer's tokens may name. A claim is the list of names that leads to it."""

    issuer: str
    tenant: str = ""
    tenant_claim: tuple[str, ...] = ()
    user_claim: tuple[str, ...] = ()
    plain_users: bool = False
    """Whether its users' ids stand as they are. Two issuers may both have a user 42, so only one can have this."""

    def __post_init__(self) -> None:
        if not self.issuer or bool(self.tenant) == bool(self.tenant_claim):
            raise ValueError("it needs an issuer, and one of tenant and tenant_claim")

    def as_key(self) -> str:
        return GRANT_PREFIX + msgspec.json.encode(self).decode()


@lru_cache(4096)
def parse_grant(key: str) -> Grant:
    try:
        return msgspec.json.decode(key.removeprefix(GRANT_PREFIX), type=Grant)
    except msgspec.DecodeError as error:
        message = (
            f"Envoy is set up wrongly: a payload_in_metadata that starts with {GRANT_PREFIX} is no grant: {error}."
        )
        raise Refusal(500, "bad_setting", message) from None


def is_token(credential: bytes) -> bool:
    return b"." in credential and _SHAPE.fullmatch(credential) is not None


def caller_of(token: bytes, request: Request) -> tuple[str, str | None]:
    """The tenant and the user of a token, if it is the one that Envoy has verified."""
    grant, claims = _verified(token, request)
    tenants = [grant.tenant] if grant.tenant else _ids(claims, grant.tenant_claim)
    if len(tenants) > 1:
        raise Refusal(401, "several_tenants", "This token names several tenants. Get a token for one of them.")
    if not tenants:
        raise Refusal(401, "no_identity", "This token names no tenant. Its claim must hold one non-empty string.")
    users = _ids(claims, grant.user_claim) if grant.user_claim else []
    return tenants[0], _user(grant, users[0]) if len(users) == 1 else None


def _verified(token: bytes, request: Request) -> tuple[Grant, Mapping[str, object]]:
    is_ours = list(request.headers.get(TOKEN_HEADER, ())) == [token]
    results = _mapping(request.metadata.get(NAMESPACE)) if is_ours else {}
    keys = [key for key in results if key.startswith(GRANT_PREFIX)]
    if len(keys) == 1:
        grant, claims = parse_grant(keys[0]), _mapping(results[keys[0]])
        if claims.get("iss") == grant.issuer:
            return grant, claims
    # Envoy's reasons are fixed texts. It gives none for a token that belongs to no issuer.
    reason = _mapping(results.get(FAILURE_KEY)).get("message", "it is from no issuer that this service knows")
    if reason == _NO_KEYS:
        raise Refusal(503, "no_issuer_keys", "The gateway can't get the keys of this token's issuer. Try again.")
    raise Refusal(401, "bad_token", f"This token is not valid: {reason}. Get a new one.")


def _mapping(value: object) -> Mapping[str, object]:
    """A claim as a dict, which is empty if it is no object. Protobuf's Struct passes for one, but has no `get`."""
    return dict(value.items()) if isinstance(value, Mapping) else {}


def _ids(claims: Mapping[str, object], path: Sequence[str]) -> list[str]:
    """The ids in a claim, or none if any of them is unfit. Envoy rounds large numbers, so an id must be a string."""
    value: object = claims
    for name in path:
        value = _mapping(value).get(name)
    if isinstance(value, Mapping):
        # Keycloak's form is {"acme": {...}}. Read like that, {"id": "acme"} would make every customer the tenant "id".
        found = list(value) if all(isinstance(details, Mapping) for details in value.values()) else []
    elif isinstance(value, Sequence) and not isinstance(value, str):
        found = list(value)
    else:
        found = [value]
    return found if all(isinstance(name, str) and name for name in found) else []


def _user(grant: Grant, name: str) -> str:
    """A user's id, qualified by the issuer unless its ids are plain.

    A plain id that looks like a qualified one is qualified too, so that no issuer can name another's user.
    """
    if grant.plain_users and not name.startswith(_QUALIFIED):
        return name
    return f"{_QUALIFIED}{quote(grant.issuer, safe=':/')} {name}"
