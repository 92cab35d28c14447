"""`saltgate check`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import click

from extproc.commands.options import Judging, extra, option


@click.command(cls=Judging)
@click.argument("envoy_config", type=click.Path(path_type=Path, exists=True, dir_okay=False))
@option("--cluster", "clusters", multiple=True, help="A vLLM cluster. By default they are inferred.")
@option("--kv-transfer-config", metavar="JSON", help="What vLLM gets under this flag.")
@option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(envoy_config: Path, clusters: tuple[str, ...], kv_transfer_config: str | None, as_json: bool) -> None:
    """Find set-ups that break isolation in a bootstrap or a /config_dump. Exits 0 if it is sound, else 1."""
    with extra("check"):
        from extproc.audit.check import config, connector, run

    try:
        connectors = connector.parse(kv_transfer_config) if kv_transfer_config else []
    except ValueError as error:
        raise click.UsageError(f"--kv-transfer-config {error}.") from None
    findings = run.check(config.load(envoy_config), clusters, connectors)
    sound = run.is_sound(findings)
    if as_json:
        click.echo(json.dumps({"sound": sound, "findings": [asdict(finding) for finding in findings]}, indent=2))
    else:
        for each in findings:
            place, danger = (json.dumps(text, ensure_ascii=False)[1:-1] for text in (each.place, each.danger))
            click.echo(f"{each.level}: {each.rule}\n  Place:  {place}\n  Danger: {danger}\n  Fix:    {each.fix}\n")
        click.echo(f"{envoy_config} is {'sound' if sound else 'not shown to be sound'}.")
    sys.exit(0 if sound else 1)
