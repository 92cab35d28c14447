"""Reads Envoy's config through envoy-data-plane's types, one field at a time.

Parsing a whole file at once would fail on any extension that the library doesn't know, however harmless, and would
forget where each value came from.
"""

import importlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from betterproto2 import TYPE_BOOL, TYPE_ENUM, TYPE_MAP, TYPE_MESSAGE, TYPE_STRING
from envoy_data_plane.message_pool import default_message_pool

from extproc.problem import Problem

_TYPED_STRUCTS = ("udpa.type.v1.TypedStruct", "xds.type.v3.TypedStruct")


@cache
def message_type(name: str) -> Any:
    """The class for a full protobuf name, or None."""
    with suppress(ImportError), warnings.catch_warnings(action="ignore"):
        importlib.import_module("envoy_data_plane." + name.rpartition(".")[0])
    return default_message_pool.url_to_type.get(f"type.googleapis.com/{name}")


def camel(name: str) -> str:
    """A field's other name, which Envoy takes too."""
    return re.sub("_(.)", lambda match: match[1].upper(), name)


@cache
def _fields(type_: Any) -> dict[str, str]:
    """Each field by both of its names."""
    names = type_._betterproto.meta_by_field_name if type_ else ()
    return {written: name for name in names for written in (name.rstrip("_"), camel(name.rstrip("_")))}


@dataclass(frozen=True)
class Source:
    file: str
    unknown_fields: dict[tuple[str, str], "View"] = field(default_factory=dict)
    """The message that holds each, by its place and the field's name. It grows as the views are read."""


class View:
    """A message and its place. An absent one is false, its fields have their defaults, and its line is its holder's."""

    def __init__(self, type_: Any, data: Any, place: str, source: Source, line: int = 1) -> None:
        self.place, self.source, self.line = place, source, line
        self._present = data is not None
        self.kind = _kind(self._mapping(data).get("@type"))
        """The full name of the message in an Any."""
        if self.kind in _TYPED_STRUCTS:
            self.kind, data = _kind(data.get("type_url") or data.get("typeUrl")), data.get("value")
        self._type = message_type(self.kind) if self.kind else type_
        fields, written = _fields(self._type), self._mapping(data)
        self.given: dict[str, Any] = {fields.get(key, key): value for key, value in written.items() if key != "@type"}
        """The fields as they were written."""
        self._lines: dict[str, int] = {fields.get(key, key): line for key, line in getattr(data, "lines", {}).items()}
        if "<<" in written:
            raise self._problem("<<", "has a merge key, <<, which Envoy does not take")
        if len(self.given) < len(written.keys() - {"@type"}):
            raise self._problem("", "has a field under both of its names")

    def _mapping(self, data: object) -> dict[str, Any]:
        if not isinstance(data, dict | None):
            raise Problem(f"{self.source.file}, line {self.line}: {self.place} must be a mapping.")
        return data or {}

    def _problem(self, name: str, text: str) -> Problem:
        return Problem(f"{self.source.file}, line {self.line_of(name)}: {self.place or 'the top level'} {text}.")

    def __bool__(self) -> bool:
        return self._present

    def __getattr__(self, name: str) -> Any:
        self.note_unknown_fields()
        meta = self._type._betterproto.meta_by_field_name.get(name) if self._type else None
        if meta is None:
            raise self._problem("", f"has a type that Envoy would not take there: {self.kind or 'none'}")
        value, place, line = self.given.get(name), f"{self.place}.{name}".lstrip("."), self.line_of(name)
        try:
            if meta.proto_type == TYPE_MAP:  # we read only maps of messages
                item_type, lines = self._type._betterproto.cls_by_field[f"{name}.value"], getattr(value, "lines", {})
                return {
                    key: View(item_type, item, f"{place}[{key}]", self.source, lines.get(key, line))
                    for key, item in (value or {}).items()
                }
            if meta.repeated:
                items = value if isinstance(value, list) else [] if value is None else [value]
                return [
                    self._one(name, item, f"{place}[{label}]", getattr(item, "line", line))
                    for label, item in zip(_labels(items), items, strict=True)
                ]
            return self._one(name, value, place, line)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._problem(name, f"has a value for {name} that check can't read") from None

    def _one(self, name: str, value: object, place: str, line: int) -> Any:
        meta = self._type._betterproto.meta_by_field_name[name]
        if meta.proto_type == TYPE_MESSAGE and not meta.unwrap:
            return View(self._type._betterproto.cls_by_field[name], value, place, self.source, line)
        if meta.proto_type == TYPE_STRING:
            return "" if value is None else str(value)
        # Envoy takes an enum's name in any case.
        given = value.upper() if meta.proto_type == TYPE_ENUM and isinstance(value, str) else value
        parsed = getattr(self._type.from_dict({name: given}), name)
        # Envoy reads more words as true than Python does, such as y.
        if (meta.proto_type == TYPE_BOOL or _wraps_a_bool(meta)) and value not in (None, True, False, "true", "false"):
            raise ValueError(value)
        return parsed.name if meta.proto_type == TYPE_ENUM else parsed

    def note_unknown_fields(self) -> None:
        for key in self.given.keys() - self._type._betterproto.meta_by_field_name.keys() if self._type else ():
            self.source.unknown_fields[self.place, key] = self

    def line_of(self, name: str) -> int:
        return self._lines.get(name, self.line)

    @property
    def extension(self) -> str:
        """`rbac` for envoy.extensions.filters.http.rbac.v3.RBAC, and so on."""
        parts = self.kind.split(".")
        return parts[-3] if self._type and self.kind.startswith("envoy.extensions.") else self.kind

    def has(self, name: str) -> bool:
        return self.given.get(name) is not None

    def mentions(self, text: str) -> bool:
        """Whether any value below here is `text`, or has it in quotes as a script would."""
        return any(word == text or f'"{text}"' in word or f"'{text}'" in word for word in self.strings())

    def strings(self) -> Iterator[str]:
        return (value for _, value in _members("", self.given) if isinstance(value, str))

    def anywhere(self, name: str) -> list[Any]:
        """The values of each field of this name below here."""
        names = (name, camel(name))
        return [value for key, value in _members("", self.given) if key in names]


def _kind(url: object) -> str:
    return str(url or "").rpartition("/")[2]


def _members(key: str, value: object) -> Iterator[tuple[str, object]]:
    yield key, value
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _members(name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _members("", item)


def _wraps_a_bool(meta: Any) -> bool:
    return bool(meta.unwrap and meta.unwrap().__name__ == "BoolValue")


def _labels(items: list[Any]) -> list[str]:
    """No two are equal, so that a place is one thing: to the rules, and to --accept."""
    names = [str(each.get("name") or each.get("key") or "") if isinstance(each, dict) else "" for each in items]
    counts = Counter(names)
    return [f"{name}#{index}" if name and counts[name] > 1 else name or str(index) for index, name in enumerate(names)]
