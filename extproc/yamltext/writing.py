"""Brings a text in line with its changed data, and leaves every other character as it is.

It walks the old nodes and the new data side by side. Each member of a mapping or item of a list is kept, dropped or
added. What is kept is copied from the text, and only what is new goes through layout.py. Comments always stay. An
alias stays for as long as its anchor still means what the alias should, and is written out otherwise.

The libraries that keep comments give a whole file one indentation, or carry a change to an anchored part into every
place that uses the anchor: another application's route, or another tenant's entry.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from yaml import MappingNode, Node, ScalarNode

from extproc.yamltext.layout import Layout
from extproc.yamltext.reading import copied, key_of, opened, scalar

_UP_TO_A_DASH = re.compile(r"(?:\s|#.*|[&!]\S*)*+")
_NEXT_ALIAS = re.compile(r"(?:#.*|[^*#])*+(\*[^\s,\[\]{}]+)")
_REST_OF_LINE = re.compile(r"[ \t]*(#.*)?")
_COMMENT = re.compile(r"(?<!\S)#.*")
_UP_TO_A_COMMA = re.compile(r"\A((?:\s|#.*)*+),")


def rewritten(text: str, roots: list[tuple[Node, object]], layout: Layout) -> str:
    """The text, changed to mean the new data.

    `roots` has each document's root with its new data. In that data, a node stands for itself, unchanged.
    """
    writer, pieces, position = _Writer(text, layout), [], 0
    for root, data in roots:
        pieces += [text[position : root.start_mark.index], writer.text_of(root, data)]
        position = writer.end_of(root)
    return "".join(pieces) + text[position:]


def says(node: Node, data: Any) -> bool:
    """Whether the node means `data`."""
    if data is node:
        return True
    data = opened(data)
    if isinstance(node, ScalarNode):
        value = scalar(node)
        return value == data and isinstance(value, bool) == isinstance(data, bool)
    if not isinstance(data, dict if isinstance(node, MappingNode) else list) or len(data) != len(node.value):
        return False
    if isinstance(data, list):
        return all(map(says, node.value, data))
    return all(key_of(key) in data and says(value, data[key_of(key)]) for key, value in node.value)


@dataclass(slots=True)
class _Entry:
    """A member of a mapping or an item of a list, from its key or dash on."""

    key: str | None
    value: Node
    is_alias: bool
    start: int
    value_start: int
    end: int
    """In the indented form, this is after the comment at the end of its last line."""


@dataclass(slots=True)
class _Step:
    """What happens to one entry: it is added if there is no `old`, and else it is dropped or kept."""

    old: _Entry | None
    key: str | None = None
    data: Any = None
    is_dropped: bool = False


class _Writer:
    def __init__(self, text: str, layout: Layout) -> None:
        self._text = text
        self._layout = layout
        self._anchors: dict[Node, object] = {}
        """What each anchor stands for in the text written so far."""

    def text_of(self, node: Node, data: Any) -> str:
        text = self._text[node.start_mark.index : self.end_of(node)]
        if not isinstance(node, ScalarNode) and node.value and ("&" in text or "*" in text or not says(node, data)):
            text = self._collection(node, opened(data))
        if text.startswith(("&", "!")):
            self._anchors[node] = data
        return text

    def end_of(self, node: Node) -> int:
        """Where a node's text ends.

        PyYAML's own mark for an indented collection lies further on, past the comments that follow it.
        """
        if _is_indented(node):
            if isinstance(node, MappingNode):
                key, value = node.value[-1]
                return self._member(key, value, is_flow=False).end
            return self._entries(node)[-1].end
        end: int = node.end_mark.index
        while end > node.start_mark.index and self._text[end - 1] in "\n ":  # after a text that starts with | or >
            end -= 1
        return end

    def _entries(self, node: Node) -> list[_Entry]:
        is_flow = not _is_indented(node)
        if isinstance(node, MappingNode):
            return [self._member(key, value, is_flow) for key, value in node.value]
        entries, position = [], node.start_mark.index
        for item in node.value:
            entry = self._entry(None, item, position, is_flow)
            entry.start = entry.value_start if is_flow else _skip(_UP_TO_A_DASH, self._text, position)
            entries.append(entry)
            position = entry.end
        return entries

    def _member(self, key: Node, value: Node, is_flow: bool) -> _Entry:
        entry = self._entry(key_of(key), value, key.end_mark.index, is_flow)
        entry.start = key.start_mark.index
        return entry

    def _entry(self, key: str | None, value: Node, after: int, is_flow: bool) -> _Entry:
        """The entry whose value is the first after the position `after`.

        PyYAML gives an alias the node of its anchor, so an alias is a node that starts too early.
        """
        alias = _NEXT_ALIAS.match(self._text, after) if value.start_mark.index < after else None
        start, end = alias.span(1) if alias else (value.start_mark.index, self.end_of(value))
        return _Entry(key, value, bool(alias), start, start, end if is_flow else _skip(_REST_OF_LINE, self._text, end))

    def _collection(self, node: Node, data: Any) -> str:
        entries, is_flow = self._entries(node), not _is_indented(node)
        line = self._text[self._text.rfind("\n", 0, entries[0].start) + 1 : entries[0].start]
        margin = re.sub(r"\S", " ", line)
        has_own_lines = not is_flow or not line.strip()
        separator = ("," if is_flow else "") + (f"\n{margin}" if has_own_lines else " ")

        pieces, position = [], None
        for step in _steps(entries, data):
            gap = separator if step.old is None or position is None else self._text[position : step.old.start]
            position = step.old.end if step.old else position
            if step.old and step.is_dropped:
                pieces.append(self._remains(step.old, gap, margin, is_flow))
            elif step.old and self._can_edit(step.old, step.data):
                pieces += [gap, self._edited(step.old, step.data)]
            elif is_flow:
                pieces += [gap, self._layout.flow(step.key, step.data, margin if has_own_lines else None)]
            else:
                pieces += [gap, self._afresh(step, margin)]
        body = "".join(pieces)
        body = body.removeprefix(separator) if body.startswith(separator) else _UP_TO_A_COMMA.sub(r"\1", body)
        head, tail = (
            self._text[node.start_mark.index : entries[0].start],
            self._text[entries[-1].end : self.end_of(node)],
        )
        return head + body + tail

    def _can_edit(self, entry: _Entry, data: Any) -> bool:
        if entry.is_alias:
            return entry.value in self._anchors and copied(self._anchors[entry.value]) == copied(data)
        if says(entry.value, data):
            return True
        kind = dict if isinstance(entry.value, MappingNode) else list
        return not isinstance(entry.value, ScalarNode) and bool(entry.value.value and data) and isinstance(data, kind)

    def _edited(self, entry: _Entry, data: Any) -> str:
        old = self._text[entry.start : entry.end]
        if entry.is_alias or (data is entry.value and "&" not in old and "*" not in old):
            return old
        head, tail = self._text[entry.start : entry.value_start], self._text[self.end_of(entry.value) : entry.end]
        return head + self.text_of(entry.value, data) + tail

    def _afresh(self, step: _Step, margin: str) -> str:
        """Writes an entry anew. A comment on the old entry's first line stays there, and its others follow."""
        first, newline, rest = self._layout.block(step.key, step.data, margin).partition("\n")
        comments = list(self._comments(step.old)) if step.old else []
        if step.old and comments and "\n" not in self._text[step.old.start : comments[0].start()]:
            before = self._text[step.old.start : comments[0].start()]
            first += before[len(before.rstrip()) :] + comments.pop(0)[0]
        return first + newline + rest + "".join(f"\n{margin}{comment[0]}" for comment in comments)

    def _remains(self, entry: _Entry, gap: str, margin: str, is_flow: bool) -> str:
        """What is left of a dropped entry and the gap before it: their comments."""
        if is_flow:
            return _UP_TO_A_COMMA.sub(r"\1", gap) if "#" in gap else ""
        above = gap.rpartition("\n")[0].rstrip()
        return above + "".join(f"\n{margin}{comment[0]}" for comment in self._comments(entry))

    def _comments(self, entry: _Entry) -> Iterator[re.Match[str]]:
        """The comments in an entry. It looks only between the values, because a value may hold a # too."""
        position = entry.start
        for value in _scalars(entry.value):
            if position <= value.start_mark.index < entry.end:
                yield from _COMMENT.finditer(self._text, position, value.start_mark.index)
                position = self.end_of(value)
        yield from _COMMENT.finditer(self._text, position, entry.end)


