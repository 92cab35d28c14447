"""The `saltgate` command: wiring only. Each command imports what it needs when it runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from extproc import keys, tenants
from extproc.address import Address
from extproc.isolation.identity import KEY_ID_LENGTH, Key, header_name
from extproc.isolation.settings import PREFIX, SETTINGS, Settings, parse_setting
from extproc.problem import Problem

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, exists=True, dir_okay=False, resolve_path=True)


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A value that one of our parsers reads. Its ValueError becomes a usage error."""

    name = "text"

    def __init__(self, parse: Callable[[str], object]) -> None:
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(f"it {error}.", param, ctx)


def option(flag: str, *names: str, **details: Any) -> Callable[[Command], Command]:
    details.setdefault("envvar", "SALTGATE_" + flag.removeprefix("--").replace("-", "_").upper())
    return click.option(flag, *names, show_envvar=True, show_default=True, **details)


def setting_options(command: Command) -> Command:
    def checked(name: str, text: str) -> str:
        parse_setting(name, text)
        return text

    for name, setting in reversed(SETTINGS.items()):
        command = option(f"--{name}", type=Parsed(partial(checked, name)), help=setting.help)(command)
    return command


def given_settings(flags: dict[str, str | None]) -> dict[str, str]:
    return {name.replace("_", "-"): text for name, text in flags.items() if text is not None}


@contextmanager
def extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Problem(f"This command needs {error.name}. Install the extra saltgate[{name}].") from None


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


@click.group(cls=Saltgate)
@click.version_option(package_name="saltgate")
def main() -> None:
    """Keeps tenants apart in vLLM's prefix cache, as a sidecar of Envoy."""


@main.command()
@option("--listen", type=Parsed(Address.parse), default="127.0.0.1:50051", metavar="unix:PATH|HOST:PORT")
@option("--tenants", "tenants_file", type=PATH, help="The tenants file. Changes take effect without a restart.")
@option("--secret-file", type=PATH, help="A file with the secret, in place of CACHE_SALT_SECRET.")
@setting_options
def serve(listen: Address, tenants_file: Path | None, secret_file: Path | None, **flags: str | None) -> None:
    """Run the sidecar. The settings' flags are defaults, which Envoy's listener overrides."""
    from extproc.sidecar import secret, server

    defaults = Settings().override((PREFIX + name, text) for name, text in given_settings(flags).items())
    server.serve(
        server.Config(listen, secret.load_secret(secret_file), defaults, tenants_file, secret.load_engine_key())
    )


@main.command()
@option("--upstream", metavar="URL", help="The vLLM to serve. Without it, the stand-in engine runs.")
@option("--upstream-ca", type=FILE, help="The CA of an https upstream, in place of the system's.")
@option("--host", default="127.0.0.1")
@option("--port", type=click.IntRange(1, 65535), default=8443)
@option("--state", type=PATH, default=".saltgate", help="The folder for the secret, tenants and certificates.")
@option("--cert", type=FILE, help="Your own server certificate, with --key.")
@option("--key", type=FILE)
@option("--demo", is_flag=True, help="Add two tenants, and send one prompt as A, A and B.")
@setting_options
def up(
    upstream: str | None,
    upstream_ca: Path | None,
    host: str,
    port: int,
    state: Path,
    cert: Path | None,
    key: Path | None,
    demo: bool,
    **flags: str | None,
) -> None:
    """Run Envoy and the sidecar on this host. The settings' flags are written into the listener."""
    with extra("up"):
        from extproc.local import up as local
        from extproc.local.state import State
        from extproc.local.upstream import Upstream

    if bool(cert) != bool(key):
        raise click.UsageError("--cert and --key go together.")
    try:
        engine = Upstream.parse(upstream, upstream_ca) if upstream else None
    except ValueError as error:
        raise click.UsageError(f"--upstream {error}.") from None
    pair = (cert, key) if cert and key else None
    local.up(local.Options(Address(host, port), State(state), engine, pair, given_settings(flags), demo))


@main.command("stand-in", hidden=True)
@option("--listen", type=Parsed(Address.parse_tcp), default="127.0.0.1:8000")
def stand_in(listen: Address) -> None:
    """Run the stand-in engine."""
    with extra("standin"):
        from extproc.local.standin import engine, server

    server.serve(engine.Engine(), listen)


@main.group("keys")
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
    keys.add(path, key, Key(tenant, user, user_header))
    if not stdin:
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
