"""vLLM's real scheduler and block pool, with no model behind them. It runs on vLLM's own Python.

Time is modelled: a step takes 15 ms, and 0.05 ms more for each token, which is roughly a mid-sized model on one GPU.
"""

import copy
import logging
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from saltgate_vllm import sharing
from saltgate_vllm.caller import HEADER

BLOCK = 16
STEP_SECONDS, TOKEN_SECONDS = 0.015, 0.00005
_LONGEST = 131_072
_IS_0_32 = hasattr(kv, "KVCacheGroupSpec")


@dataclass(frozen=True)
class Shape:
    slots: int = 64
    step_tokens: int = 2048
    blocks: int = 8192
    is_asynchronous: bool = True
    window: int | None = None
    """Makes it a hybrid, whose second group of layers has a sliding window of this many tokens."""
    long_prefill_threshold: int = 0


@dataclass(eq=False)
class Job:
    """A request, and what became of it."""

    tenant: str
    prompt: list[int]
    max_tokens: int = 1
    weight: float = 1
    salt: str | None = None
    """By default it is the tenant's name."""
    scope: str = "tenant"
    request: Any = None
    output: list[int] = field(default_factory=list)
    cached_tokens: int | None = None
    sent_at: tuple[int, float] = (0, 0.0)
    """In steps, and in seconds."""
    first_token_steps: int = 0
    first_token_seconds: float = 0.0
    has_ended: bool = False

    def token_at(self, position: int) -> int:
        """The token that the missing model gives, which differs between requests with the same prompt."""
        if position < len(self.prompt):
            return self.prompt[position]
        return (int(self.request.request_id) * 7919 + position * 31) % 40_000 + 100


class DryEngine:
    def __init__(self, shape: Shape, *, is_fair: bool, keeps_stats: bool = False, **config_fields: Any) -> None:
        self.shape = shape
        config = make_config(shape, **config_fields)
        sharing.install(config)
        kind = AsyncScheduler if shape.is_asynchronous else Scheduler
        if not is_fair:  # The plugin leaves a class that it doesn't know alone.
            kind = type("Stock", (kind,), {})
        stats = {"log_stats" if _IS_0_32 else "collect_stats": keeps_stats}
        self.scheduler = kind(config, _cache_config(shape), _grammar_manager(), BLOCK, hash_block_size=BLOCK, **stats)
        self.steps, self.seconds = 0, 0.0
        self.sharing: Any = getattr(vars(self.scheduler).get("schedule"), "__self__", None)
        """The plugin's `FairScheduler`, if it has taken this engine on."""
        if self.sharing:
            self.sharing.cache.eviction.now = lambda: self.seconds
        self.jobs: dict[str, Job] = {}
        """Those that haven't ended."""
        self.computed: dict[str, int] = {}
        """The tokens computed for each tenant."""
        self._num_sent = 0
        self._in_flight: deque[tuple[Any, Any]] = deque()

    def send(self, job: Job, **request_fields: Any) -> Job:
        self._num_sent += 1
        job.sent_at = (self.steps, self.seconds)
        job.request = Request(
            str(self._num_sent),
            list(job.prompt),
            SamplingParams(max_tokens=job.max_tokens, ignore_eos=True),
            None,
            cache_salt=job.salt or job.tenant,
            trace_headers={HEADER: f"tenant={job.tenant}&weight={job.weight}&scope={job.scope}"},
            block_hasher=kv_cache_utils.get_request_block_hasher(BLOCK, sha256),
            **request_fields,
        )
        self.jobs[job.request.request_id] = job
        self.scheduler.add_request(job.request)
        return job

    def abort(self, job: Job) -> None:
        self.scheduler.finish_requests(job.request.request_id, RequestStatus.FINISHED_ABORTED)
        del self.jobs[job.request.request_id]

    def step(self) -> Any:
        """Schedules a step. An asynchronous engine learns its outcome only after it has scheduled the next."""
        plan = self.schedule()
        self._in_flight.append((plan, self.execute(plan)))
        self.steps += 1
        self.seconds += STEP_SECONDS + TOKEN_SECONDS * plan.total_num_scheduled_tokens
        if len(self._in_flight) > self.shape.is_asynchronous:
            self._deliver(self.scheduler.update_from_output(*self._in_flight.popleft()))
        return plan

    def schedule(self) -> Any:
        return self.scheduler.schedule()

    def drain(self, most_steps: int = 1_000_000) -> None:
        for _ in range(most_steps):
            if not self.jobs and not self.scheduler.has_requests():
                return
            self.step()
        raise TimeoutError(f"{len(self.jobs)} requests have not ended after {most_steps} steps")

    def execute(self, plan: Any) -> Any:
        """What the workers would answer."""
        sampled = []
        for request_id, num_tokens in plan.num_scheduled_tokens.items():
            job = self.jobs[request_id]
            self.computed[job.tenant] = self.computed.get(job.tenant, 0) + num_tokens
            if job.cached_tokens is None:
                job.cached_tokens = job.request.num_computed_tokens - num_tokens
            sampled.append([] if job.request.is_prefill_chunk else [job.token_at(job.request.num_computed_tokens)])
        fields: dict[str, Any] = {"req_ids": list(plan.num_scheduled_tokens), "sampled_token_ids": sampled}
        if _IS_0_32:
            fields["req_id_to_index"] = {request_id: index for index, request_id in enumerate(fields["req_ids"])}
        return ModelRunnerOutput(**fields)

    def _deliver(self, outputs: dict[int, Any]) -> None:
        for output in (output for batch in outputs.values() for output in batch.outputs):
            job = self.jobs[output.request_id]
            if not job.output:
                job.first_token_steps = self.steps - job.sent_at[0]
                job.first_token_seconds = self.seconds - job.sent_at[1]
            job.output += output.new_token_ids
            if output.finished:
                job.has_ended = True
                del self.jobs[output.request_id]


