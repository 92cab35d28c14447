"""A process of our own that answers calls, one at a time."""

import multiprocessing
import os
import pickle
import pkgutil
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SPAWN = multiprocessing.get_context("spawn")  # gRPC does not survive a fork


class Process:
    """A child process that we talk to in pickles, which stream straight through a socket.

    ProcessPoolExecutor can't end one job, and would copy a large body several times under the interpreter's lock.
    """

    def __init__(self, main: str, *arguments: object) -> None:
        """`main` names a function as MODULE:NAME, so that only the new process imports it. It gets the socket first."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = _SPAWN.Process(target=_start, args=(main, theirs, *arguments))
            self._process.start()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def call(self, arguments: list[Any], seconds: float) -> Any:
        """Raises OSError or EOFError if it dies or falls silent. `arguments` is emptied once sent, to free them."""
        self._socket.settimeout(seconds)
        with self._socket.makefile("rwb") as stream:
            pickle.dump(arguments, stream)
            stream.flush()
            arguments.clear()
            try:
                failed, value = pickle.load(stream)
            except pickle.UnpicklingError:  # half a reply
                raise EOFError from None
        if failed:
            raise value
        return value

    def end(self, patience: float = 0) -> int | None:
        """Returns its exit status."""
        self._process.join(patience)
        self._process.kill()
        self._process.join()
        self._socket.close()
        return self._process.exitcode


def answer(
    connection: socket.socket, function: Callable[..., object], between: Callable[[], object] | None = None
) -> None:
    """The other side of Process.call."""
    with suppress(EOFError, OSError), connection.makefile("rwb") as stream:
        while True:
            pickle.dump(_outcome(function, pickle.load(stream)), stream)
            stream.flush()
            if between:
                between()


def _outcome(function: Callable[..., object], arguments: list[object]) -> tuple[bool, object]:
    try:
        return False, function(*arguments)
    except Exception as error:  # raised again in the caller
        return True, error


def _start(main: str, connection: socket.socket, *arguments: object) -> None:
    # A signal to the whole process group starts a drain, and the drain still needs us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection.setblocking(True)
    pkgutil.resolve_name(main)(connection, *arguments)


def _end_with_parent() -> None:
    """Ends this process when its parent has ended, also where that was killed outright."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
