"""Adds keys to the tenants file and revokes them."""

import dataclasses
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import asdict

from extproc.common.problem import Problem
from extproc.isolation.identity import Key, Tenants, key_hash
from extproc.tenants import edits, file
from extproc.yamltext.layout import OneLine, Quoted
from extproc.yamltext.reading import Bare, opened


def generate() -> str:
    return "sg-" + secrets.token_urlsafe(32)


def add(path: Path, secret_key: str, key: Key, hand_over: Callable[[], None] | None = None) -> Tenants | None:
    """Stores a key's hash in the tenants file.

    `hand_over` gives the key to its owner. If that fails, the key is not stored. Returns as `edits.change` does.
    """
    edits.refuse_a_key(key.tenant, key.user, key.label)
    if not re.fullmatch(r"[!-~]{1,1024}", secret_key):
        raise Problem("A key is one line of at most 1,024 ASCII characters, without spaces.")
    digest = key_hash(secret_key.encode())
    entry = OneLine(sha256=Quoted(digest))
    for name, value in asdict(key).items():
        if value and name != "tenant":
            entry[name] = Quoted(value) if isinstance(value, str) else Bare(value)

    def edit(data: edits.Data, before: Tenants) -> Tenants:
        if digest in before.keys:
            raise Problem(f"{path}: tenant {file.shown(before.keys[digest].tenant)} has this key already.")
        with_tenant = edits.with_policy(data, before, key.tenant, {})
        tenant = edits.inside(data, "tenants", key.tenant)
        tenant["keys"] = [*(opened(tenant.get("keys")) or ()), entry]
        return dataclasses.replace(with_tenant, keys={**before.keys, digest: key})

    return edits.change(path, edit, create=True, before_writing=hand_over)


def revoke(path: Path, key_id: str) -> None:
    def edit(data: edits.Data, before: Tenants) -> Tenants:
        found = [digest for digest in before.keys if digest.startswith(key_id.lower())]
        if len(found) != 1:
            raise Problem(f"{path}: {len(found)} keys have that id. `saltgate keys list` shows the ids.")
        keys = dict(before.keys)
        tenant = edits.inside(data, "tenants", keys.pop(found[0]).tenant)
        tenant["keys"] = [item for item in opened(tenant["keys"]) if opened(item)["sha256"].value.lower() != found[0]]
        return dataclasses.replace(before, keys=keys)

    if not re.fullmatch(r"[0-9a-fA-F]{6,64}", key_id):
        raise Problem("A key's id is at least the first 6 hex digits of its hash. `saltgate keys list` shows the ids.")
    edits.change(path, edit, create=False)
