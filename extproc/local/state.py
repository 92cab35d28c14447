"""The state folder. It is a stored format: docs/reference.md lists its files."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from extproc.common.files import locked, write_atomically
from extproc.common.problem import Problem
from extproc.isolation.identity import Key, key_hash
from extproc.local import certs
from extproc.sidecar import secret
from extproc.tenants import edits, keys
from extproc.tenants import file as tenants_file

DEMO_TENANTS = ("tenant-a", "tenant-b")
_LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")


class State:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.secret = self.folder / "secret"
        self.tenants = self.folder / "tenants.yaml"
        self.ca = self.folder / "ca.pem"
        self.ca_key = self.folder / "ca-key.pem"
        self.server = self.folder / "server.pem"
        self.envoy_config = self.folder / "envoy.yaml"

    @property
    def secret_file(self) -> Path | None:
        """The secret's file, or None where the environment holds the secret, which wins."""
        return None if os.environ.get(secret.VARIABLE) else self.secret

    def prepare(self) -> None:
        """Makes what is missing, and keeps what is there."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A folder with other things in it, such as /tmp, is not ours to close. Our files are owner-only in any case.
        if set(self.folder.iterdir()) <= {self.secret, self.tenants, self.ca, self.ca_key}:
            self.folder.chmod(0o700)
        with locked(self.folder):
            if self.secret_file:
                _make(self.secret, secret.generate)
            _make(self.tenants, lambda: tenants_file.EMPTY)

    def authority(self) -> certs.Pair:
        with locked(self.folder):
            if not self.ca.exists():
                fresh = certs.new_authority()
                write_atomically(self.ca_key, fresh.key_pem)
                write_atomically(self.ca, fresh.certificate_pem)
        try:
            return certs.Pair.load(self.ca.read_bytes(), self.ca_key.read_bytes())
        except (OSError, TypeError, ValueError):
            remedy = "Remove it to get a new one, or pass --cert and --key."
            raise Problem(f"{self.ca} is damaged, or its key is not in {self.ca_key.name}. {remedy}") from None

    def issue_server_certificate(self, hosts: Iterable[str]) -> Path:
        """Issues a certificate, and returns its file.

        The file holds the key too, so that gateways which share the folder never read a mixed pair.
        """
        pair = certs.issue(self.authority(), [*_LOCAL_NAMES, *hosts])
        write_atomically(self.server, pair.certificate_pem + pair.key_pem)
        return self.server

    def initialize(self, demo: bool) -> None:
        """Prepares the folder for a deployment that runs Envoy itself.

        The demo's two keys are made only once, so that revoking them lasts.
        """
        first_start = not self.tenants.exists()
        self.prepare()
        for tenant in DEMO_TENANTS if demo and first_start else ():
            self.demo_key(tenant)

    def write_server_pair(self, tls_folder: Path, hosts: Iterable[str]) -> None:
        pair = certs.issue(self.authority(), [*_LOCAL_NAMES, *hosts])
        tls_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(tls_folder / "tls.key", pair.key_pem)
        write_atomically(tls_folder / "tls.crt", pair.certificate_pem)

    def demo_key(self, tenant: str) -> Path:
        """A file with a working key of this tenant. The tenants file has hashes only, so the key is kept beside it."""
        path = self.folder / f"{tenant}.key"
        # A revoked key stays revoked: it is replaced, never added again.
        if not path.exists() or key_hash(path.read_bytes().strip()) not in tenants_file.load(self.tenants).keys:
            key = keys.generate()
            edits.add_audit_tenant(self.tenants, tenant)
            keys.add(self.tenants, key, Key(tenant))
            write_atomically(path, f"{key}\n".encode())
        return path


def _make(path: Path, text: Callable[[], str]) -> None:
    if not path.exists():
        write_atomically(path, text().encode())