def _steps(entries: list[_Entry], data: Any) -> Iterator[_Step]:
    """The steps from the old entries to the new data, in the new order. What has moved is dropped and added."""
    if isinstance(data, dict):
        for entry in entries:
            yield _Step(entry, entry.key, data.get(entry.key), is_dropped=entry.key not in data)
        old_keys = {entry.key for entry in entries}
        yield from (_Step(None, key, value) for key, value in data.items() if key not in old_keys)
        return
    done = 0
    for item in data:
        index = next((at for at in range(done, len(entries)) if _continues(entries[at], item)), None)
        if index is None:
            yield _Step(None, None, item)
            continue
        yield from (_Step(entry, is_dropped=True) for entry in entries[done:index])
        yield _Step(entries[index], None, item)
        done = index + 1
    yield from (_Step(entry, is_dropped=True) for entry in entries[done:])


def _continues(entry: _Entry, item: object) -> bool:
    origin = item if isinstance(item, Node) else getattr(item, "node", None)
    return entry.value is origin if origin else says(entry.value, item)


def _is_indented(node: Node) -> bool:
    return not isinstance(node, ScalarNode) and not getattr(node, "flow_style", False)


def _scalars(node: Node) -> Iterator[Node]:
    if isinstance(node, ScalarNode):
        yield node
        return
    for child in node.value:
        for part in child if isinstance(node, MappingNode) else (child,):
            yield from _scalars(part)


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
