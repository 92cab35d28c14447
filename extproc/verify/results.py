"""What an audit finds. `--json` prints these values, so their fields are public."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from extproc import __version__


class Verdict(StrEnum):
    ISOLATED = "isolated"
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    NOT_TESTED = "not tested"
    SHARED = "shared"
    """Shared and allowed: with a colleague in the same scope, or the grammar cache under --no-strict."""


@dataclass(frozen=True)
class Counts:
    """Cached tokens in each arm."""

    own: int
    other: int
    never: int


@dataclass
class Timings:
    """Milliseconds to the first token in each arm. A row that got only a quick probe has no statistics."""

    own: list[float] = field(default_factory=list)
    other: list[float] = field(default_factory=list)
    never: list[float] = field(default_factory=list)
    first: list[float] = field(default_factory=list)
    """The owner's first sends. They show that it gains from the cache, and isn't merely served faster."""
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
    replica: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Untested:
    name: str
    reason: str
    model: str | None = None


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    url: str
    model: str | None
    """The first of `models`."""
    models: list[str]
    started: str
    seconds: float
    requests: int
    prompt_words: int
    repeats: int
    cache: list[Check]
    exposure: list[Check]
    assumptions: list[str]
    """What an isolated verdict rests on, besides what was seen."""
    gaps: list[str]
    """The sentences that must be read together with the verdict."""
    untested: list[Untested]
    replicas: list[str]
    """The replicas on which both tenants met, by x-cache-replica."""
    long_prompt_words: int
    """The longest prompt that every replica was tested with, or 0."""
    tenants: dict[str, str]
    """For A and B, the id of the key or the fingerprint of the certificate file."""
    saltgate_seen: bool
    strict: bool
    stated_replicas: int | None = None
    """How many replicas the operator says there are, from --replicas."""
    endpoints: list[str] = field(default_factory=list)
    """The salted paths whose prompt cache was probed. `untested` has each of the others."""
    version: str = __version__


def worst(checks: Iterable[Check]) -> Check:
    """The check with the gravest verdict, such as of a row's two directions."""
    order = (Verdict.LEAK, Verdict.INCONCLUSIVE, Verdict.NOT_TESTED, Verdict.ISOLATED)
    return min(checks, key=lambda check: order.index(check.verdict))


def overall(cache: Iterable[Check], exposure: Iterable[Check], unaccepted: Sequence[str] = ()) -> Verdict:
    """The verdict of a whole audit. `unaccepted` are its assumptions, unless --no-strict accepts them."""
    in_cache = {check.verdict for check in cache}
    verdicts = in_cache | {check.verdict for check in exposure}
    if Verdict.LEAK in verdicts:
        return Verdict.LEAK
    if Verdict.INCONCLUSIVE in verdicts or Verdict.ISOLATED not in in_cache or unaccepted:
        return Verdict.INCONCLUSIVE
    return Verdict.ISOLATED
