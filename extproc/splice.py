"""Changes one place in a YAML text, so that all else, comments included, stays as it was.

Each function takes the text, its node tree and the names that lead to the place. An alias can make the result say
something else than was meant, so the caller must parse it again.

ruamel.yaml, the usual library for keeping comments, is not used because it parses and writes in Python: one edit of a
large file takes it many times as long. docs/development.md compares it and other libraries.
"""

import json
import re
from collections.abc import Iterator, Sequence

from yaml import MappingNode, Node, ScalarNode

_LINE_END = re.compile(r"\r\n?|\n")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string


def find(node: Node, names: Sequence[str]) -> Node | None:
    if not names:
        return node
    member = _member(node, names[0])
    return member and find(member[1], names[1:])


def append(text: str, root: Node, names: Sequence[str], item: str) -> str:
    """Adds to a list, and makes what is missing on the way to it."""
    return _insert(text, root, root, names, item, in_list=True)


def put(text: str, root: Node, names: Sequence[str], value: str) -> str:
    """Sets a value, and makes what is missing on the way to it."""
    if (member := _member(find(root, names[:-1]), names[-1])) is None:
        return _insert(text, root, root, names, value, in_list=False)
    name, old = member
    if isinstance(old, ScalarNode) or _is_flow(old):
        return text[: old.start_mark.index] + value + text[_end(old) :]
    colon = text.index(":", name.end_mark.index) + 1
    return f"{text[:colon]} {value}{_without_lines(text, old.start_mark.index, old.start_mark.column, old)[colon:]}"


def drop(text: str, root: Node, names: Sequence[str]) -> str:
    """Removes a mapping's member, if it is there."""
    if (parent := find(root, names[:-1])) is None or (member := _member(parent, names[-1])) is None:
        return text
    return _remove(text, parent, member[0].start_mark.index, member[1])


def remove_item(text: str, sequence: Node, item: Node) -> str:
    start = item.start_mark.index
    return _remove(text, sequence, start if _is_flow(sequence) else text.rfind("-", 0, start), item)


def _member(node: Node | None, name: str) -> tuple[Node, Node] | None:
    pairs = node.value if isinstance(node, MappingNode) else ()
    return next((pair for pair in pairs if pair[0].value == name), None)


def _name(text: str) -> str:
    return text if re.fullmatch(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][a-z0-9_-]*", text) else quoted(text)


def _is_flow(node: Node) -> bool:
    return bool(getattr(node, "flow_style", False))


def _end(node: Node) -> int:
    """Where the node's own text ends. A block's end mark lies further on, past the comments that follow it."""
    while not isinstance(node, ScalarNode) and not _is_flow(node):
        node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _scalars(node: Node) -> Iterator[Node]:
    if isinstance(node, ScalarNode):
        yield node
    else:
        for child in node.value:
            yield from _scalars(child[1] if isinstance(node, MappingNode) else child)


def _line_end(text: str, index: int) -> tuple[int, int]:
    """Where the line that holds `index` ends, without and with its line break."""
    return found.span() if (found := _LINE_END.search(text, index)) else (len(text), len(text))


def _insert(text: str, parent: Node, node: Node, names: Sequence[str], entry: str, in_list: bool) -> str:
    if names and (member := _member(node, names[0])):
        return _insert(text, node, member[1], names[1:], entry, in_list)

    start, end = node.start_mark.index, _end(node)
    if _is_flow(parent) or (_is_flow(node) and node.value):
        flow = "".join(f"{{{_name(name)}: " for name in names) + (f"[{entry}]" if in_list else entry) + "}" * len(names)
        if not node.value or isinstance(node, ScalarNode):
            return f"{text[:start]} {flow}{text[end:]}"
        last = _end(node.value[-1][1] if names else node.value[-1])
        return f"{text[:last]}, {flow[1:-1]}{text[last:]}"

    indent = node.start_mark.column
    if isinstance(node, ScalarNode) or not node.value:  # null, {} or [] gives way to a block
        text, end, indent = text[:start] + text[end:], start, parent.start_mark.column + 2
    newline = found[0] if (found := _LINE_END.search(text)) else "\n"
    lines = [f"{_name(name)}:" for name in names]
    lines = [*lines, f"- {entry}"] if in_list else [*lines[:-1], f"{lines[-1]} {entry}"]
    block = "".join(newline + " " * (indent + 2 * depth) + line for depth, line in enumerate(lines))
    end, _ = _line_end(text, end)
    return text[:end] + block + text[end:]


def _remove(text: str, parent: Node, start: int, node: Node) -> str:
    if not _is_flow(parent):
        return _without_lines(text, start, parent.start_mark.column, node)
    before, after = text[:start], text[_end(node) :]
    if comma := re.match(r"\s*,[ ]*", after):
        return before + after[comma.end() :]
    return (before.rstrip(" ")[:-1] if before.rstrip(" ").endswith(",") else before) + after


def _without_lines(text: str, start: int, column: int, node: Node) -> str:
    """The lines from `start` to the node's end go. The comments in them stay, each on a line of its own."""
    first = max(text.rfind("\n", 0, start), text.rfind("\r", 0, start)) + 1
    _, last = _line_end(text, _end(node))
    lines = text[first:last]
    for value in _scalars(node):
        lines = lines.replace(text[value.start_mark.index : value.end_mark.index], "")  # it may hold a #
    return text[:first] + "".join(" " * column + each for each in re.findall(r"#[^\r\n]*\r?\n?", lines)) + text[last:]
