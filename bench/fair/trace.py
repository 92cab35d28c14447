"""Cache hits on Mooncake's conversation trace (Qin et al., FAST 2025), which the user supplies by its path.

Each of the trace's blocks of 512 tokens becomes one block here. Its conversations are dealt to ten tenants, of which
the n-th gets 1/n as many as the first.
"""

import gzip
import json
import random
from pathlib import Path

from bench.fair.cases import text
from bench.fair.dry_engine import BLOCK, DryEngine, Job


def hits(engine: DryEngine, path: Path, sweep: int, rereads: bool = False) -> int:
    """The blocks that the ten hit. After each request a sweeper writes `sweep` times as much, and may read it again."""
    rng, sweeper_rng = random.Random(6), random.Random(7)
    tenants: dict[int, int] = {}
    total = 0
    with gzip.open(path, "rt") as lines:
        for line in map(json.loads, lines):
            ids = line["hash_ids"]
            conversation = ids[min(1, len(ids) - 1)]
            if conversation not in tenants:
                (tenants[conversation],) = rng.choices(range(10), [1 / rank for rank in range(1, 11)])
            engine.seconds = max(engine.seconds, line["timestamp"] / 1000)
            prompt = [token for block in ids for token in [block // 40_000, block % 40_000] + [5] * (BLOCK - 2)]
            job = engine.send(Job(f"t{tenants[conversation]}", [*prompt, 7]))
            engine.drain()
            total += (job.cached_tokens or 0) // BLOCK
            if sweep:
                junk = text(sweeper_rng, sweep * len(prompt))
                for _ in range(1 + rereads):
                    engine.send(Job("sweeper", junk))
                    engine.drain()
    return total
