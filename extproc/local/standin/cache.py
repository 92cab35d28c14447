"""The prefix cache, as vLLM keys it: each block's hash covers the one before it, and the first covers the salt."""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from extproc.common.problem import Problem

BLOCK_TOKENS = 16


def tokenize(text: str) -> list[str]:
    return re.findall(r"\w{1,8}|[^\w\s]", text)


def block_hashes(tokens: Sequence[str], salt: str | None, adapter: str | None = None, public: int = 0) -> list[str]:
    """The hashes of a prompt's whole blocks, which never include its last token.

    As with the plugin, the salt begins where the `public` tokens end.
    """
    hashes: list[str] = []
    for start in range(0, len(tokens) - BLOCK_TOKENS, BLOCK_TOKENS):
        parent: object = hashes[-1] if hashes else {"salt": salt if public < BLOCK_TOKENS else None}
        if hashes and salt and start <= public < start + BLOCK_TOKENS:
            parent = [parent, {"salt": salt}]
        key = [parent, tokens[start : start + BLOCK_TOKENS], *filter(None, [adapter])]
        hashes.append(hashlib.sha256(json.dumps(key).encode()).hexdigest())
    return hashes


def common_length(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, one, other)))


def leading_hits(hashes: Sequence[str], store: Container[str]) -> int:
    return sum(1 for _ in takewhile(store.__contains__, hashes))


class MemoryTier:
    """Holds the most recently used blocks."""

    def __init__(self, capacity: int = 200_000) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, block: object) -> bool:
        return block in self._blocks

    def store(self, hashes: Sequence[str]) -> None:
        for block in reversed(hashes):  # so that a prompt's tail is evicted before its head
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


@dataclass(frozen=True)
class ExternalTier:
    """An empty file for each block, so it outlives a restart. Its switches are those of the ADP connector."""

    folder: Path
    require_cache_salt: bool = False
    key_namespace: str = ""

    def __post_init__(self) -> None:
        if len(self.key_namespace.encode()) > 64:
            raise Problem("A key namespace has at most 64 bytes.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, block: object) -> bool:
        return self._file(block).exists()

    def store(self, hashes: Sequence[str]) -> None:
        for block in hashes:
            self._file(block).touch()

    def _file(self, block: object) -> Path:
        return self.folder / hashlib.sha256(f"{self.key_namespace}|{block}".encode()).hexdigest()
