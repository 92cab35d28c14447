"""Scopes, and how the listener's, the tenant's and the client's choices combine."""

from enum import IntEnum

from msgspec import Struct

from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request

MAX_SESSION_BYTES = 256
_CACHE_HEADERS = frozenset(("x-cache-scope", "x-cache-session", "x-cache-store"))


class Scope(IntEnum):
    """Who shares a cache. Greater is narrower."""

    none = 0
    tenant = 1
    user = 2
    session = 3
    request = 4

    @classmethod
    def parse(cls, word: str) -> "Scope":
        if word not in cls.__members__:
            raise ValueError(f"must be one of {', '.join(cls.__members__)}, in lower case")
        return cls[word]


class Requested(Struct, frozen=True):
    """What the client's x-cache-* headers ask for."""

    scope: Scope = Scope.none
    session: str | None = None
    store: bool = True


def read_requested(request: Request) -> Requested:
    if _CACHE_HEADERS.isdisjoint(request.headers):
        return Requested()
    scope = _header(request, "x-cache-scope") or "none"
    session = _header(request, "x-cache-session")
    store = _header(request, "x-cache-store") or "true"
    if scope not in Scope.__members__:
        raise Refusal(400, "bad_cache_header", "x-cache-scope must be tenant, user, session or request, in lower case.")
    if store not in ("true", "false"):
        raise Refusal(400, "bad_cache_header", "x-cache-store must be true or false, in lower case.")
    return Requested(Scope[scope], session and session_id(session, "x-cache-session"), store == "true")


def _header(request: Request, name: str) -> str | None:
    if name not in request.headers:
        return None
    if (value := request.text(name)) is None:
        raise Refusal(400, "bad_cache_header", f"Send {name} once, with a non-empty UTF-8 value.")
    return value


def session_id(text: str, carrier: str) -> str:
    try:
        if len(text.encode()) <= MAX_SESSION_BYTES:
            return text
    except UnicodeEncodeError:  # JSON can spell half a surrogate pair
        pass
    raise Refusal(400, "bad_session", f"{carrier} names a session: use at most {MAX_SESSION_BYTES} bytes of UTF-8.")


def narrowest(*choices: Scope, has_user: bool) -> Scope:
    # A narrower choice is no way out: two userless people who name one session would share what `user` keeps apart.
    if Scope.user in choices and not has_user:
        raise Refusal(403, "no_user", "Scope user applies, but these credentials name no user. Use ones that do.")
    return max(choices)


def with_session(scope: Scope, session: str | None) -> Scope:
    """The scope in force, given the request's session id.

    A session id narrows to session scope. Session scope without one narrows further, never back.
    """
    if session is not None:
        return max(scope, Scope.session)
    return Scope.request if scope is Scope.session else scope
