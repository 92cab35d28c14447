"""What all tiers share."""

import base64
import hmac
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
SALTS = json.loads((ROOT / "tests/cases/salts.json").read_bytes())
SECRET = SALTS["secret"]
KEYED = json.loads((ROOT / "tests/cases/keyed.json").read_bytes())
SALTGATE = (sys.executable, "-P", "-m", "extproc")


def salt_of(message, secret=SECRET):
    """The formula again, on the standard library, so that no test takes its expectation from the code under test."""
    return base64.urlsafe_b64encode(hmac.digest(bytes.fromhex(secret), message.encode(), "sha256")).decode().rstrip("=")


def keyed(purpose, *parts):
    message = purpose.encode() + b"".join(len(part.encode()).to_bytes(8) + part.encode() for part in parts)
    return hmac.digest(bytes.fromhex(SECRET), message, "sha256")


def saltgate(*words, **options):
    return subprocess.run([*SALTGATE, *map(str, words)], capture_output=True, text=True, **{"timeout": 120, **options})


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
