"""The endpoints that can be reached. All else is closed."""

import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request


@dataclass(frozen=True, slots=True)
class RefusedField:
    name: str
    when: Callable[[object], bool]
    message: str
    unless_opened: str | None = None


def is_on(flag: object) -> bool:
    """Whether a body's flag counts as on. vLLM also reads "true", "on" and 1 as true, so only a plain off is off."""
    return flag not in (None, False)


# No lambdas in the table: an endpoint is pickled on its way to a helper process.
def _is_given(value: object) -> bool:
    return value is not None


def _always(_value: object) -> bool:
    return True


class Batching(Enum):
    """How one request to an endpoint can ask for several sequences. sequences.py counts them."""

    NONE = auto()
    CHOICES = auto()
    CONVERSATIONS = auto()
    PROMPTS = auto()
    INPUTS = auto()
    PAIRS = auto()


PRIORITY = "priority"
STORED_RESPONSES = "stored_responses"
_CLOSED = f"is not available, because the operator has not opened {STORED_RESPONSES}."
_NEED_THE_STORE = (
    RefusedField(
        "previous_response_id",
        _is_given,
        f"previous_response_id {_CLOSED} Send the whole conversation as input.",
        STORED_RESPONSES,
    ),
    RefusedField("background", is_on, f"background {_CLOSED} Wait for the response, or stream it.", STORED_RESPONSES),
)
_PLUGIN_PROMPT = (
    RefusedField("data", _always, "data is not available here: a plugin builds that prompt. Send input."),
)

_PROMPT = ("messages", "input")
_MEDIA = (*_PROMPT, "previous_input_messages")
_QUERY = ("query", "queries", "text_1", "data_1")
_SCORE_MEDIA = (*_MEDIA, *_QUERY, "text_2", "data_2", "items", "documents")


@dataclass(frozen=True, slots=True)
class Endpoint:
    path: str
    """`{id}` stands for a stored response's id, or a model's name."""
    method: str = "POST"
    has_body: bool = True
    scoped: bool = True
    """Whether it fills the prefix cache, and so gets a scope and a salt."""
    opened_by: str | None = None
    """The word in saltgate-open without which it is closed."""
    carries_kv_params: bool = False
    carries_uuids: bool = True
    """Whether a media part's uuid gets to vLLM's media caches."""
    needs_trailers: bool = False
    """Whether one of vLLM's front ends ignores uuids here, and keys an image by its bytes."""
    picks_adapter_by_part: bool = False
    stores: bool = False
    """Whether vLLM may keep its response."""
    prompt_fields: tuple[str, ...] = _PROMPT
    """The first that is present holds the prompt."""
    media_fields: tuple[str, ...] = _MEDIA
    refused: tuple[RefusedField, ...] = ()
    batching: Batching = Batching.NONE

    @property
    def pattern(self) -> str:
        return self.path.format(id=".+" if self.opened_by == "models" else "[^/]+")  # a model's name has slashes

    def id_in(self, path: bytes, prefix: str) -> str | None:
        before, found, after = self.path.partition("{id}")
        if not found:
            return None
        return path.removeprefix((prefix + before).encode()).removesuffix(after.encode()).decode(errors="replace")


def _scoring(path: str) -> Endpoint:
    return Endpoint(path, prompt_fields=_QUERY, media_fields=_SCORE_MEDIA, batching=Batching.PAIRS)


