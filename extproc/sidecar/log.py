"""JSON lines on standard error."""

import json
import sys
import traceback
from datetime import UTC, datetime


def log(level: str, event: str, **details: object) -> None:
    line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "event": event, **details}
    sys.stderr.write(json.dumps(line) + "\n")


def log_fault(error: BaseException, **details: object) -> None:
    """Says where a fault happened, but not the exception's text, which could quote a prompt or a key."""
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    log("error", "fault", exception=type(error).__name__, frames=frames, **details)
