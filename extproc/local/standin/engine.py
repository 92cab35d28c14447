"""What a request costs: a delay for each prompt token that isn't cached, and one for each word of the canned reply."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import cycle, islice

from extproc.local.standin.cache import BLOCK_TOKENS, ExternalTier, MemoryTier, block_hashes, leading_hits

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
    xkv_store: bool = True


@dataclass
class Engine:
    prefill_seconds: float = 0.0004
    word_seconds: float = 0.02
    memory: MemoryTier = field(default_factory=MemoryTier)
    external: ExternalTier | None = None

    async def prefill(self, job: Job) -> int | None:
        """The number of cached tokens, or None from an engine that doesn't report it."""
        tiers = self.tiers(job)
        cached = max((leading_hits(hashes, tier) for tier, hashes in tiers), default=0) * BLOCK_TOKENS
        await asyncio.sleep((len(job.tokens) - cached) * self.prefill_seconds)
        for tier, hashes in tiers:
            tier.store(hashes)
        return cached

    def tiers(self, job: Job) -> list[tuple[MemoryTier | ExternalTier, list[str]]]:
        """The tiers that the job may use, each with the hashes that its blocks have there."""
        hashes = block_hashes(job.tokens, job.salt)
        if self.external and job.xkv_store and (job.salt or not self.external.require_cache_salt):
            return [(self.memory, hashes), (self.external, hashes)]
        return [(self.memory, hashes)]

    async def generate(self, job: Job) -> AsyncIterator[str]:
        for index, word in enumerate(islice(cycle(_REPLY.split()), job.max_tokens)):
            await asyncio.sleep(self.word_seconds if index else 0)
            yield f" {word}" if index else word
