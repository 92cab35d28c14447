"""The endpoints that can be reached. All else is closed."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request


@dataclass(frozen=True, slots=True)
class RefusedField:
    name: str
    when: Callable[[object], bool]
    message: str


def is_on(flag: object) -> bool:
    """vLLM also reads "true", "on" and 1 as true, so only what is plainly off counts as off."""
    return flag not in (None, False)


def _is_given(value: object) -> bool:
    return value is not None


def _always(_value: object) -> bool:
    return True


_NO_OWNER_CHECK = "is not available here, because vLLM's response store has no owner check."
_STORED_RESPONSES = (
    RefusedField(
        "previous_response_id",
        _is_given,
        f"previous_response_id {_NO_OWNER_CHECK} Send the whole conversation as input.",
    ),
    RefusedField("background", is_on, f"background {_NO_OWNER_CHECK} Wait for the response, or stream it."),
)
_PLUGIN_PROMPT = (
    RefusedField("data", _always, "data is not available here: a plugin builds that prompt. Send input."),
)

_MEDIA = ("messages", "input")
_SCORE_MEDIA = (*_MEDIA, "text_1", "text_2", "data_1", "data_2", "queries", "items", "query", "documents")


@dataclass(frozen=True, slots=True)
class Endpoint:
    path: str
    method: str = "POST"
    opened_by: str | None = None
    """The word in saltgate-open that opens it. Such an endpoint fills no prefix cache, and gets no scope or salt."""
    carries_kv_params: bool = False
    media_fields: tuple[str, ...] = _MEDIA
    refused: tuple[RefusedField, ...] = ()
    forced: Mapping[str, object] = field(default_factory=dict)


ENDPOINTS = (
    Endpoint("/v1/chat/completions", carries_kv_params=True),
    Endpoint("/v1/chat/completions/batch", carries_kv_params=True),
    Endpoint("/v1/completions", carries_kv_params=True),
    Endpoint("/v1/responses", carries_kv_params=True, refused=_STORED_RESPONSES, forced={"store": False}),
    Endpoint("/v1/messages", carries_kv_params=True),
    Endpoint("/v1/embeddings"),
    Endpoint("/pooling", refused=_PLUGIN_PROMPT),
    Endpoint("/classify"),
    Endpoint("/score", media_fields=_SCORE_MEDIA),
    Endpoint("/v1/score", media_fields=_SCORE_MEDIA),
    Endpoint("/rerank", media_fields=_SCORE_MEDIA),
    Endpoint("/v1/rerank", media_fields=_SCORE_MEDIA),
    Endpoint("/v2/rerank", media_fields=_SCORE_MEDIA),
    Endpoint("/generative_scoring", media_fields=_SCORE_MEDIA),
    Endpoint("/v1/models", method="GET", opened_by="models"),
    Endpoint("/v1/messages/count_tokens", opened_by="count_tokens"),
    Endpoint("/tokenize", opened_by="tokenize"),
    Endpoint("/detokenize", opened_by="detokenize"),
)
OPENABLE = tuple(endpoint.opened_by for endpoint in ENDPOINTS if endpoint.opened_by)
_BY_ROUTE = {(endpoint.method.encode(), endpoint.path.encode()): endpoint for endpoint in ENDPOINTS}


def find(request: Request, path_prefix: str, opened: Set[str]) -> Endpoint:
    # Bytes are compared as they came. vLLM decodes percent escapes, so any looser match could name another handler.
    path, prefix = request.path, path_prefix.encode()
    endpoint = _BY_ROUTE.get((request.first(":method"), path[len(prefix) :])) if path.startswith(prefix) else None
    if endpoint is None or "upgrade" in request.headers:
        raise Refusal(404, "closed_endpoint", "This endpoint is not served here. Check the method and the path.")
    if endpoint.opened_by and endpoint.opened_by not in opened:
        remedy = f"The operator can add {endpoint.opened_by} to saltgate-open."
        raise Refusal(404, "closed_endpoint", f"This endpoint is closed. {remedy}")
    return endpoint
