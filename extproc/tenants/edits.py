"""Changes the tenants file. An edit is written only if the result says exactly what was meant."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from extproc.common.files import locked, write_atomically
from extproc.common.problem import Problem
from extproc.isolation.identity import GENERATED_KEY, Policy, Tenants
from extproc.tenants import file
from extproc.yamltext.layout import Layout, Quoted
from extproc.yamltext.reading import SavedText, opened
from extproc.yamltext.writing import rewritten

Data = dict[str, Any]
Edit = Callable[[Data, Tenants], Tenants]
"""It gets the file's data and what that says. It changes the data, and gives what they should say then."""


@file.collector_paused()
def change(path: Path, edit: Edit, create: bool, before_writing: Callable[[], None] | None = None) -> Tenants | None:
    """Gives what the file said before, or None if it is new."""
    if create:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    target = path.resolve()  # a symbolic link stays one
    with locked(target.parent):
        is_new = create and not target.exists()
        saved = SavedText(file.EMPTY, "utf-8", "\n") if is_new else file.read(path)
        before, root = file.parse(saved.text, path)
        meant = edit(data := opened(root), before)
        text = rewritten(saved.text, [(root, data)], Layout.of(saved.text, line_length=0))
        del root, data  # two trees of a large file take twice the memory
        _require_meaning(text, meant, path)
        if before_writing:
            before_writing()
        write_atomically(target, saved.encode(text))
        return None if is_new else before


def _require_meaning(text: str, meant: Tenants, path: Path) -> None:
    with suppress(Problem):
        if file.parse(text, path)[0] == meant:
            return
    raise Problem(f"{path}: this entry's layout can't be changed safely. Edit it by hand.")


def inside(data: Data, *names: str) -> Data:
    """The mapping at that place, to change. What is missing on the way is made."""
    for name in names:
        data[name] = opened(data.get(name)) or {}
        data = data[name]
    return data


def refuse_a_key(*names: str | None) -> None:
    if any(name and GENERATED_KEY.search(name) for name in names):
        raise Problem("That name is an API key. Give a key that exists already with `keys add TENANT --stdin`.")


def unknown(path: Path, tenant: str) -> Problem:
    remedy = "`saltgate tenants list` shows the names, and `saltgate tenants set --add` adds one."
    return Problem(f"{path} has no tenant {file.shown(tenant)}. {remedy}")


def set_policy(path: Path, tenant: str, may_add: bool = True, **fields: Any) -> Tenants | None:
    """Sets fields of a tenant's Policy. With `may_add` it adds the tenant, and makes the file, if need be."""

    def edit(data: Data, before: Tenants) -> Tenants:
        if tenant not in before.policies and not may_add:
            raise unknown(path, tenant)
        return with_policy(data, before, tenant, fields)

    refuse_a_key(tenant, *(fields.get("models") or ()))
    return change(path, edit, create=may_add)


def set_defaults(path: Path, **fields: Any) -> Tenants | None:
    """Sets fields of the Defaults."""

    def edit(data: Data, before: Tenants) -> Tenants:
        _put(inside(data, "defaults"), fields)
        return dataclasses.replace(before, defaults=replace(before.defaults, **fields))

    refuse_a_key(*(fields.get("models") or ()))
    return change(path, edit, create=True)


def add_audit_tenant(path: Path, tenant: str) -> None:
    """Adds an audit tenant. A tenant that exists stays as it is."""

    def edit(data: Data, before: Tenants) -> Tenants:
        return before if tenant in before.policies else with_policy(data, before, tenant, {"audit": True})

    change(path, edit, create=False)


def rotate(path: Path, tenant: str) -> int:
    """Gives the new epoch."""

    def edit(data: Data, before: Tenants) -> Tenants:
        if tenant not in before.policies:
            raise unknown(path, tenant)
        return with_policy(data, before, tenant, {"epoch": before.policies[tenant].epoch + 1})

    return (change(path, edit, create=False) or Tenants()).policies[tenant].epoch + 1


def remove(path: Path, tenant: str) -> Tenants:
    """Leaves of the tenant only the next epoch, and the names of its models. Gives what the file said before.

    Salts, media ids and response ids all derive from the name and the epoch. The models are kept because a sidecar
    without vLLM's list opens every model that no entry names.
    """

    def edit(data: Data, before: Tenants) -> Tenants:
        if tenant in before.removed:
            raise Problem(f"{path}: tenant {file.shown(tenant)} has been removed already.")
        if tenant not in before.policies:
            raise unknown(path, tenant)
        policies = dict(before.policies)
        last = policies.pop(tenant)
        models = tuple(dict.fromkeys((*last.former_models, *(last.models or ()))))
        remains = Policy(epoch=last.epoch + 1, former_models=models)
        entry = inside(data, "tenants", tenant)
        _put(entry, dict.fromkeys(entry) | {"removed": True, "epoch": remains.epoch, "former_models": models or None})
        keys = {digest: key for digest, key in before.keys.items() if key.tenant != tenant}
        return Tenants(policies, keys, before.defaults, {**before.removed, tenant: remains})

    return change(path, edit, create=False) or Tenants()


def with_policy(data: Data, before: Tenants, tenant: str, fields: Data) -> Tenants:
    """Sets fields of a tenant. It adds one that is new, and takes a removed name back into use."""
    _put(inside(data, "tenants", tenant), {"removed": None, **fields})
    removed = dict(before.removed)
    policy = replace(before.policies.get(tenant) or removed.pop(tenant, Policy()), **fields)
    return dataclasses.replace(before, policies={**before.policies, tenant: policy}, removed=removed)


def _put(entry: Data, fields: Data) -> None:
    for name, value in fields.items():
        if value is None:
            entry.pop(name, None)
        elif isinstance(value, tuple):
            entry[name] = [Quoted(item) for item in value]
        else:
            entry[name] = file.spelled(value)
