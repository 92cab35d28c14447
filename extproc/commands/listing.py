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
    """Aligned under their heads on a terminal. For a program there are tabs between them, and no heads."""
    lines = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        click.echo("".join("\t".join(line) + "\n" for line in lines), nl=False)
        return
    lines.insert(0, [head.upper() for head in heads])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def say_what_is_new(path: Path, tenant: str, before: Tenants | None) -> None:
    """A slip in a path or a name makes a new file or tenant, and would otherwise go unseen."""
    if before is None:
        click.echo(f"Created the file {path}.", err=True)
    if before is None or tenant not in before.policies:
        click.echo(f"Added the new tenant {tenants_file.shown(tenant)}.", err=True)
