"""Typed views of a config's data. The package model/ declares Envoy's messages with them.

A view reads and writes the file's own data, so what a fix changes is what gets printed. It reads one field at a time:
parsing a whole config would fail on any extension that we don't know, however harmless. A message that is absent is
false, its fields have their defaults, and writing to it makes it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from extproc.common.problem import Problem
from extproc.yamltext.reading import copied

Json = dict[str, Any]
T = TypeVar("T")
M = TypeVar("M", bound="Message")
TYPE_URL = "type.googleapis.com/"
_TYPED_STRUCTS = ("udpa.type.v1.TypedStruct", "xds.type.v3.TypedStruct")


@cache
def camel(name: str) -> str:
    """A field's other name, which Envoy takes too."""
    return re.sub("_(.)", lambda match: match[1].upper(), name)


@dataclass(frozen=True)
class Position:
    """Where a message stands in its file."""

    file: str
    place: str = ""
    line: int = 1
    parent: "Message | None" = None
    field: str = ""
    """The parent's field that holds it."""


class Message:
    def __init__(self, data: object, position: Position) -> None:
        self.position = position
        self.kind = ""
        """The full name of its type, if it names one with @type."""
        self._data: Json | None = None
        if data is None:
            return
        self._data = self._mapping(data)
        self.kind = str(self._data.get("@type") or "").rpartition("/")[2]
        if self.kind in _TYPED_STRUCTS:
            self.kind = str(self._data.get("type_url") or self._data.get("typeUrl") or "").rpartition("/")[2]
            self._data = self._mapping(self._data.get("value") or {})

    def _mapping(self, data: object) -> Json:
        if not isinstance(data, dict):
            raise self.problem("must be a mapping")
        if "<<" in data:
            raise self.problem("has a merge key, <<, which Envoy does not take")
        return data

    def __bool__(self) -> bool:
        return self._data is not None

    @property
    def place(self) -> str:
        return self.position.place or "bootstrap"

    @property
    def file(self) -> str:
        return self.position.file

    @property
    def data(self) -> Json:
        """The fields as they were written, to read."""
        return self._data or {}

    def to_change(self) -> Json:
        """The fields as they were written, to change. An absent message is made."""
        if self._data is None:
            if self.position.parent is None:
                raise self.problem("is missing")
            holder, name = self.position.parent.to_change(), self.position.parent.key_of(self.position.field)
            if holder.get(name) is None:
                holder[name] = {}
            self._data = holder[name]
        return self._data

    def key_of(self, name: str) -> str:
        other = camel(name)
        if other != name and other in self.data and name in self.data:
            raise self.problem("has a field under both of its names")
        return other if other in self.data else name

    def has(self, member: "Field[Any]") -> bool:
        return self.data.get(self.key_of(member.name)) is not None

    def has_only(self, *members: "Field[Any]") -> bool:
        return self.data.keys() - {"@type"} <= {self.key_of(member.name) for member in members}

    def fill(self, source: "Message", *members: "Field[Any]") -> None:
        """Copies these fields, but never over what the operator has set."""
        for member in members:
            if not self.has(member) and source.has(member):
                member.set(self, source.data[source.key_of(member.name)])

    def line_of(self, name: str) -> int:
        line: int = getattr(self._data, "lines", {}).get(self.key_of(name), self.position.line)
        return line

    def problem(self, text: str, name: str = "") -> Problem:
        line = self.line_of(name) if name else self.position.line
        return Problem(f"{self.position.file}, line {line}: {self.position.place or 'the top level'} {text}.")

    def parts(self) -> Iterator["Message"]:
        """The messages in the fields that this view declares, as far as the config has them."""
        for name in dir(type(self)):
            member = getattr(type(self), name)
            if not (isinstance(member, Field) and member.holds_messages and self.has(member)):
                continue
            value = getattr(self, name)
            if isinstance(value, Message):
                yield value
            else:
                yield from value.values() if isinstance(value, dict) else value

    def strings(self) -> Iterator[str]:
        """Every text below here."""
        return (value for _, value in _members("", self.data) if isinstance(value, str))

    def anywhere(self, name: str) -> list[Any]:
        """The values of each field of this name below here, whatever holds it."""
        return [value for key, value in _members("", self.data) if key in (name, camel(name))]

    def strings_under(self, word: str) -> Iterator[str]:
        """Every text below a field whose name has this word."""
        for key, value in _members("", self.data):
            if word in key.lower():
                yield from (text for _, text in _members("", value) if isinstance(text, str))


class Extension(Message):
    """A typed_config. A subclass names its type in `kinds`, and `of` reads an extension as that type."""

    kinds: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, extension: Message) -> Self:
        """The extension as this type. The view is absent if it has another type."""
        view = cls(None, Position(extension.position.file, extension.position.place, extension.position.line))
        if extension.kind in cls.kinds:
            view.position, view.kind, view._data = extension.position, extension.kind, extension._data
        return view

    @classmethod
    def new(cls, **fields: object) -> Json:
        return {"@type": TYPE_URL + cls.kinds[0], **fields}

    @property
    def family(self) -> str:
        """The extension's short name, such as `rbac` for envoy.extensions.filters.http.rbac.v3.RBAC."""
        parts = self.kind.split(".")
        return parts[-3] if self.kind.startswith("envoy.extensions.") else self.kind


