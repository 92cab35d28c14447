"""What a request costs: a delay for each prompt token that isn't cached, and one for each word of the canned reply."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import cycle, islice

from extproc.local.standin.cache import BLOCK_TOKENS, MemoryTier, block_hashes, leading_hits

MODEL = "stand-in"
MAX_TOKENS = 131_072
_REPLY = "This is the stand-in engine. It has no model, so every reply is this one."


@dataclass(frozen=True)
class Job:
    path: str
    tokens: list[str]
    salt: str | None
    max_tokens: int
    stream: bool


@dataclass
class Engine:
    prefill_seconds: float = 0.0004
    word_seconds: float = 0.02
    memory: MemoryTier = field(default_factory=MemoryTier)

    async def prefill(self, job: Job) -> int | None:
        """The number of cached tokens, or None from an engine that doesn't report it."""
        hashes = block_hashes(job.tokens, job.salt)
        cached = leading_hits(hashes, self.memory) * BLOCK_TOKENS
        await asyncio.sleep((len(job.tokens) - cached) * self.prefill_seconds)
        self.memory.store(hashes)
        return cached

    async def generate(self, job: Job) -> AsyncIterator[str]:
        for index, word in enumerate(islice(cycle(_REPLY.split()), job.max_tokens)):
            await asyncio.sleep(self.word_seconds if index else 0)
            yield f" {word}" if index else word
