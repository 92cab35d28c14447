"""How to ask each generation API for one token, and where its reply counts cached tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from extproc.verify.prompts import Prompts

Json = dict[str, Any]


class Mode(StrEnum):
    WHOLE = "not streamed"
    STREAM = "streamed"
    BARE_STREAM = "streamed without usage"


def dig(value: Any, *names: str | int) -> Any:
    """The value under these keys in a reply, or None if the reply has another shape."""
    try:
        for name in names:
            value = value[name]
    except (LookupError, TypeError):
        return None
    return value


@dataclass(frozen=True)
class Api:
    name: str
    path: str
    fields: Callable[[Any], Json]
    count: tuple[str, ...] = ()
    """Where `usage` has the cached tokens. Empty where they say nothing about the cache in question."""
    usage_is_optional: bool = False
    make: Callable[[int], str] | None = None
    """Makes what is to be cached, where that is no ordinary prompt."""
    noun: str = "a prompt"

    @property
    def takes_text(self) -> bool:
        """Whether it probes the prompt cache, and not that of images or schemas."""
        return self.make is None

    def fresh(self, words: int) -> str:
        return self.make(words) if self.make else Prompts(words).fresh()

    def sibling(self, subject: str, words: int) -> str:
        return self.make(words) if self.make else Prompts(words).sibling(subject)

    def body(self, model: str, prompt: object, mode: Mode) -> Json:
        body = {"model": model, **self.fields(prompt)}
        if mode is not Mode.WHOLE:
            body["stream"] = True
        if mode is Mode.STREAM and self.usage_is_optional:
            body["stream_options"] = {"include_usage": True}
        return body

    def cached(self, event: object) -> int | None:
        """The count of cached tokens in a whole reply or in a stream's event."""
        for holder in (event, dig(event, "response"), dig(event, "message")):
            if self.count and type(count := dig(holder, "usage", *self.count)) is int:
                return count
        return None


def has_token(event: object) -> bool:
    """Whether a stream's event follows the prefill. Streams open with events that are sent before it."""
    kind, choice = str(dig(event, "type")), dig(event, "choices", 0)
    if kind.endswith("delta") or kind in ("response.completed", "response.incomplete"):
        return True
    return bool(dig(choice, "text") or dig(choice, "delta", "content") or dig(choice, "finish_reason"))


def _chat(prompt: object) -> Json:
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}


_OPENAI_COUNT = ("prompt_tokens_details", "cached_tokens")
APIS = (
    Api("chat", "/v1/chat/completions", _chat, _OPENAI_COUNT, usage_is_optional=True),
    Api("completions", "/v1/completions", lambda text: {"prompt": text, "max_tokens": 1}, _OPENAI_COUNT, True),
    Api(
        "responses",
        "/v1/responses",
        lambda text: {"input": text, "max_output_tokens": 1, "store": False},
        ("input_tokens_details", "cached_tokens"),
    ),
    Api("messages", "/v1/messages", _chat, ("cache_read_input_tokens",)),
)

CARRIERS: dict[str, Callable[[str], tuple[Json, dict[str, str]]]] = {
    "cache_salt": lambda salt: ({"cache_salt": salt}, {}),
    "nvext.cache_salt": lambda salt: ({"nvext": {"cache_salt": salt}}, {}),
    "x-cache-salt": lambda salt: ({}, {"x-cache-salt": salt}),
    "x-tenant-id": lambda salt: ({}, {"x-tenant-id": salt}),
}
"""The body fields and headers from which some engine or router takes a salt."""


@dataclass(frozen=True)
class Case:
    """One way to ask: an API, a model and a mode."""

    api: Api
    model: str
    mode: Mode = Mode.WHOLE
    carriers: tuple[str, ...] = ()
    """The CARRIERS in which both tenants send one salt of their own."""
    preamble: str = ""
    """Text that goes before every prompt."""

    @property
    def name(self) -> str:
        if self.api not in APIS:
            return self.api.name
        if not self.carriers:
            return f"{self.api.name}, {self.mode}"
        place = "" if len(self.carriers) > 1 else f" in {self.carriers[0]}"
        return f"{self.api.name}, {self.mode}, with the same client salt{place}"
