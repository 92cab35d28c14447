"""Processes for work that would stall the event loop. Threads would not do: parsers hold the interpreter's lock."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from extproc.sidecar import tuning

SPAWN = multiprocessing.get_context("spawn")  # gRPC does not survive a fork


def new_helper() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, SPAWN, initializer=_start_helper)


def _start_helper() -> None:
    # A signal to the whole process group starts a drain, and the drain still needs us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_with_parent()
    tuning.apply()


def end_with_parent() -> None:
    """Also where the parent is killed outright."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def collector_paused() -> Iterator[None]:
    """On a large parse the garbage collector would take most of the time, and find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
