"""`saltgate keys`."""

import sys
from pathlib import Path

import click

from extproc import keys, tenants
from extproc.commands.options import PATH, Parsed, option
from extproc.isolation.identity import KEY_ID_LENGTH, Key, header_name
from extproc.problem import Problem


@click.group("keys")
def keys_group() -> None:
    """Manage the API keys in a tenants file."""


tenants_option = option("--tenants", "path", type=PATH, default=".saltgate/tenants.yaml", help="The tenants file.")


@keys_group.command("add")
@click.argument("tenant", type=Parsed(tenants.check_id))
# SALTGATE_USER is the setting of serve and up, so these two have names of their own.
@option("--user", type=Parsed(tenants.check_id), envvar="SALTGATE_KEY_USER", help="The key's user.")
@option(
    "--user-header",
    type=Parsed(header_name),
    envvar="SALTGATE_KEY_USER_HEADER",
    help="For an application's key: the header in which it names its users.",
)
@option("--stdin", is_flag=True, help="Read an existing key from standard input, and print nothing.")
@tenants_option
def add(tenant: str, user: str | None, user_header: str | None, stdin: bool, path: Path) -> None:
    """Make a key for TENANT and print it. Only its hash is kept."""
    if user and user_header:
        raise click.UsageError("A key has --user or --user-header, not both.")
    key = sys.stdin.buffer.read(4096).decode("utf-8-sig", "replace").strip() if stdin else keys.generate()
    keys.add(path, key, Key(tenant, user, user_header), None if stdin else lambda: _print(key))


def _print(key: str) -> None:
    if sys.stdout is None:  # click would print nothing, in silence
        raise Problem("Standard output is closed, so no key was made.")
    click.echo(key)


@keys_group.command("list")
@tenants_option
def list_keys(path: Path) -> None:
    """Print each key's id, tenant and user, with tabs between them."""
    for digest, key in tenants.load(path).keys.items():
        user = f"header:{key.user_header}" if key.user_header else key.user or "-"
        click.echo(f"{digest[:KEY_ID_LENGTH]}\t{key.tenant}\t{user}")


@keys_group.command()
@click.argument("key_id", metavar="ID")
@tenants_option
def revoke(key_id: str, path: Path) -> None:
    """Remove the key with this id."""
    keys.revoke(path, key_id)
