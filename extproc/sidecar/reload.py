"""Follows changes to the tenants file and the secret file. A broken version leaves the last good one in force."""

import os
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import date
from operator import attrgetter
from pathlib import Path

from extproc.common.problem import Problem
from extproc.isolation.identity import Tenants
from extproc.isolation.salt import Secret
from extproc.sidecar import secret
from extproc.sidecar.log import log
from extproc.tenants import file as tenants_file

_POLL_SECONDS = 0.1
_NAMES_IN_A_LINE = 200
Stamp = tuple[int, ...]


class FollowedFile(ABC):
    def __init__(self, name: str, path: Path | None, on_failure: Callable[[], None]) -> None:
        self._name = name
        self._path = path
        self._on_failure = on_failure
        self._in_force = self._judged = self._stamp()
        self._complaint: object = None
        self.checked = time.monotonic()
        """When the last finished look at the file began."""

    @abstractmethod
    def _load(self, content: bytes, path: Path) -> None:
        """Puts a new version in force, or raises Problem."""

    @property
    def is_stale(self) -> bool:
        return self._stamp() != self._in_force

    def follow(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            began = time.monotonic()
            self.poll()
            self.checked = began

    def poll(self) -> None:
        if self._path is None or (stamp := self._stamp()) == self._judged:
            return
        try:
            if (content := _read_at_rest(self._path)) is None:
                return
            self._judged = stamp  # only now, so that a failed read is tried again
            self._load(content, self._path)
            self._in_force, self._complaint = stamp, None
        except OSError as error:
            self._complain(stamp, f"{self._path}: {error.strerror}.")
        except Problem as problem:
            self._complain(stamp, str(problem))

    def _complain(self, stamp: Stamp, message: str) -> None:
        if self._complaint != (stamp, message):
            self._complaint = (stamp, message)
            self._on_failure()
            log("error", f"{self._name}_reload_failed", message=f"{message} The last good file stays in force.")

    def _stamp(self) -> Stamp:
        """All that changes with the file. It follows links, so it sees Kubernetes swap a mounted folder."""
        try:
            status = self._path and self._path.stat()
        except OSError:
            return ()
        return (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns) if status else ()


class SecretFile(FollowedFile):
    def __init__(self, path: Path | None) -> None:
        super().__init__("secret", path, on_failure=lambda: None)
        self.secret: Secret = secret.load_secret(path)

    def _load(self, content: bytes, path: Path) -> None:
        before, self.secret = self.secret, secret.parse_file(content, path)
        if self.secret != before:
            log("info", "secret_reloaded", fingerprint=self.secret.fingerprint)


class TenantsFile(FollowedFile):
    """The tenants file, which is followed. `snapshot` is its last good version, pickled for the workers."""

    def __init__(self, path: Path | None, on_failure: Callable[[], None], knows_base_models: bool = True) -> None:
        """Without a `path` it follows the file that the commands edit by default, which may come into being later."""
        super().__init__("tenants", path or tenants_file.DEFAULT_PATH, on_failure)
        self._knows_base_models = knows_base_models
        self.is_missing = path is None and not tenants_file.DEFAULT_PATH.exists()
        self._take(Tenants() if self.is_missing else tenants_file.load(path or tenants_file.DEFAULT_PATH))

    def next_expiries(self) -> dict[str, date]:
        """For each tenant that is not disabled, the day on which the first of its working keys stops."""
        return {key.tenant: key.expires for key in self._expiring if key.expires and not key.is_expired}

    def _load(self, content: bytes, path: Path) -> None:
        self._take(tenants_file.parse(tenants_file.decode(content, path).text, path)[0])

    def _take(self, file: Tenants) -> None:
        expiring = (key for key in file.keys.values() if key.expires and not file.policies[key.tenant].disabled)
        self._expiring = sorted(expiring, key=attrgetter("expires"), reverse=True)
        if not self._knows_base_models and file.defaults.models is None:
            message = (
                "Without --upstream the sidecar can't tell a base model from an adapter. So a model that a tenant "
                "lists is closed to tenants without a list, and every other model is open. Give --upstream, or name "
                "the common models with `saltgate tenants defaults --models`."
            )
            closed = sorted(file.listed_models)
            log("warning", "base_models_unknown", closed=closed[:_NAMES_IN_A_LINE], count=len(closed), message=message)
        self.snapshot = pickle.dumps(file)


def _read_at_rest(path: Path) -> bytes | None:
    """A file's content, or None while it is being written.

    Half a file can be valid and lack a tenant's scope, so it must lie still for a moment. That is asked of the file
    that we opened, and not of its name, to which newer ones may be renamed without a pause.
    """
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        time.sleep(_POLL_SECONDS)
        content = file.read()
        after = os.fstat(file.fileno())
    return content if (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns) else None
