"""A YAML or JSON file as data, with the place in the text of each part."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml
from yaml.constructor import SafeConstructor
from yaml.resolver import Resolver

from extproc.problem import Problem

_CAMEL_CASE = re.compile(r"[a-z][a-z0-9]*([A-Z][a-z0-9]*)+")
_MOST_PARTS = 1_000_000
_DEEPEST = 100


class Key(str):
    """Envoy takes typedConfig for typed_config. This compares as the second, and is written as it was."""

    written: str

    @classmethod
    def of(cls, text: str) -> "Key":
        key = cls(re.sub("([A-Z])", r"_\1", text).lower() if _CAMEL_CASE.fullmatch(text) else text)
        key.written = text
        return key


class Bare(str):
    """A value without quotes. It stays so in a copy, where Envoy must read it as it reads the original."""


@dataclass
class Node:
    event: Any
    end: int
    children: list["Node"] = field(default_factory=list)
    """Of a mapping, keys and values in turn."""
    value: Any = None
    size: int = 1

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)


class Document:
    def __init__(self, content: bytes) -> None:
        try:
            text = content.decode()
        except UnicodeDecodeError:
            raise Problem("The config is not UTF-8 text. Save it as UTF-8.") from None
        self._mark = "\ufeff" if text.startswith("\ufeff") else ""
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        self.origins: dict[int, tuple[Node, object]] = {}
        """Where each mapping and list in `data` came from, by its id."""
        self.root = self._parse()
        self.data = self._data(self.root)
        """A copy to change, in which the uses of an anchor are separate."""

    def encode(self, text: str) -> bytes:
        """With this file's byte order mark and line ends."""
        return (self._mark + text.replace("\n", self._newline)).encode()

    def _parse(self) -> Node:
        stack, anchors = [Node(None, 0)], dict[str, Node]()
        try:
            for event in yaml.parse(self.text, yaml.CSafeLoader):
                if isinstance(event, yaml.CollectionStartEvent):
                    stack.append(Node(event, 0))
                    if len(stack) > _DEEPEST:
                        raise Problem(f"The config is nested more than {_DEEPEST} levels deep.")
                elif isinstance(event, yaml.CollectionEndEvent | yaml.NodeEvent):
                    node = stack.pop() if isinstance(event, yaml.CollectionEndEvent) else Node(event, 0)
                    self._finish(node, event, anchors)
                    stack[-1].children.append(node)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            raise Problem(
                f"The config is not valid YAML or JSON{f', at line {mark.line + 1}' if mark else ''}."
            ) from None
        documents = [node for node in stack[0].children if node.value is not None]
        if len(documents) != 1:
            raise Problem(f"The config must be one YAML document, and this file has {len(documents)}.")
        return documents[0]

    def _finish(self, node: Node, last: Any, anchors: dict[str, Node]) -> None:
        event, line = node.event, node.event.start_mark.line + 1
        in_block = node.children and not event.flow_style
        node.end = node.children[-1].end if in_block else last.end_mark.index
        while node.end > node.start and self.text[node.end - 1] == "\n":  # after a text that starts with |
            node.end -= 1
        node.size += sum(child.size for child in node.children)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise Problem(f"Line {line} uses an anchor that is not defined before it.")
            node.value, node.size = anchors[str(event.anchor)].value, anchors[str(event.anchor)].size
            return
        if isinstance(event, yaml.ScalarEvent):
            node.value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = [child.value for child in node.children]
        else:
            node.value = {key: value.value for key, (_, value) in members(node).items()}
        if node.size > _MOST_PARTS:
            raise Problem(f"With its anchors written out, the config has more than {_MOST_PARTS:,} parts.")
        if event.anchor:
            anchors[event.anchor] = node

    def _data(self, node: Node) -> Any:
        data: Any
        if isinstance(node.event, yaml.MappingStartEvent):
            data = {key: self._data(value) for key, (_, value) in members(node).items()}
        elif isinstance(node.event, yaml.SequenceStartEvent):
            data = [self._data(child) for child in node.children]
        else:
            data = _separate(node.value)
        if isinstance(data, dict | list):
            self.origins[id(data)] = node, data
        return data


def members(mapping: Node) -> dict[Key, tuple[Node, Node]]:
    found: dict[Key, tuple[Node, Node]] = {}
    for name, value in zip(mapping.children[::2], mapping.children[1::2], strict=True):
        line = name.event.start_mark.line + 1
        if not isinstance(name.event, yaml.ScalarEvent):
            raise Problem(f"Line {line} has a key that is not plain text.")
        key = Key.of(f"!ignore {name.event.value}" if name.event.tag == "!ignore" else name.event.value)
        if key == "<<":
            raise Problem(f"Line {line} has a merge key (<<), which Envoy does not read. Patch the file that it loads.")
        if key in found:
            raise Problem(f"Line {line} repeats a key of its mapping. Remove one of the two.")
        found[key] = name, value
    return found


def _scalar(event: Any) -> object:
    if event.style or event.tag:
        return event.value
    if re.fullmatch("0|-?[1-9][0-9]{0,18}", event.value):
        return int(event.value)
    tag = Resolver().resolve(yaml.ScalarNode, event.value, (True, False))  # type: ignore[no-untyped-call]
    return None if tag.endswith(":null") else SafeConstructor.bool_values.get(event.value.lower(), Bare(event.value))


def _separate(value: object) -> object:
    """deepcopy would keep two uses of an anchor one object."""
    if isinstance(value, dict):
        return {key: _separate(item) for key, item in value.items()}
    return [_separate(item) for item in value] if isinstance(value, list) else value
