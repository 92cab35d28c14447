"""Decides who may still join a full queue. It knows nothing of vLLM: admission.py has the hook.

Until the queue reaches its limit, everyone is admitted. From then on a tenant is admitted only within its share, which
is the limit divided by weight among the tenants in the queue. Nobody is thrown out to make room, so the queue outgrows
its limit for a while. It shrinks again because those above their share are refused.

To bound it, a share is taken of the limit or of the room that the others leave below twice the limit, whichever is
less. With a limit of 60 and equal weights, A alone takes 60. B then gets half of 60, C a third of the 30 that are left,
and D a quarter of 20. Each leaves room for the next. While there is room, a share is at least 1.
"""

from collections import defaultdict

from saltgate_vllm.caller import Caller


class QueueShares:
    """A snapshot of what each tenant holds of one limit, which counts requests or tokens."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: defaultdict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = {}

    def add(self, caller: Caller, amount: float) -> None:
        self._held[caller.tenant] += amount
        self._weights[caller.tenant] = caller.weight

    def is_within_share(self, caller: Caller, amount: int) -> bool:
        """Whether the caller's tenant would be within its share if it held `amount` more."""
        others = [tenant for tenant in self._held if tenant != caller.tenant]
        # One long prompt can overshoot a limit on tokens many times over. That must not use up the others' room.
        room = 2 * self._limit - sum(min(self._held[tenant], self._limit) for tenant in others)
        if room < 1:
            return False
        all_weights = caller.weight + sum(self._weights[tenant] for tenant in others)
        share = min(self._limit, room) * caller.weight / all_weights
        return self._held.get(caller.tenant, 0) + amount <= max(share, 1)
