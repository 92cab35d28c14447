"""Finds the replicas, and for each a way to send both tenants there. A miss on another replica would prove nothing."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool

from extproc.verify.apis import Case
from extproc.verify.caller import Caller
from extproc.verify.prompts import nonce
from extproc.verify.target import Target

_CHANCE_TO_MISS_ONE = 0.001
_MOST_REQUESTS = 5000
_MOST_AT_ONCE = 16


@dataclass(frozen=True)
class Replica:
    """A replica's name, and the prompt_cache_key that takes audit tenants there."""

    name: str | None = None
    key: str | None = None


UNSTEERED = Replica()
"""Stands for whichever replica the front end chooses."""


@dataclass
class Fleet:
    """The replicas of all models."""

    stated: int
    """The operator's count, or 0."""
    seen: set[str] = field(default_factory=set)
    met: set[str] = field(default_factory=set)
    """The replicas to which both tenants can be steered, for every model that was seen there."""

    def find(self, target: Target, case: Case, a: Caller, b: Caller) -> list[Replica]:
        """Finds the replicas of one model, by sending greetings with random keys."""
        replicas: dict[str, Replica] = {}
        seen: set[str] = set()
        for tries in range(_MOST_REQUESTS):
            # Go on until one more replica, with an even share of the keys, would almost surely have answered.
            is_short = len(self.met | replicas.keys()) < self.stated
            if tries >= -math.log(_CHANCE_TO_MISS_ONE) * max(len(seen) + 1, 2 * self.stated if is_short else 0):
                break
            key = nonce()
            name = target.greet(a, case, key).replica
            if name is None:
                break
            seen.add(name)
            # Twice each, so that a balancer which ignores the key seldom passes by luck.
            if name not in replicas and all(target.greet(caller, case, key).replica == name for caller in (b, a, b)):
                replicas[name] = Replica(name, key)
        missed = (self.seen - self.met) | (seen - replicas.keys())
        self.seen |= seen
        self.met = self.seen - missed
        return [replicas[name] for name in sorted(replicas)]


Job = tuple[Set[str | None], Callable[[], None]]
"""The names of the replicas that it uses, and the work."""


def side_by_side(jobs: Sequence[Job]) -> None:
    """Runs the jobs in rounds. No replica has two jobs in one round, since each would disturb the other's timings."""
    while jobs:
        busy: set[str | None] = set()
        now, later = [], []
        for names, work in jobs:
            if busy.isdisjoint(names):
                busy |= names
                now.append(work)
            else:
                later.append((names, work))
        with ThreadPool(min(len(now), _MOST_AT_ONCE)) as pool:  # an interruption needn't wait for these threads
            list(pool.imap_unordered(lambda work: work(), now))
        jobs = later
