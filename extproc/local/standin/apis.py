"""The shapes of the four generation APIs' replies, whole and streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

Json = dict[str, Any]


class Reply(ABC):
    """One request's reply. A stream is opening(), then piece() for each word, then closing()."""

    prompt_fields: ClassVar[tuple[str, ...]]
    """The last one is required."""
    ends_with_done = False

    def __init__(self, request: Json, model: str, prompt_tokens: int) -> None:
        self.model = model
        self.request = request
        self.prompt_tokens = prompt_tokens
        self.cached: int | None = None
        self.words: list[str] = []
        self.id = secrets.token_hex(8)

    @property
    def text(self) -> str:
        return "".join(self.words)

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def piece(self, word: str) -> Json: ...

    @abstractmethod
    def closing(self) -> Iterator[Json]: ...


class Completion(Reply):
    prompt_fields: ClassVar[tuple[str, ...]] = ("prompt",)
    ends_with_done = True
    kinds = ("text_completion", "text_completion")

    def whole(self) -> Json:
        return self._envelope(self.kinds[0], self._content(self.text, "message"), "length") | self._usage()

    def piece(self, word: str) -> Json:
        return self._envelope(self.kinds[1], self._content(word, "delta"), None)

    def closing(self) -> Iterator[Json]:
        last = self._envelope(self.kinds[1], self._content("", "delta"), "length")
        yield last
        options = self.request.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            yield last | {"choices": []} | self._usage()

    def _content(self, text: str, _field: str) -> Json:
        return {"text": text}

    def _envelope(self, kind: str, content: Json, finish_reason: str | None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return {
            "id": f"cmpl-{self.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
            "choices": [choice],
        }

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": len(self.words),
            "total_tokens": self.prompt_tokens + len(self.words),
            "prompt_tokens_details": None if self.cached is None else {"cached_tokens": self.cached},
        }
        return {"usage": usage}


class Chat(Completion):
    prompt_fields = ("tools", "messages")
    kinds = ("chat.completion", "chat.completion.chunk")

    def _content(self, text: str, field: str) -> Json:
        return {field: {"role": "assistant", "content": text}}


class Response(Reply):
    prompt_fields = ("instructions", "tools", "input")
    _sequence = -1

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached or 0},  # this API has no way to say "unknown"
            "output_tokens": len(self.words),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + len(self.words),
        }
        return self.head("completed") | {"output": [self._item("completed", [self._part()])], "usage": usage}

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self.head("in_progress"))
        yield self._event("output_item.added", output_index=0, item=self._item("in_progress", []))
        yield self._text_event("content_part.added", part=self._part())

    def piece(self, word: str) -> Json:
        return self._text_event("output_text.delta", delta=word, logprobs=[])

    def closing(self) -> Iterator[Json]:
        yield self._text_event("output_text.done", text=self.text, logprobs=[])
        yield self._text_event("content_part.done", part=self._part())
        yield self._event("output_item.done", output_index=0, item=self._item("completed", [self._part()]))
        yield self._event("completed", response=self.whole())

    @property
    def response_id(self) -> str:
        return str(self.request.get("request_id") or f"resp_{self.id}")

    def head(self, status: str) -> Json:
        """The response without its output."""
        head = {"id": self.response_id, "object": "response", "created_at": int(time.time()), "model": self.model}
        return head | {"status": status, "output": [], "tools": [], "tool_choice": "none", "parallel_tool_calls": True}

    def _item(self, status: str, content: list[Json]) -> Json:
        return {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "status": status, "content": content}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": []}

    def _event(self, kind: str, **fields: object) -> Json:
        self._sequence += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence, **fields}

    def _text_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=f"msg_{self.id}", output_index=0, content_index=0, **fields)


class Message(Reply):
    prompt_fields = ("system", "tools", "messages")

    def whole(self) -> Json:
        usage = {"input_tokens": self.prompt_tokens - (self.cached or 0), "output_tokens": len(self.words)}
        if self.cached is not None:
            usage["cache_read_input_tokens"] = self.cached
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [{"type": "text", "text": self.text}], "stop_reason": "max_tokens", "usage": usage}

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole() | {"content": [], "stop_reason": None}}
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}

    def piece(self, word: str) -> Json:
        return {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}

    def closing(self) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": 0}
        yield {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": self.whole()["usage"]}
        yield {"type": "message_stop"}


APIS: dict[str, type[Reply]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": Message,
}
