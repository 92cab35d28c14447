"""Who can reach a worker. Whoever can call it can ask for any tenant's salt."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from extproc.address import Address
from extproc.problem import Problem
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


class MutualTls:
    """gRPC asks before each handshake whether the files have changed."""

    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self._seen = self._contents()
        self.credentials = grpc.dynamic_ssl_server_credentials(
            _load(files), self._renewed, require_client_authentication=True
        )

    def _contents(self) -> list[bytes] | None:
        with suppress(OSError):  # _load names the cause
            return [path.read_bytes() for path in astuple(self._files)]
        return None

    def _renewed(self) -> grpc.ServerCertificateConfiguration | None:
        # Anyone can start a handshake, and an RSA key is slow to parse. So only changed files are parsed.
        before, self._seen = self._seen, self._contents()
        if self._seen == before:
            return None
        try:
            renewed = _load(self._files)
        except Problem as problem:  # mostly a renewal that is half done
            log("warning", "tls_not_reloaded", message=str(problem))
            return None
        log("info", "tls_reloaded")
        return renewed


def _load(files: TlsFiles) -> grpc.ServerCertificateConfiguration:
    """The files are parsed and written afresh, because gRPC names no cause for one that it can't use."""
    chain = _read("--tls-cert", files.cert, x509.load_pem_x509_certificates, "a PEM certificate")
    key = _read("--tls-key", files.key, lambda pem: load_pem_private_key(pem, None), "an unencrypted PEM key")
    authorities = _read("--tls-client-ca", files.client_ca, x509.load_pem_x509_certificates, "a PEM certificate")
    if key.public_key() != chain[0].public_key():
        raise Problem(f"--tls-key {files.key} is not the key of the first certificate in {files.cert}.")
    if (end := chain[0].not_valid_after_utc) < datetime.now(UTC):
        raise Problem(f"--tls-cert {files.cert} expired on {end:%Y-%m-%d}.")
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return grpc.ssl_server_certificate_configuration([(key_pem, _pem(chain))], _pem(authorities))


def _read(flag: str, path: Path, parse: Callable[[bytes], Content], expected: str) -> Content:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise Problem(f"Can't read {flag} {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):  # TypeError: the key is encrypted
        raise Problem(f"{flag} {path} does not hold {expected}.") from None


def _pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
