"""`saltgate verify`."""

import os
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from extproc.address import Address
from extproc.commands.options import FILE, PATH, Judging, Parsed, extra, option
from extproc.problem import Problem


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[@?#\s]", text):
        raise ValueError("must look like https://HOST:PORT or https://HOST/PREFIX, without a password or a query")
    return text


def _key(variable: str) -> str | None:
    key = os.environ.get(variable, "").removeprefix("\ufeff").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise click.UsageError(f"{variable} must be the key or token alone: one word of ASCII.")
    return key or None


@click.command(cls=Judging)
@click.argument("url", type=Parsed(_url))
@option("--ca", type=FILE, help="The server's CA, in place of the system's.")
@option("--model", help="The default is the first in /v1/models.")
@option("--cert-a", type=FILE, help="A's client certificate and key, in one PEM file.")
@option("--cert-b", type=FILE, help="B's.")
@option("--cert-colleague", type=FILE, help="The colleague's.")
@option("--colleague-apart", is_flag=True, help="Count a hit by the colleague as a leak.")
@option(
    "--endpoint",
    "endpoints",
    multiple=True,
    type=click.Choice(
        ["chat", "completions", "responses", "messages", "images", "schemas", "batch", "embeddings", "scoring"]
    ),
    help="Test only these.",
)
@option("--strict", is_flag=True, help="Accept no assumption, and no shared grammar cache.")
@option("--replicas", type=click.IntRange(1, 1000), help="How many replicas there are. Each must then be seen.")
@option("--timeout", type=click.FloatRange(0, min_open=True), default=120, help="Seconds for one whole reply.")
@option("--timing", is_flag=True, help="Time every case in full, also where nothing is in doubt.")
@option("--trials", type=click.IntRange(15, 1000), default=15, help="Trials in a timing.")
@option(
    "--repeats",
    type=click.IntRange(1, 1000),
    default=4,
    help="How often A sends a prompt: without audit tenants, at least your replicas.",
)
@option(
    "--prompt-words", type=click.IntRange(80, 100_000), default=400, help="A prompt must span several cache blocks."
)
@option(
    "--must-be-closed",
    multiple=True,
    type=Parsed(Address.parse_tcp),
    metavar="HOST:PORT",
    help="A port that must refuse a connection.",
)
@option("--save", type=PATH, help="Before a restart of vLLM: plant prompts, and note them in this file.")
@option("--resume", type=FILE, help="After the restart: probe the prompts in this file.")
@option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@option("--report", type=PATH, metavar="FILE.html", help="Also write a self-contained page.")
def verify(
    url: str,
    ca: Path | None,
    model: str | None,
    cert_a: Path | None,
    cert_b: Path | None,
    cert_colleague: Path | None,
    endpoints: tuple[str, ...],
    timeout: float,
    as_json: bool,
    report: Path | None,
    **flags: Any,
) -> None:
    """Test the deployment at URL for leaks, with the keys in KEY_TENANT_A and KEY_TENANT_B.

    KEY_COLLEAGUE may hold the key of another user in A's tenant. Exits 0 if isolated, 1 on a leak, 3 if inconclusive.
    """
    with extra("verify"):
        from extproc.verify import terminal
        from extproc.verify.audit import Options
        from extproc.verify.target import Caller

        if report:  # the plotting library is slow to load
            from extproc.verify import report as page

    given = [
        (_key("KEY_TENANT_A"), cert_a),
        (_key("KEY_TENANT_B"), cert_b),
        (_key("KEY_COLLEAGUE"), cert_colleague),
    ]
    if not any(given[0]) or not any(given[1]) or len(set(given)) < 3:
        raise Problem(
            "Give two tenants' keys in KEY_TENANT_A and KEY_TENANT_B, or --cert-a and --cert-b. All must differ."
        )
    if flags["colleague_apart"] and not any(given[2]):
        raise Problem("--colleague-apart needs KEY_COLLEAGUE or --cert-colleague.")
    for path in filter(None, (report, flags["save"])):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise Problem(f"{path} can't be written. Check its folder.")
    colleague = Caller("the colleague", *given[2]) if any(given[2]) else None
    options = Options(Caller("A", *given[0]), Caller("B", *given[1]), colleague, endpoints=endpoints, **flags)
    result = terminal.run(url, ca, model, timeout, options)
    if as_json:
        click.echo(terminal.as_json(result))
    else:
        terminal.print_table(result)
    if report:
        report.write_text(page.render(result), "utf-8")
    sys.exit(terminal.EXIT_CODES[result.verdict])
