"""Lets all scopes share the blocks that lie wholly inside a prompt which the operator has declared public.

vLLM hashes each block of a prompt together with the hash before it and a few extra keys. The salt is one of the first
block's keys, and so reaches every later hash. Here the salt moves to the first block that has anything in it but
declared tokens. From that block on, the chain of hashes is private as before.

A prompt that lists tenants is public within each of them: its blocks have the tenant's name where the salt would be. So
a request's chain has up to three stretches, in this order: shared by all, shared by its tenant, and private.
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

from saltgate_vllm import json_yaml
from saltgate_vllm.caller import HEADER, caller_of
from saltgate_vllm.hooks import CannotStart

VARIABLE = "SALTGATE_PUBLIC_PROMPTS"
MAX_FILE_BYTES = 16 * 2**20
_HOOK = "generate_block_hash_extra_keys"
_PLAIN_SALT = re.compile(r"[\w-]+")  # vLLM adds to a salt where a block's state depends on more than the tokens so far
_log = logging.getLogger("vllm.saltgate")

Entry = dict[str, Any]
declared: list[list[int]] = []
"""The tokens of each prompt that is public to all. Only the file decides what is here."""
declared_for: dict[str, list[list[int]]] = {}
"""By tenant, the tokens of each prompt that lists it."""


def read_file() -> list[Entry]:
    if not (name := os.environ.get(VARIABLE)):
        return []
    try:
        with Path(name).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"It is over {MAX_FILE_BYTES >> 20} MiB")
        document = json_yaml.load(content)
        if not isinstance(document, dict) or list(document) != ["prompts"] or not isinstance(document["prompts"], list):
            raise ValueError("It must have one key, prompts, with a list")
        for number, entry in enumerate(document["prompts"], 1):
            if not _is_entry(entry):
                raise ValueError(f"Entry {number} must have a prompt, or a list of messages and perhaps one of tools")
            if not _has_usable_tenants(entry):
                raise ValueError(
                    f"Entry {number} must have its tenants beside its messages or prompt, as a list of one or more "
                    "names. Put a name in quotes if it looks like a number"
                )
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise CannotStart(f"{VARIABLE} names {name}, which can't be used. {error}") from None
    return list(document["prompts"])


def _is_entry(entry: object) -> bool:
    match entry:
        case {"prompt": str(), **rest}:
            return rest.keys() <= {"tenants"}
        case {"messages": [_, *_] as messages, **rest} if isinstance(tools := rest.pop("tools", []), list):
            return rest.keys() <= {"tenants"} and all(isinstance(item, dict) for item in (*messages, *tools))
    return False


def _has_usable_tenants(entry: Entry) -> bool:
    """Whether an entry's `tenants` is absent or well formed.

    A list that is empty or indented too far must not make the prompt public to all.
    """
    if any("tenants" in item for item in (*entry.get("messages", []), *entry.get("tools", []))):
        return False
    if "tenants" not in entry:
        return True
    names = entry["tenants"]
    return isinstance(names, list) and bool(names) and all(isinstance(name, str) and name for name in names)


def declare(entries: Sequence[Entry], vllm_config: Any) -> None:
    if not entries:
        return
    from vllm.renderers import renderer_from_config

    for_text = copy.copy(vllm_config)  # a renderer for media would take memory that the engine needs
    for_text.model_config = copy.copy(vllm_config.model_config)
    for_text.model_config.multimodal_config = None
    renderer, block = renderer_from_config(for_text), vllm_config.cache_config.block_size
    declared.clear()
    declared_for.clear()
    for number, entry in enumerate(entries, 1):
        try:
            tokens = _render(entry, renderer)
        except Exception as error:
            raise CannotStart(f"Entry {number} of {VARIABLE} can't be rendered for this model: {error}") from error
        if tenants := entry.get("tenants"):
            for tenant in tenants:
                declared_for.setdefault(tenant, []).append(tokens)
        else:
            declared.append(tokens)
        if len(tokens) < block:
            _log.warning(
                "Public prompt %d has %d tokens, and a block has %d. It shares nothing.", number, len(tokens), block
            )
        else:
            shared, whom = len(tokens) // block * block, f"within each of {tenants!r}" if tenants else "among all"
            _log.info("Public prompt %d shares %d of its %d tokens %s.", number, shared, len(tokens), whom)
    renderer.shutdown()


def _render(entry: Entry, renderer: Any) -> list[int]:
    """An entry's tokens.

    For messages, they are what two chats have in common that begin with them and go on differently.
    """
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


def _shared_tokens(request: Any) -> tuple[int, int]:
    """How many of a salted request's first tokens all may share, and how many its tenant may.

    It is worked out once, so that all the request's blocks agree.
    """
    caller = caller_of(request)
    if caller.scope == "request" or not _PLAIN_SALT.fullmatch(request.cache_salt):
        return 0, 0
    if not hasattr(request, "saltgate_shared_tokens"):
        prompt = request.prompt_token_ids or []
        request.saltgate_shared_tokens = [
            max((_common_length(tokens, prompt) for tokens in prompts), default=0)
            for prompts in (declared, declared_for.get(caller.tenant, []))
        ]
    with_all, with_tenant = request.saltgate_shared_tokens
    return with_all, max(with_all, with_tenant)


def install() -> None:
    from vllm.v1.core import kv_cache_utils

    stock = getattr(kv_cache_utils, _HOOK)

    @wraps(stock)
    def extra_keys(request: Any, start: int, end: int, media_index: int) -> tuple[tuple[Any, ...] | None, int]:
        keys, media_index = stock(request, start, end, media_index)
        if not request.cache_salt:
            return keys, media_index
        with_all, with_tenant = _shared_tokens(request)
        if start > with_tenant:
            return keys, media_index  # an earlier block has the salt
        salt = ("cache_salt", request.cache_salt)
        is_only_text = all(key == salt for key in keys or ())
        if is_only_text and end <= with_all:
            return None, media_index
        if is_only_text and end <= with_tenant:
            return (("saltgate_tenant", caller_of(request).tenant),), media_index
        return (keys if start == 0 else (*(keys or ()), salt)), media_index

    for name, module in list(sys.modules.items()):  # some have imported it by name, to report the keys in events
        if name.startswith("vllm.") and vars(module).get(_HOOK) is stock:
            setattr(module, _HOOK, extra_keys)


def prove() -> None:
    """Hashes a prompt with vLLM's own hasher. Of its four blocks, 1.5 are public and 2.5 listed for two tenants."""
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.request import Request

    if not hasattr(kv_cache_utils, "NONE_HASH"):  # the engine sets its own a moment later
        kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(4, sha256)

    def hashes(token: int, salt: str, tenant: str, scope: str = "user") -> list[bytes]:
        headers = {HEADER: f"tenant={tenant}&weight=1&scope={scope}"}
        params = SamplingParams(max_tokens=1)
        request = Request(salt, [token] * 16, params, None, cache_salt=salt, trace_headers=headers, block_hasher=hasher)
        return list(request.block_hashes)

    def shared_blocks(token: int, tenant: str, scope: str = "user") -> int:
        """How many blocks a caller shares with another user, who is of the tenant `one`."""
        return len(set(hashes(token, "a", "one")) & set(hashes(token, "b", tenant, scope)))

    before = declared[:], dict(declared_for)
    declared[:] = [[1] * 6]
    declared_for.update(one=[[1] * 10], two=[[1] * 10])
    try:
        seen = {
            "a colleague": shared_blocks(1, "one"),
            "another tenant": shared_blocks(1, "two"),
            "request scope": shared_blocks(1, "one", "request"),
            "another prompt": shared_blocks(2, "one"),
        }
    finally:
        declared[:] = before[0]
        declared_for.clear()
        declared_for.update(before[1])
    if list(seen.values()) != [2, 1, 0, 0]:
        raise AssertionError(f"two salts shared these numbers of blocks: {seen}")
