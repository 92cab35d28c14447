"""A field that isn't in Envoy's schema may be a slip, or a newer Envoy's way to change what we rely on."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from extproc.check.findings import UNPROVEN, Finding, rule
from extproc.envoy.message import Extension, Message, camel
from extproc.envoy.survey import Survey

UNKNOWN_FIELD = rule(
    "unknown-field",
    UNPROVEN,
    "check doesn't know this field, so it can't tell its effect.",
    "Correct its name. If it is from a newer Envoy, read what it does, and --accept it.",
)


def fields(survey: Survey) -> Iterator[Finding]:
    config = survey.config
    for message in _modelled(config.dump.root if config.dump else config.bootstrap):
        if (schema := schema_of(message)) is None:
            continue
        for key in message.data:
            if key not in field_names(schema) and key != "@type" and not key.startswith("!ignore "):
                place = f"{message.position.place}.{key}".lstrip(".")
                yield replace(UNKNOWN_FIELD.at(message), place=place, line=message.line_of(key))


def _modelled(message: Message) -> Iterator[Message]:
    """This message and each one below it that model/ has a view for. The requirements can read no others."""
    if type(message) is Message:
        return
    yield message
    views = [message]
    if type(message) is Extension:
        views = [view.of(message) for view in _subclasses(Extension) if message.kind in view.kinds]
    for view in views:
        for part in view.parts():
            yield from _modelled(part)


def _subclasses(view: type[Extension]) -> Iterator[type[Extension]]:
    for subclass in view.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def schema_of(message: Message) -> Any:
    """The message's class in envoy-data-plane, or None."""
    parent = message.position.parent
    if message.kind or parent is None:
        return message_type(message.kind or (message.kinds[0] if isinstance(message, Extension) else ""))
    return field_type(schema_of(parent), message.position.field)


def field_type(schema: Any, name: str) -> Any:
    """The class of a field's messages. It is None also where the field takes any message, or any data."""
    classes = schema._betterproto.cls_by_field if schema else {}
    found = classes.get(f"{name}.value") or classes.get(name) or classes.get(f"{name}_")
    return None if not hasattr(found, "_betterproto") or "google.protobuf" in found.__module__ else found


@cache
def message_type(name: str) -> Any:
    from envoy_data_plane.message_pool import default_message_pool  # it is slow to load, and `up` does without it

    with suppress(ImportError, ValueError), warnings.catch_warnings(action="ignore"):
        importlib.import_module("envoy_data_plane." + name.rpartition(".")[0])
    return default_message_pool.url_to_type.get(f"type.googleapis.com/{name}")


@cache
def field_names(schema: Any) -> frozenset[str]:
    names = [name.rstrip("_") for name in schema._betterproto.meta_by_field_name]
    return frozenset((*names, *map(camel, names)))


REQUIREMENTS = (fields,)
