"""YAML or JSON as plain values, where each mapping knows its lines."""

from typing import Any

import yaml

from extproc.problem import Problem

_STANDARD = "tag:yaml.org,2002:"
_NOT_TEXT = {_STANDARD + name for name in ("null", "bool", "int", "float")}


class Mapping(dict[str, Any]):
    def __init__(self, line: int) -> None:
        self.line = line
        self.lines: dict[str, int] = {}
        """The line of each key."""
        self.blocks: set[str] = set()
        """The keys whose text is written after a `|`, so that its lines are lines of the file."""


def parse(text: bytes | str, name: str, after_line: int = 0, own_lines: bool = True) -> list[Any]:
    """The documents that aren't empty. `text` starts below `after_line`, or without `own_lines` stands within it."""
    scalars, seen = yaml.constructor.SafeConstructor(), dict[yaml.Node, Any]()

    def line(mark: Any) -> int:
        return after_line + (int(mark.line) + 1 if own_lines else 0)

    def value(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            if not node.tag.startswith(_STANDARD):
                raise Problem(f"{name} has the tag {node.tag} at line {line(node.start_mark)}, which check can't read.")
            try:
                return scalars.construct_object(node) if node.tag in _NOT_TEXT else node.value
            except (KeyError, ValueError):
                return node.value
        if node not in seen:
            seen[node] = mapping(node) if isinstance(node, yaml.MappingNode) else list(map(value, node.value))
        return seen[node]

    def mapping(node: yaml.MappingNode) -> Mapping:
        result = Mapping(line(node.start_mark))
        for key, item in node.value:
            if key.tag == "!ignore":  # Envoy's way to hold anchors
                continue
            if (word := str(key.value)) in result:
                raise Problem(f"{name} has the key {word!r} twice, the second time at line {line(key.start_mark)}.")
            result[word], result.lines[word] = value(item), line(key.start_mark)
            if getattr(item, "style", None) == "|":
                result.blocks.add(word)
        return result

    try:
        documents = [value(node) for node in yaml.compose_all(text, yaml.CSafeLoader)]
    except yaml.MarkedYAMLError as error:
        raise Problem(
            f"{name} is not valid YAML or JSON: {error.problem}, at line {line(error.problem_mark)}."
        ) from None
    except yaml.reader.ReaderError as error:
        raise Problem(f"{name} is not text: {error.reason}, at byte {error.position}.") from None
    except RecursionError:
        raise Problem(f"{name} is nested too deeply, or has an anchor that contains itself.") from None
    return [each for each in documents if each is not None]
