"""Small steps on a config that is plain dicts and lists."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

Json = dict[str, Any]


def inside(holder: Json, *keys: str) -> Json:
    """The mapping at that place, to read. An absent one is empty."""
    for key in keys:
        holder = holder.get(key) or {}
    return holder


def made(holder: Json, *keys: str) -> Json:
    """The mapping at that place, to change. An absent one is added."""
    for key in keys:
        if holder.get(key) is None:
            holder[key] = {}
        holder = holder[key]
    return holder


def listed(holder: Json, key: str) -> list[Any]:
    """Envoy also takes a single item in place of a list."""
    value = holder.get(key)
    return value if isinstance(value, list) else [] if value is None else [value]


def insert(holder: Json, key: str, item: object, at: int | None = None) -> None:
    """Puts the item last, or at that index, unless the list has it."""
    if item not in (items := listed(holder, key)):
        items.insert(len(items) if at is None else at, deepcopy(item))
        holder[key] = items


def remove(holder: Json, key: str, unwanted: Iterable[object]) -> None:
    """A list that loses its last item goes too."""
    if unwanted := list(unwanted):
        holder[key] = [item for item in listed(holder, key) if item not in unwanted]
        if not holder[key]:
            del holder[key]


def fill(holder: Json, source: Json, *keys: str) -> None:
    """Copies those keys, or all, but never over what the operator has set."""
    for key in keys or source:
        if holder.get(key) is None:
            holder[key] = deepcopy(source[key])


def named(items: Iterable[Json], name: str) -> Json:
    return next((item for item in items if item.get("name") == name), {})


def kind(extension: Json) -> str:
    """The short name of its typed_config's type, such as Router."""
    return str(inside(extension, "typed_config").get("@type", "")).rpartition(".")[2]
