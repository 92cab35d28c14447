"""Bounds the time of work on the event loop, since no estimate foresees every costly body."""

import signal
from time import thread_time


class TooSlow(Exception):
    pass


class Alarm:
    """Raises TooSlow inside its block once its CPU time is up. The block must be safe to abandon."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._armed = False
        signal.signal(signal.SIGALRM, self._ring)

    def __enter__(self) -> None:
        self._armed, self._deadline = True, thread_time() + self._seconds
        signal.setitimer(signal.ITIMER_REAL, self._seconds)

    def __exit__(self, *_: object) -> None:
        self._armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _ring(self, *_: object) -> None:
        if self._armed and (left := self._deadline - thread_time()) > 0.001:  # a busy host kept us waiting
            signal.setitimer(signal.ITIMER_REAL, left)
        elif self._armed:
            self._armed = False
            raise TooSlow
