"""`saltgate patch`."""

import difflib
import os
from collections.abc import Iterator

import click

from extproc.address import Address
from extproc.commands.options import Parsed, extra, given_settings, option, setting_options


@click.command()
@click.argument("envoy_config", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@option("--cluster", "clusters", multiple=True, required=True, help="vLLM's cluster. Repeat it for several.")
@option(
    "--sidecar",
    "sidecars",
    multiple=True,
    type=Parsed(Address.parse),
    metavar="ADDRESS",
    help="The sidecar's unix:PATH or HOST:PORT, once for each worker. [default: unix:/run/saltgate/sidecar.sock]",
)
@click.option("--shadow", is_flag=True, help="A dry run: mirror requests to saltgate, and enforce nothing.")
@click.option("--diff", is_flag=True, help="Print only the changes, as a unified diff.")
@setting_options
def patch(
    envoy_config: str,
    clusters: tuple[str, ...],
    sidecars: tuple[Address, ...],
    shadow: bool,
    diff: bool,
    **flags: str | None,
) -> None:
    """Print your Envoy config with saltgate in front of a cluster. The file doesn't change; - is standard input."""
    with extra("patch"):
        from extproc.patch import run

    with click.open_file(envoy_config, "rb") as file:
        content = file.read()
    patched = run.patch(content, run.Wish(clusters, sidecars, given_settings(flags), shadow))
    click.echo(b"".join(_diff(content, patched.content, envoy_config)) if diff else patched.content, nl=False)
    for note in patched.notes:
        click.echo(note, err=True)


def _diff(old: bytes, new: bytes, path: str) -> Iterator[bytes]:
    name = os.fsencode(path)
    for line in difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True), name, name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
