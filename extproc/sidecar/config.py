"""What `serve` was started with, and what changes while it runs."""

from dataclasses import dataclass, field
from pathlib import Path

from extproc.common.address import Address
from extproc.isolation.catalog import Catalog
from extproc.isolation.salt import Secret
from extproc.isolation.settings import Settings


@dataclass(frozen=True)
class TlsFiles:
    cert: Path
    key: Path
    client_ca: Path


@dataclass(frozen=True)
class Config:
    addresses: list[Address]
    """One for each worker."""
    defaults: Settings
    secret_file: Path | None
    tenants_file: Path | None
    engine_key: str | None = field(repr=False)
    admin: Address | None
    metrics_by_tenant: bool
    upload_budget: int
    """Bytes, for each worker."""
    socket_mode: int | None
    """For unix sockets. Without it, the umask decides."""
    tls: TlsFiles | None
    """For TCP addresses."""


@dataclass(frozen=True)
class WorkerUpdate:
    """What the supervisor tells a worker, several times a second."""

    secret: Secret
    tenants: bytes | None = field(repr=False)
    """Pickled, where they have changed."""
    catalog: Catalog | None
    """Where it has changed."""
    expires: float
    """When the worker must stop trusting them, on the monotonic clock, which all processes share."""
    stop_signal: int | None
    """SIGTERM drains, and SIGINT doesn't."""
