"""Where the sidecar's credentials come from. None is ever an argument, which other users of the host could read."""

import os
import re
import secrets
from pathlib import Path

from extproc.common.files import write_atomically
from extproc.common.problem import Problem
from extproc.isolation.salt import Secret

VARIABLE = "CACHE_SALT_SECRET"
KEY_VARIABLE = "VLLM_API_KEY"
DEFAULT_PATH = Path(".saltgate/secret")
_REMEDY = "`openssl rand -hex 32` makes one."


def load_secret(file: Path | None) -> Secret:
    found = set()
    if text := os.environ.get(VARIABLE):
        found.add(_parse(text, VARIABLE))
    if file:
        try:
            found.add(parse_file(file.read_bytes(), file))
        except OSError as error:
            raise Problem(f"The secret file can't be read: {error.strerror}. Check --secret-file.") from None
    if not found:
        raise Problem(f"There is no secret. Set {VARIABLE} or pass --secret-file. {_REMEDY}")
    if len(found) > 1:
        raise Problem(f"{VARIABLE} and --secret-file hold different secrets. Give only one.")
    return found.pop()


def parse_file(content: bytes, path: Path) -> Secret:
    try:
        return _parse(content.decode("utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise Problem(f"The secret in {path} must be hex digits, saved as UTF-8. {_REMEDY}") from None


def generate() -> str:
    return secrets.token_hex(32) + "\n"


def rotate(file: Path) -> Secret:
    """The file must hold a secret already, so that a wrong path neither passes for a rotation nor loses a file."""
    if os.environ.get(VARIABLE):
        raise Problem(f"{VARIABLE} is set, so the secret comes from there. Change it, and restart the sidecar.")
    load_secret(file)
    text = generate()
    write_atomically(file.resolve(), text.encode())
    return Secret.from_hex(text)


def _parse(text: str, origin: str) -> Secret:
    try:
        return Secret.from_hex(text)
    except ValueError as error:
        raise Problem(f"The secret in {origin} {error}. {_REMEDY}") from None


def load_engine_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise Problem(f"{KEY_VARIABLE} must be one line of ASCII.")
    return key or None
