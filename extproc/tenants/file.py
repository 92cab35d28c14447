"""Reads the tenants file, for the commands and the sidecar alike.

It works on YAML's node tree, not on loaded values: loading lets a duplicate replace its twin and turns `007` into 7.
Any such slip could widen a scope, so whatever is not plainly right is an error that names its line.
"""

import gc
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeVar

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from extproc.common.problem import Problem
from extproc.isolation.catalog import MAX_NAME_BYTES, is_model_name
from extproc.isolation.identity import ALL_MODELS, UNLIMITED, Defaults, Key, Policy, Tenants, header_name
from extproc.isolation.scope import Scope
from extproc.yamltext.reading import SavedText

DEFAULT_PATH = Path(".saltgate/tenants.yaml")
EMPTY = "# Who may call, by the SHA-256 of their keys. `saltgate keys` edits this file.\nversion: 1\ntenants:\n"

_NULL, _TEXT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"
_SHOWN_CHARACTERS = 20
_DIGEST = re.compile(r"[0-9a-fA-F]{64}")
_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ] *(?P<time>\d.*))?", re.IGNORECASE)
_MIDNIGHT = re.compile(r"00?:00(:00(\.0+)?)? ?(Z|UTC|[+-]00(:?00)?)?", re.IGNORECASE)
_NUMBER = re.compile(r"(0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+")  # YAML would read 010 as 8
_LEAST, _MOST = 0.001, 1_000_000
_TENANT_FIELDS = ("keys", "scope", "epoch", "disabled", "models", "audit", "weight", "rate", "removed", "former_models")
T = TypeVar("T")


