"""The middleware in front of vLLM's routes. It asks for vLLM's key, notes who is calling, and answers for the engine.

Only the gateway has the key, so a request that has it may name its caller. vLLM's own check leaves many routes open.
"""

import hashlib
import hmac
import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from saltgate_vllm import caller
from saltgate_vllm.carrying import calling_as
from saltgate_vllm.health import Health, read_hung_seconds
from saltgate_vllm.hooks import CannotStart

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 503: "server_error"}


@dataclass(frozen=True)
class Settings:
    key: bytes = field(repr=False)
    open_paths: frozenset[str]
    hung_seconds: float


def read_settings() -> Settings:
    if not (key := os.environ.get("VLLM_API_KEY", "").strip()):
        raise CannotStart("saltgate_vllm.Guard needs vLLM's key in VLLM_API_KEY. It doesn't read --api-key.")
    paths = os.environ.get("SALTGATE_OPEN_PATHS", "").replace(",", " ").split()
    for path in paths:
        if not path.startswith("/") or "*" in path or "?" in path:
            raise CannotStart(f"SALTGATE_OPEN_PATHS must list exact paths, such as /metrics,/v1/models, not {path!r}.")
    return Settings(key.encode(), frozenset(paths), read_hung_seconds())


class Guard:
    """An ASGI middleware, for `--middleware saltgate_vllm.Guard`."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._settings = read_settings()
        self._digest = hashlib.sha256(self._settings.key).digest()
        self._health = Health(self._settings.hung_seconds)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        method, path = scope.get("method"), _route_path(scope)
        authorization = b",".join(_values(scope, "authorization"))
        has_the_key = self._is_the_key(authorization)
        has_no_key = authorization.strip().lower() in (b"", b"bearer", b"bearer -")  # Envoy prints an unset one as -

        # A probe with a wrong key is refused, so that a gateway leaves a replica that would refuse its requests.
        if method in ("GET", "HEAD") and path == "/health" and (has_the_key or has_no_key):
            await self._answer_probe(scope, receive, send)
        elif has_the_key:
            await self._serve_caller(scope, receive, send)
        elif method == "GET" and path in self._settings.open_paths - {"/health"}:
            await self._app(self._with_the_key(scope), receive, send)
        else:
            await _refuse(scope, send, 401, "not_from_gateway", "This server takes requests from its gateway only.")

    def _is_the_key(self, authorization: bytes) -> bool:
        scheme, _, key = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(hashlib.sha256(key).digest(), self._digest)

    def _with_the_key(self, scope: Message) -> Message:
        """The request as it must be to pass vLLM's own check, which comes next and covers /v1."""
        headers = [(name, value) for name, value in scope["headers"] if name != b"authorization"]
        return scope | {"headers": [*headers, (b"authorization", b"Bearer " + self._settings.key)]}

    async def _answer_probe(self, scope: Message, receive: Receive, send: Send) -> None:
        engine = scope["app"].state.engine_client  # None on a server that only renders prompts
        if engine is not None and (fault := await self._health.fault(engine)):
            await _refuse(scope, send, 503, "engine_not_ready", fault)
        else:
            await self._app(scope, receive, send)

    async def _serve_caller(self, scope: Message, receive: Receive, send: Send) -> None:
        try:
            header = _caller_header(scope)
        except ValueError:
            message = f"{caller.HEADER} must come once, with a tenant, a weight above 0 and a scope."
            await _refuse(scope, send, 400, "malformed_caller", message)
            return
        with calling_as(header):
            await self._app(scope, receive, send)


def _values(scope: Message, header: str) -> list[bytes]:
    return [value for name, value in scope["headers"] if name == header.encode()]


def _caller_header(scope: Message) -> str | None:
    """The caller's header if there is one. A malformed one is a ValueError."""
    if not (values := _values(scope, caller.HEADER)):
        return None
    if len(values) > 1:
        raise ValueError("it must come once")
    caller.parse(header := values[0].decode("ascii"))
    return header


def _route_path(scope: Message) -> str:
    """The path that vLLM's router will match. It takes `--root-path` off only where that ends a segment."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path


async def _refuse(scope: Message, send: Send, status: int, code: str, message: str) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})
        return
    headers = [(b"content-type", b"application/json")]
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    error = {"message": message, "type": _ERROR_TYPES[status], "param": None, "code": code}
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps({"error": error}).encode()})
