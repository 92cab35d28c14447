"""Remembers which name each of a tenant's starts got, and so names its next request. __init__.py has the rule.

Each tenant has a table of its own, of hashes and counts, from which the least recently used start goes. To forget a
start seldom changes a name, because a conversation that had one of its own gets the same hash again.
"""

from collections import OrderedDict

from msgspec import Struct

from extproc.routing.starts import Starts

MANY_BRANCHES = 12
MOST_STARTS = 512
"""For each tenant."""
MOST_TENANTS = 1024
_MOST_NEW_STARTS = 8  # from one request, so that a few long chats don't fill the table


class _Start(Struct, gc=False):
    name: bytes
    branches: int = 0
    longest_branch: int = 0

    def count_branch(self, size: int | None) -> None:
        """Counts a request that ends here or goes on in a new direction.

        One that is longer than all before it may be the last one with more at its end, so it isn't counted.
        """
        if size and size > self.longest_branch:
            self.longest_branch = size
        else:
            self.branches += 1


_Table = OrderedDict[bytes, _Start]


class Names:
    def __init__(self) -> None:
        self._tables: OrderedDict[str, _Table] = OrderedDict()

    def choose(self, tenant: str, starts: Starts) -> str | None:
        """The request's name. None lets it go to any replica."""
        table, hashes = self._table_of(tenant), starts.hashes
        known = len(hashes)
        while known and hashes[known - 1] not in table:
            known -= 1
        new = hashes[known:]
        if not known:
            return _remember(table, new, new[0])

        table.move_to_end(hashes[known - 1])
        start = table[hashes[known - 1]]
        if not new and starts.size is None:  # it goes on where we don't read
            return start.name.hex()
        start.count_branch(starts.size)
        if start.branches < MANY_BRANCHES:
            return _remember(table, new, start.name)
        return _remember(table, new, new[0]) if new else None

    def _table_of(self, tenant: str) -> _Table:
        if tenant in self._tables:
            self._tables.move_to_end(tenant)
            return self._tables[tenant]
        if len(self._tables) >= MOST_TENANTS:
            self._tables.popitem(last=False)
        return self._tables.setdefault(tenant, OrderedDict())


def _remember(table: _Table, hashes: list[bytes], name: bytes) -> str:
    for start in hashes[:_MOST_NEW_STARTS]:
        table[start] = _Start(name)
    while len(table) > MOST_STARTS:
        table.popitem(last=False)
    return name.hex()
