"""What an audit finds. `--json` prints these values, so their fields are public."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    ISOLATED = "isolated"
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    NOT_TESTED = "not tested"
    SHARED = "shared"
    """With a colleague, where the scope allows it."""


@dataclass(frozen=True)
class Counts:
    """Cached tokens in each arm."""

    own: int
    other: int
    never: int


@dataclass
class Timings:
    """Milliseconds to the first token in each arm, and what the statistics make of them."""

    own: list[float] = field(default_factory=list)
    other: list[float] = field(default_factory=list)
    never: list[float] = field(default_factory=list)
    first: list[float] = field(default_factory=list)
    """A's first sends. They show that A gains from the cache, and isn't merely served faster than B."""
    p_control: float | None = None
    p_leak: float | None = None
    alpha: float | None = None
    share_bound: float | None = None


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    detail: str
    counts: Counts | None = None
    timings: Timings | None = None


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    url: str
    model: str | None
    started: str
    seconds: float
    requests: int
    prompt_words: int
    repeats: int
    cache: list[Check]
    exposure: list[Check]


def overall(cache: Iterable[Check], exposure: Iterable[Check]) -> Verdict:
    in_cache = {check.verdict for check in cache}
    verdicts = in_cache | {check.verdict for check in exposure}
    if Verdict.LEAK in verdicts:
        return Verdict.LEAK
    if Verdict.INCONCLUSIVE in verdicts or Verdict.ISOLATED not in in_cache:
        return Verdict.INCONCLUSIVE
    return Verdict.ISOLATED
