"""Adds keys to the tenants file and revokes them.

An edit is a splice into the text, so that all else, comments included, stays as it was. The result is parsed again and
is written only if it says exactly what was meant.

ruamel.yaml, the usual library for keeping comments, is not used because it parses and writes in Python: one edit of a
large file takes it many times as long. docs/performance.md compares it and other libraries, under Reloads.
"""

import json
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from yaml import MappingNode, Node, ScalarNode

from extproc import tenants
from extproc.files import locked, write_atomically
from extproc.isolation.identity import GENERATED_KEY, Key, Policy, Tenants, key_hash
from extproc.problem import Problem

Edit = Callable[[str, Tenants, Node], tuple[str, Tenants]]

_LINE_END = re.compile(r"\r\n?|\n")


def generate() -> str:
    return "sg-" + secrets.token_urlsafe(32)


def add(path: Path, secret_key: str, key: Key, hand_over: Callable[[], None] | None = None) -> None:
    """`hand_over` gives the key to its owner. If that fails, the key is not stored."""
    if GENERATED_KEY.search(f"{key.tenant} {key.user}"):
        raise Problem("That name is an API key. Name the tenant, and give a key that exists already with --stdin.")
    if not re.fullmatch(r"[!-~]{1,1024}", secret_key):
        raise Problem("A key is one line of at most 1,024 ASCII characters, without spaces.")
    digest = key_hash(secret_key.encode())
    values = {"sha256": digest, "user": key.user, "user_header": key.user_header}
    entry = "{" + ", ".join(f"{name}: {_quoted(value)}" for name, value in values.items() if value) + "}"

    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        if digest in before.keys:
            raise Problem(f"{path}: tenant {tenants.shown(before.keys[digest].tenant)} has this key already.")
        after = Tenants({key.tenant: Policy(), **before.policies}, {**before.keys, digest: key})
        return _insert(text, root, root, ["tenants", key.tenant, "keys"], entry), after

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _change(path, edit, create=True, before_writing=hand_over)


def add_audit_tenant(path: Path, tenant: str) -> None:
    """A tenant that exists stays as it is."""

    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        if tenant in before.policies:
            return text, before
        after = Tenants({**before.policies, tenant: Policy(audit=True)}, before.keys)
        return _insert(text, root, root, ["tenants", tenant, "audit"], "true", in_list=False), after

    _change(path, edit, create=False)


def revoke(path: Path, key_id: str) -> None:
    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        found = [digest for digest in before.keys if digest.startswith(key_id.lower())]
        if len(found) != 1:
            raise Problem(f"{path}: {len(found)} keys have that id. `saltgate keys list` shows the ids.")
        keys = dict(before.keys)
        node = root
        for name in ("tenants", keys.pop(found[0]).tenant, "keys"):
            node = tenants.members(node, name)[name]
        item = next(item for item in node.value if tenants.members(item, "")["sha256"].value.lower() == found[0])
        return _remove(text, node, item), Tenants(before.policies, keys)

    if not re.fullmatch(r"[0-9a-fA-F]{6,64}", key_id):
        raise Problem("A key's id is at least the first 6 hex digits of its hash. `saltgate keys list` shows the ids.")
    _change(path, edit, create=False)


@tenants.collector_paused()
def _change(path: Path, edit: Edit, *, create: bool, before_writing: Callable[[], None] | None = None) -> None:
    target = path.resolve()  # a symbolic link stays one
    with locked(target.parent):
        text = tenants.EMPTY if create and not target.exists() else tenants.read(path)
        text, meant = edit(text, *tenants.parse(text, path))
        try:
            sound = tenants.parse(text, path)[0] == meant
        except Problem:
            sound = False
        if not sound:
            raise Problem(f"{path}: this entry's layout (a YAML alias?) can't be changed safely. Edit it by hand.")
        if before_writing:
            before_writing()
        write_atomically(target, text.encode())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string


def _name(text: str) -> str:
    return text if re.fullmatch(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][a-z0-9_-]*", text) else _quoted(text)


def _is_flow(node: Node) -> bool:
    return bool(getattr(node, "flow_style", False))


def _end(node: Node) -> int:
    """Where the node's own text ends. A block's end mark lies further on, past the comments that follow it."""
    while not isinstance(node, ScalarNode) and not _is_flow(node):
        node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _line_end(text: str, index: int) -> tuple[int, int]:
    """Where the line that holds `index` ends, without and with its line break."""
    return found.span() if (found := _LINE_END.search(text, index)) else (len(text), len(text))


def _insert(text: str, parent: Node, node: Node, names: list[str], entry: str, in_list: bool = True) -> str:
    """Appends `entry` to the list that `names` lead to from `node`, or adds it as the last name's value.

    It makes what is missing on the way.
    """
    if names and names[0] in (children := tenants.members(node, names[0])):
        return _insert(text, node, children[names[0]], names[1:], entry, in_list)

    start, end = node.start_mark.index, _end(node)
    if _is_flow(parent) or (_is_flow(node) and node.value):
        flow = "".join(f"{{{_name(name)}: " for name in names) + (f"[{entry}]" if in_list else entry) + "}" * len(names)
        if not node.value or isinstance(node, ScalarNode):
            return f"{text[:start]} {flow}{text[end:]}"
        last = _end(node.value[-1][1] if names else node.value[-1])
        return f"{text[:last]}, {flow[1:-1]}{text[last:]}"

    indent = node.start_mark.column
    if isinstance(node, ScalarNode) or not node.value:  # null, {} or [] gives way to a block
        text, end, indent = text[:start] + text[end:], start, parent.start_mark.column + 2
    newline = found[0] if (found := _LINE_END.search(text)) else "\n"
    lines = [f"{_name(name)}:" for name in names]
    lines = [*lines, f"- {entry}"] if in_list else [*lines[:-1], f"{lines[-1]} {entry}"]
    block = "".join(newline + " " * (indent + 2 * depth) + line for depth, line in enumerate(lines))
    end, _ = _line_end(text, end)
    return text[:end] + block + text[end:]


def _remove(text: str, keys: Node, item: Node) -> str:
    start, end = item.start_mark.index, _end(item)
    if _is_flow(keys):
        return text[:start] + re.sub(r"\A\s*,[ ]*", "", text[end:])
    # The item's own lines go. The comments in them stay, each on a line of its own.
    dash = text.rfind("-", 0, start)
    first = max(text.rfind("\n", 0, dash), text.rfind("\r", 0, dash)) + 1
    _, last = _line_end(text, end)
    lines = text[first:last]
    for _, value in item.value:
        lines = lines.replace(text[value.start_mark.index : value.end_mark.index], "")
    comments = re.findall(r"#[^\r\n]*\r?\n?", lines)
    return text[:first] + "".join(" " * keys.start_mark.column + comment for comment in comments) + text[last:]
