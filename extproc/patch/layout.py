"""Writes new parts of a file in the manner of the old ones."""

import json
import re
from dataclasses import dataclass
from typing import Any

from extproc.patch.document import Bare, Key

_WORD = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)([a-z_/][\w./-]*|[0-9.]+s)", re.IGNORECASE | re.ASCII)
_BARE = re.compile(r"[\w/][\w./+-]*|-[0-9.]+")
_LINES = re.compile(r"[!-~][ -~]*\n([ -~]+\n)*")
_ONE_LINE = 100


@dataclass(frozen=True)
class Layout:
    is_json: bool
    step: str
    """One level of indentation."""
    dash: str
    """What stands before a list's dash, beyond the indentation of its key."""

    @classmethod
    def of(cls, text: str) -> "Layout":
        if text.lstrip().startswith("{"):
            step = re.search(r"\n([ \t]+)\S", text)
            return cls(True, step[1] if step else "", "")
        step, dash = (
            re.search(rf"^( *)\w+:( +#.*)?\n(?: *(?:#.*)?\n)*\1{below}", text, re.MULTILINE)
            for below in (r"( +)\w", "( *)- ")
        )
        return cls(False, step[3] if step else "  ", dash[3] if dash else "")

    def flow(self, key: str | None, value: object, margin: str | None = None) -> str:
        """A member, or without a key an item, between brackets. With a margin, JSON takes several lines."""
        head = "" if key is None else f"{self.flow(None, key)}: "
        if isinstance(value, Key):
            value = value.written
        if isinstance(value, dict | list):
            pairs = _entries(value)
            opening, closing = "{}" if isinstance(value, dict) else "[]"
            if not (self.is_json and value) or margin is None:
                return head + opening + ", ".join(self.flow(*pair) for pair in pairs) + closing
            inner = margin + self.step
            lines = ",".join(f"\n{inner}{self.flow(*pair, margin=inner)}" for pair in pairs)
            return f"{head}{opening}{lines}\n{margin}{closing}"
        if (
            isinstance(value, str)
            and not self.is_json
            and (_BARE if isinstance(value, Bare) else _WORD).fullmatch(value)
        ):
            return head + value
        return head + json.dumps(value, ensure_ascii=False)

    def block(self, key: str | None, value: object, margin: str) -> str:
        """The same in YAML's indented form. The first line goes without its margin."""
        head = "- " if key is None else f"{self.flow(None, key)}: "
        if isinstance(value, str) and _LINES.fullmatch(value):
            return head + "|" + "".join(f"\n{margin}{self.step}{line}" for line in value.splitlines())
        line = self.flow(None, value)
        if not isinstance(value, dict | list) or (len(line) <= _ONE_LINE and '"@type"' not in line):
            return head + line
        inner = margin + ("  " if key is None else self.step if isinstance(value, dict) else self.dash)
        lines = f"\n{inner}".join(self.block(*pair, inner) for pair in _entries(value))
        return head + lines if key is None else f"{head.rstrip()}\n{inner}{lines}"


def _entries(value: dict[str, Any] | list[Any]) -> list[tuple[str | None, object]]:
    return list(value.items()) if isinstance(value, dict) else [(None, item) for item in value]
