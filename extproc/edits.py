"""Changes the tenants file. An edit is written only if the result says exactly what was meant."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from yaml import Node

from extproc import splice, tenants
from extproc.files import locked, write_atomically
from extproc.isolation.identity import GENERATED_KEY, Defaults, Policy, Tenants
from extproc.isolation.scope import Scope
from extproc.problem import Problem

Edit = Callable[[str, Tenants, Node], tuple[str, Tenants]]
"""From the text, what it says and its node tree, to the new text and what that should say."""
Value = Scope | tuple[str, ...] | int | str | None


@tenants.collector_paused()
def change(path: Path, *edits: Edit, create: bool, before_writing: Callable[[], None] | None = None) -> Tenants | None:
    """Gives what the file said before, or None if it is new."""
    if create:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    target = path.resolve()  # a symbolic link stays one
    with locked(target.parent):
        is_new = create and not target.exists()
        text = tenants.EMPTY if is_new else tenants.read(path)
        says, root = tenants.parse(text, path)
        before = None if is_new else says
        for edit in edits:
            text, meant = edit(text, says, root)
            del root  # two trees of a large file take twice the memory
            says, root = meant, _parsed_as_meant(text, meant, path)  # noqa: F841 (the next edit reads it)
        if before_writing:
            before_writing()
        write_atomically(target, text.encode())
        return before


def _parsed_as_meant(text: str, meant: Tenants, path: Path) -> Node:
    with suppress(Problem):
        says, root = tenants.parse(text, path)
        if says == meant:
            return root
    raise Problem(f"{path}: this entry's layout (a YAML alias?) can't be changed safely. Edit it by hand.")


def refuse_a_key(*names: str | None) -> None:
    if any(name and GENERATED_KEY.search(name) for name in names):
        raise Problem("That name is an API key. Give a key that exists already with `keys add TENANT --stdin`.")


def set_policy(path: Path, tenant: str, may_add: bool = True, **fields: Any) -> Tenants | None:
    """`fields` are those of Policy. With `may_add` it adds the tenant, and makes the file, if need be."""

    def add(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        if tenant in before.policies:
            return text, before
        if not may_add:
            raise unknown(path, tenant)
        return splice.put(text, root, ["tenants", tenant], "{}"), _with_policy(before, tenant, Policy())

    refuse_a_key(tenant, *(fields.get("models") or ()))
    return change(path, add, *(_setting(tenant, *field) for field in fields.items()), create=may_add)


def set_defaults(path: Path, **fields: Any) -> Tenants | None:
    """`fields` are those of Defaults."""

    def setting(name: str, value: Value) -> Edit:
        def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
            defaults: Defaults = replace(before.defaults, **{name: value})
            return _put(text, root, ["defaults", name], value), dataclasses.replace(before, defaults=defaults)

        return edit

    refuse_a_key(*(fields.get("models") or ()))
    return change(path, *(setting(*field) for field in fields.items()), create=True)


def add_audit_tenant(path: Path, tenant: str) -> None:
    """A tenant that exists stays as it is."""

    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        return (text, before) if tenant in before.policies else _setting(tenant, "audit", True)(text, before, root)

    change(path, edit, create=False)


def rotate(path: Path, tenant: str) -> int:
    """Gives the new epoch."""

    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        if tenant not in before.policies:
            raise unknown(path, tenant)
        return _setting(tenant, "epoch", before.policies[tenant].epoch + 1)(text, before, root)

    return (change(path, edit, create=False) or Tenants()).policies[tenant].epoch + 1


def unknown(path: Path, tenant: str) -> Problem:
    remedy = "`saltgate tenants list` shows the names, and `saltgate tenants set --add` adds one."
    return Problem(f"{path} has no tenant {tenants.shown(tenant)}. {remedy}")


def _setting(tenant: str, name: str, value: Value) -> Edit:
    def edit(text: str, before: Tenants, root: Node) -> tuple[str, Tenants]:
        policy = replace(before.policies.get(tenant, Policy()), **{name: value})
        return _put(text, root, ["tenants", tenant, name], value), _with_policy(before, tenant, policy)

    return edit


def _with_policy(file: Tenants, tenant: str, policy: Policy) -> Tenants:
    return dataclasses.replace(file, policies={**file.policies, tenant: policy})


def _put(text: str, root: Node, place: list[str], value: Value) -> str:
    if value is None:
        return splice.drop(text, root, place)
    if isinstance(value, tuple):
        return splice.put(text, root, place, f"[{', '.join(map(splice.quoted, value))}]")
    return splice.put(text, root, place, value.name if isinstance(value, Scope) else str(value).lower())
