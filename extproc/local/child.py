"""A process that we start, and that does not outlive us."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from extproc.common.problem import Problem

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def _end_with_parent() -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _ignore_sigterm() -> None:
    """Makes this process, and the program that it becomes, ignore SIGTERM.

    It takes both settings. Envoy and aiohttp install a handler regardless, so only the mask holds them. Python's
    multiprocessing clears the mask, so the sidecar goes by the signal being ignored.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def free_port() -> int:
    """An unused port. It is left in TIME_WAIT, so that the kernel gives it to nobody else before we bind it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


class Child:
    """A running program. Start it from a thread that stays: Linux ends it when that thread ends.

    systemd sends SIGTERM to every process of a service at once. A child that `ignores_sigterm` serves on through that.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        ignores_sigterm: bool = False,
    ) -> None:
        self.name = name
        self.command = [str(word) for word in command]
        self.env = env
        self.log = log
        self.ignores_sigterm = ignores_sigterm
        self.start()

    def start(self) -> None:
        with self.log.open("ab") if self.log else nullcontext() as output:
            # In a session of its own, Ctrl-C reaches only us, and we choose the order of the shutdown.
            self.process = subprocess.Popen(
                self.command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=self._before_exec,
            )

    def _before_exec(self) -> None:
        _end_with_parent()
        if self.ignores_sigterm:
            _ignore_sigterm()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def wait_until(self, ready: Callable[[], bool], seconds: float = 60) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            if not self.running or time.monotonic() > deadline:
                output = f": {self.log.read_text()[-2000:]}" if self.log else ". Its output is above."
                raise Problem(f"{self.name} did not become ready{output}")
            time.sleep(0.05)

    def stop(self, signum: int = signal.SIGINT, seconds: float = 5) -> None:
        self.process.send_signal(signum)
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        """Kills the program and all that it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
