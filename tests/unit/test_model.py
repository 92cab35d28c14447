"""extproc/envoy/model against Envoy's own schema, as envoy-data-plane has it."""

import importlib
import pkgutil

import pytest

from extproc.envoy import model
from extproc.envoy.message import Extension, Field, Message, Position
from extproc.envoy.requirements.known_fields import field_names, field_type, message_type

MODULES = [
    importlib.import_module(f"{model.__name__}.{module.name}") for module in pkgutil.iter_modules(model.__path__)
]
VIEWS = {
    view for module in MODULES for view in vars(module).values() if isinstance(view, type) and issubclass(view, Message)
}
ROOTS = sorted(((view, kind) for view in VIEWS for kind in getattr(view, "kinds", ())), key=str)


def read(view, name, value):
    return getattr(view({name: value}, Position("test")), name)


def compare(view, schema, seen):
    if (view, schema) in seen:
        return
    seen.add((view, schema))
    for name in (name for name in dir(view) if isinstance(getattr(view, name), Field)):
        assert name in field_names(schema), f"{schema.__name__} has no {name}"
        meta, default = schema._betterproto.meta_by_field_name[name], read(view, name, None)
        assert bool(meta.repeated) is isinstance(default, list), f"{view.__name__}.{name}"
        if meta.proto_type == "enum" and default:
            names = {member.value: member.name for member in schema._betterproto.cls_by_field[name]}
            assert {number: read(view, name, number) for number in names} == names
        if (inner := field_type(schema, name)) and not isinstance(default, str | float | bool | None):
            child = read(view, name, {"key": {}} if isinstance(default, dict) else {})
            child = child[0] if isinstance(child, list) else child["key"] if isinstance(child, dict) else child
            compare(type(child), inner, seen)


@pytest.mark.parametrize(("view", "kind"), ROOTS, ids=lambda value: getattr(value, "__name__", ""))
def test_each_field_is_envoys_own(view, kind):
    assert message_type(kind)
    compare(view, message_type(kind), set())


def test_every_view_was_compared():
    seen = set()
    for view, kind in ROOTS:
        compare(view, message_type(kind), seen)
    compared = {base for view, _ in seen for base in view.__mro__}
    assert VIEWS - compared - {Extension} == set()
