"""Who can reach a worker. Whoever can call it can ask for any tenant's salt."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from extproc.common.address import Address
from extproc.common.problem import Problem
from extproc.sidecar.config import TlsFiles
from extproc.sidecar.log import log

Content = TypeVar("Content")


def bind(server: grpc.aio.Server, address: Address, socket_mode: int | None, tls: TlsFiles | None) -> None:
    try:
        if address.port is None:
            with _umask(None if socket_mode is None else 0o022):  # Envoy's user must get through a new folder
                Path(address.host).parent.mkdir(parents=True, exist_ok=True)
        if tls:
            server.add_secure_port(str(address), MutualTls(tls).credentials)
        else:
            # The socket is born with its mode. A chmod afterwards would leave a moment with another.
            with _umask(None if socket_mode is None else 0o777 & ~socket_mode):
                server.add_insecure_port(str(address))
    except OSError as error:
        raise Problem(f"Can't make the folder for {address}: {error.strerror}.") from None
    except RuntimeError:
        advice = "its folder is writable, and its path under 108 bytes" if address.port is None else "the port is free"
        raise Problem(f"Can't listen on {address}. Check that {advice}.") from None


@contextmanager
def _umask(mask: int | None) -> Iterator[None]:
    before = None if mask is None else os.umask(mask)
    try:
        yield
    finally:
        if before is not None:
            os.umask(before)


@dataclass(frozen=True)
class _FileSnapshot:
    """What a file held at one moment, or why it could not be read."""

    flag: str
    path: Path
    content: bytes = field(default=b"", repr=False)
    error: str | None = None

    @classmethod
    def now(cls, flag: str, path: Path) -> "_FileSnapshot":
        try:
            return cls(flag, path, path.read_bytes())
        except OSError as error:
            return cls(flag, path, error=str(error.strerror))

    def parsed(self, parse: Callable[[bytes], Content], expected: str) -> Content:
        if self.error:
            raise Problem(f"Can't read {self.flag} {self.path}: {self.error}.")
        try:
            return parse(self.content)
        except (ValueError, TypeError, UnsupportedAlgorithm):  # TypeError: the key is encrypted
            raise Problem(f"{self.flag} {self.path} does not hold {expected}.") from None


class MutualTls:
    """The server's credentials for mutual TLS. gRPC asks before each handshake whether the files have changed."""

    def __init__(self, files: TlsFiles) -> None:
        self._paths = {"--tls-cert": files.cert, "--tls-key": files.key, "--tls-client-ca": files.client_ca}
        self._seen = self._read()
        self.credentials = grpc.dynamic_ssl_server_credentials(
            _load(*self._seen), self._renewed, require_client_authentication=True
        )

    def _read(self) -> list[_FileSnapshot]:
        return [_FileSnapshot.now(flag, path) for flag, path in self._paths.items()]

    def _renewed(self) -> grpc.ServerCertificateConfiguration | None:
        # Anyone can start a handshake, and an RSA key is slow to parse. So only changed files are parsed.
        before, self._seen = self._seen, self._read()
        if self._seen == before:
            return None
        try:
            renewed = _load(*self._seen)  # not a second read, which could find another version
        except Problem as problem:  # mostly a renewal that is half done
            log("warning", "tls_not_reloaded", message=str(problem))
            return None
        log("info", "tls_reloaded")
        return renewed


def _load(
    cert_file: _FileSnapshot, key_file: _FileSnapshot, ca_file: _FileSnapshot
) -> grpc.ServerCertificateConfiguration:
    """The files are parsed and written afresh, because gRPC names no cause for one that it can't use."""
    chain = cert_file.parsed(x509.load_pem_x509_certificates, "a PEM certificate")
    key = key_file.parsed(lambda pem: load_pem_private_key(pem, None), "an unencrypted PEM key")
    authorities = ca_file.parsed(x509.load_pem_x509_certificates, "a PEM certificate")
    if key.public_key() != chain[0].public_key():
        raise Problem(f"--tls-key {key_file.path} is not the key of the first certificate in {cert_file.path}.")
    if (end := chain[0].not_valid_after_utc) < datetime.now(UTC):
        raise Problem(f"--tls-cert {cert_file.path} expired on {end:%Y-%m-%d}.")
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return grpc.ssl_server_certificate_configuration([(key_pem, _pem(chain))], _pem(authorities))


def _pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
