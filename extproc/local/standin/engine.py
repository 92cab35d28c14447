"""What a request costs: a delay for each prompt token or media file that isn't cached, and for each reply word."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from extproc.local.standin.cache import (
    BLOCK_TOKENS,
    ExternalTier,
    MemoryTier,
    block_hashes,
    common_length,
    leading_hits,
)
from extproc.local.standin.media import Medium
from extproc.local.standin.store import ResponseStore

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
    media: tuple[Medium, ...] = ()
    adapter: str | None = None


@dataclass
class Engine:
    prefill_seconds: float = 0.0004
    word_seconds: float = 0.02
    memory: MemoryTier = field(default_factory=MemoryTier)
    external: ExternalTier | None = None
    media_seconds: float = 0.2
    media: MemoryTier = field(default_factory=MemoryTier)
    stores_responses: bool = False
    responses: ResponseStore = field(default_factory=ResponseStore)
    model: str = MODEL
    adapters: tuple[str, ...] = ()
    public: Sequence[list[str]] = ()
    """The tokens of each public prompt."""

    async def spend(self, seconds: float) -> None:
        """Lets time pass. Every cost goes through here, so a subclass can put it on a clock of its own."""
        await asyncio.sleep(seconds)

    async def process_media(self, job: Job) -> None:
        for medium in job.media:
            if medium.key not in self.media:
                await self.spend(self.media_seconds)
            self.media.store([medium.key])

    async def prefill(self, job: Job) -> int | None:
        """The number of cached tokens, or None from an engine that doesn't report it."""
        await self.process_media(job)
        tiers = self.tiers(job)
        cached = max((leading_hits(hashes, tier) for tier, hashes in tiers), default=0) * BLOCK_TOKENS
        await self.spend((len(job.tokens) - cached) * self.prefill_seconds)
        for tier, hashes in tiers:
            tier.store(hashes)
        return cached

    def tiers(self, job: Job) -> list[tuple[MemoryTier | ExternalTier, list[str]]]:
        """The tiers that the job may use, each with the hashes that its blocks have there."""
        public = 0 if job.adapter else max((common_length(tokens, job.tokens) for tokens in self.public), default=0)
        hashes = block_hashes(job.tokens, job.salt, job.adapter, public)
        if self.external and job.xkv_store and (job.salt or not self.external.require_cache_salt):
            return [(self.memory, hashes), (self.external, hashes)]
        return [(self.memory, hashes)]

    async def generate(self, job: Job) -> AsyncIterator[str]:
        for index, word in enumerate(islice(cycle(_REPLY.split()), job.max_tokens)):
            await self.spend(self.word_seconds if index else 0)
            yield f" {word}" if index else word
