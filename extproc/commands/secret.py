"""`saltgate secret`."""

from pathlib import Path

import click

from extproc.commands.options import PATH, option
from extproc.sidecar import secret


@click.group("secret")
def secret_group() -> None:
    """Manage the secret that all salts are derived from."""


@secret_group.command()
@option("--secret-file", type=PATH, default=secret.DEFAULT_PATH, help="The file that the sidecar reads.")
def rotate(secret_file: Path) -> None:
    """Write a new secret. Every tenant loses its cache and its stored responses; keys stay valid."""
    fingerprint = secret.rotate(secret_file).fingerprint
    click.echo(f"{secret_file} has a new secret, with the fingerprint {fingerprint}.", err=True)
    click.echo("A sidecar that reads this file uses it at once. Give every other sidecar the same file.", err=True)
