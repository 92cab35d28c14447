"""`saltgate check`."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from extproc import __version__
from extproc.commands.options import Judging, extra, option, printable, read_config

if TYPE_CHECKING:
    from extproc.check.findings import Finding
    from extproc.envoy.config import Config

_NEVER_SEEN = ("the network", "the flags of `saltgate serve`", "vLLM's version")
_ENVOYS_RESOURCES = re.compile(r"(static|dynamic)(_r|R)esources\W*:")


@click.command(cls=Judging)
@click.argument("envoy_config", type=click.Path(path_type=Path, exists=True, dir_okay=False, allow_dash=True))
@option("--cluster", "clusters", multiple=True, help="A vLLM cluster. By default they are inferred.")
@option(
    "--accept", "accepts", metavar="RULE[:PLACE]", multiple=True, help="Pass an unproven finding that you have read."
)
@option("--vllm-command", metavar="TEXT", help="The `vllm serve` line, or its arguments as a JSON or YAML list.")
@option("--kv-transfer-config", metavar="JSON", help="What vLLM gets under this flag.")
@option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(
    envoy_config: Path,
    clusters: tuple[str, ...],
    accepts: tuple[str, ...],
    vllm_command: str | None,
    kv_transfer_config: str | None,
    as_json: bool,
) -> None:
    """Say whether an Envoy config is shown to keep tenants apart. Exits 0 if it is sound, else 1.

    ENVOY_CONFIG is a gateway.yaml, a bootstrap, manifests with either in a ConfigMap, or a dump from Envoy, egctl or
    istioctl. - is standard input.
    """
    with extra("check"):
        import envoy_data_plane  # noqa: F401 (it is loaded late, and its lack must not pass for a verdict)

    from extproc.check import acceptance, kv_connectors, vllm_flags
    from extproc.check.findings import in_order, is_sound
    from extproc.check.vllm_command import Command
    from extproc.envoy.check import check as check_envoy
    from extproc.envoy.survey import Survey

    accepted = list(map(acceptance.Acceptance.parse, accepts))
    with _reading("--kv-transfer-config"):
        connectors = kv_connectors.parse(kv_transfer_config) if kv_transfer_config else []
    findings = []
    if vllm_command is not None:
        with _reading("--vllm-command"):
            vllm = Command.parse(vllm_command)
            connectors += vllm_flags.connectors(vllm)
            findings += vllm_flags.check(vllm)
    content, name = read_config(str(envoy_config))
    surveys = [Survey(config, clusters) for config in _configs(content, name)]
    for survey in surveys:
        findings += check_envoy(survey.config, clusters)
        findings += [finding for kv in connectors for finding in kv_connectors.check(kv, survey.guarded)]
    findings = acceptance.apply(accepted, in_order(findings))
    engines = sorted({cluster for survey in surveys for cluster in survey.engines})
    sound, unused = is_sound(findings), acceptance.unused(accepted, findings)
    unseen = [*_NEVER_SEEN, "vLLM's flags" if vllm_command is None else "vLLM's other environment variables"]
    if as_json:
        report = {"version": __version__, "sound": sound, "findings": list(map(_as_json, findings))}
        click.echo(json.dumps(report | {"clusters": engines, "not_seen": unseen, "unused_accepts": unused}, indent=2))
    else:
        lines = [line for finding in findings for line in _lines(finding)]
        lines += [f"--accept {each} matches no finding." for each in unused]
        lines += [f"Judged as vLLM: {', '.join(engines) or 'no cluster'}.", f"Not seen: {', '.join(unseen)}."]
        proviso = ", given what you accepted" if any(each.accepted for each in findings) else ""
        lines += [f"{name} is {f'sound{proviso}' if sound else 'not shown to be sound'}."]
        click.echo("\n".join(map(printable, lines)))
    sys.exit(0 if sound else 1)


def _configs(content: bytes, name: str) -> list["Config"]:
    """The Envoy configs that the content holds or describes.

    A description is rendered first, so a finding's line is one that `render` prints.
    """
    from extproc.envoy.config import ConfigFile
    from extproc.envoy.gateway import reading
    from extproc.envoy.gateway.render import Host, dump, render

    configs = []
    for label, description in reading.find(content, name).items():
        configs += ConfigFile(dump(render(description, Host())), f"{label}, rendered").configs
    if not configs or _ENVOYS_RESOURCES.search(content.decode(json.detect_encoding(content))):
        configs += ConfigFile(content, name).configs
    return configs


@contextmanager
def _reading(flag: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.UsageError(f"{flag} {error}.") from None


def _lines(finding: "Finding") -> list[str]:
    return [
        f"{'accepted' if finding.accepted else finding.level}: {finding.rule}",
        *([f"  File:   {finding.file}:{finding.line}"] if finding.file else []),
        f"  Place:  {finding.place}",
        f"  Danger: {finding.danger}",
        *([] if finding.accepted else [f"  Fix:    {finding.fix}"]),
        "",
    ]


def _as_json(finding: "Finding") -> dict[str, object]:
    return {name: value for name, value in vars(finding).items() if name != "autofix"}
