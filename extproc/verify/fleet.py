"""Finds the replicas, and for each a way to send both tenants there. A miss on another replica would prove nothing."""

import math
from dataclasses import dataclass

from extproc.verify.apis import Case
from extproc.verify.prompts import nonce
from extproc.verify.target import Caller, Target

_CHANCE_TO_MISS_ONE = 0.001
_MOST_REQUESTS = 5000


@dataclass(frozen=True)
class Spot:
    """Audit tenants that send this prompt_cache_key go to this replica. Without one, we can't tell where they go."""

    replica: str | None = None
    key: str | None = None


def find_spots(target: Target, case: Case, a: Caller, b: Caller, expected: int) -> tuple[list[Spot], set[str]]:
    """The replicas to which both tenants can be steered, and all that answered."""
    spots: dict[str, Spot] = {}
    seen: set[str] = set()
    tries = 0
    # Go on until one more replica, with an even share of the keys, would almost surely have answered.
    while tries < min(
        -math.log(_CHANCE_TO_MISS_ONE) * max(len(seen) + 1, 2 * expected * (len(spots) < expected)), _MOST_REQUESTS
    ):
        tries += 1
        if (replica := target.greet(a, case, key := nonce()).replica) is None:
            break
        seen.add(replica)
        # Twice each, so that a balancer which ignores the key seldom passes by luck.
        if replica not in spots and all(target.greet(each, case, key).replica == replica for each in (b, a, b)):
            spots[replica] = Spot(replica, key)
    return [spots[name] for name in sorted(spots)], seen
