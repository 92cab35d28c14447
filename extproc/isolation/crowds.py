"""Finds the starts that so many conversations share that they are no use as a name.

A start is *crowded* when it has been continued in many ways and has a large share of the recent requests. Every replica
can then afford to hold it, and the name reaches one piece past the deepest crowded start. A prompt that ends there
gets no name, and goes to any replica.

Each worker keeps its own table, of hashes and counts. The table is the last thousand requests and nothing else, so it
is bounded, and what leaves it never depends on anyone's text. One tenant can fill only half of it.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from extproc.isolation.affinity import HEADER
from extproc.isolation.decision import Decision, Starts

WINDOW = 1000
MANY_WAYS = 6
LARGE_SHARE = 0.02
_USERS_OF = "users of "  # before a head's name: its ways are the first turns of the conversations that have it

Way = str | int | None
"""The next start's name; a new number, where the prompt ends; or None, where it doesn't count."""
Steps = list[tuple[str, Way]]


@dataclass(slots=True)
class _Start:
    requests: int = 0
    ways: dict[Way, int] = field(default_factory=dict)
    last_ending: int = 0
    """The size of the last piece that followed it and ended a prompt."""


class Crowds:
    def __init__(self) -> None:
        self._starts: dict[str, _Start] = {}
        self._requests: OrderedDict[int, tuple[str, Steps]] = OrderedDict()
        self._by_tenant: dict[str, deque[int]] = {}
        self._numbers = count()

    def rename(self, decision: Decision, tenant: str) -> Decision:
        if decision.starts is None or (name := self.name(tenant, decision.starts)) == decision.starts.names[0]:
            return decision
        others = {header: value for header, value in decision.set_headers.items() if header != HEADER}
        return replace(decision, set_headers=others | {HEADER: name} if name else others)

    def name(self, tenant: str, starts: Starts) -> str | None:
        self._make_space(tenant)
        number, names, opening = next(self._numbers), starts.names, starts.opening
        steps = self._steps(starts, number)
        if opening:
            steps.append((_USERS_OF + opening.head, opening.first_turn))
        self._remember(tenant, number, steps)
        if opening and names[0] == opening.first_turn and len(self._starts[_USERS_OF + opening.head].ways) == 1:
            # No other conversation has this system prompt, so this one gains nothing by leaving it.
            return opening.head
        deepest = next((index for index in reversed(range(len(names))) if self._is_crowded(names[index])), -1)
        return names[deepest + 1] if deepest + 1 < len(names) else None

    def _is_crowded(self, name: str) -> bool:
        start = self._starts[name]
        return len(start.ways) >= MANY_WAYS and start.requests > LARGE_SHARE * len(self._requests)

    def _steps(self, starts: Starts, number: int) -> Steps:
        ways: list[Way] = [*starts.names[1:], number if starts.last_piece else None]
        if starts.last_piece and len(ways) > 1 and (before := self._starts.get(starts.names[-2])):
            if starts.last_piece > before.last_ending:  # it may be the same text as last time, with more at its end
                ways[-2] = None
            before.last_ending = starts.last_piece
        return list(zip(starts.names, ways, strict=True))

    def _remember(self, tenant: str, number: int, steps: Steps) -> None:
        self._requests[number] = (tenant, steps)
        self._by_tenant.setdefault(tenant, deque()).append(number)
        for name, way in steps:
            start = self._starts.get(name) or self._starts.setdefault(name, _Start())
            start.requests += 1
            if way is not None:
                start.ways[way] = start.ways.get(way, 0) + 1

    def _make_space(self, tenant: str) -> None:
        if (own := self._by_tenant.get(tenant)) and len(own) >= WINDOW // 2:
            self._forget(own[0])
        elif len(self._requests) >= WINDOW:
            self._forget(next(iter(self._requests)))

    def _forget(self, number: int) -> None:
        """It is its tenant's oldest."""
        tenant, steps = self._requests.pop(number)
        self._by_tenant[tenant].popleft()
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
        for name, way in steps:
            start = self._starts[name]
            start.requests -= 1
            if not start.requests:
                del self._starts[name]
            elif way is not None and (rest := start.ways.pop(way) - 1):
                start.ways[way] = rest
