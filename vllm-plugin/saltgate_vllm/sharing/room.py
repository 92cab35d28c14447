"""What vLLM's scheduler has free, and what a request needs: slots, blocks and places for adapters."""

from collections import Counter
from typing import Any


class Room:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        managers = self._manager.coordinator.single_type_managers
        self._num_groups = len(managers)
        """A hybrid model has a group of blocks for each kind of layer."""
        self._blocks_per_token = sum(1 / manager.block_size for manager in managers)

    def has_slot(self) -> bool:
        scheduler = self._scheduler
        return bool(len(scheduler.running) + scheduler.num_waiting_for_streaming_input < scheduler.max_num_active_reqs)

    def has_adapter_slot(self, request: Any) -> bool:
        """Counts the adapters of requests that sit a step out too. vLLM 0.32 doesn't, and would then run too many."""
        if request.lora_request is None or self._scheduler.lora_config is None:
            return True
        adapters = {each.lora_request.lora_int_id for each in [request, *self._scheduler.running] if each.lora_request}
        return bool(len(adapters) <= self._scheduler.lora_config.max_loras)

    def free_blocks(self) -> int:
        """The blocks that are free or about to be, less those that generating requests take in an average step."""
        scheduler = self._scheduler
        free: int = self._manager.block_pool.get_num_free_blocks() - self._manager.watermark_blocks
        free += sum(len(blocks) for _, blocks in scheduler.deferred_frees)
        return free - int(len(scheduler.running) * self._blocks_per_token)

    def may_run_out(self, has_prefills: bool) -> bool:
        """Whether the running requests could need more blocks in this step than are free."""
        needed = len(self._scheduler.running) * self._num_groups
        if has_prefills:
            needed += self.most_blocks_for(self._scheduler.max_num_scheduled_tokens)
        return bool(self._manager.block_pool.get_num_free_blocks() < needed)

    def most_blocks_for(self, num_tokens: int) -> int:
        """A quick bound on the blocks that so many tokens need, as if nothing were cached."""
        return int((num_tokens + self._scheduler.num_lookahead_tokens) * self._blocks_per_token) + self._num_groups

    def blocks_for(self, request: Any, spare_blocks: int) -> int:
        """The free blocks that a waiting request needs. It looks in the cache only if the quick bound doesn't fit."""
        if request.num_computed_tokens:  # a connector has loaded it, so it has its blocks
            return min(spare_blocks, 0)
        if (bound := self.most_blocks_for(request.num_tokens)) <= spare_blocks:
            return bound
        hit, cached_tokens, _ = self._manager.get_computed_blocks(request)
        num_tokens = min(request.num_tokens + self._scheduler.num_lookahead_tokens, self._scheduler.max_model_len)
        needed: int = self._manager.coordinator.get_num_blocks_to_allocate(
            request_id=request.request_id,
            num_tokens=num_tokens,
            new_computed_blocks=hit.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=cached_tokens,
            num_local_computed_tokens=cached_tokens,
            num_tokens_main_model=min(request.num_tokens, num_tokens),
            apply_admission_cap=True,
        )
        return needed

    def blocks_freed_by(self, request: Any, released: Counter[int]) -> int:
        """The blocks that preempting a request frees. `released` counts earlier victims', who may share some."""
        freed = 0
        for group in self._manager.get_blocks(request.request_id).blocks:
            for block in group:
                released[block.block_id] += 1
                if released[block.block_id] == block.ref_cnt and not block.is_null:
                    freed += 1
        return freed

    @staticmethod
    def is_preemptible(request: Any) -> bool:
        """Whether a request may be preempted. A streaming session may not, nor one that is at its last token."""
        is_ending = request.num_computed_tokens >= request.num_prompt_tokens + request.max_tokens - 1
        return not (request.resumable or is_ending)
