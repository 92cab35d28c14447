"""`saltgate tenants`."""

from collections import Counter
from pathlib import Path

import click

from extproc import edits, tenants
from extproc.commands.listing import json_option, print_columns, print_json, say_what_is_new, tenants_option
from extproc.commands.options import Parsed
from extproc.isolation.scope import Scope

_HEADS = ("tenant", "scope", "epoch", "models", "state", "keys", "audit")


@click.group("tenants")
def tenants_group() -> None:
    """Manage the tenants in a tenants file."""


@tenants_group.command("list")
@json_option
@tenants_option
def list_tenants(as_json: bool, path: Path) -> None:
    """Print each tenant with its scope, epoch, models, state and number of keys."""
    file = tenants.load(path)
    keys = Counter(key.tenant for key in file.keys.values())
    rows = [
        {
            "tenant": name,
            "scope": None if policy.scope is Scope.none else policy.scope.name,
            "epoch": policy.epoch,
            "models": policy.models,
            "state": "disabled" if policy.disabled else "active",
            "keys": keys[name],
            "audit": policy.audit,
        }
        for name, policy in file.policies.items()
    ]
    if as_json:
        return print_json(rows)
    for row, policy in zip(rows, file.policies.values(), strict=True):
        row["models"] = "all" if policy.models is None else ",".join(policy.models) or "none"
        row["audit"] = "audit" if policy.audit else None
    return print_columns(_HEADS, [list(row.values()) for row in rows])


def _models(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tenants.check_model(name.strip()) for name in text.split(",")))


# These flags have no variables, so that none which is set for another command changes a tenant.
@tenants_group.command("set")
@click.argument("tenant", type=Parsed(tenants.check_id))
@click.option(
    "--scope", type=Parsed(Scope.parse), help="It can only narrow the listener's. `none` leaves that in force."
)
@click.option("--models", type=Parsed(_models), metavar="A,B|all", help="The models that it may call.")
@click.option("--audit/--no-audit", default=None, help="Whether it is an audit tenant, for `verify`.")
@click.option("--disable/--enable", "disabled", default=None, help="A disabled tenant gets 403.")
@tenants_option
def set_tenant(tenant: str, path: Path, **flags: object) -> None:
    """Change TENANT, or add it. What you leave out stays as it is."""
    fields = {name: None if value == ("all",) else value for name, value in flags.items() if value is not None}
    say_what_is_new(path, tenant, edits.set_policy(path, tenant, **fields))


@tenants_group.command()
@click.argument("tenant")
@tenants_option
def rotate(tenant: str, path: Path) -> None:
    """Raise TENANT's epoch. That abandons its cache and its stored responses; its keys stay valid."""
    click.echo(f"Tenant {tenants.shown(tenant)} is now at epoch {edits.rotate(path, tenant)}.", err=True)
