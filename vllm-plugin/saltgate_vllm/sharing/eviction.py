"""Which cached block goes when the engine needs one.

Blocks that nobody can hit again go first. After those it is always some tenant's oldest block, so a tenant that is
alone gets plain LRU. The question is whose.

Each tenant has a *floor*: half of its weighted share among the tenants that hold blocks. Up to its floor, a tenant
keeps what it has used in the last ten minutes. Of the other tenants, the one with the highest score loses:

    score = the age of its oldest block * the tokens that it has asked for / the tokens that it has hit

Between tenants that hit equally often this is LRU, which suits honest traffic of any size. A tenant that sweeps the
cache hits nothing, so its newest blocks outscore the others' oldest. Equal shares would stop a sweep too, but cost
large honest tenants a fifth of their hits. A tenant that fakes hits gains nothing below the others' floors.

When only blocks under floors are left, because running requests hold the rest, the same score chooses among those.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from saltgate_vllm.sharing.ranking import Ranking

FLOOR_SECONDS = 600
_SECONDS_BETWEEN_RANKINGS = 5
_MEMORY = 4
"""What tenants have asked for and hit is halved each time that this many caches' worth of blocks has been evicted."""


@dataclass(eq=False, slots=True)
class Holder:
    """A tenant's part of the cache."""

    weight: float = 1.0
    num_blocks: int = 0
    """The cached blocks that it wrote, whether or not a request is using them."""
    idle: "OrderedDict[int, float]" = field(default_factory=OrderedDict)
    """Those that no request is using, each with the time of its last use. The oldest is first."""
    asked: float = 0.0
    hit: float = 0.0


class Eviction:
    """The owners of cached blocks, which it knows by their numbers."""

    def __init__(self, num_blocks: int, block_tokens: int, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self._num_blocks = num_blocks
        self._prior = num_blocks * block_tokens / 100
        """Counts as asked for and as hit, so that a tenant's first few misses don't mark it as a sweeper."""
        self._holders: dict[str, Holder] = {}
        self._owners: dict[int, Holder] = {}
        self._useless = Holder(weight=0.0)
        self._total_weight = 0.0
        self._ranking: Ranking[Holder] = Ranking()
        """The tenants that have idle blocks. Scores grow with time, so all are worked out anew now and then."""
        self._ranked_at = now()
        self._evicted_since_ranking = 0
        self._run = min(num_blocks // 256 + 1, 32)
        """The most blocks that a tenant loses before the scores are compared again."""
        self._loser, self._to_lose = self._useless, 0

    def holder(self, tenant: str, weight: float) -> Holder:
        holder = self._holders.get(tenant)
        if holder is None:
            holder = self._holders[tenant] = Holder()
        if holder.num_blocks:
            self._total_weight += weight - holder.weight
        holder.weight = weight
        return holder

    def note_lookup(self, holder: Holder, asked: int, hit: int) -> None:
        """Counts the tokens of a new prompt, and how many of them were cached."""
        holder.asked += asked
        holder.hit += hit

    def note_written(self, holder: Holder, blocks: Iterable[int]) -> None:
        """Gives blocks that a request is using an owner."""
        for block in blocks:
            if block in self._owners:
                self.forget(block)
            self._owners[block] = holder
            if not holder.num_blocks:
                self._total_weight += holder.weight
            holder.num_blocks += 1

    def note_useless(self, blocks: Iterable[int]) -> None:
        """Marks blocks that a request is using as ones that nobody can hit after it."""
        self.note_written(self._useless, [block for block in blocks if block in self._owners])

    def note_idle(self, blocks: Iterable[int]) -> None:
        """Notes that no request uses these blocks any more. The first is to be evicted first."""
        now, holders = self.now(), set()
        for block in blocks:
            if block not in self._owners:
                self.note_written(self.holder("", 1.0), [block])
            holder = self._owners[block]
            holder.idle[block] = now
            holders.add(holder)
        for holder in holders - {self._useless}:
            self._rank(holder, now)

    def note_used(self, block: int) -> None:
        if holder := self._owners.get(block):
            holder.idle.pop(block, None)

    def is_idle(self, block: int) -> bool:
        holder = self._owners.get(block)
        return holder is not None and block in holder.idle

    def forget(self, block: int) -> None:
        """Notes that a block is no longer cached."""
        if holder := self._owners.pop(block, None):
            holder.idle.pop(block, None)
            self._shrink(holder, 1)

    def evict(self, most: int) -> list[int]:
        """Chooses and forgets between one and `most` idle blocks. There must be one."""
        if self._useless.idle:
            return self._take(self._useless, most)
        if not (self._to_lose and self._loser.idle):
            self._choose_loser()
        blocks = self._take(self._loser, min(most, self._to_lose))
        self._to_lose -= len(blocks)
        self._evicted_since_ranking += len(blocks)
        return blocks

    def _choose_loser(self) -> None:
        now = self.now()
        if now - self._ranked_at > _SECONDS_BETWEEN_RANKINGS or self._evicted_since_ranking > self._num_blocks / 8:
            self._rank_all(now)
        while leader := self._ranking.first():
            holder, key = leader
            if holder.idle and self._key(holder, now) <= key:  # It may have lost or hit blocks since it was ranked.
                self._loser = holder
                self._to_lose = min(max(int(holder.num_blocks - self._floor(holder)), 1), self._run)
                return
            self._rank(holder, now)
        raise IndexError("no block is idle")

    def _take(self, holder: Holder, most: int) -> list[int]:
        blocks = []
        for _ in range(min(most, len(holder.idle))):
            block, _ = holder.idle.popitem(last=False)
            del self._owners[block]
            blocks.append(block)
        self._shrink(holder, len(blocks))
        return blocks

    def _shrink(self, holder: Holder, num_blocks: int) -> None:
        holder.num_blocks -= num_blocks
        if not holder.num_blocks:
            self._total_weight -= holder.weight

    def _floor(self, holder: Holder) -> float:
        return self._num_blocks * holder.weight / max(self._total_weight, holder.weight) / 2

    def _key(self, holder: Holder, now: float) -> tuple[bool, float]:
        age = now - next(iter(holder.idle.values()))
        is_safe = age < FLOOR_SECONDS and holder.num_blocks <= self._floor(holder)
        return is_safe, -age * (holder.asked + self._prior) / (holder.hit + self._prior)

    def _rank(self, holder: Holder, now: float) -> None:
        if holder.idle:
            self._ranking.put(holder, self._key(holder, now))
        else:
            self._ranking.discard(holder)

    def _rank_all(self, now: float) -> None:
        fading = 0.5 ** (self._evicted_since_ranking / self._num_blocks / _MEMORY)
        for holder in list(self._ranking):
            holder.asked *= fading
            holder.hit *= fading
            self._rank(holder, now)
        self._ranked_at, self._evicted_since_ranking = now, 0
