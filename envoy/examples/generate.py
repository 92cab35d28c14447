"""Writes each example from envoy/envoy.yaml and its source. It works on the text, so that all comments stay.

A source is an opening comment and a list of changes. Each is `before`, `after`, `replace` or `remove`, with a place.
A place is the start of one line, and stands for that line and all that is indented under it. `A > B` is B inside A.
Of several such lines, it is the least indented.
What goes there is a `text`, or a `copy` of another place. A copy may come `from` another file, may `substitute` some
words, and may have `changes` of its own.
"""

from itertools import takewhile
from pathlib import Path
from textwrap import dedent, indent
from typing import Any

import yaml

HERE = Path(__file__).parent
ENVOY = HERE.parent
NOTE = """\
#
# `make examples` writes this file from ../envoy.yaml and sources/{name}, which shows what differs.
# To use it, change the places marked EDIT here and in ../certificate.yaml, and run `saltgate check` on the result.
"""


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _find(lines: list[str], place: str) -> tuple[int, int]:
    start, end = -1, len(lines)
    for step in place.split(" > "):
        found = [at for at in range(start + 1, end) if lines[at].lstrip().startswith(step)]
        found = [at for at in found if _depth(lines[at]) == min(_depth(lines[each]) for each in found)]
        if len(found) != 1:
            raise ValueError(f"In the place {place!r}, {len(found)} lines start with {step!r}. Exactly one must.")
        start, end = found[0], found[0] + 1
        for at in range(start + 1, len(lines)):
            if lines[at].strip():
                if _depth(lines[at]) <= _depth(lines[start]):
                    break
                end = at + 1
    return start, end


def _block(lines: list[str], change: dict[str, Any]) -> str:
    if "copy" not in change:
        return "" if "remove" in change else str(change["text"])
    if "from" in change:
        lines = (ENVOY.parent / change["from"]).read_text().splitlines(keepends=True)
    text = dedent("".join(lines[slice(*_find(lines, change["copy"]))]))
    for old, new in change.get("substitute", {}).items():
        if old not in text:
            raise ValueError(f"The copy of {change['copy']!r} has no {old!r} to substitute.")
        text = text.replace(old, new)
    return _changed(text, change.get("changes", []))


def _changed(text: str, changes: list[dict[str, Any]]) -> str:
    lines = text.splitlines(keepends=True)
    for change in changes:
        (verb,) = change.keys() & {"before", "after", "replace", "remove"}
        start, end = _find(lines, change[verb])
        block = indent(_block(lines, change), " " * _depth(lines[start]))
        top = start  # the comment directly above a line belongs to it
        while top and lines[top - 1].lstrip().startswith("#"):
            top -= 1
        gap = "\n" if top and not lines[top - 1].strip() else ""
        if verb == "before":
            lines[top:top] = (block + gap).splitlines(keepends=True)
        elif verb == "after":
            lines[end:end] = (gap + block).splitlines(keepends=True)
        elif verb == "replace":
            lines[start:end] = block.splitlines(keepends=True)
        else:
            del lines[top - len(gap) : end]
    return "".join(lines)


def examples() -> dict[str, str]:
    """The text of each, by its file's name."""
    _, _, base = (ENVOY / "envoy.yaml").read_text().partition("\n\n")
    texts = {}
    for source in sorted((HERE / "sources").glob("*.yaml")):
        text = source.read_text()
        opening = "".join(takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True)))
        texts[source.name] = opening + NOTE.format(name=source.name) + "\n" + _changed(base, yaml.safe_load(text))
    return texts


if __name__ == "__main__":
    for name, text in examples().items():
        (HERE / name).write_text(text)
