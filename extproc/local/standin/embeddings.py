"""The shapes of /v1/embeddings. Equal inputs get equal vectors, which mean nothing else."""

import base64
import hashlib
import json
import math
import secrets
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass

from extproc.isolation.refusal import Refusal
from extproc.local.standin.apis import Json
from extproc.local.standin.cache import tokenize
from extproc.local.standin.engine import MAX_TOKENS

PATH = "/v1/embeddings"
DIMENSIONS = 64
_MOST_DIMENSIONS = 4096


@dataclass(frozen=True)
class Embeddings:
    """One request."""

    prompts: Sequence[list[str]]
    """The tokens of each input."""
    dimensions: int
    in_base64: bool

    @classmethod
    def read(cls, body: Json) -> "Embeddings":
        encoding, dimensions = body.get("encoding_format") or "float", body.get("dimensions")
        if encoding not in ("float", "base64"):
            raise Refusal(400, "bad_encoding", "The stand-in engine's encoding_format is float or base64.")
        if dimensions is None:
            dimensions = DIMENSIONS
        if type(dimensions) is not int or not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise Refusal(400, "bad_dimensions", f"The stand-in engine gives 1 to {_MOST_DIMENSIONS} dimensions.")
        prompts = [_tokens(each) for each in _inputs(body)]
        if any(len(tokens) > MAX_TOKENS for tokens in prompts):
            raise Refusal(400, "too_long", f"The stand-in engine takes {MAX_TOKENS} tokens in each input.")
        return cls(prompts, dimensions, encoding == "base64")

    def reply(self, model: str) -> Json:
        """The body of the reply. As in vLLM, it has no count of cached tokens."""
        data = [
            {"object": "embedding", "index": index, "embedding": self._embedding(tokens)}
            for index, tokens in enumerate(self.prompts)
        ]
        count = sum(map(len, self.prompts))
        head = {"id": f"embd-{secrets.token_hex(8)}", "object": "list", "created": int(time.time()), "model": model}
        return head | {"data": data, "usage": {"prompt_tokens": count, "total_tokens": count}}

    def _embedding(self, tokens: list[str]) -> list[float] | str:
        """A vector of length 1. In base64 it is little-endian float32."""
        digest = hashlib.shake_256(json.dumps(tokens).encode()).digest(self.dimensions)
        direction = [byte - 127.5 for byte in digest]
        length = math.hypot(*direction)
        vector = [value / length for value in direction]
        if self.in_base64:
            return base64.b64encode(struct.pack(f"<{self.dimensions}f", *vector)).decode()
        return vector


def _inputs(body: Json) -> list[object]:
    """The things to embed.

    `input` is a text, a list of token ids, or a list of either. vLLM also takes one conversation, in `messages`.
    """
    if messages := body.get("messages"):
        return [json.dumps(messages, ensure_ascii=False)]
    given = body.get("input")
    if isinstance(given, list) and given and not _is_token_ids(given):
        return given
    return [given]


def _tokens(one_input: object) -> list[str]:
    if isinstance(one_input, str) and one_input:
        return tokenize(one_input[: 16 * MAX_TOKENS])
    if isinstance(one_input, list) and one_input and _is_token_ids(one_input):
        return list(map(str, one_input))
    raise Refusal(400, "no_prompt", "The stand-in engine needs input: a text, token ids, or a list of either.")


def _is_token_ids(items: list[object]) -> bool:
    return all(type(item) is int for item in items)