def make_config(shape: Shape, **fields: Any) -> Any:
    scheduling = SchedulerConfig(
        max_model_len=_LONGEST,
        is_encoder_decoder=False,
        max_num_seqs=shape.slots,
        max_num_batched_tokens=shape.step_tokens,
        async_scheduling=shape.is_asynchronous,
        long_prefill_token_threshold=shape.long_prefill_threshold,
    )
    caching = CacheConfig(block_size=BLOCK, enable_prefix_caching=True)
    with patch.object(current_platform, "check_and_update_config"):  # it asks for kernels, and we run none
        config = VllmConfig(
            model_config=copy.copy(_model()),
            device_config=DeviceConfig("cpu"),
            scheduler_config=scheduling,
            cache_config=caching,
        )
    config.cache_config.num_gpu_blocks = shape.blocks
    for name, value in fields.items():
        setattr(config, name, value)
    return config


@cache
def _model() -> Any:
    logging.getLogger("vllm").setLevel(logging.WARNING)
    kv_cache_utils.init_none_hash(sha256)
    overrides = {"max_position_embeddings": _LONGEST}
    return ModelConfig(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", enforce_eager=True, hf_overrides=overrides
    )


@cache
def _grammar_manager() -> Any:
    return StructuredOutputManager(make_config(Shape()))


def _cache_config(shape: Shape) -> Any:
    sizes = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if _IS_0_32:
        managers.register_all_kvcache_specs(make_config(shape))
        groups = [kv.KVCacheGroupSpec(["full"], kv.FullAttentionSpec(**sizes))]
        if shape.window:
            groups.append(kv.KVCacheGroupSpec(["sliding"], kv.SlidingWindowSpec(sliding_window=shape.window, **sizes)))
    else:
        layers = {"full": managers.FullAttentionManager.layer_config(kv.AttentionSpec(**sizes))}
        if shape.window:
            sliding = managers.SlidingWindowManager.layer_config(kv.AttentionSpec(**sizes), sliding_window=shape.window)
            layers["sliding"] = sliding
        groups = [kv.KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
    return kv.KVCacheConfig(shape.blocks, [], groups, hash_block_size=BLOCK, cache_hit_alignment_tokens=BLOCK)
