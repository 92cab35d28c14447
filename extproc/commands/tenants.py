"""`saltgate tenants`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from extproc.commands.listing import json_option, print_columns, print_json, say_what_is_new, tenants_option
from extproc.commands.options import Parsed
from extproc.isolation.identity import ALL_MODELS, Defaults, Policy
from extproc.isolation.scope import Scope
from extproc.tenants import edits
from extproc.tenants import file as tenants_file

_HEADS = ("tenant", "scope", "epoch", "models", "state", "keys", "audit", "weight", "rate")
_INHERITABLE = ("scope", "models", "weight", "rate")

# No flag that changes the file has a variable, so that none which is set for another command changes a tenant.
weight_option = click.option(
    "--weight",
    type=Parsed(tenants_file.parse_weight),
    metavar="NUMBER",
    help="A tenant's share of a busy engine, relative to the others'. It needs the vLLM plugin.",
)
rate_option = click.option(
    "--rate",
    type=Parsed(tenants_file.parse_rate),
    metavar="NUMBER|unlimited",
    help="A tenant's requests a second, for each gateway. It may send ten seconds' worth at once.",
)


@click.group("tenants")
def tenants_group() -> None:
    """Manage the tenants in a tenants file."""


@tenants_group.command("list")
@json_option
@tenants_option
def list_tenants(as_json: bool, path: Path) -> None:
    """Print each tenant with what is in force for it, and mark what it inherits from the defaults."""
    file = tenants_file.load(path)
    keys = Counter(key.tenant for key in file.keys.values())
    rows = [_row(name, policy, file.defaults, keys[name]) for name, policy in file.policies.items()]
    if as_json:
        return print_json(rows)
    for row in rows:
        for name in _INHERITABLE:
            row[name] = _in_words(name, row["in_force"][name]) + (" (inherited)" if row[name] is None else "")
        row["audit"] = "audit" if row["audit"] else None
    return print_columns(_HEADS, [[row[head] for head in _HEADS] for row in rows])


def _row(tenant: str, policy: Policy, defaults: Defaults, keys: int) -> dict[str, Any]:
    """What the tenant inherits is None in the row itself, and has its value under `in_force`."""
    return {
        "tenant": tenant,
        "epoch": policy.epoch,
        "state": "disabled" if policy.disabled else "active",
        "keys": keys,
        "audit": policy.audit,
        **{name: tenants_file.spelled(getattr(policy, name)) for name in _INHERITABLE},
        "in_force": {name: tenants_file.spelled(_in_force(name, policy, defaults)) for name in _INHERITABLE},
    }


def _in_force(name: str, policy: Policy, defaults: Defaults) -> Any:
    own = getattr(policy, name)
    return getattr(defaults, name) if own is None else own


def _in_words(name: str, value: object) -> str:
    match name, tenants_file.spelled(value):
        case "scope", "none":  # the file asks for nothing narrower
            return "the route's"
        case "models", None:
            return "vLLM's base models"
        case "models", tuple(names):
            return ",".join(names) or "no models"
        case _, word:
            return str(word)


def _say_if_wider(whose: str, before: Scope, now: Scope, remedy: str) -> None:
    if now < before:
        change = f"from {before.name} to {_in_words('scope', now)}"
        click.echo(f"Warning: this widens the scope of {whose} {change}, so more may share a cache. {remedy}", err=True)


def _models(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tenants_file.check_model(name.strip()) for name in text.split(",")))


def _own_models(text: str) -> tuple[str, ...]:
    if (models := _models(text)) == (ALL_MODELS,):
        raise ValueError("must name models. To give the tenant the common ones, use --inherit models")
    return models


@tenants_group.command("set")
@click.argument("tenant", type=Parsed(tenants_file.check_id))
@click.option(
    "--scope",
    type=Parsed(Scope.parse),
    help="It replaces the default's, and can only narrow the route's. So `none` leaves the route's in force.",
)
@click.option("--models", type=Parsed(_own_models), metavar="A,B", help="The models that it may call.")
@weight_option
@rate_option
@click.option(
    "--inherit",
    type=click.Choice(_INHERITABLE),
    multiple=True,
    help="Drop its own value, so that the default holds. It can be repeated.",
)
@click.option("--audit/--no-audit", default=None, help="Whether it is an audit tenant, for `verify`.")
@click.option("--disable/--enable", "disabled", default=None, help="A disabled tenant gets 403.")
@click.option("--add", is_flag=True, help="With --disable: add TENANT if the file doesn't have it.")
@tenants_option
def set_tenant(tenant: str, inherit: tuple[str, ...], add: bool, path: Path, **flags: Any) -> None:
    """Change TENANT, or add it. What you leave out stays as it is."""
    fields = {name: value for name, value in flags.items() if value is not None}
    for name in inherit:
        if name in fields:
            raise click.UsageError(f"Give --{name} or --inherit {name}, not both.")
    fields |= dict.fromkeys(inherit)
    # With a slip in the name, --disable would seem to succeed while the real tenant is still served.
    may_add = add or not fields.get("disabled")
    before = edits.set_policy(path, tenant, may_add, **fields)
    say_what_is_new(path, tenant, before)
    if before and "scope" in fields:
        old = _in_force("scope", before.policies.get(tenant, Policy()), before.defaults)
        new = _in_force("scope", Policy(scope=fields["scope"]), before.defaults)
        undo = "--inherit scope" if old is before.defaults.scope else f"--scope {old.name}"
        _say_if_wider(f"tenant {tenants_file.shown(tenant)}", old, new, f"`{undo}` undoes it.")


@tenants_group.command()
@click.option(
    "--models", type=Parsed(_models), metavar="A,B|all", help="The common models. `all` opens every adapter too."
)
@click.option("--base-models", is_flag=True, help="Make vLLM's base models the common ones again.")
@click.option("--scope", type=Parsed(Scope.parse), help="For tenants without a scope of their own.")
@click.option("--unlisted", type=click.Choice(["admit", "refuse"]), help="For a tenant of Envoy's that has no entry.")
@weight_option
@rate_option
@tenants_option
def defaults(base_models: bool, path: Path, **flags: object) -> None:
    """Change what holds for tenants that don't say otherwise, and print it."""
    fields = {name: value for name, value in flags.items() if value is not None}
    if base_models and "models" in fields:
        raise click.UsageError("Give --models or --base-models, not both.")
    if base_models or fields.get("models") == (ALL_MODELS,):
        fields["models"] = None if base_models else ALL_MODELS
    before = edits.set_defaults(path, **fields) if fields else tenants_file.load(path)
    now = tenants_file.load(path).defaults
    if before is None:
        click.echo(f"Created the file {path}.", err=True)
    else:
        old = before.defaults.scope
        _say_if_wider("every tenant that inherits it", old, now.scope, f"`--scope {old.name}` undoes it.")
    for name in ("models", "scope", "unlisted", "weight", "rate"):
        click.echo(f"{name}: {_in_words(name, getattr(now, name))}")


@tenants_group.command()
@click.argument("tenant")
@tenants_option
def rotate(tenant: str, path: Path) -> None:
    """Raise TENANT's epoch. That abandons its cache and its stored responses; its keys stay valid."""
    click.echo(f"Tenant {tenants_file.shown(tenant)} is now at epoch {edits.rotate(path, tenant)}.", err=True)


@tenants_group.command()
@click.argument("tenant")
@tenants_option
def remove(tenant: str, path: Path) -> None:
    """Remove TENANT with its keys and settings. Whoever gets the name next starts with nothing of it."""
    before = edits.remove(path, tenant)
    keys = sum(key.tenant == tenant for key in before.keys.values())
    revoked = "1 key" if keys == 1 else f"{keys} keys"
    click.echo(
        f"Removed tenant {tenants_file.shown(tenant)}, and revoked {revoked}. "
        "Leave what remains of its entry in the file: it keeps the next owner of the name out of this one's cache.",
        err=True,
    )
