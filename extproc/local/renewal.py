"""Hands Envoy its certificate, and hands it over again when the files change."""

import ssl
from contextlib import suppress
from pathlib import Path

from extproc.common.files import write_atomically
from extproc.common.problem import Problem
from extproc.envoy.gateway.description import Tls
from extproc.envoy.gateway.listener import certificate_file


def require_pair(certificate: Path, key: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError:
        raise Problem(f"{certificate} and {key} must be a PEM certificate and its unencrypted key.") from None


def require_authorities(ca: Path, field: str) -> None:
    try:
        ssl.create_default_context(cafile=ca)
    except OSError:
        raise Problem(f"{ca} must hold the PEM certificates of authorities. Check {field}.") from None


class Certificate:
    """A certificate and its key, which Envoy follows through the file `source`.

    Envoy notices only renames, but `cp` and certbot renew in other ways. So we watch, and rename `source`.
    """

    def __init__(self, certificate: Path, key: Path, source: Path) -> None:
        self.pair = (certificate.absolute(), key.absolute())
        self.source = source
        self._seen: list[bytes] = []
        self._announce()

    def refresh(self) -> None:
        with suppress(OSError, Problem):  # a renewal is half done, and the old pair stays in force
            self._announce()

    def _announce(self) -> None:
        contents = [path.read_bytes() for path in self.pair]
        if contents == self._seen:
            return
        require_pair(*self.pair)
        write_atomically(self.source, certificate_file(Tls(*map(str, self.pair)), watched=self.source.parent))
        self._seen = contents
