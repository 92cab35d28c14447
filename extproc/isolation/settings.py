"""The saltgate-* settings, which Envoy sends with each call as gRPC metadata."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from extproc.isolation.endpoints import OPENABLE, PRIORITY
from extproc.isolation.identity import Source
from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope
from extproc.isolation.tokens import Tokens

PREFIX = "saltgate-"
REHEARSAL_HEADERS = ("x-saltgate-tenant", "x-saltgate-user")
"""A dry run gets a mirrored request, which has no metadata. Envoy writes the ids from there into these."""


def _deployment(text: str) -> str:
    if "|" in text:
        raise ValueError("may not hold '|'")
    return text


def _tenant(text: str) -> Source | Tokens | None:
    credentials = {word.strip() for word in text.split(",")}
    if not credentials <= {"api-key", "token"}:
        return Source.parse(text)
    return Tokens(or_api_keys="api-key" in credentials) if "token" in credentials else None


def _one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(f"must be {', '.join(words[:-1])} or {words[-1]}")
        return text

    return parse


def _names(text: str) -> frozenset[str]:
    names = frozenset() if text == "none" else frozenset(name.strip() for name in text.split(","))
    if any(len(name.split()) != 1 for name in names):
        raise ValueError("must be a list with one name between commas, or none")
    return names


def _open(text: str) -> frozenset[str]:
    if not (names := _names(text)).issubset(OPENABLE):
        raise ValueError(f"must be a comma list of {', '.join(OPENABLE)}, or none")
    return names


def _path_prefix(text: str) -> str:
    if text != "none" and not re.fullmatch(r"(/[^/?#\s]+)*/?", text):
        raise ValueError("must be a path such as /llm, or none")
    return "" if text == "none" else text.rstrip("/")


class Setting(NamedTuple):
    parse: Callable[[str], Any]
    help: str


SETTINGS = {
    "deployment": Setting(_deployment, "The name that all salts are derived under. [default: prod]"),
    "tenant": Setting(
        _tenant, "Where the tenant comes from: api-key, token, both with a comma, or a source. [default: api-key]"
    ),
    "user": Setting(lambda text: None if text == "none" else Source.parse(text), "The source of the user."),
    "scope": Setting(Scope.parse, "none, tenant, user, session or request. [default: tenant]"),
    "client-salt": Setting(
        _one_of("drop", "narrow"), "drop a client's cache_salt, or narrow to it as a session. [default: drop]"
    ),
    "open": Setting(_open, f"What to open: a comma list of {', '.join(OPENABLE)}."),
    "drop": Setting(_names, "Further top-level fields to drop: a comma list."),
    "path-prefix": Setting(_path_prefix, "The path prefix that the route rewrites away."),
    "media": Setting(
        _one_of("strict", "scoped", "shared"),
        "strict keeps media apart or refuses them, scoped passes what it can't, shared does neither. [default: strict]",
    ),
    "connector": Setting(
        _one_of("salted", "lmcache-v1"), "salted, or lmcache-v1 to tag requests for that connector. [default: salted]"
    ),
    "shadow": Setting(lambda text: _one_of("true", "false")(text) == "true", "A dry run, which admits nothing."),
}


def parse_setting(name: str, text: str) -> Any:
    """One setting's value. The ValueError's text continues a sentence that starts with the setting's name."""
    if name not in SETTINGS:
        raise ValueError(f"is not a setting; there are {', '.join(PREFIX + known for known in SETTINGS)}")
    if not text.strip() or "%" in text or not text.isprintable():
        raise ValueError("must be printable text, not empty and without '%', which Envoy reads as a format string")
    return SETTINGS[name].parse(text.strip())


def _rehearsed(source: Source, header: str) -> Source:
    return source if source.kind == "header" else Source("header", (header,))


@dataclass(frozen=True, slots=True)
class Settings:
    deployment: str = "prod"
    tenant: Source | Tokens | None = None
    """None stands for api-key."""
    user: Source | None = None
    scope: Scope = Scope.tenant
    client_salt: str = "drop"
    open: frozenset[str] = frozenset()
    drop: frozenset[str] = frozenset()
    path_prefix: str = ""
    media: str = "strict"
    connector: str = "salted"
    shadow: bool = False

    @property
    def dropped(self) -> frozenset[str]:
        """The fields that these settings drop. With `priority` a client could put itself before other tenants."""
        return self.drop if PRIORITY in self.open else self.drop | {PRIORITY}

    @property
    def reads_credentials(self) -> bool:
        """Whether the tenant comes from the headers that hold a key or a token."""
        return not isinstance(self.tenant, Source)

    @property
    def envoys_sources(self) -> list[Source]:
        return [source for source in (self.tenant, self.user) if isinstance(source, Source)]

    def sources(self) -> tuple[Source | Tokens | None, Source | None]:
        """Where the tenant's id and the user's id come from."""
        if not self.shadow:
            return self.tenant, self.user
        tenant_header, user_header = REHEARSAL_HEADERS
        tenant = _rehearsed(self.tenant, tenant_header) if isinstance(self.tenant, Source) else self.tenant
        return tenant, self.user and _rehearsed(self.user, user_header)

    def override(self, metadata: Iterable[tuple[str, str]]) -> "Settings":
        """These settings with the saltgate-* entries of `metadata` laid over them."""
        changes: dict[str, Any] = {}
        for key, text in metadata:
            if not key.startswith(("saltgate-", "saltgate_")):  # the second is a slip that must not pass unseen
                continue
            name = key.removeprefix(PREFIX)
            try:
                value = parse_setting(name, text)
                if changes.setdefault(name.replace("-", "_"), value) != value:
                    raise ValueError("is set twice")
            except ValueError as error:
                raise Refusal(500, "bad_setting", f"Envoy is set up wrongly: {key} {error}.") from None
        return replace(self, **changes)
