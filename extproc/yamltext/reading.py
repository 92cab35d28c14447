"""From a file's bytes to PyYAML's nodes, and from those to data that remembers where it came from."""

import re
from dataclasses import dataclass
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode

from extproc.common.problem import Problem

MAX_FILE_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_PARTS = 200_000
_STANDARD = "tag:yaml.org,2002:"
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,18}")


@dataclass(frozen=True)
class SavedText:
    """A file's text with plain line ends, and how to save it again as it was."""

    text: str
    encoding: str
    newline: str

    @classmethod
    def decode(cls, content: bytes, encoding: str) -> "SavedText":
        text = content.decode(encoding)
        first_break = re.search(r"\r\n?|\n", text)
        return cls(text.replace("\r\n", "\n").replace("\r", "\n"), encoding, first_break[0] if first_break else "\n")

    def encode(self, text: str) -> bytes:
        return text.replace("\n", self.newline).encode(self.encoding)


class Bare(str):
    """A value without quotes. It stays so in a copy, where it must be read as the original is."""


class Mapping(dict[str, Any]):
    """A mapping of the file. An alias gives a separate one, so that each use of an anchor can be changed alone."""

    node: Node
    line: int
    lines: dict[str, int]
    """The line of each key."""


def documents(text: str, name: str) -> list[Node]:
    """The root of each document that isn't empty. `name` is for messages."""
    try:
        _check_limits(text, name)
        roots = list(yaml.compose_all(text, yaml.CSafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Problem(f"{name} is not valid YAML or JSON: {error.problem}, at line {line}.") from None
    except (yaml.YAMLError, UnicodeError):
        raise Problem(f"{name} is not text: it holds control characters.") from None
    return [root for root in roots if not isinstance(root, ScalarNode) or scalar(root) is not None]


def _check_limits(text: str, name: str) -> None:
    """Refuses a text that is nested too deeply, or whose aliases stand for too much.

    A few aliases can stand for billions of parts, and deep nesting overflows the stack. So we count first.
    """
    open_parts: list[tuple[str | None, int]] = []  # each open collection's anchor, and the count where it began
    deepest = [0]  # the depth reached within each of them
    anchors: dict[str, tuple[int, int]] = {}  # the parts and the depth of what each stands for
    count = aliased = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor or "", None)
            open_parts.append((event.anchor, count))
            deepest.append(len(open_parts))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), depth = open_parts.pop(), deepest.pop()
            deepest[-1] = max(deepest[-1], depth)
            anchors[anchor or ""] = (count - start, depth - len(open_parts))
        elif isinstance(event, yaml.ScalarEvent):
            count += (parts := 1 + len(event.value) // 100)  # a long text weighs more
            anchors[event.anchor or ""] = (parts, 0)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise Problem(f"{name}, line {line}: this anchor is not defined before its use, or contains itself.")
            parts, depth = anchors[event.anchor]
            count, aliased = count + parts, aliased + parts
            deepest[-1] = max(deepest[-1], len(open_parts) + depth)
        if deepest[-1] > MAX_DEPTH:
            raise Problem(f"{name} is nested more than {MAX_DEPTH} levels deep.")
        if aliased > MAX_ALIASED_PARTS:
            raise Problem(f"The aliases in {name} stand for more than {MAX_ALIASED_PARTS:,} parts.")


def scalar(node: Node) -> object:
    kind = node.tag.removeprefix(_STANDARD)
    if getattr(node, "style", None):
        return node.value
    if kind == "null":
        return None
    if kind == "bool" and node.value.lower() in yaml.SafeLoader.bool_values:
        return yaml.SafeLoader.bool_values[node.value.lower()]
    return int(node.value) if kind == "int" and _WHOLE_NUMBER.fullmatch(node.value) else Bare(node.value)


def key_of(node: Node) -> str:
    """A key as text. The tag `!ignore`, which is Envoy's way to hold anchors, is part of it."""
    return f"!ignore {node.value}" if node.tag == "!ignore" else str(node.value)


def data_of(node: Node, name: str, first_line: int = 1, has_own_lines: bool = True) -> Any:
    """The text starts at `first_line` of the file `name`. Without `has_own_lines`, it stands within that line."""

    def line_of(part: Node) -> int:
        return first_line + (int(part.start_mark.line) if has_own_lines else 0)

    def convert(part: Node) -> Any:
        if not part.tag.startswith(_STANDARD):
            raise Problem(f"{name} has the tag {part.tag} at line {line_of(part)}, which can't be read here.")
        if isinstance(part, ScalarNode):
            return scalar(part)
        if not isinstance(part, MappingNode):
            return [convert(item) for item in part.value]
        mapping = Mapping()
        mapping.node, mapping.line, mapping.lines = part, line_of(part), {}
        for key_node, value in part.value:
            if not isinstance(key_node, ScalarNode):
                raise Problem(f"{name} has a key that is not plain text, at line {line_of(key_node)}.")
            if (key := key_of(key_node)) in mapping:
                raise Problem(f"{name} has the key {key!r} twice, the second time at line {line_of(key_node)}.")
            mapping[key], mapping.lines[key] = convert(value), line_of(key_node)
        return mapping

    return convert(node)


def opened(value: Any) -> Any:
    """One level of a node as data, with nodes for its parts. That spares converting all of a large file."""
    if isinstance(value, MappingNode):
        mapping = Mapping((key_of(key), item) for key, item in value.value)
        mapping.node = value
        return mapping
    if isinstance(value, ScalarNode):
        return scalar(value)
    return list(value.value) if isinstance(value, Node) else value


def copied(value: Any) -> Any:
    """Plain data that shares nothing with `value`, and has no place in any text."""
    value = opened(value)
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value
