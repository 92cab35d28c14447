"""Reads the command that starts vLLM, from a shell line or a list of arguments."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

_SHORT = {"-sc": "--speculative-config"}
_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Z][A-Z0-9_]*)=(.*)", re.DOTALL)
# What a shell, Kubernetes or a template fills in.
_BLANK = re.compile(r"\$[({]?[\w@*]*[)}]?|`|\{\{")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Command":
        try:
            listed = re.match(r"\s*(\[|-\s)", text)
            items = yaml.load(text, yaml.BaseLoader) if listed else _split(text)
        except (yaml.YAMLError, ValueError):
            raise ValueError("is neither a shell line with paired quotes nor a JSON or YAML list") from None
        if not all(isinstance(each, str) for each in items):
            raise ValueError("must list its arguments as strings: put quotes round a JSON value")
        # `sh -c` takes a whole line as one argument.
        words = tuple(word for each in items for word in (_split(each) if _is_a_line(each) else [each]))
        if not any(word == "serve" or word.startswith("--") for word in words):
            raise ValueError("takes the text of a `vllm serve` line or of its arguments, not a file's name")
        return cls(words)

    @property
    def blanks(self) -> list[str]:
        """Variables and the like. Each may stand for any number of arguments."""
        return [blank for word in self.words if not _ASSIGNMENT.fullmatch(word) for blank in _BLANK.findall(word)]

    def variable(self, name: str) -> list[str]:
        return [found[2] for word in self.words if (found := _ASSIGNMENT.fullmatch(word)) and found[1] == name]

    def values(self, flag: str) -> list[str]:
        """Every value of a flag. vLLM would take the last, but the text may hold several commands."""
        return [value for keys, value in self._uses(flag) if not keys]

    def objects(self, flag: str) -> list[dict[str, Any]]:
        """The JSON objects that a flag gives, whole or as in --flag.key VALUE. A blank in place of one is left out."""
        whole: list[Any] = []
        dotted: dict[str, Any] = {}
        for keys, value in self._uses(flag):
            if not keys:
                if isinstance(_json(value), dict) or not _BLANK.search(value):
                    whole.append(_json(value))
                continue
            holder = dotted
            for key in keys[:-1]:
                holder = holder.setdefault(key, {})
                if not isinstance(holder, dict):
                    raise ValueError(f"gives {flag} both a value and members for {key}")
            if holder.setdefault(keys[-1], _json(value)) != _json(value):
                raise ValueError(f"gives {flag} two values for {keys[-1]}")
        if not all(isinstance(each, dict) for each in whole):
            raise ValueError(f"must give {flag} a JSON object")
        return [*whole, *([dotted] if dotted else [])]

    def _uses(self, flag: str) -> Iterator[tuple[list[str], str]]:
        """Each use of a flag, as its dotted keys and its value.

        vLLM takes underscores for hyphens, and the start of a flag for the whole.
        """
        for word, following in zip(self.words, (*self.words[1:], ""), strict=True):
            written, equals, value = word.partition("=")
            name, *keys = written.split(".")
            name = _SHORT.get(name, name).replace("_", "-")
            if len(name) > 2 and flag.startswith(name):
                yield keys, value if equals else "" if following.startswith("--") else following


def _split(line: str) -> list[str]:
    return shlex.split(re.sub(r"\\\r?\n", "", re.sub(r"(?m)^\s*#.*", "", line)))


def _is_a_line(word: str) -> bool:
    return bool(re.search(r"\s-(-\w|sc\b)|vllm\s+serve\s", word)) and not word.startswith("{")


def _json(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
