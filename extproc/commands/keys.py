"""`saltgate keys`."""

import re
import sys
from datetime import date, timedelta
from pathlib import Path

import click
from msgspec.structs import asdict

from extproc.commands.listing import json_option, print_columns, print_json, say_what_is_new, tenants_option
from extproc.commands.options import Parsed, option
from extproc.common.problem import Problem
from extproc.isolation.identity import KEY_ID_LENGTH, Key, Tenants, header_name, today
from extproc.tenants import edits, keys
from extproc.tenants import file as tenants_file

_HEADS = ("id", "tenant", "user", "state", "created", "expires", "label")


@click.group("keys")
def keys_group() -> None:
    """Manage the API keys in a tenants file."""


def _expiry(text: str) -> date:
    if days := re.fullmatch(r"(\d{1,5}) ?d(ays?)?", text, re.IGNORECASE):
        day = today() + timedelta(int(days[1]))
    else:
        try:
            day = tenants_file.parse_date(text)
        except ValueError as error:
            raise ValueError(f"{error}. Or give a number of days, such as 90d") from None
    if day <= today():
        raise ValueError(f"must be after today, which is {today()} in UTC, or the key would never work")
    return day


@keys_group.command("add")
@click.argument("tenant", type=Parsed(tenants_file.check_id))
# SALTGATE_USER is the setting of serve and up, so these two have names of their own.
@option("--user", type=Parsed(tenants_file.check_id), envvar="SALTGATE_KEY_USER", help="The key's user.")
@option(
    "--user-header",
    type=Parsed(header_name),
    envvar="SALTGATE_KEY_USER_HEADER",
    help="For an application's key: the header in which it names its users.",
)
@option("--label", type=Parsed(tenants_file.one_line), help="Whose key it is, or what it is for.")
@option("--expires", type=Parsed(_expiry), metavar="DATE|90d", help="It stops working at the start of that day, UTC.")
@option("--stdin", is_flag=True, help="Read an existing key from standard input, and print nothing.")
@tenants_option
def add(
    tenant: str,
    user: str | None,
    user_header: str | None,
    label: str | None,
    expires: date | None,
    stdin: bool,
    path: Path,
) -> None:
    """Make a key for TENANT and print it. Only its hash is kept."""
    if user and user_header:
        raise click.UsageError("A key has --user or --user-header, not both.")
    key = sys.stdin.buffer.read(4096).decode("utf-8-sig", "replace").strip() if stdin else keys.generate()
    entry = Key(tenant, user, user_header, label, today(), expires)
    before = keys.add(path, key, entry, None if stdin else lambda: _print(key))
    say_what_is_new(path, tenant, before)
    if before and tenant in before.policies and before.policies[tenant].disabled:
        click.echo("This tenant is disabled, so the key won't work until `saltgate tenants set --enable`.", err=True)


def _print(key: str) -> None:
    if sys.stdout is None:  # click would print nothing, in silence
        raise Problem("Standard output is closed, so no key was made.")
    click.echo(key)


@keys_group.command("list")
@click.argument("tenant", required=False)
@json_option
@tenants_option
def list_keys(tenant: str | None, as_json: bool, path: Path) -> None:
    """Print the keys of TENANT, or of all tenants. In a pipe the columns have tabs between them, and no heads."""
    file = tenants_file.load(path)
    if tenant is not None and tenant not in file.policies:
        raise edits.unknown(path, tenant)
    rows = [
        {"id": digest[:KEY_ID_LENGTH], **asdict(key), "state": _state(key, file)}
        for digest, key in file.keys.items()
        if tenant in (None, key.tenant)
    ]
    if as_json:
        return print_json(rows)
    for row in rows:
        row["user"] = f"header:{row['user_header']}" if row["user_header"] else row["user"]
    return print_columns(_HEADS, [[row[head] for head in _HEADS] for row in rows])


def _state(key: Key, file: Tenants) -> str:
    return "expired" if key.is_expired else "disabled" if file.policies[key.tenant].disabled else "active"


@keys_group.command()
@click.argument("key_id", metavar="ID")
@tenants_option
def revoke(key_id: str, path: Path) -> None:
    """Remove the key with this id."""
    keys.revoke(path, key_id)
