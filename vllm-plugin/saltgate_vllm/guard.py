"""Every route but /health needs vLLM's key, which only the gateway has. vLLM's own check leaves many routes open."""

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

from saltgate_vllm.hooks import CannotStart

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_REFUSAL = (
    b'{"error":{"message":"This server takes requests from its gateway only.",'
    b'"type":"authentication_error","param":null,"code":"not_from_gateway"}}'
)
_HEADERS = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]


def read_key() -> bytes:
    if not (key := os.environ.get("VLLM_API_KEY", "").strip()):
        raise CannotStart("saltgate_vllm.Guard needs vLLM's key in VLLM_API_KEY. It doesn't read --api-key.")
    return key.encode()


class Guard:
    """An ASGI middleware, for `--middleware saltgate_vllm.Guard`."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._digest = hashlib.sha256(read_key()).digest()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _asks_for_health(scope) or self._has_the_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": _REFUSAL})

    def _has_the_key(self, scope: Message) -> bool:
        values = [value for name, value in scope["headers"] if name == b"authorization"]
        scheme, _, key = b",".join(values).partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(hashlib.sha256(key).digest(), self._digest)


def _asks_for_health(scope: Message) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return scope.get("method") in ("GET", "HEAD") and path == "/health"
