"""Follows changes to the tenants file."""

import asyncio
import gc
from collections.abc import Callable
from pathlib import Path

from extproc import tenants
from extproc.isolation.identity import Tenants
from extproc.problem import Problem
from extproc.sidecar.helper import new_helper
from extproc.sidecar.log import log, log_fault

_POLL_SECONDS = 0.2
_PARSE_INLINE_BYTES = 32 * 1024  # about 300 keys, or 10 ms

Stamp = tuple[int, ...]


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does. It follows links, so it also sees Kubernetes swap a mounted folder."""
    try:
        status = path.stat()
    except OSError:
        return (0,)
    return (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


async def follow(path: Path, loaded: Stamp, use: Callable[[Tenants], None]) -> None:
    """Calls `use` with each good version of the file after the one stamped `loaded`."""
    seen = loaded
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        previous, seen = seen, stamp(path)
        # Half a file can be valid and lack a tenant's scope, so it must lie still before and while it is read.
        if seen == loaded or seen != previous:
            continue
        try:
            fresh = await _load(path, size=seen[0])
            if stamp(path) != seen:
                continue
            use(fresh)
            log("info", "tenants_reloaded", tenants=len(fresh.policies), keys=len(fresh.keys))
        except Problem as problem:
            log("error", "tenants_reload_failed", message=f"{problem} The last good file stays in force.")
        except Exception as error:  # ours, not the file's: keep trying, or a revoked key would live on
            log_fault(error)
            continue
        loaded = seen


async def _load(path: Path, size: int) -> Tenants:
    if size <= _PARSE_INLINE_BYTES:
        return tenants.load(path)
    helper = new_helper()
    try:
        return await asyncio.wrap_future(helper.submit(_load_alone, path))
    finally:
        helper.shutdown(wait=False)


def _load_alone(path: Path) -> Tenants:
    gc.disable()  # the collector would take most of the time, and this process is about to end
    return tenants.load(path)
