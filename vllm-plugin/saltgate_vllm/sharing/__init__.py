"""Shares the engine's time and cache among tenants.

The policies import nothing of vLLM: turns.py says whose request starts, preemption.py whose makes room, and eviction.py
whose cached block goes. The other modules tie them to vLLM's scheduler, and proof.py tries that at each start.
"""

import inspect
import logging
from functools import wraps
from typing import Any

from saltgate_vllm.hooks import CannotStart

_log = logging.getLogger("vllm.saltgate")
_is_installed = False


def install(vllm_config: Any) -> None:
    """Hooks vLLM's schedulers. It is called in an engine's process, just before that makes its scheduler."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    global _is_installed
    if vllm_config.scheduler_config.policy == "priority":
        raise CannotStart(
            "Under --scheduling-policy priority, a request can compute on another tenant's blocks. "
            "Remove that flag, and give tenants weights."
        )
    known = (Scheduler, AsyncScheduler)
    if (chosen := vllm_config.scheduler_config.get_scheduler_cls()) not in known:
        _serve_as_usual(f"the plugin doesn't know its scheduler, {chosen.__name__}")
    if _is_installed:
        return
    set_up = Scheduler.__init__

    def make_spare(**arguments: Any) -> Any:
        set_up(spare := object.__new__(Scheduler), **arguments)
        return spare

    @wraps(set_up)
    def set_up_and_share(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        set_up(scheduler, *args, **kwargs)
        if type(scheduler) in known:
            _, *arguments = inspect.signature(set_up).bind(scheduler, *args, **kwargs).arguments.items()
            _share(scheduler, make_spare, dict(arguments))

    Scheduler.__init__ = set_up_and_share
    _is_installed = True


def _share(scheduler: Any, make_spare: Any, arguments: dict[str, Any]) -> None:
    for limit in ("max_num_inflight_kv_loads", "max_async_kv_loads_per_step"):
        if scheduler.connector is not None and getattr(scheduler.scheduler_config, limit, None):
            return _serve_as_usual(f"--{limit.replace('_', '-')} keeps a second queue, in the order of arrival")
    try:
        from saltgate_vllm.sharing.proof import prove
        from saltgate_vllm.sharing.scheduler_hooks import FairScheduler

        prove(make_spare, arguments)
    except Exception as error:
        return _serve_as_usual(f"the plugin's test of this scheduler failed ({type(error).__name__}: {error})")
    FairScheduler(scheduler).attach()
    _log.info("saltgate shares this engine's time and cache among tenants.")
    return None


def _serve_as_usual(reason: str) -> None:
    _log.warning("saltgate does not share this engine among tenants, because %s. vLLM serves as usual.", reason)
