"""A priority queue whose items can be moved and removed, which `heapq` alone doesn't offer."""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Ranking(Generic[Item]):
    """Items by their keys, the lowest first. Of two with the same key, the one that was put first leads."""

    def __init__(self) -> None:
        self._entries: dict[Item, tuple[Any, int, Item]] = {}
        self._heap: list[tuple[Any, int, Item]] = []
        """Also holds outdated entries, until they reach the top or outnumber the others."""
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Item]:
        """The items, in no particular order."""
        return iter(self._entries)

    def put(self, item: Item, key: Any) -> None:
        """Adds an item, or moves it."""
        entry = self._entries[item] = (key, next(self._arrivals), item)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 4 * len(self._entries) + 64:
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)

    def discard(self, item: Item) -> None:
        self._entries.pop(item, None)

    def first(self) -> tuple[Item, Any] | None:
        """The leading item, and the key that it was put with."""
        while self._heap:
            key, _, item = entry = self._heap[0]
            if self._entries.get(item) is entry:
                return item, key
            heapq.heappop(self._heap)
        return None
