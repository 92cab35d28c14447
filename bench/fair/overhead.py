"""The time that the plugin adds to vLLM's `schedule`, in a full engine with a long queue."""

import gc
import random
import statistics
import time
from typing import Any

from bench.fair.cases import text
from bench.fair.dry_engine import DryEngine, Job, Shape

_SHAPE = Shape(slots=256, step_tokens=2048, blocks=12_000)
_TENANTS, _WARM_STEPS, _STEPS = 500, 500, 600


class _TimedEngine(DryEngine):
    def __init__(self, is_fair: bool, waiting: int) -> None:
        super().__init__(_SHAPE, is_fair=is_fair)
        self._rng, self._waiting = random.Random(8), waiting
        self.times: list[float] = []

    def schedule(self) -> Any:
        while len(self.jobs) < _SHAPE.slots + self._waiting:
            tenant = f"t{self._rng.randrange(_TENANTS)}"
            self.send(Job(tenant, text(self._rng, 200), max_tokens=self._rng.randint(50, 350)))
        started = time.thread_time()
        plan = self.scheduler.schedule()
        self.times.append(time.thread_time() - started)
        return plan


def milliseconds_a_step(waiting: int) -> tuple[float, float]:
    """The mean without the plugin, and with it. The two engines take their steps in turn, with a full cache."""
    stock, fair = _TimedEngine(False, waiting), _TimedEngine(True, waiting)
    gc.disable()
    try:
        for _ in range(_WARM_STEPS + _STEPS):
            stock.step()
            fair.step()
    finally:
        gc.enable()
    return 1000 * statistics.mean(stock.times[_WARM_STEPS:]), 1000 * statistics.mean(fair.times[_WARM_STEPS:])
