"""`saltgate patch`."""

import difflib
import os
from collections.abc import Iterator

import click

from extproc.commands.options import Parsed, extra, given_settings, option, printable, read_config, setting_options
from extproc.common.address import Address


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
@option("--usage", is_flag=True, help="Count tokens by tenant and model, in Envoy's statistics. It needs Envoy 1.40.")
@option(
    "--usage-address",
    type=Parsed(Address.parse_tcp),
    metavar="HOST:PORT",
    help="With --usage: add a listener that serves /stats/prometheus there.",
)
@option("--log-fields", is_flag=True, help="Add the tenant, user, key id, scope, model and replica to the access log.")
@click.option("--diff", is_flag=True, help="Print only the changes, as a unified diff.")
@setting_options
def patch(
    envoy_config: str,
    clusters: tuple[str, ...],
    sidecars: tuple[Address, ...],
    shadow: bool,
    usage: bool,
    usage_address: Address | None,
    log_fields: bool,
    diff: bool,
    **flags: str | None,
) -> None:
    """Print your Envoy config with saltgate in front of a cluster. The file doesn't change; - is standard input."""
    with extra("patch"):
        import envoy_data_plane  # noqa: F401 (it is loaded late)

    from extproc.envoy.patch import Options
    from extproc.envoy.patch import patch as patch_envoy

    if usage_address and (not usage or usage_address.is_named):
        raise click.UsageError("--usage-address needs --usage, and an IP address as its host.")
    content, name = read_config(envoy_config)
    options = Options(clusters, sidecars, given_settings(flags), shadow, usage, usage_address, log_fields)
    patched = patch_envoy(content, name, options)
    click.echo(b"".join(_diff(content, patched.content, envoy_config)) if diff else patched.content, nl=False)
    for note in patched.notes:
        click.echo(printable(note), err=True)


def _diff(old: bytes, new: bytes, path: str) -> Iterator[bytes]:
    name = os.fsencode(path)
    for line in difflib.diff_bytes(difflib.unified_diff, old.splitlines(True), new.splitlines(True), name, name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
