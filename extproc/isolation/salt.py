"""The salt. External caches hold data under it, so the formula is a stored format and must never change.

    salt = base64url_without_padding(HMAC-SHA256(secret, utf8("v1|" + deployment + "|" + scope + "|" + scope_id)))

`scope` has "@EPOCH" after it for a tenant whose epoch is above 0. Neither it nor the deployment can hold "|", and ids
that are joined with "/" are percent-encoded, so two different callers never give one message.
"""

import base64
import hmac
import re
import secrets
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal
from urllib.parse import quote

from extproc.isolation.identity import Identity
from extproc.isolation.scope import Scope

Purpose = Literal["fingerprint", "affinity", "media", "trailer", "response", "lmcache"]


@dataclass(frozen=True, slots=True)
class Secret:
    _key: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if len(self._key) < 32:
            raise ValueError("must be at least 64 hex digits (32 bytes)")

    @classmethod
    def from_hex(cls, text: str) -> "Secret":
        if not re.fullmatch(r"\s*([0-9a-fA-F]{2})*\s*", text):
            raise ValueError("must be an even number of hex digits, on one line, and nothing else")
        return cls(bytes.fromhex(text.strip()))

    @property
    def fingerprint(self) -> str:
        """Tells two secrets apart, and gives neither away."""
        return self.keyed("fingerprint").hex()[:12]

    def keyed(self, purpose: Purpose, *parts: str) -> bytes:
        """An HMAC of the purpose and of each part with its length. All that the secret gives besides the salt uses it.

        No purpose starts like another or with "v1|", so no such message equals another's, or a salt's.
        """
        mac = hmac.new(self._key, purpose.encode(), "sha256")
        for part in parts:
            data = part.encode(errors="surrogatepass")  # JSON can spell half a pair
            mac.update(len(data).to_bytes(8))
            mac.update(data)
        return mac.digest()


def message(deployment: str, scope: Scope, identity: Identity, session: str | None) -> str:
    match scope, identity.user, session:
        case Scope.tenant, _, _:
            scope_id = identity.tenant
        case Scope.user, str(user), _:
            scope_id = _join(identity.tenant, user)
        case Scope.session, user, str(session):
            scope_id = _join(identity.tenant, user or "", session)
        case _:
            raise ValueError("This scope has no id for this caller.")
    epoch = f"@{identity.policy.epoch}" if identity.policy.epoch else ""
    return f"v1|{deployment}|{scope.name}{epoch}|{scope_id}"


def _join(*ids: str) -> str:
    return "/".join(quote(text, safe="") for text in ids)


def derive(secret: Secret, deployment: str, scope: Scope, identity: Identity, session: str | None) -> str | None:
    """The salt, or None for scope `none` and for nothing else."""
    if scope is Scope.none:
        return None
    if scope is Scope.request:
        return _encode(secrets.token_bytes(32))
    return _salt_of(secret._key, message(deployment, scope, identity, session))


@lru_cache(128)  # few, since a user's id can be as long as a header
def _salt_of(key: bytes, text: str) -> str:
    return _encode(hmac.digest(key, text.encode(), "sha256"))


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()
