"""What the commands share."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from extproc.common.address import Address
from extproc.common.problem import Problem
from extproc.isolation.settings import SETTINGS, parse_setting
from extproc.yamltext.reading import MAX_FILE_BYTES

if TYPE_CHECKING:
    from extproc.common.upstream import Upstream

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, exists=True, dir_okay=False, resolve_path=True)
GATEWAY_FILE = click.Path(path_type=Path, exists=True, dir_okay=False)  # a link stays: paths in it start beside it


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
    """A flag that a variable can set too: SALTGATE_UPLOAD_BUDGET for --upload-budget."""
    details.setdefault("envvar", "SALTGATE_" + flag.removeprefix("--").replace("-", "_").upper())
    return click.option(flag, *names, show_envvar=True, show_default=True, **details)


workers_option = option(
    "--workers", type=click.IntRange(1, 256), default=1, help="Sidecar processes, each with a socket."
)
admin_option = option(
    "--admin", type=Parsed(Address.parse_tcp), metavar="HOST:PORT", help="Where to serve /metrics and /healthz."
)
by_tenant_option = option(
    "--metrics-by-tenant", is_flag=True, help="Label requests with the tenants in the tenants file."
)
upstream_ca_option = option("--upstream-ca", type=FILE, help="The CA of the https upstreams, in place of the system's.")


def is_given(name: str) -> bool:
    """Whether a flag or its variable has set the parameter."""
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def upstream_clusters(urls: tuple[str, ...], ca: Path | None) -> list[list["Upstream"]]:
    from extproc.common.upstream import parse_clusters

    try:
        return parse_clusters(urls, ca)
    except ValueError as error:
        raise click.UsageError(f"--upstream {error}.") from None


def setting_options(command: Command) -> Command:
    """Gives a command a flag for each of the listener's settings."""

    def checked(name: str, text: str) -> str:
        parse_setting(name, text)
        return text

    for name, setting in reversed(SETTINGS.items()):
        if name != "shadow":  # only the listener that `patch --shadow` writes has a use for it
            command = option(f"--{name}", type=Parsed(partial(checked, name)), help=setting.help)(command)
    return command


def given_settings(flags: dict[str, str | None]) -> dict[str, str]:
    return {name.replace("_", "-"): text for name, text in flags.items() if text is not None}


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wraps imports, and turns a missing module into advice to install this extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Problem(f"This command needs {error.name}. Install the extra saltgate[{name}].") from None


class Judging(click.Command):
    """A command whose statuses 0 and 1 are verdicts, so that no failure of its own may end with either."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (Problem, OSError) as problem:
            raise click.UsageError(str(problem)) from None
        except KeyboardInterrupt:
            sys.exit(130)
        except SystemExit as end:
            if isinstance(end.__context__, BrokenPipeError):  # rich ends with 1 on it
                sys.exit(os.EX_IOERR)
            raise
        except click.UsageError:
            raise
        except Exception:
            traceback.print_exc()
            sys.exit(os.EX_SOFTWARE)


def read_config(path: str) -> tuple[bytes, str]:
    """A file's content, as far as it may go, and its name for messages."""
    with click.open_file(path, "rb") as file:
        return file.read(MAX_FILE_BYTES + 1), "standard input" if path == "-" else path


def printable(line: str) -> str:
    """Escapes control characters, so that a name in a config can't start a line or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
