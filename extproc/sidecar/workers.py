"""`saltgate serve`. This process is the first worker, and starts the others.

Each worker has a socket of its own. Envoy keeps one connection a thread to an address, so on a shared socket most
workers would get nothing.
"""

import os
import signal
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from extproc.problem import Problem
from extproc.sidecar.config import Config
from extproc.sidecar.helper import SPAWN, end_with_parent


def serve(config: Config) -> None:
    for address in config.addresses:
        address.require_free("--listen")
    if config.admin:
        config.admin.require_free("--admin")
    with ExitStack() as stack:
        if len(config.addresses) > 1:
            # prometheus_client adds up workers through files, if this is set before its import.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="saltgate-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        from extproc.sidecar.server import Worker

        first = Worker(config, 0)  # a broken tenants file stops us here, with one message
        others = [SPAWN.Process(target=_work, args=(config, index)) for index in range(1, len(config.addresses))]
        for other in others:
            other.start()
            stack.callback(other.join)
            stack.callback(other.kill)  # in case this worker fails

        def pass_on(signum: int) -> None:
            stopping.set()
            for other in others:
                if other.pid and other.is_alive():
                    os.kill(other.pid, signum)

        stopping = threading.Event()
        if others:
            threading.Thread(target=_stop_with_any, args=(others, stopping), daemon=True).start()
        first.run(on_stop=pass_on)
        for other in others:
            other.join()
    if any(other.exitcode for other in others):
        raise Problem("A worker died, so the sidecar has stopped. Start it again.")


def _work(config: Config, index: int) -> None:
    from extproc.sidecar.server import Worker

    end_with_parent()
    Worker(config, index).run(on_stop=lambda _: None)


def _stop_with_any(others: Sequence[BaseProcess], stopping: threading.Event) -> None:
    """Whatever restarts the sidecar then restarts all of it, which is simpler than a second supervisor."""
    wait([other.sentinel for other in others])
    if not stopping.is_set():
        os.kill(os.getpid(), signal.SIGINT)
