"""Exponential backoff, counted in the engine's steps."""

from dataclasses import dataclass

_MOST_STEPS = 32


@dataclass(slots=True)
class Backoff:
    """The first failure costs no wait, and each later one doubles it."""

    _wait: int = 0
    _until: int = 0

    def fail(self, step: int) -> None:
        self._until = step + self._wait
        self._wait = min(2 * self._wait + 1, _MOST_STEPS)

    def reset(self) -> None:
        self._wait = self._until = 0

    def is_over(self, step: int) -> bool:
        return step >= self._until
