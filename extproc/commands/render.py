"""`saltgate render`."""

from pathlib import Path

import click

from extproc.commands.options import GATEWAY_FILE, option
from extproc.common.files import write_atomically


@click.command()
@click.argument("gateway_file", type=GATEWAY_FILE)
@option(
    "--output",
    type=click.Path(path_type=Path, file_okay=False),
    envvar="SALTGATE_RENDER_OUTPUT",
    help="Write envoy.yaml, certificate.yaml and run-envoy.sh here. Envoy then follows a renewed certificate.",
)
def render(gateway_file: Path, output: Path | None) -> None:
    """Print Envoy's config for the gateway that GATEWAY_FILE describes. It needs Envoy 1.40."""
    from extproc.envoy.gateway import reading
    from extproc.envoy.gateway import render as renderer

    description = reading.load(gateway_file)
    if output is None:
        click.echo(renderer.dump(renderer.render(description, renderer.Host())), nl=False)
        return
    files = renderer.files(description, output)
    output.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(output / name, content)
        (output / name).chmod(0o644)  # they hold no secret, and Envoy may be another user
