"""`saltgate tenants`."""

from collections import Counter
from pathlib import Path

import click

from extproc.commands.listing import json_option, print_columns, print_json, say_what_is_new, tenants_option
from extproc.commands.options import Parsed
from extproc.isolation.identity import ALL_MODELS
from extproc.isolation.scope import Scope
from extproc.tenants import edits
from extproc.tenants import file as tenants_file

_HEADS = ("tenant", "scope", "epoch", "models", "state", "keys", "audit")


@click.group("tenants")
def tenants_group() -> None:
    """Manage the tenants in a tenants file."""


@tenants_group.command("list")
@json_option
@tenants_option
def list_tenants(as_json: bool, path: Path) -> None:
    """Print each tenant with its scope, epoch, models, state and number of keys."""
    file = tenants_file.load(path)
    keys = Counter(key.tenant for key in file.keys.values())
    rows = [
        {
            "tenant": name,
            "scope": policy.scope.name if policy.scope else None,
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
        row["models"] = "common" if policy.models is None else ",".join(policy.models) or "none"
        row["audit"] = "audit" if policy.audit else None
    return print_columns(_HEADS, [list(row.values()) for row in rows])


def _models(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tenants_file.check_model(name.strip()) for name in text.split(",")))


# These flags have no variables, so that none which is set for another command changes a tenant.
@tenants_group.command("set")
@click.argument("tenant", type=Parsed(tenants_file.check_id))
@click.option(
    "--scope", type=Parsed(Scope.parse), help="It can only narrow the listener's. `none` leaves that in force."
)
@click.option(
    "--models",
    type=Parsed(_models),
    metavar="A,B|all",
    help="The models that it may call. `all` removes its list, and leaves it the common ones.",
)
@click.option("--audit/--no-audit", default=None, help="Whether it is an audit tenant, for `verify`.")
@click.option("--disable/--enable", "disabled", default=None, help="A disabled tenant gets 403.")
@click.option("--add", is_flag=True, help="With --disable: add TENANT if the file doesn't have it.")
@tenants_option
def set_tenant(tenant: str, add: bool, path: Path, **flags: object) -> None:
    """Change TENANT, or add it. What you leave out stays as it is."""
    fields = {name: None if value == (ALL_MODELS,) else value for name, value in flags.items() if value is not None}
    # With a slip in the name, --disable would seem to succeed while the real tenant is still served.
    may_add = add or not fields.get("disabled")
    say_what_is_new(path, tenant, edits.set_policy(path, tenant, may_add, **fields))


@tenants_group.command()
@click.option(
    "--models", type=Parsed(_models), metavar="A,B|all", help="The common models. `all` opens every adapter too."
)
@click.option("--base-models", is_flag=True, help="Make vLLM's base models the common ones again.")
@click.option("--scope", type=Parsed(Scope.parse), help="For tenants without a scope of their own.")
@click.option("--unlisted", type=click.Choice(["admit", "refuse"]), help="For a tenant of Envoy's that has no entry.")
@tenants_option
def defaults(base_models: bool, path: Path, **flags: object) -> None:
    """Change what holds for tenants that don't say otherwise, and print it."""
    fields = {name: value for name, value in flags.items() if value is not None}
    if base_models and "models" in fields:
        raise click.UsageError("Give --models or --base-models, not both.")
    if base_models or fields.get("models") == (ALL_MODELS,):
        fields["models"] = None if base_models else ALL_MODELS
    if fields and edits.set_defaults(path, **fields) is None:
        click.echo(f"Created the file {path}.", err=True)
    now = tenants_file.load(path).defaults
    models = ",".join(now.models) or "none" if isinstance(now.models, tuple) else now.models or "vLLM's base models"
    click.echo(f"models: {models}\nscope: {now.scope.name}\nunlisted: {now.unlisted}")


@tenants_group.command()
@click.argument("tenant")
@tenants_option
def rotate(tenant: str, path: Path) -> None:
    """Raise TENANT's epoch. That abandons its cache and its stored responses; its keys stay valid."""
    click.echo(f"Tenant {tenants_file.shown(tenant)} is now at epoch {edits.rotate(path, tenant)}.", err=True)
