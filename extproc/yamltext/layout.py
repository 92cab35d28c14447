"""Writes new parts of a file in the manner of the old ones."""

import json
import re
from dataclasses import dataclass
from typing import Any

from extproc.yamltext.reading import Bare, opened

_WORD = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)([a-z_/][\w./-]*|[0-9.]+s)", re.IGNORECASE | re.ASCII)
_BARE = re.compile(r"[\w/][\w./+-]*|-[0-9.]+")


class Quoted(str):
    """A value that gets quotes even where it needs none."""


class OneLine(dict[str, Any]):
    """A mapping that stands on one line, however long."""


@dataclass(frozen=True)
class Layout:
    is_json: bool
    step: str
    """One level of indentation."""
    dash: str
    """What stands before a list's dash, beyond the indentation of its key."""
    line_length: int = 100
    """A mapping that fits stands on one line."""

    @classmethod
    def of(cls, text: str, line_length: int = 100) -> "Layout":
        if text.lstrip().startswith("{"):
            step = re.search(r"\n([ \t]+)\S", text)
            return cls(True, step[1] if step else "", "", line_length)
        step, dash = (
            re.search(rf"^( *)\w+:( +#.*)?\n(?: *(?:#.*)?\n)*+\1{below}", text, re.MULTILINE)
            for below in (r"( +)\w", "( *)- ")
        )
        return cls(False, step[3] if step else "  ", dash[3] if dash else "  ", line_length)

    def flow(self, key: str | None, value: object, margin: str | None = None) -> str:
        """Writes a member, or without a key an item, in brackets. With a margin, JSON takes several lines."""
        head, value = "" if key is None else f"{self._scalar(key)}: ", opened(value)
        if not isinstance(value, dict | list):
            return head + self._scalar(value)
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        if not (self.is_json and value) or margin is None:
            return head + opening + ", ".join(self.flow(*entry) for entry in _entries(value)) + closing
        inner = margin + self.step
        lines = ",".join(f"\n{inner}{self.flow(*entry, margin=inner)}" for entry in _entries(value))
        return f"{head}{opening}{lines}\n{margin}{closing}"

    def block(self, key: str | None, value: object, margin: str) -> str:
        """Writes a member or an item in YAML's indented form. The first line goes without its margin."""
        head, value = "- " if key is None else f"{self._scalar(key)}: ", opened(value)
        if isinstance(value, str) and _suits_lines(value):
            lines = (f"\n{margin}{self.step}{line}" if line else "\n" for line in value.split("\n")[:-1])
            return head + "|" + "".join(lines)
        if not isinstance(value, dict | list) or self._suits_one_line(value):
            return head + self.flow(None, value)
        inner = margin + ("  " if key is None else self.step if isinstance(value, dict) else self.dash)
        body = f"\n{inner}".join(self.block(*entry, inner) for entry in _entries(value))
        return head + body if key is None else f"{head.rstrip()}\n{inner}{body}"

    def _suits_one_line(self, value: dict[str, Any] | list[Any]) -> bool:
        line = self.flow(None, value)
        if not value or isinstance(value, OneLine):
            return True
        return len(line) <= (self.line_length if "{" in line else 100) and '"@type"' not in line and "\\n" not in line

    def _scalar(self, value: object) -> str:
        may_be_bare = isinstance(value, str) and not isinstance(value, Quoted) and not self.is_json
        if may_be_bare and (_BARE if isinstance(value, Bare) else _WORD).fullmatch(str(value)):
            return str(value)
        return json.dumps(value, ensure_ascii=not str(value).isprintable())  # a JSON string is a YAML string


def _suits_lines(text: str) -> bool:
    """Whether it reads the same after a `|`."""
    is_plain = text.replace("\n", "").replace("\t", "").isprintable()
    return is_plain and text.endswith("\n") and not text[0].isspace() and not text[-2].isspace()


def _entries(value: dict[str, Any] | list[Any]) -> list[tuple[str | None, object]]:
    return list(value.items()) if isinstance(value, dict) else [(None, item) for item in value]
