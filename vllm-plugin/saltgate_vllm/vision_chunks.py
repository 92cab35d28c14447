"""Keeps the images of models whose modality is `vision_chunk`, such as Kimi K2.5, within their scope.

Where a route has no `uuid` for media, the gateway appends keyed bytes to an image's file. For these models vLLM hashes
a *chunk* instead: a dictionary with the decoded pixels, which those bytes don't reach. So the salt goes into the chunk.
A chunk that has a `uuid` is still found by that alone.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import SimpleNamespace
from typing import Any

from saltgate_vllm.carrying import current_caller

MODALITY = "vision_chunk"


def install() -> None:
    from vllm.renderers.base import BaseRenderer

    def scoping(stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def process_tokens(renderer: Any, prompt: dict[str, Any], **options: Any) -> Any:
            return stock(renderer, _scoped(prompt), **options)

        return process_tokens

    BaseRenderer._process_tokens = scoping(BaseRenderer._process_tokens)
    BaseRenderer._process_tokens_async = scoping(BaseRenderer._process_tokens_async)


def _scoped(prompt: dict[str, Any]) -> dict[str, Any]:
    media = prompt.get("multi_modal_data") or {}
    if not (chunks := media.get(MODALITY)):
        return prompt
    if not (salt := prompt.get("cache_salt")):
        if current_caller().scope == "none":
            return prompt
        salt = secrets.token_hex(16)  # routes that only count tokens have no salt, but fill the same cache
    if isinstance(chunks, dict):
        chunks = [chunks]
    salted = [None if chunk is None else chunk | {"cache_salt": salt} for chunk in chunks]
    return prompt | {"multi_modal_data": {**media, MODALITY: salted}}


def prove() -> None:
    """Takes one chunk through both of the renderer's ways to vLLM's own hasher, under two salts."""
    from vllm.multimodal.parse import MultiModalDataParser
    from vllm.multimodal.processing.inputs import ProcessorInputs
    from vllm.renderers.base import BaseRenderer

    hashes: list[str] = []

    def hash_media(tokens: list[int], media: Any, **_: Any) -> dict[str, Any]:
        inputs = ProcessorInputs(tokens, MultiModalDataParser().parse_mm_data(media))
        hashes.extend(inputs.get_mm_hashes("model", "sha256")[MODALITY])
        return {"type": "multimodal"}

    async def hash_media_async(*arguments: Any, **options: Any) -> dict[str, Any]:
        return hash_media(*arguments, **options)

    renderer = SimpleNamespace(_process_multimodal=hash_media, _process_multimodal_async=hash_media_async)
    for salt in ("one", "two"):
        media = {MODALITY: [{"type": "image", "image": b"pixels", "uuid": None}]}
        prompt = {"prompt_token_ids": [0], "multi_modal_data": media, "cache_salt": salt}
        BaseRenderer._process_tokens(renderer, prompt)
        with suppress(StopIteration):  # it waits for nothing, so it needs no event loop
            BaseRenderer._process_tokens_async(renderer, prompt).send(None)
    if len(hashes) != 4 or not hashes[0] == hashes[1] != hashes[2] == hashes[3]:
        raise AssertionError("two salts did not each give an image a hash of its own")