ENDPOINTS = (
    Endpoint("/v1/chat/completions", carries_kv_params=True, picks_adapter_by_part=True, batching=Batching.CHOICES),
    Endpoint(
        "/v1/chat/completions/batch",
        carries_kv_params=True,
        picks_adapter_by_part=True,
        batching=Batching.CONVERSATIONS,
    ),
    Endpoint("/v1/completions", carries_kv_params=True, prompt_fields=("prompt",), batching=Batching.PROMPTS),
    Endpoint("/v1/responses", carries_kv_params=True, needs_trailers=True, stores=True, refused=_NEED_THE_STORE),
    Endpoint("/v1/responses/{id}", method="GET", has_body=False, scoped=False, opened_by=STORED_RESPONSES),
    Endpoint("/v1/responses/{id}/cancel", has_body=False, scoped=False, opened_by=STORED_RESPONSES),
    Endpoint("/v1/messages", carries_kv_params=True, carries_uuids=False, needs_trailers=True),
    Endpoint("/v1/embeddings", batching=Batching.INPUTS),
    Endpoint("/pooling", refused=_PLUGIN_PROMPT, batching=Batching.INPUTS),
    Endpoint("/classify", batching=Batching.INPUTS),
    _scoring("/score"),
    _scoring("/v1/score"),
    _scoring("/rerank"),
    _scoring("/v1/rerank"),
    _scoring("/v2/rerank"),
    _scoring("/generative_scoring"),
    Endpoint("/health", method="GET", has_body=False, scoped=False),  # load generators ask before they start
    Endpoint("/v1/models", method="GET", has_body=False, scoped=False, opened_by="models"),
    Endpoint("/v1/models/{id}", method="GET", has_body=False, scoped=False, opened_by="models"),
    Endpoint(
        "/v1/messages/count_tokens", scoped=False, carries_uuids=False, needs_trailers=True, opened_by="count_tokens"
    ),
    Endpoint("/tokenize", scoped=False, opened_by="tokenize"),
    Endpoint("/detokenize", scoped=False, opened_by="detokenize"),
)
OPENABLE = (*dict.fromkeys(endpoint.opened_by for endpoint in ENDPOINTS if endpoint.opened_by), PRIORITY)
"""The words of saltgate-open."""
UNSAFE = (
    ("GET", "/metrics"),
    ("GET", "/load"),
    ("GET", "/v1/responses/{id}"),
    ("POST", "/v1/chat/completions/render"),
    ("POST", "/v1/completions/render"),
    ("POST", "/v1/messages/render"),
    ("POST", "/v1/responses/render"),
    ("POST", "/inference/v1/generate"),
    ("POST", "/invocations"),
    ("POST", "/v2/embed"),
    ("POST", "/cohere/v2/chat"),
    ("POST", "/v1/audio/transcriptions"),
)
"""vLLM's routes that ignore or reveal the salt, or show what others do. `verify` tries each."""
_HARMLESS = ("/ping", "/version", "/docs", "/openapi.json")
TOP_LEVEL = frozenset(
    path.split("/")[1] for path in (*(row.path for row in ENDPOINTS), *(path for _, path in UNSAFE), *_HARMLESS)
)
"""What vLLM's own paths start with."""
_ESCAPED_SLASH = re.compile(b"%2f|%5c", re.IGNORECASE)


def find(request: Request, path_prefix: str, opened: Set[str]) -> Endpoint:
    if b"websocket" in request.first("upgrade").lower():  # on a 426, clients fall back to plain requests at once
        raise Refusal(426, "upgrade_unsupported", "WebSockets are not served here. Send a plain HTTP request.")
    route = request.first(":method") + b" " + request.path
    endpoint = next((endpoint for pattern, endpoint in _patterns(path_prefix) if pattern.fullmatch(route)), None)
    if endpoint is None and _ESCAPED_SLASH.search(route):
        raise Refusal(400, "escaped_slash", "The path has an escaped slash. Write it as /.")
    if endpoint is None:
        raise Refusal(404, "closed_endpoint", "This endpoint is not served here. Check the method and the path.")
    if endpoint.opened_by and endpoint.opened_by not in opened:
        remedy = f"The operator can add {endpoint.opened_by} to saltgate-open."
        raise Refusal(404, "closed_endpoint", f"This endpoint is closed. {remedy}")
    return endpoint


@lru_cache(256)
def _patterns(prefix: str) -> list[tuple[re.Pattern[bytes], Endpoint]]:
    # Bytes are compared as they came. vLLM decodes percent escapes, so any looser match could name another handler.
    routes = (f"{endpoint.method} {re.escape(prefix)}{endpoint.pattern}" for endpoint in ENDPOINTS)
    return [(re.compile(route.encode()), endpoint) for route, endpoint in zip(routes, ENDPOINTS, strict=True)]
