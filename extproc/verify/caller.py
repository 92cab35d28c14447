"""Who sends a request, and with which credentials."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from extproc.common.problem import Problem
from extproc.isolation.identity import KEY_ID_LENGTH, key_hash

_MOST_KEY_LETTERS = 2**16


@dataclass(eq=False)
class Caller:
    name: str
    key: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    """A PEM file with a client certificate and its key."""
    key_file: Path | None = None
    """Where the key came from. Something else may renew it there during the audit."""

    def current_key(self) -> str | None:
        if self.key_file:
            with suppress(OSError, Problem):  # the file may be in the middle of its renewal
                self.key = _read_key(self.key_file)
        return self.key

    @property
    def description(self) -> str:
        """Names the credentials without revealing them. A key's id is the one that `saltgate keys list` shows."""
        if self.certificate:
            return f"certificate file {hashlib.sha256(self.certificate.read_bytes()).hexdigest()[:KEY_ID_LENGTH]}"
        return f"key id {key_hash((self.key or '').encode())[:KEY_ID_LENGTH]}"


NOBODY = Caller("a caller without credentials")


def find_caller(name: str, variable: str, key_file: Path | None, certificate: Path | None) -> Caller | None:
    key = None
    if key_file:
        key = _read_key(key_file)
    elif text := os.environ.get(variable, "").strip():
        key = _parse_key(text, variable)
    return Caller(name, key, certificate, key_file) if key or certificate else None


def _parse_key(text: str, source: object) -> str:
    key = text.removeprefix("\ufeff").strip()
    if not re.fullmatch(r"[!-~]+", key) or len(key) >= _MOST_KEY_LETTERS:
        raise Problem(f"{source} must hold the key or token alone: one word of ASCII, not in UTF-16.")
    return key


def _read_key(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return _parse_key(file.read(2 * _MOST_KEY_LETTERS), path)
