"""Brings a file's text in line with its changed data, and leaves every other character as it is.

A library that loads and dumps YAML would give the whole file one indentation, and would carry a change to an anchored
part into every place that uses the anchor, another application's route included.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from extproc.patch.document import Document, Node, members
from extproc.patch.layout import Layout
from extproc.problem import Problem

_UP_TO_A_DASH = re.compile(r"(?:\s|#.*|[&!]\S*)*+")
_COMMENT = re.compile(r"[ \t]*(#.*)?")


def written(document: Document) -> bytes:
    root, text = document.root, document.text
    end = _matched(_COMMENT, text, root.end) if _is_block(root) else root.end
    content = document.encode(text[: root.start] + _Writer(document).node(root, document.data) + text[end:])
    try:
        if Document(content).data == document.data:
            return content
    except Problem:
        pass
    raise Problem("patch can't keep this file's layout. Convert it to JSON or to plainer YAML, and try again.")


@dataclass(frozen=True)
class _Entry:
    """A member of a mapping or an item of a list, from its key or dash on."""

    key: str | None
    value: Node
    start: int


class _Writer:
    def __init__(self, document: Document) -> None:
        self.text, self.origins = document.text, document.origins
        self.layout = Layout.of(document.text)
        self.anchors: dict[str, object] = {}
        """What each anchor stands for in the text written so far."""

    def keeps(self, node: Node, new: object) -> bool:
        """Whether the node's text can be edited into `new`. If not, it is written afresh."""
        if isinstance(node.event, yaml.AliasEvent):
            return node.event.anchor in self.anchors and self.anchors[node.event.anchor] == new
        return bool(node.value == new or (node.children and new and type(new) is type(node.value)))

    def node(self, node: Node, new: Any) -> str:
        text = self.collection(node, new) if node.children else self.text[node.start : node.end]
        if node.event.anchor:
            self.anchors[node.event.anchor] = new
        return text

    def collection(self, node: Node, new: Any) -> str:
        entries, flow = self.entries(node), node.event.flow_style
        line = self.text[self.text.rfind("\n", 0, entries[0].start) + 1 : entries[0].start]
        margin = re.sub(r"\S", " ", line)
        own_lines = not flow or not line.strip()
        separator = ("," if flow else "") + (f"\n{margin}" if own_lines else " ")
        # In the indented form, the comment at the end of an entry's last line goes with that entry.
        ends = [entry.value.end if flow else _matched(_COMMENT, self.text, entry.value.end) for entry in entries]
        pieces: list[str] = []
        for index, key, value in self.aligned(entries, new):
            kept = index is not None and self.keeps(entries[index].value, value)
            if pieces:
                pieces.append(self.text[ends[index - 1] : entries[index].start] if index else separator)
            if index is not None and kept:
                old = entries[index]
                pieces += [self.text[old.start : old.value.start], self.node(old.value, value)]
                if flow or not _is_block(old.value):
                    pieces.append(self.text[old.value.end : ends[index]])
            elif flow:
                pieces.append(self.layout.flow(key, value, margin if own_lines else None))
            else:
                comment = "" if index is None else self.text[entries[index].value.end : ends[index]]
                first, newline, rest = self.layout.block(key, value, margin).partition("\n")
                pieces.append(first + comment + newline + rest)
        if not flow and node.value != new:  # the comments of entries that have moved or gone
            edited, old_text = "".join(pieces), self.text[entries[0].start : ends[-1]]
            pieces += [separator + each for each in re.findall(r"(?<=\s)#.*", old_text) if each not in edited]
        return self.text[node.start : entries[0].start] + "".join(pieces) + self.text[ends[-1] : node.end]

    def entries(self, node: Node) -> list[_Entry]:
        if isinstance(node.value, dict):
            return [_Entry(key, value, name.start) for key, (name, value) in members(node).items()]
        if node.event.flow_style:
            return [_Entry(None, item, item.start) for item in node.children]
        befores = [node.start, *(item.end for item in node.children)]
        return [
            _Entry(None, item, _matched(_UP_TO_A_DASH, self.text, before))
            for item, before in zip(node.children, befores, strict=False)
        ]

    def aligned(self, entries: list[_Entry], new: Any) -> list[tuple[int | None, str | None, object]]:
        """Each new entry, with the index of the old one that it continues."""
        if isinstance(new, dict):
            indexes = {entry.key: index for index, entry in enumerate(entries)}
            return [(indexes.get(key), key, value) for key, value in new.items()]
        found: list[tuple[int | None, str | None, object]] = []
        unused = {id(entry.value): index for index, entry in enumerate(entries)}
        for item in new:
            if id(item) in self.origins:
                origin = id(self.origins[id(item)][0])
            else:
                origin = next((each for each, index in unused.items() if entries[index].value.value == item), 0)
            found.append((unused.pop(origin, None), None, item))
        return found


def _is_block(node: Node) -> bool:
    return bool(node.children) and not node.event.flow_style


def _matched(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at
