"""Reads gateway.yaml, by itself or out of a ConfigMap. It opens none of the files that gateway.yaml names."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from yaml import Node

from extproc.common.problem import Problem
from extproc.envoy.gateway.description import Description, Pool, Tls
from extproc.envoy.gateway.tokens import Issuer
from extproc.yamltext import reading

FILE_NAME = "gateway.yaml"
FIELDS = [member.encode_name for member in msgspec.structs.fields(Description)]
_WORDS = {"str": "text", "int": "a whole number", "bool": "true or false", "array": "a list", "object": "a mapping"}
_SLIPS = {  # what comes along with text from a web page or an editor, and YAML's own message doesn't name
    "```": "is a Markdown code fence",
    " *\t": "is indented with a tab",
    "[^#]*\N{NO-BREAK SPACE}": "has a no-break space",
}
WithCa = TypeVar("WithCa", Description, Pool, Issuer)


def load(path: Path) -> Description:
    """Reads a gateway.yaml. Relative paths in it start at the file's folder."""
    with path.open("rb") as file:
        content = file.read(reading.MAX_FILE_BYTES + 1)
    return _anchored(_parse(_text(content, str(path)), str(path)), path.absolute().parent)


def find(content: bytes, name: str) -> dict[str, Description]:
    """Each description, by a name for messages. Other content, such as an Envoy config, has none."""
    text = _text(content, name)
    roots = [reading.opened(root) for root in _documents(text, name)]
    if len(roots) == 1 and _looks_like_ours(roots[0]):
        return {name: _parse(text, name)}
    found = {}
    for config_map, inner in _in_config_maps(roots):
        label = f"{FILE_NAME} in the ConfigMap {config_map}"
        while label in found:
            label += " (again)"
        if any(_looks_like_ours(reading.opened(root)) for root in reading.documents(inner, label)):
            found[label] = _parse(inner, label)
    return found


def _looks_like_ours(top: object) -> bool:
    return isinstance(top, dict) and not top.keys().isdisjoint(FIELDS)


def _in_config_maps(objects: object) -> Iterator[tuple[str, str]]:
    """The name and the gateway.yaml of each ConfigMap that has one, also inside a List."""
    for item in map(reading.opened, objects if isinstance(objects, list) else ()):
        yield from _in_config_maps(item if isinstance(item, list) else _member(item, "items"))
        text = _member(_member(item, "data"), FILE_NAME)
        if _member(item, "kind") == "ConfigMap" and isinstance(text, str):
            yield str(_member(_member(item, "metadata"), "name")), text


def _member(holder: object, name: str) -> object:
    return reading.opened(holder.get(name)) if isinstance(holder, dict) else None


def _text(content: bytes, name: str) -> str:
    if len(content) > reading.MAX_FILE_BYTES:
        raise Problem(f"{name} is over {reading.MAX_FILE_BYTES >> 20} MiB.")
    try:
        return reading.SavedText.decode(content, json.detect_encoding(content)).text
    except UnicodeError:
        raise Problem(f"{name} is not text. Save it as UTF-8.") from None


def _documents(text: str, name: str) -> list[Node]:
    try:
        return reading.documents(text, name)
    except Problem as problem:
        for number, line in enumerate(text.splitlines(), 1):
            for pattern, cause in _SLIPS.items():
                if re.match(pattern, line):
                    raise Problem(f"{problem} Line {number} {cause}.") from None
        raise


def _parse(text: str, name: str) -> Description:
    roots = _documents(text, name)
    if len(roots) != 1:
        raise Problem(f"{name} holds {len(roots)} YAML documents, and must hold one." if roots else f"{name} is empty.")
    data = _plain(reading.data_of(roots[0], name))
    if isinstance(data, dict) and isinstance(data.get("jwt"), dict):
        data["jwt"] = [data["jwt"]]
    try:
        description = msgspec.convert(data, Description)
    except msgspec.ValidationError as error:
        raise Problem(f"{name}: {_reworded(str(error))}.") from None
    for setting, default in (("tenant", "api-key"), ("user", "none")):
        if description.settings.get(setting, default).strip() != default:
            cause = "nothing in this gateway would fill that source. For tenants and users from tokens, use jwt"
            raise Problem(f"{name}: settings.{setting} can only be {default}, since {cause}.")
    return description


def _plain(value: Any) -> Any:
    """The data in plain Python types. A field without a value counts as left out."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _reworded(error: str) -> str:
    """msgspec's message in the file's terms, with the place first."""
    found = re.fullmatch(r"(.*?)\.?(?: - at `\$\.?([^`]*)`)?", error, re.DOTALL)
    message, place = (found[1], found[2] or "") if found else (error, "")
    subject = place or "the file"
    if unknown := re.fullmatch("Object contains unknown field `(.*)`", message, re.DOTALL):
        known = "" if place else f". Its fields are {', '.join(FIELDS)}"
        return f"{subject} has no field {unknown[1]!r}{known}"
    if missing := re.fullmatch("Object missing required field `(.*)`", message):
        return f"{subject} needs the field {missing[1]}"
    if expected := re.fullmatch("Expected `([^`]*)`(.*?)(, got `.*`)?", message):
        kinds = " or ".join(_WORDS.get(kind, kind) for kind in expected[1].split(" | ") if kind != "null")
        remedy = ". Put it in quotes" if kinds == "text" and expected[3] in (", got `int`", ", got `bool`") else ""
        return f"{subject} must be {kinds}{expected[2]}{remedy}"
    return f"in {place}, {message}" if place else message


def _anchored(description: Description, folder: Path) -> Description:
    def with_ca(holder: WithCa) -> WithCa:
        return replace(holder, ca=str(folder / holder.ca)) if holder.ca else holder

    tls = description.tls
    return replace(
        with_ca(description),
        tls=Tls(str(folder / tls.cert), str(folder / tls.key)) if isinstance(tls, Tls) else tls,
        pools=tuple(map(with_ca, description.pools)),
        jwt=tuple(map(with_ca, description.jwt)),
    )
