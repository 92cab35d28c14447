"""Whether a CEL expression is the gate: metadata.filter_metadata.saltgate.admitted, perhaps with `== true`."""

import re
from typing import Any

from extproc.envoy.matching import NAMESPACE
from extproc.envoy.message import camel

_MARKER = ["metadata", "filter_metadata", NAMESPACE, "admitted"]
_STEPS = "".join(rf"""(\.{name}|\['{name}'\]|\["{name}"\])""" for name in _MARKER[2:])
_TEXT = re.compile(rf"\s*metadata\.filter_metadata{_STEPS}(\s*==\s*true)?\s*")


def get(value: Any, *names: str) -> Any:
    """A field below `value`, by either of its names."""
    for name in names:
        value = value.get(name, value.get(camel(name))) if isinstance(value, dict) else None
    return value


def is_gate(tree: Any) -> bool:
    """Whether an expression, in CEL's parsed form, demands the marker."""
    match _call(tree):
        case "_==_", [left, right]:
            return _path(left) == _MARKER and get(right, "const_expr", "bool_value") is True
        case "_&&_", [left, right]:
            return is_gate(left) or is_gate(right)
    return _path(tree) == _MARKER


def is_gate_matcher(matcher: Any) -> bool:
    """Whether a CelMatcher demands the marker. Envoy reads only one form of its expression, so each form must."""
    forms = get(matcher, "expr_match")
    if not isinstance(forms, dict) or not forms:
        return False
    return all(
        _TEXT.fullmatch(form) if isinstance(form, str) else is_gate(get(form, "expr")) for form in forms.values()
    )


def _call(tree: Any) -> tuple[Any, Any]:
    call = get(tree, "call_expr")
    return (None, None) if get(call, "target") else (get(call, "function"), get(call, "args"))


def _path(tree: Any) -> list[Any]:
    """The names in a.b['c']. Anything else, such as has(a.b), gives a list with None in it."""
    if (select := get(tree, "select_expr")) and not get(select, "test_only"):
        return [*_path(get(select, "operand")), get(select, "field")]
    match _call(tree):
        case "_[_]", [holder, key]:
            return [*_path(holder), get(key, "const_expr", "string_value")]
    return [get(tree, "ident_expr", "name")]
