"""What `keys` and `tenants` share."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from extproc.commands.options import PATH, option
from extproc.isolation.identity import Tenants
from extproc.tenants import file as tenants_file

tenants_option = option("--tenants", "path", type=PATH, default=tenants_file.DEFAULT_PATH, help="The tenants file.")
json_option = option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(rows: Sequence[Mapping[str, object]]) -> None:
    click.echo(json.dumps(rows, indent=2, default=str))


def print_columns(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints a table: aligned under its heads on a terminal, and with tabs and no heads for a program."""
    lines = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        click.echo("".join("\t".join(line) + "\n" for line in lines), nl=False)
        return
    lines.insert(0, [head.upper() for head in heads])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def say_what_is_new(path: Path, tenant: str, before: Tenants | None) -> None:
    """Says when a command has made a file or a tenant, so that a slip in a path or a name is seen."""
    if before is None:
        click.echo(f"Created the file {path}.", err=True)
    if before is None or tenant not in before.policies:
        click.echo(f"Added the new tenant {tenants_file.shown(tenant)}.", err=True)
