"""Follows changes to the tenants file."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from extproc import tenants
from extproc.isolation.identity import Tenants
from extproc.problem import Problem
from extproc.sidecar.helper import Helper
from extproc.sidecar.log import log, log_fault

_POLL_SECONDS = 0.1
_PARSE_INLINE_BYTES = 32 * 1024  # about 300 keys, or 10 ms


class TenantsFile:
    """`current` is the last good version."""

    def __init__(self, path: Path | None, on_failure: Callable[[], None]) -> None:
        self._path = path
        self._on_failure = on_failure
        self._loaded = _stamp(path) if path else ()
        self.current = tenants.load(path) if path else Tenants()

    async def follow(self, use: Callable[[Tenants], None]) -> None:
        seen = self._loaded
        while path := self._path:
            await asyncio.sleep(_POLL_SECONDS)
            previous, seen = seen, _stamp(path)
            # Half a file can be valid and lack a tenant's scope, so it must lie still before and while it is read.
            if seen == self._loaded or seen != previous:
                continue
            try:
                fresh = await _load_aside(path) if seen[0] > _PARSE_INLINE_BYTES else tenants.load(path)
                if _stamp(path) != seen:
                    continue
                self.current = fresh
                use(fresh)
                log("info", "tenants_reloaded", tenants=len(fresh.policies), keys=len(fresh.keys))
            except Problem as problem:
                self._on_failure()
                log("error", "tenants_reload_failed", message=f"{problem} The last good file stays in force.")
            except Exception as error:  # ours, not the file's: keep trying, or a revoked key would live on
                self._on_failure()
                log_fault(error)
                continue
            self._loaded = seen


def _stamp(path: Path) -> tuple[int, ...]:
    """The size, and all that changes with the file. It follows links, so it sees Kubernetes swap a mounted folder."""
    try:
        status = path.stat()
    except OSError:
        return (0,)
    return (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


async def _load_aside(path: Path) -> Tenants:
    helper = Helper()
    try:
        return await helper.run(tenants.load, path)
    finally:
        helper.release()
