"""`saltgate verify`."""

import os
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from extproc.commands.options import FILE, PATH, Judging, Parsed, extra, option
from extproc.common.address import Address
from extproc.common.problem import Problem

KEY_FILE = click.Path(path_type=Path, exists=True, dir_okay=False)  # not resolved, since a renewal may swap a link


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[@?#\s]", text):
        raise ValueError("must look like https://HOST:PORT or https://HOST/PREFIX, without a password or a query")
    return text


@click.command(cls=Judging)
@click.argument("url", type=Parsed(_url))
@option("--ca", type=FILE, help="The server's CA, in place of the system's.")
@option(
    "--model", "models", multiple=True, help="Test only this one; it can be repeated. The default is every base model."
)
@option("--key-file-a", type=KEY_FILE, help="A's key or token, in a file that is read again for each request.")
@option("--key-file-b", type=KEY_FILE, help="B's.")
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
@option(
    "--strict/--no-strict",
    default=True,
    envvar="SALTGATE_STRICT",
    help="Accept no assumption, and no shared grammar cache.",
)
@option(
    "--replicas", type=click.IntRange(1, 1000), help="How many replicas all the models have. Each must then be seen."
)
@option("--timeout", type=click.FloatRange(0, min_open=True), default=120, help="Seconds for one whole reply.")
@option(
    "--timing",
    is_flag=True,
    help="Time every case in full, also where nothing is in doubt, and leave nothing out after a leak.",
)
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
    help="A port of vLLM's. It must refuse a connection, or answer 401 on every route.",
)
@option("--public-prompts", type=FILE, help="The vLLM plugin's file. Sharing must end where its prompts do.")
@option("--save", type=PATH, help="Before a restart of vLLM: plant prompts, and note them in this file.")
@option("--resume", type=FILE, help="After the restart: probe the prompts in this file.")
@option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@option("--report", type=PATH, metavar="FILE.html", help="Also write a self-contained page.")
def verify(
    url: str,
    ca: Path | None,
    key_file_a: Path | None,
    key_file_b: Path | None,
    cert_a: Path | None,
    cert_b: Path | None,
    cert_colleague: Path | None,
    public_prompts: Path | None,
    timeout: float,
    as_json: bool,
    report: Path | None,
    **flags: Any,
) -> None:
    """Test the deployment at URL for leaks, with the keys in KEY_TENANT_A and KEY_TENANT_B, or in files.

    KEY_COLLEAGUE may hold the key of another user in A's tenant. Exits 0 if isolated, 1 on a leak, 3 if inconclusive.
    """
    with extra("verify"):
        from extproc.common.public_prompts import load
        from extproc.verify import terminal
        from extproc.verify.caller import find_caller
        from extproc.verify.options import Options

        if report:  # the plotting library is slow to load
            from extproc.verify import report as page

    a = find_caller("A", "KEY_TENANT_A", key_file_a, cert_a)
    b = find_caller("B", "KEY_TENANT_B", key_file_b, cert_b)
    colleague = find_caller("A's colleague", "KEY_COLLEAGUE", None, cert_colleague)
    credentials = [(caller.key, caller.certificate) for caller in (a, b, colleague) if caller]
    if not a or not b or len(set(credentials)) < len(credentials):
        raise Problem(
            "Give two tenants' keys in KEY_TENANT_A and KEY_TENANT_B, or use --key-file-a and --key-file-b, "
            "or --cert-a and --cert-b. All must differ."
        )
    if flags["colleague_apart"] and not colleague:
        raise Problem("--colleague-apart needs KEY_COLLEAGUE or --cert-colleague.")
    for path in filter(None, (report, flags["save"])):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise Problem(f"{path} can't be written. Check its folder.")
    options = Options(a, b, colleague, public_prompts=load(public_prompts) if public_prompts else (), **flags)
    result = terminal.run(url, ca, timeout, options)
    if report:  # first, since Ctrl-C also ends a program that reads our output
        report.write_text(page.render(result), "utf-8")
    if as_json:
        click.echo(terminal.as_json(result))
    else:
        terminal.print_table(result)
    sys.exit(terminal.EXIT_CODES[result.verdict])
