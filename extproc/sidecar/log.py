"""JSON lines on standard error. Logging never blocks or raises: a line that can't be written is dropped and counted."""

import atexit
import json
import logging
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import NoReturn

from extproc.isolation.identity import GENERATED_KEY

_VALUE_CHARACTERS = 400
_lines: queue.Queue[bytes | threading.Event] = queue.Queue(1000)
_counters: list[Callable[[], None]] = []


def log(level: str, event: str, **details: object) -> None:
    line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event}
    values = {name: _tamed(value) if isinstance(value, str) else value for name, value in details.items()}
    _put(json.dumps(line | values).encode() + b"\n")


def log_fault(error: BaseException, **details: object) -> None:
    """Says where a fault happened, but not the exception's text, which could quote a prompt or a key."""
    frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    log("error", "fault", exception=type(error).__name__, frames=frames[-20:], **details)


def die(error: BaseException) -> NoReturn:
    """Ends the process after a background task has failed. Without that task, a revoked key could keep working."""
    try:
        log_fault(error)
        flush()
    finally:
        os._exit(1)


def take_over(count_dropped: Callable[[], None]) -> None:
    """Makes this the process's only writer to standard error, and a thread's death the process's."""
    _counters.append(count_dropped)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.basicConfig(handlers=[_Libraries()], force=True)
    threading.excepthook = lambda failure: die(failure.exc_value or SystemError())


def flush() -> None:
    """Waits for the lines so far, for a second at most."""
    if _put(written := threading.Event()):
        written.wait(1)


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log(record.levelname.lower(), "library", place=f"{record.pathname}:{record.lineno}")  # its text could quote


def _tamed(text: str) -> str:
    return GENERATED_KEY.sub("sg-...", text[: 2 * _VALUE_CHARACTERS])[:_VALUE_CHARACTERS]


def _put(line: bytes | threading.Event) -> bool:
    _start()
    try:
        _lines.put_nowait(line)
    except queue.Full:
        _drop()
        return False
    return True


@cache
def _start() -> None:
    threading.Thread(target=_write, daemon=True).start()
    atexit.register(flush)


def _write() -> None:
    while True:
        if isinstance(line := _lines.get(), threading.Event):
            line.set()
            continue
        try:
            # Without a standard error at the start, descriptor 2 may by now be a socket.
            if sys.__stderr__ is None or os.write(2, line) < len(line):
                _drop()
        except OSError:
            _drop()


def _drop() -> None:
    for count in _counters:
        count()
