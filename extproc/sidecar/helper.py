"""Processes for work that would stall the event loop. Threads would not do: parsers hold the interpreter's lock."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

SPAWN = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
T = TypeVar("T")


class Helper:
    """Runs one job at a time in a process that starts on first use, and again if it dies.

    ProcessPoolExecutor would copy a large body several times, under the interpreter's lock, and hold on to it
    until the job is done. Here pickle streams it straight through a socket.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._socket: socket.socket | None = None

    def run(self, function: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, [function, *arguments])

    def release(self) -> None:
        """Ends the process after the jobs so far, which returns its memory."""
        self._thread.submit(self._hang_up)

    def _exchange(self, job: list[Any]) -> Any:
        try:
            with self._connect().makefile("rwb") as stream:
                pickle.dump(job, stream)
                stream.flush()
                job.clear()
                failed, value = pickle.load(stream)
        except BaseException:  # it was killed, perhaps for memory
            self._hang_up()
            raise
        if failed:
            raise value
        return value

    def _connect(self) -> socket.socket:
        if self._socket is None:
            self._socket, theirs = socket.socketpair()
            with theirs:
                SPAWN.Process(target=_serve, args=(theirs,)).start()
        return self._socket

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None


def _serve(connection: socket.socket) -> None:
    # A signal to the whole process group starts a drain, and the drain still needs us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_with_parent()
    gc.disable()  # on a large parse the collector would take most of the time, so it runs between jobs
    gc.freeze()
    with suppress(EOFError, OSError), connection.makefile("rwb") as stream:
        while True:
            pickle.dump(_outcome(pickle.load(stream)), stream)
            stream.flush()
            gc.collect()


def _outcome(job: list[Any]) -> tuple[bool, object]:
    try:
        return False, job[0](*job[1:])
    except Exception as error:  # raised again in the worker
        return True, error


def end_with_parent() -> None:
    """Also where the parent is killed outright."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
