"""A process for a body that would stall the event loop. A thread would not do: parsers hold the interpreter's lock."""

import asyncio
import gc
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from extproc.isolation.admission import Admission
from extproc.isolation.refusal import Refusal
from extproc.isolation.salt import Secret
from extproc.sidecar.bounds.complexity import check_complexity
from extproc.sidecar.process import Process, answer
from extproc.sidecar.rewrite import Rewritten, rewrite

_HUNG_SECONDS = 6
_TOO_COSTLY = (400, "too_complex", "The body takes too long to parse. Split it into smaller requests.")


class Helper:
    """Runs one job at a time in a process that starts on first use, and again after it dies, hangs or overruns."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._process: Process | None = None

    async def run(self, job: list[Any]) -> Rewritten:
        """Runs a job: its CPU seconds, and the arguments of `rewrite`. If cancelled, it still waits for the end."""
        running = asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, job)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.gather(running, return_exceptions=True)
            raise

    def end(self) -> int | None:
        process, self._process = self._process, None
        return process.end(patience=0.05) if process else None

    def _exchange(self, job: list[Any]) -> Rewritten:
        if self._process is None or not self._process.is_alive:
            self.end()
            self._process = Process(f"{__name__}:_main")
        try:
            rewritten: Rewritten = self._process.call(job, _HUNG_SECONDS)
        except (OSError, EOFError):
            if self.end() == -signal.SIGPROF:
                raise Refusal(*_TOO_COSTLY) from None
            raise
        return rewritten


def _main(connection: socket.socket) -> None:
    def job(cpu_seconds: float, content: bytes, admission: Admission, secret: Secret) -> Rewritten:
        # This timer counts CPU time, so a busy host doesn't set it off. Its signal ends us, even inside a parser.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            check_complexity(content)
            return rewrite(content, admission, secret)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    gc.disable()  # on a large parse the collector would take most of the time, so it runs between jobs
    gc.freeze()
    answer(connection, job, between=gc.collect)
