"""Reads YAML so that its values mean what they would in a JSON request.

PyYAML follows YAML 1.1, where `no` is false, `10:30` is 630, `010` is 8 and `1e3` is text. Here a value without quotes
is text unless it is a boolean, null or a decimal number, and a key is always text.

The gateway and the plugin are installed apart, so each has a copy of this file. A test keeps them the same.
"""

import re
from typing import Any

import yaml

_NOT_TEXT = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]*)",
    "float": r"-?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z")) for tag, pattern in _NOT_TEXT.items()]
    }

    def construct_scalar(self, node: Any) -> str:
        """Joins the two escapes in which JSON writes a character such as an emoji."""
        return str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {self.construct_scalar(key): self.construct_object(value, deep) for key, value in node.value}


def load(content: bytes) -> Any:
    """The document in `content`. A malformed one is a YAMLError, a ValueError or a RecursionError."""
    return yaml.load(content, _Loader)
