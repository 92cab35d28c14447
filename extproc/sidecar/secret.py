"""Where the sidecar's credentials come from. None is ever an argument, which other users of the host could read."""

import os
import re
from pathlib import Path

from extproc.isolation.salt import Secret
from extproc.problem import Problem

VARIABLE = "CACHE_SALT_SECRET"
_REMEDY = "`openssl rand -hex 32` makes one."


def load_secret(file: Path | None) -> Secret:
    found = set()
    if text := os.environ.get(VARIABLE):
        found.add(_parse(text, VARIABLE))
    if file:
        try:
            found.add(_parse(file.read_text("utf-8-sig"), str(file)))
        except OSError as error:
            raise Problem(f"The secret file can't be read: {error.strerror}. Check --secret-file.") from None
        except UnicodeDecodeError:
            raise Problem(f"The secret in {file} must be hex digits, saved as UTF-8. {_REMEDY}") from None
    if not found:
        raise Problem(f"There is no secret. Set {VARIABLE} or pass --secret-file. {_REMEDY}")
    if len(found) > 1:
        raise Problem(f"{VARIABLE} and --secret-file hold different secrets. Give only one.")
    return found.pop()


def _parse(text: str, origin: str) -> Secret:
    try:
        return Secret.from_hex(text)
    except ValueError as error:
        raise Problem(f"The secret in {origin} {error}. {_REMEDY}") from None


def load_engine_key() -> str | None:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise Problem("VLLM_API_KEY must be one line of ASCII.")
    return key or None
