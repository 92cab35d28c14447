"""Reads Envoy's config through envoy-data-plane's types, one field at a time.

Parsing a whole file at once would fail on any extension that the library doesn't know, however harmless, and would
forget where each value came from.
"""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from betterproto2 import TYPE_ENUM, TYPE_MAP, TYPE_MESSAGE, TYPE_STRING
from betterproto2.casing import safe_snake_case
from envoy_data_plane.message_pool import default_message_pool

from extproc.problem import Problem


def message_type(name: str) -> Any:
    """The class for a full protobuf name, or None."""
    with suppress(ImportError), warnings.catch_warnings(action="ignore"):
        importlib.import_module("envoy_data_plane." + name.rpartition(".")[0])
    return default_message_pool.url_to_type.get(f"type.googleapis.com/{name}")


class View:
    """A message and its place. An absent one is false, and its fields have their defaults."""

    def __init__(self, type_: Any, data: object, place: str, unknown: set[str]) -> None:
        if not isinstance(data, dict | None):
            raise Problem(f"{place} must be a mapping.")
        self.place = place
        self.kind = str((data or {}).get("@type", "")).rpartition("/")[2]
        """The full name of the message in an Any."""
        self._present = data is not None
        self._type = message_type(self.kind) if self.kind else type_
        self._data = {safe_snake_case(str(key)): value for key, value in (data or {}).items() if key != "@type"}
        self._unknown = unknown

    def __bool__(self) -> bool:
        return self._present

    def __getattr__(self, name: str) -> Any:
        fields = self._type._betterproto.meta_by_field_name
        self._unknown.update(f"{self.place}.{key}" for key in self._data if key not in fields)
        meta, value, place = fields[name], self._data.get(name), f"{self.place}.{name}".lstrip(".")
        try:
            if meta.proto_type == TYPE_MAP:  # we read only maps of messages
                item_type = self._type._betterproto.cls_by_field[f"{name}.value"]
                return {
                    key: View(item_type, item, f"{place}[{key}]", self._unknown) for key, item in (value or {}).items()
                }
            if meta.repeated:
                items = value if isinstance(value, list) else [] if value is None else [value]
                return [self._one(name, item, f"{place}[{_label(item, index)}]") for index, item in enumerate(items)]
            return self._one(name, value, place)
        except (AttributeError, TypeError, ValueError):
            raise Problem(f"{place} has a value that Envoy would not take.") from None

    def _one(self, name: str, value: object, place: str) -> Any:
        meta = self._type._betterproto.meta_by_field_name[name]
        if meta.proto_type == TYPE_MESSAGE and not meta.unwrap:
            return View(self._type._betterproto.cls_by_field[name], value, place, self._unknown)
        if meta.proto_type == TYPE_STRING:
            return "" if value is None else str(value)
        # Envoy takes an enum's name in any case.
        given = value.upper() if meta.proto_type == TYPE_ENUM and isinstance(value, str) else value
        parsed = getattr(self._type.from_dict({name: given}), name)
        return parsed.name if meta.proto_type == TYPE_ENUM else parsed

    @property
    def extension(self) -> str:
        """`rbac` for envoy.extensions.filters.http.rbac.v3.RBAC, and so on."""
        parts = self.kind.split(".")
        return parts[-3] if self._type and self.kind.startswith("envoy.extensions.") else self.kind

    @property
    def given(self) -> dict[str, object]:
        """The fields as they were written."""
        return self._data

    def has(self, name: str) -> bool:
        return self._data.get(name) is not None

    def mentions(self, text: str) -> bool:
        """Whether any value below here is `text`, or has it in quotes as a script would."""
        return any(word == text or f'"{text}"' in word or f"'{text}'" in word for word in self.strings())

    def strings(self) -> Iterator[str]:
        return _strings(self._data, keys=False)

    def has_anywhere(self, name: str) -> bool:
        return any(safe_snake_case(word) == name for word in _strings(self._data, keys=True))


def _strings(value: object, keys: bool) -> Iterator[str]:
    if isinstance(value, dict):
        yield from map(str, value if keys else ())
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _strings(item, keys)
    elif isinstance(value, str) and not keys:
        yield value


def _label(item: object, index: int) -> object:
    return (item.get("name") or item.get("key") or index) if isinstance(item, dict) else index
