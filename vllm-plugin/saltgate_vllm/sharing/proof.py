"""Tries the hooks at each start, on a spare scheduler that has the engine's own model and settings but runs nothing."""

import copy
from collections.abc import Callable
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

from saltgate_vllm.caller import HEADER
from saltgate_vllm.sharing.scheduler_hooks import FairScheduler

_BLOCKS_A_GROUP = 256


class ProofFailed(Exception):
    pass


def prove(make_scheduler: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Raises ProofFailed unless the hooks work on a spare scheduler.

    `arguments` are those of the engine's scheduler. The spare one connects to nothing and publishes nothing.
    """
    config = copy.copy(arguments["vllm_config"])
    config.kv_transfer_config = config.ec_transfer_config = config.kv_events_config = None
    cache_config = copy.copy(arguments["kv_cache_config"])
    if cache_config.kv_cache_groups:
        cache_config.num_blocks = _BLOCKS_A_GROUP * len(cache_config.kv_cache_groups)
    scheduler = make_scheduler(**arguments | {"vllm_config": config, "kv_cache_config": cache_config})
    FairScheduler(scheduler).attach()

    _prove_preemption(scheduler)
    if scheduler.scheduler_config.enable_chunked_prefill:
        _prove_yielding(scheduler)
    if scheduler.kv_cache_manager.block_pool.enable_caching:
        _prove_eviction(scheduler.kv_cache_manager.block_pool)


def _prove_preemption(scheduler: Any) -> None:
    scheduler.max_num_active_reqs = scheduler.max_num_running_reqs = 1
    scheduler.max_num_scheduled_tokens = 8
    scheduler.add_request(_request("noisy", "first", num_tokens=4))
    scheduler.add_request(_request("noisy", "second", num_tokens=4))
    _expect(scheduler.schedule(), "first", "a tenant's requests lost their order")
    scheduler.add_request(_request("quiet", "third", num_tokens=4))
    output = scheduler.schedule()
    _expect(output, "third", "a quiet tenant got no slot")
    if output.preempted_req_ids != {"first"}:
        raise ProofFailed("the workers weren't told of a preemption")
    _end_all(scheduler)


def _prove_yielding(scheduler: Any) -> None:
    scheduler.max_num_active_reqs = scheduler.max_num_running_reqs = 2
    scheduler.max_num_scheduled_tokens = min(scheduler.block_size, scheduler.scheduler_config.max_num_batched_tokens)
    long_prompt = _request("noisy", "long", num_tokens=3 * scheduler.max_num_scheduled_tokens)
    if long_prompt.num_tokens >= scheduler.max_model_len:
        return
    scheduler.add_request(long_prompt)
    scheduler.schedule()
    scheduler.add_request(_request("quiet", "short", num_tokens=4))
    _expect(scheduler.schedule(), "short", "a long prompt didn't yield")
    _expect(scheduler.schedule(), "long", "a long prompt didn't go on")
    _end_all(scheduler)


def _prove_eviction(pool: Any) -> None:
    """Proves that one block of a quiet tenant outlasts a sweep of the whole cache."""
    (kept,) = _write(pool, "quiet", "document", 1)
    block_hash = kept.block_hash
    for number in range(12):
        _write(pool, "noisy", f"sweep {number}", pool.num_gpu_blocks // 8)
    if block_hash is None or kept.block_hash != block_hash:
        raise ProofFailed("a quiet tenant's block was evicted")


def _write(pool: Any, tenant: str, name: str, num_blocks: int) -> list[Any]:
    request = _request(tenant, name, num_tokens=num_blocks)
    blocks: list[Any] = pool.get_new_blocks(num_blocks)
    pool.cache_full_blocks(
        request=request,
        blocks=blocks,
        num_cached_blocks=0,
        num_full_blocks=num_blocks,
        block_size=pool.hash_block_size,
        kv_cache_group_id=0,
    )
    pool.free_blocks(blocks)
    return blocks


def _request(tenant: str, name: str, num_tokens: int) -> Any:
    headers = {HEADER: f"tenant={tenant}&weight=1&scope=tenant"}
    request = Request(name, [0] * num_tokens, SamplingParams(max_tokens=4), None, trace_headers=headers)
    request.block_hashes = [f"{name} {number}".encode() for number in range(num_tokens)]
    return request


def _expect(output: Any, name: str, fault: str) -> None:
    if list(output.num_scheduled_tokens) != [name]:
        raise ProofFailed(fault)


def _end_all(scheduler: Any) -> None:
    scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    scheduler.schedule()
    if scheduler.get_request_counts() != (0, 0):
        raise ProofFailed("an aborted request stayed in the queue")
