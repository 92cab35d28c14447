"""Follows changes to the tenants file."""

import os
import pickle
import time
from collections.abc import Callable
from datetime import date
from operator import attrgetter
from pathlib import Path

from extproc import tenants
from extproc.isolation.identity import Tenants
from extproc.problem import Problem
from extproc.sidecar.log import log

_POLL_SECONDS = 0.1
Stamp = tuple[int, ...]


class TenantsFile:
    """`snapshot` is the last good version, pickled for the workers."""

    def __init__(self, path: Path | None, on_failure: Callable[[], None]) -> None:
        self._path = path
        self._on_failure = on_failure
        self._in_force = self._judged = self._stamp()
        self._complaint: object = None
        self._take(tenants.load(path) if path else Tenants())

    @property
    def is_stale(self) -> bool:
        return self._stamp() != self._in_force

    def next_expiries(self) -> dict[str, date]:
        """For each tenant that is not disabled, the day on which the first of its working keys stops."""
        return {key.tenant: key.expires for key in self._expiring if key.expires and not key.is_expired}

    def follow(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.poll()

    def poll(self) -> None:
        if self._path is None or (stamp := self._stamp()) == self._judged:
            return
        try:
            if (content := _read_at_rest(self._path)) is None:
                return
            self._judged = stamp  # only now, so that a failed read is tried again
            self._take(tenants.parse(tenants.decode(content, self._path), self._path)[0])
            self._in_force, self._complaint = stamp, None
        except OSError as error:
            self._complain(stamp, f"{self._path}: {error.strerror}.")
        except Problem as problem:
            self._complain(stamp, str(problem))

    def _take(self, file: Tenants) -> None:
        expiring = (key for key in file.keys.values() if key.expires and not file.policies[key.tenant].disabled)
        self._expiring = sorted(expiring, key=attrgetter("expires"), reverse=True)
        self.snapshot = pickle.dumps(file)

    def _complain(self, stamp: Stamp, message: str) -> None:
        if self._complaint != (stamp, message):
            self._complaint = (stamp, message)
            self._on_failure()
            log("error", "tenants_reload_failed", message=f"{message} The last good file stays in force.")

    def _stamp(self) -> Stamp:
        """All that changes with the file. It follows links, so it sees Kubernetes swap a mounted folder."""
        try:
            status = self._path and self._path.stat()
        except OSError:
            return ()
        return (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns) if status else ()


def _read_at_rest(path: Path) -> bytes | None:
    """Half a file can be valid and lack a tenant's scope, so it must lie still for a moment.

    That is asked of the file that we opened, and not of its name, to which newer ones may be renamed without a pause.
    """
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        time.sleep(_POLL_SECONDS)
        content = file.read()
        after = os.fstat(file.fileno())
    return content if (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns) else None
