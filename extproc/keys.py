"""Adds keys to the tenants file and revokes them."""

import re
import secrets
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import asdict
from yaml import Node

from extproc import edits, splice, tenants
from extproc.isolation.identity import Key, Policy, Tenants, key_hash
from extproc.problem import Problem


def generate() -> str:
    return "sg-" + secrets.token_urlsafe(32)


def add(path: Path, secret_key: str, key: Key, hand_over: Callable[[], None] | None = None) -> Tenants | None:
    """`hand_over` gives the key to its owner. If that fails, the key is not stored. Returns as `edits.change` does."""
    edits.refuse_a_key(key.tenant, key.user, key.label)
    if not re.fullmatch(r"[!-~]{1,1024}", secret_key):
        raise Problem("A key is one line of at most 1,024 ASCII characters, without spaces.")
    digest = key_hash(secret_key.encode())
    values = {"sha256": digest, **asdict(key), "tenant": None}
    fields = (
        f"{name}: {splice.quoted(value) if isinstance(value, str) else value}"
        for name, value in values.items()
        if value
    )
    entry = "{" + ", ".join(fields) + "}"

    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        if digest in before.keys:
            raise Problem(f"{path}: tenant {tenants.shown(before.keys[digest].tenant)} has this key already.")
        after = Tenants({key.tenant: Policy(), **before.policies}, {**before.keys, digest: key}, before.defaults)
        return splice.append(text, root, ["tenants", key.tenant, "keys"], entry), after

    return edits.change(path, edit, create=True, before_writing=hand_over)


def revoke(path: Path, key_id: str) -> None:
    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        found = [digest for digest in before.keys if digest.startswith(key_id.lower())]
        if len(found) != 1:
            raise Problem(f"{path}: {len(found)} keys have that id. `saltgate keys list` shows the ids.")
        keys = dict(before.keys)
        node = splice.find(root, ["tenants", keys.pop(found[0]).tenant, "keys"]) or root
        item = next(item for item in node.value if tenants.members(item, "")["sha256"].value.lower() == found[0])
        return splice.remove_item(text, node, item), Tenants(before.policies, keys, before.defaults)

    if not re.fullmatch(r"[0-9a-fA-F]{6,64}", key_id):
        raise Problem("A key's id is at least the first 6 hex digits of its hash. `saltgate keys list` shows the ids.")
    edits.change(path, edit, create=False)
