"""Lets eviction.py choose which of vLLM's free blocks is reused next.

vLLM's own list of free blocks stays the record of what is free. We only watch it, and take from its middle where vLLM
would take from its head. So a mistake here can cost a hit, but can't hand out a block that is in use.
"""

from typing import Any

from saltgate_vllm.caller import caller_of
from saltgate_vllm.sharing.eviction import Eviction, Holder


class FairCache:
    def __init__(self, scheduler: Any) -> None:
        self._manager = scheduler.kv_cache_manager
        self._pool = pool = self._manager.block_pool
        self._free = free = pool.free_block_queue
        self.eviction = Eviction(pool.num_gpu_blocks, scheduler.block_size)
        self._stock_cache_full, self._stock_cache_partial = pool.cache_full_blocks, pool.cache_partial_block
        self._stock_append, self._stock_remove = free.append_n, free.remove

    def attach(self) -> None:
        self._pool.cache_full_blocks, self._pool.cache_partial_block = self._cache_full, self._cache_partial
        self._free.append_n, self._free.remove, self._free.popleft_n = self._append, self._remove, self._pop

    def note_start(self, request: Any, cached_tokens: int) -> None:
        if not request.num_preemptions:
            self.eviction.note_lookup(self._holder(request), request.num_tokens, cached_tokens)

    def note_end(self, request: Any) -> None:
        """Marks the blocks of a request with a scope of its own as useless. It must still hold them."""
        if caller_of(request).scope == "request":
            for group in self._manager.get_block_ids(request.request_id):
                self.eviction.note_useless(group)

    def _holder(self, request: Any) -> Holder:
        caller = caller_of(request)
        return self.eviction.holder(caller.tenant, caller.weight)

    def _cache_full(self, request: Any, blocks: Any, num_cached_blocks: int, num_full_blocks: int, **rest: Any) -> None:
        self._stock_cache_full(request, blocks, num_cached_blocks, num_full_blocks, **rest)
        self._note_written(request, blocks[num_cached_blocks:num_full_blocks])

    def _cache_partial(self, request: Any, block: Any, **rest: Any) -> Any:
        block_hash = self._stock_cache_partial(request, block, **rest)
        self._note_written(request, [block])
        return block_hash

    def _note_written(self, request: Any, blocks: list[Any]) -> None:
        cached = [block.block_id for block in blocks if block.block_hash is not None]
        self.eviction.note_written(self._holder(request), cached)

    def _append(self, blocks: list[Any]) -> None:
        if blocks:
            self._stock_append(blocks)
            self.eviction.note_idle([block.block_id for block in blocks])

    def _remove(self, block: Any) -> None:
        self._stock_remove(block)
        self.eviction.note_used(block.block_id)

    def _pop(self, count: int) -> list[Any]:
        """Takes the blocks that hold nothing, which vLLM keeps at the head, and then those that the policy chooses."""
        taken: list[Any] = []
        while len(taken) < count:
            head = self._free.fake_free_list_head.next_free_block
            if head.block_hash is not None and self.eviction.is_idle(head.block_id):
                chosen = [self._pool.blocks[number] for number in self.eviction.evict(count - len(taken))]
            else:
                self.eviction.forget(head.block_id)
                chosen = [head]
            for block in chosen:
                self._stock_remove(block)
            taken += chosen
        return taken
