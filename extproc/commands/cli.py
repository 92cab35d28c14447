"""The `saltgate` command."""

from typing import Any

import click

from extproc import __version__
from extproc.commands import check, keys, patch, render, secret, serve, stand_in, tenants, up, verify
from extproc.common.problem import Problem


class Saltgate(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Problem as problem:
            raise click.ClickException(str(problem)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=Saltgate,
    commands=[
        serve.serve,
        up.up,
        up.init,
        stand_in.stand_in,
        keys.keys_group,
        tenants.tenants_group,
        secret.secret_group,
        verify.verify,
        render.render,
        check.check,
        patch.patch,
    ],
)
@click.version_option(__version__)
def main() -> None:
    """Keeps tenants apart in vLLM's prefix cache, as a sidecar of Envoy."""
