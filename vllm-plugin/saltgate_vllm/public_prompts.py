"""Lets all scopes share the blocks that lie wholly inside a prompt which the operator has declared public.

vLLM hashes each block of a prompt together with the hash before it and a few extra keys. The salt is one of the first
block's keys, and so reaches every later hash. Here the salt moves to the first block that has anything in it but
declared tokens. From that block on, the chain of hashes is private as before.
"""

import copy
import logging
import os
import re
import sys
from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import yaml

from saltgate_vllm.hooks import CannotStart

VARIABLE = "SALTGATE_PUBLIC_PROMPTS"
MAX_FILE_BYTES = 16 * 2**20
_HOOK = "generate_block_hash_extra_keys"
_PLAIN_SALT = re.compile(r"[\w-]+")  # vLLM adds to a salt where a block's state depends on more than the tokens so far
_log = logging.getLogger("vllm.saltgate")

Entry = dict[str, Any]
declared: list[list[int]] = []
"""The tokens of each public prompt. Only the file decides what is here."""


def read_file() -> list[Entry]:
    if not (name := os.environ.get(VARIABLE)):
        return []
    try:
        with Path(name).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"It is over {MAX_FILE_BYTES >> 20} MiB")
        document = yaml.safe_load(content)
        if not isinstance(document, dict) or list(document) != ["prompts"] or not isinstance(document["prompts"], list):
            raise ValueError("It must have one key, prompts, with a list")
        for number, entry in enumerate(document["prompts"], 1):
            if not _is_entry(entry):
                raise ValueError(f"Entry {number} must have a prompt, or a list of messages and perhaps one of tools")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise CannotStart(f"{VARIABLE} names {name}, which can't be used. {error}") from None
    return list(document["prompts"])


def _is_entry(entry: object) -> bool:
    match entry:
        case {"prompt": str(), **rest}:
            return not rest
        case {"messages": [_, *_] as messages, **rest} if isinstance(tools := rest.pop("tools", []), list):
            return not rest and all(isinstance(item, dict) for item in (*messages, *tools))
    return False


def declare(entries: Sequence[Entry], vllm_config: Any) -> None:
    if not entries:
        return
    from vllm.renderers import renderer_from_config

    for_text = copy.copy(vllm_config)  # a renderer for media would take memory that the engine needs
    for_text.model_config = copy.copy(vllm_config.model_config)
    for_text.model_config.multimodal_config = None
    renderer, block = renderer_from_config(for_text), vllm_config.cache_config.block_size
    declared.clear()
    for number, entry in enumerate(entries, 1):
        try:
            declared.append(tokens := _render(entry, renderer))
        except Exception as error:
            raise CannotStart(f"Entry {number} of {VARIABLE} can't be rendered for this model: {error}") from error
        if len(tokens) < block:
            _log.warning(
                "Public prompt %d has %d tokens, and a block has %d. It shares nothing.", number, len(tokens), block
            )
        else:
            _log.info("Public prompt %d shares %d of its %d tokens.", number, len(tokens) // block * block, len(tokens))
    renderer.shutdown()


def _render(entry: Entry, renderer: Any) -> list[int]:
    """Of messages, it is what two chats have in common that begin with them and go on differently."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
    from vllm.renderers import ChatParams

    if "prompt" in entry:
        return list(renderer.get_tokenizer().encode(entry["prompt"]))
    tools = [ChatCompletionToolsParam.model_validate(tool).model_dump() for tool in entry.get("tools", [])]
    params = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tools": tools or None})
    chats = [[*copy.deepcopy(entry["messages"]), {"role": "user", "content": turn}] for turn in ("A", "7")]
    one, other = (prompt["prompt_token_ids"] for prompt in renderer.render_chat(chats, params)[1])
    return list(one[: _common_length(one, other)])


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    for index, (token, counterpart) in enumerate(zip(one, other, strict=False)):
        if token != counterpart:
            return index
    return min(len(one), len(other))


def _public_tokens(request: Any) -> int:
    """How many of its first tokens are declared. It is worked out once, so that all its blocks agree."""
    if not hasattr(request, "saltgate_public_tokens"):
        prompt = request.prompt_token_ids or []
        request.saltgate_public_tokens = max((_common_length(tokens, prompt) for tokens in declared), default=0)
    return int(request.saltgate_public_tokens) if _PLAIN_SALT.fullmatch(request.cache_salt) else 0


def install() -> None:
    from vllm.v1.core import kv_cache_utils

    stock = getattr(kv_cache_utils, _HOOK)

    @wraps(stock)
    def extra_keys(request: Any, start: int, end: int, media_index: int) -> tuple[tuple[Any, ...] | None, int]:
        keys, media_index = stock(request, start, end, media_index)
        if not request.cache_salt or start > (public := _public_tokens(request)):
            return keys, media_index  # an earlier block has the salt
        salt = ("cache_salt", request.cache_salt)
        if end <= public and all(key == salt for key in keys or ()):
            return None, media_index
        return (keys if start == 0 else (*(keys or ()), salt)), media_index

    for name, module in list(sys.modules.items()):  # some have imported it by name, to report the keys in events
        if name.startswith("vllm.") and vars(module).get(_HOOK) is stock:
            setattr(module, _HOOK, extra_keys)


def prove() -> None:
    """Hashes a prompt with vLLM's own hasher. Of its three blocks, the first and a half of the second are declared."""
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.request import Request

    if not hasattr(kv_cache_utils, "NONE_HASH"):  # the engine sets its own a moment later
        kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(4, sha256)

    def shared_blocks(tokens: list[int]) -> list[bool]:
        params = SamplingParams(max_tokens=1)
        one, two = (Request(salt, tokens, params, None, cache_salt=salt, block_hasher=hasher) for salt in "ab")
        return [ours == theirs for ours, theirs in zip(one.block_hashes, two.block_hashes, strict=True)]

    before, declared[:] = declared[:], [[1] * 6]
    try:
        seen = shared_blocks([1] * 12), shared_blocks([2] * 12)
    finally:
        declared[:] = before
    if seen != ([True, False, False], [False, False, False]):
        raise AssertionError(f"two salts shared the blocks {seen}")
