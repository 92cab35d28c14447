"""Gives the 503 of `--max-num-queued-reqs` and `--max-num-queued-tokens` to the tenant that fills the queue.

vLLM's own check still runs, counts and refuses. For a tenant within its share (queue_shares.py), it runs without the
limit that others have reached.
"""

from functools import wraps
from types import SimpleNamespace
from typing import Any

from saltgate_vllm import carrying
from saltgate_vllm.queue_shares import QueueShares


class _Overlay:
    """An object as it would be with some attributes changed."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def install() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM

    stock = AsyncLLM.check_admission

    @wraps(stock)
    def check_admission(llm: Any, n: int = 1, *arguments: Any, **options: Any) -> None:
        lifted: dict[str, None] = {}
        if _may_exceed_requests(llm, n):
            lifted["max_num_queued_reqs"] = None
        if _may_exceed_tokens(llm):
            lifted["max_num_queued_tokens"] = None
        if lifted:
            llm = _Overlay(llm, scheduler_config=_Overlay(llm.scheduler_config, **lifted))
        stock(llm, n, *arguments, **options)

    AsyncLLM.check_admission = check_admission


def _may_exceed_requests(llm: Any, n: int) -> bool:
    if (limit := llm.scheduler_config.max_num_queued_reqs) is None:
        return False
    states = llm.output_processor.request_states.values()
    total = len(states) if llm.admission_stats is None else llm.admission_stats.get_num_requests()
    if not limit < total + n <= 2 * limit:
        return False
    # Several API servers share only their total, so this one's requests stand for those of all.
    shares = QueueShares(limit)
    for state in states:
        shares.add(state.saltgate_caller, total / len(states))
    return shares.is_within_share(carrying.current_caller(), n)


def _may_exceed_tokens(llm: Any) -> bool:
    limit = llm.scheduler_config.max_num_queued_tokens
    if limit is None or llm.get_num_queued_tokens() < limit:
        return False
    shares = QueueShares(limit)
    for state in llm.output_processor.request_states.values():
        if state.is_prefilling:
            shares.add(state.saltgate_caller, state.prompt_len)
    return shares.is_within_share(carrying.current_caller(), 1)  # vLLM too asks only for room for one more token


def prove() -> None:
    """Lets one tenant fill a spare queue to both limits, and sees that it is refused and another is not."""
    from vllm.exceptions import QueueOverflowError
    from vllm.v1.engine.async_llm import AsyncLLM

    llm = type("Spare", (AsyncLLM,), {"__init__": lambda _: None, "__del__": lambda _: None})()
    llm.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(enable_fault_tolerance=False))
    llm.scheduler_config = SimpleNamespace(max_num_queued_reqs=1, max_num_queued_tokens=1)
    llm.output_processor, llm.admission_stats, llm.logger_manager = carrying.spare_processor(), None, None

    def is_admitted(header: str) -> bool:
        try:
            with carrying.calling_as(header):
                llm.check_admission()
        except QueueOverflowError:
            return False
        return True

    noisy, quiet = "tenant=noisy&weight=1&scope=tenant", "tenant=quiet&weight=1&scope=tenant"
    carrying.register_sample(llm.output_processor, noisy)
    if is_admitted(noisy) or not is_admitted(quiet):
        raise AssertionError("a full queue did not refuse just the tenant that had filled it")