class Field(Generic[T]):
    """A field of a view. `read` turns the holder, the field's name and its raw value into what the view gives."""

    def __init__(self, read: Callable[[Message, str, Any], T], holds_messages: bool = False) -> None:
        self._read = read
        self.holds_messages = holds_messages

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, message: None, owner: type) -> Self: ...
    @overload
    def __get__(self, message: Message, owner: type) -> T: ...
    def __get__(self, message: Message | None, owner: type) -> Self | T:
        if message is None:
            return self
        try:
            return self._read(message, self.name, message.data.get(message.key_of(self.name)))
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise message.problem(f"has a value for {self.name} that can't be read", self.name) from None

    def set(self, message: Message, value: object) -> None:
        """Writes `value`, which is plain data as it would stand in the file."""
        message.to_change()[message.key_of(self.name)] = copied(value)

    def __set__(self, message: Message, value: object) -> None:
        self.set(message, value)

    def __delete__(self, message: Message) -> None:
        message.data.pop(message.key_of(self.name), None)


class Items(list[T]):
    """A repeated field. Its own methods change the config, and not this list."""

    def __init__(self, items: list[T], holder: Message, name: str) -> None:
        super().__init__(items)
        self._holder, self._name = holder, name

    def add(self, item: object, at: int | None = None) -> None:
        """Adds the item at that index, or else last, unless the list already has it."""
        if item not in (items := _listed(self._holder.to_change().get(self._holder.key_of(self._name)))):
            self._insert(len(items) if at is None else at, item)

    def insert_copy(self, at: int, message: Message) -> None:
        self._insert(at, message.data)

    def _insert(self, at: int, item: object) -> None:
        data, key = self._holder.to_change(), self._holder.key_of(self._name)
        data[key] = _listed(data.get(key))
        data[key].insert(at, copied(item))

    def discard(self, message: Message) -> None:
        """Removes the message. A list that loses its last item goes too."""
        data, key = self._holder.data, self._holder.key_of(self._name)
        if rest := [item for item in _listed(data.get(key)) if item is not message.data]:
            data[key] = rest
        else:
            data.pop(key, None)


class Entries(dict[str, M]):
    """A map of messages. `put` changes the config, and not this dictionary."""

    def __init__(self, entries: dict[str, M], holder: Message, name: str) -> None:
        super().__init__(entries)
        self._holder, self._name = holder, name

    def put(self, key: str, value: Json) -> None:
        Message(None, _below(self._holder, self._name)).to_change()[key] = copied(value)


def one(kind: Callable[[], type[M]] | type[M]) -> Field[M]:
    """A field with one message. A type that holds itself is given as a lambda."""
    return Field(lambda holder, name, value: _resolved(kind)(value, _below(holder, name)), holds_messages=True)


def many(kind: Callable[[], type[M]] | type[M]) -> Field[Items[M]]:
    def read(holder: Message, name: str, value: object) -> Items[M]:
        items = _listed(value)
        labelled = zip(_labels(items), items, strict=True)
        views = [
            _resolved(kind)(item, _below(holder, name, label, getattr(item, "line", 0))) for label, item in labelled
        ]
        return Items(views, holder, name)

    return Field(read, holds_messages=True)


def by_name(kind: type[M]) -> Field[Entries[M]]:
    def read(holder: Message, name: str, value: Any) -> Entries[M]:
        lines = getattr(value, "lines", {})
        views = {
            key: kind(item, _below(holder, name, key, lines.get(key, 0))) for key, item in dict(value or {}).items()
        }
        return Entries(views, holder, name)

    return Field(read, holds_messages=True)


def text() -> Field[str]:
    return Field(lambda _holder, _name, value: _text(value))


def texts() -> Field[Items[str]]:
    return Field(lambda holder, name, value: Items([_text(item) for item in _listed(value)], holder, name))


def flag(default: bool = False) -> Field[bool]:
    """A boolean. Envoy reads more words as true than we do, such as y, so any other word stops us."""
    words: dict[object, bool] = {None: default, True: True, False: False, "true": True, "false": False}
    return Field(lambda _holder, _name, value: words[value])


def number() -> Field[float]:
    return Field(lambda _holder, _name, value: float(value or 0))


def duration() -> Field[timedelta | None]:
    def read(_holder: Message, _name: str, value: Any) -> timedelta | None:
        if isinstance(value, dict):
            return timedelta(seconds=float(value.get("seconds", 0)) + float(value.get("nanos", 0)) / 1e9)
        return None if value is None else timedelta(seconds=float(_text(value).removesuffix("s")))

    return Field(read)


def choice(*names: str) -> Field[str]:
    """An enum, with its names in the order of their numbers. Envoy takes a number, or a name in any case."""
    by_spelling = {spelling: name for index, name in enumerate(names) for spelling in (name, str(index))}
    return Field(lambda _holder, _name, value: by_spelling[_text(value).upper() or "0"])


def _resolved(kind: Callable[[], type[M]] | type[M]) -> type[M]:
    return kind if isinstance(kind, type) else kind()


def _below(holder: Message, name: str, label: str | None = None, line: int = 0) -> Position:
    place = f"{holder.position.place}.{name}".lstrip(".") + ("" if label is None else f"[{label}]")
    return Position(holder.position.file, place, line or holder.line_of(name), holder, name)


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise TypeError
    return "" if value is None else str(value)


def _listed(value: object) -> list[Any]:
    """A repeated field's items. Envoy also takes a single item in place of a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _labels(items: list[Any]) -> list[str]:
    """A label for each item of a list. No two are equal, so that a place names one thing, as --accept needs."""
    names = [str(item.get("name") or item.get("key") or "") if isinstance(item, dict) else "" for item in items]
    counts = Counter(names)
    return [f"{name}#{index}" if name and counts[name] > 1 else name or str(index) for index, name in enumerate(names)]


def _members(key: str, value: object) -> Iterator[tuple[str, object]]:
    yield key, value
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _members(name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _members("", item)