class _Mistake(Exception):
    def __init__(self, node: Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


class _Loader(yaml.CSafeLoader):
    """CSafeLoader that remembers the tag of each text, since most nodes repeat a field's name."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.resolve = lru_cache(yaml.resolver.Resolver().resolve)  # type: ignore[method-assign]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would search a node tree's millions of objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def load(path: Path) -> Tenants:
    return parse(read(path).text, path)[0]


def read(path: Path) -> SavedText:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise Problem(f"{path}: {error.strerror}. Check the path, or make the file with `saltgate keys add`.") from None


def decode(content: bytes, path: Path) -> SavedText:
    try:
        return SavedText.decode(content, "utf-8-sig" if content.startswith(BOM_UTF8) else "utf-8")
    except UnicodeDecodeError:
        raise Problem(f"{path}: the file is not UTF-8. Save it as UTF-8.") from None


def shown(name: str) -> str:
    """A name for a message. Only a short one is quoted: a long one may be a pasted key."""
    return repr(name) if len(name) <= _SHOWN_CHARACTERS else "(a long name)"


@collector_paused()
def parse(text: str, path: Path) -> tuple[Tenants, Node]:
    """What `text` says, and its node tree. `path` is for messages."""
    try:
        root = yaml.compose(text, Loader=_Loader)
        if root is None:
            raise Problem(f"{path}: the file is empty. Start it with 'version: 1' and 'tenants:'.")
        return _tenants(root), root
    except _Mistake as mistake:
        raise Problem(f"{path}, {mistake}") from None
    except yaml.MarkedYAMLError as error:
        raise Problem(f"{path}, {_bad_syntax(text, error)}") from None
    except yaml.YAMLError:
        raise Problem(f"{path}: the file holds control characters. Remove them, and save it as UTF-8.") from None


def _bad_syntax(text: str, error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    # What comes along with text from a web page. YAML may notice it only some lines later.
    for number, content in enumerate(text.splitlines()[:line], 1):
        if content.startswith("```"):
            return f"line {number}: not valid YAML: the line is a Markdown code fence. Remove it."
        if "\N{NO-BREAK SPACE}" in content.partition("#")[0]:
            return f"line {number}: not valid YAML: the line has a no-break space. Type a plain space in its place."
    remedy = "Check the quotes and the indentation, which takes spaces and no tabs."
    return f"line {line}: not valid YAML: {error.problem}. {remedy}"


def _tenants(root: Node) -> Tenants:
    top = _members(root, "the file", ("version", "defaults", "tenants"))
    if "version" not in top or top["version"].value != "1":
        raise _Mistake(top.get("version", root), "this release reads files that say 'version: 1'.")
    if "tenants" not in top:
        raise _Mistake(root, "'tenants:' is missing. Add it, with the tenants indented below it.")
    policies: dict[str, Policy] = {}
    removed: dict[str, Policy] = {}
    keys: dict[str, Key] = {}
    for tenant, node in _members(top["tenants"], "tenants").items():
        entry = _members(node, f"tenant {shown(tenant)}", _TENANT_FIELDS)
        if "removed" in entry and _parsed(entry["removed"], "removed", _flag):
            removed[tenant] = _remains(entry)
            continue
        policies[tenant] = _policy(entry)
        for key_node in _items(entry["keys"]) if "keys" in entry else ():
            digest, key = _key(key_node, tenant)
            if digest in keys:
                owner = shown(keys[digest].tenant)
                raise _Mistake(key_node, f"duplicate key: tenant {owner} has it already. Remove one.")
            keys[digest] = key
    return Tenants(policies, keys, _defaults(top["defaults"]) if "defaults" in top else Defaults(), removed)


def _policy(entry: dict[str, Node]) -> Policy:
    return Policy(
        _parsed(entry["scope"], "scope", Scope.parse) if "scope" in entry else None,
        _parsed(entry["epoch"], "epoch", _epoch) if "epoch" in entry else 0,
        _parsed(entry["disabled"], "disabled", _flag) if "disabled" in entry else False,
        _models(entry["models"]) if "models" in entry else None,
        _parsed(entry["audit"], "audit", _flag) if "audit" in entry else False,
        _parsed(entry["weight"], "weight", parse_weight) if "weight" in entry else None,
        _parsed(entry["rate"], "rate", parse_rate) if "rate" in entry else None,
        _models(entry["former_models"]) if "former_models" in entry else (),
    )


def _remains(entry: dict[str, Node]) -> Policy:
    """What is kept of a removed tenant. The next owner of its name gets all of that."""
    policy = _policy(entry)
    if entry.keys() - {"removed", "epoch", "former_models"} or not policy.epoch:
        raise _Mistake(
            entry["removed"],
            "a removed tenant has a raised epoch, and no keys or settings. Take out 'removed' to serve it, and then "
            "use `saltgate tenants remove` if it should go.",
        )
    return policy


def _defaults(node: Node) -> Defaults:
    entry = _members(node, "defaults", ("models", "scope", "unlisted", "weight", "rate"))
    models: tuple[str, ...] | Literal["all"] | None = None
    if "models" in entry:
        models = ALL_MODELS if entry["models"].value == ALL_MODELS else _models(entry["models"])
    return Defaults(
        models,
        _parsed(entry["scope"], "scope", Scope.parse) if "scope" in entry else Scope.none,
        _parsed(entry["unlisted"], "unlisted", _unlisted) if "unlisted" in entry else "admit",
        _parsed(entry["weight"], "weight", parse_weight) if "weight" in entry else 1,
        _parsed(entry["rate"], "rate", parse_rate) if "rate" in entry else UNLIMITED,
    )


def _unlisted(text: str) -> Literal["admit", "refuse"]:
    if text not in ("admit", "refuse"):
        raise ValueError("must be admit or refuse, in lower case")
    return "admit" if text == "admit" else "refuse"


def _key(node: Node, tenant: str) -> tuple[str, Key]:
    entry = _members(node, "a key", ("sha256", "user", "user_header", "label", "created", "expires"))
    if "sha256" not in entry:
        raise _Mistake(node, "a key needs sha256. `saltgate keys add` writes it.")
    if "user" in entry and "user_header" in entry:
        raise _Mistake(node, "a key has user or user_header, not both. Remove one.")
    return _parsed(entry["sha256"], "sha256", _digest), Key(
        tenant,
        _id(entry["user"], "user") if "user" in entry else None,
        _parsed(entry["user_header"], "user_header", header_name) if "user_header" in entry else None,
        _parsed(entry["label"], "label", one_line) if "label" in entry else None,
        _parsed(entry["created"], "created", parse_date) if "created" in entry else None,
        _parsed(entry["expires"], "expires", parse_date) if "expires" in entry else None,
    )


def _members(node: Node, what: str, allowed: Collection[str] | None = None) -> dict[str, Node]:
    if _is_null(node):
        return {}
    if not isinstance(node, MappingNode):
        raise _Mistake(node, f"{what} must be a mapping of 'name: value'. Check the indentation.")
    found: dict[str, Node] = {}
    for name_node, value in node.value:
        name = name_node.value
        if allowed is None:
            _id(name_node, "tenant")
        elif name_node.tag != _TEXT or not isinstance(name, str) or name not in allowed:
            _id(name_node, "field")
            raise _Mistake(name_node, f"unknown field {shown(name)} in {what}. The fields are {', '.join(allowed)}.")
        if name in found:
            raise _Mistake(name_node, f"duplicate {shown(name)} in {what}. Merge the two.")
        found[name] = value
    return found


def _models(node: Node) -> tuple[str, ...]:
    if not isinstance(node, SequenceNode):  # an empty value could mean none or all
        raise _Mistake(node, "models must be a list, such as [llama-70b]. For the common models, remove the field.")
    for item in node.value:
        _id(item, "model")
    return tuple(dict.fromkeys(_parsed(item, "a model's name", check_model) for item in node.value))


def _is_null(node: Node) -> bool:
    return node.tag == _NULL and isinstance(node, ScalarNode)  # a tag on a mapping must not hide its scope


def _items(node: Node) -> list[Node]:
    if not isinstance(node, SequenceNode) and not _is_null(node):
        raise _Mistake(node, "keys must be a list. Start each key with '- '.")
    return node.value if isinstance(node, SequenceNode) else []


def _id(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode) or not node.value:
        raise _Mistake(node, f"a {what} must be non-empty text. Write one, or remove the field.")
    if node.tag != _TEXT:
        text = node.value if len(node.value) <= _SHOWN_CHARACTERS else "..."
        raise _Mistake(node, f'YAML does not read the {what} {text} as text. Put it in quotes: "{text}".')
    try:
        return check_id(node.value)
    except ValueError as error:
        raise _Mistake(node, f"the {what} {shown(node.value)} {error}.") from None


def check_id(text: str) -> str:
    # Ids are compared exactly, so with an unseen character a tenant's scope would apply to nobody.
    if not text or text != text.strip() or not text.isprintable():
        raise ValueError("must not be empty, start or end with a space, or hold an invisible character")
    return text


def check_model(text: str) -> str:
    if not is_model_name(check_id(text)):
        raise ValueError(f"has at most {MAX_NAME_BYTES} bytes")
    return text


def one_line(text: str) -> str | None:
    """A label as one printable line.

    A label decides nothing, so no odd one may keep a file, and the revocations in it, from loading.
    """
    return "".join(filter(str.isprintable, " ".join(text.split()))) or None


@lru_cache(4096)
def parse_date(text: str) -> date:
    """The year must come first, since 01/03/2027 means two different days. A time can only be the day's start."""
    if not (found := _DATE.fullmatch(text.strip())):
        raise ValueError("must be a date written as year-month-day, such as 2027-03-01")
    if found["time"] and not _MIDNIGHT.fullmatch(found["time"]):
        raise ValueError("must be a date without a time. It stands for the start of that day, UTC")
    try:
        return date(*map(int, found.group(1, 2, 3)))
    except ValueError:
        raise ValueError("names a day that does not exist. The order is year-month-day") from None


def _parsed(node: Node, what: str, parser: Callable[[str], T]) -> T:
    try:
        return parser(node.value if isinstance(node, ScalarNode) else "")
    except ValueError as error:
        raise _Mistake(node, f"{what} {error}.") from None


def _digest(text: str) -> str:
    if not _DIGEST.fullmatch(text):
        raise ValueError("must be 64 hex digits, never the key itself. `saltgate keys add --stdin` hashes a key")
    return text.lower()


def _epoch(text: str) -> int:
    if not re.fullmatch(r"0|[1-9][0-9]{0,17}", text):  # YAML would read 010 as 8
        raise ValueError("must be a whole number from 0 up, without leading zeros")
    return int(text)


def parse_weight(text: str) -> float:
    if (weight := _number(text)) is None:
        raise ValueError(f"must be a number from {_LEAST} to {_MOST}, such as 4 or 0.5")
    return weight


def parse_rate(text: str) -> float:
    rate = UNLIMITED if text == "unlimited" else _number(text)
    if rate is None:
        raise ValueError(f"must be a number of requests a second from {_LEAST} to {_MOST}, such as 5, or unlimited")
    return rate


def _number(text: str) -> float | None:
    """The number in a text, if it is in range. A whole one comes as an int, so that it is printed without a point."""
    if not _NUMBER.fullmatch(text) or not _LEAST <= (number := float(text)) <= _MOST:
        return None
    return int(number) if number.is_integer() else number


def spelled(value: object) -> object:
    """A field's value as the file has it."""
    if isinstance(value, Scope):
        return value.name
    return "unlimited" if value == UNLIMITED else value


def _flag(text: str) -> bool:
    if (flag := yaml.SafeLoader.bool_values.get(text.lower())) is None:
        raise ValueError("must be true or false")
    return bool(flag)
