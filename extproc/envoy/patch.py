"""Writes the operator's options into a config, fixes each finding, and has `check` judge the result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from extproc.check.findings import Finding, Level
from extproc.common.address import Address
from extproc.common.problem import Problem
from extproc.envoy import dry_run, shipped
from extproc.envoy.check import check
from extproc.envoy.config import Config, ConfigFile
from extproc.envoy.requirements import FIXABLE, Requirement, processor, reachability, settings, sidecar, usage
from extproc.envoy.survey import Survey
from extproc.isolation.settings import parse_setting


@dataclass(frozen=True)
class Options:
    clusters: Sequence[str]
    sidecars: Sequence[Address] = ()
    """The sidecar's addresses. Without any, the config keeps its own, or gets the socket from envoy.yaml."""
    settings: Mapping[str, str] = field(default_factory=dict)
    is_dry_run: bool = False
    counts_usage: bool = False
    usage_address: Address | None = None
    logs_callers: bool = False


@dataclass(frozen=True)
class Patched:
    content: bytes
    notes: Sequence[str]
    """What the operator should know."""


def patch(content: bytes, name: str, options: Options) -> Patched:
    """The file with saltgate in it. A dry run has the real one's settings, and is refused wherever that would be."""
    file, config, rehearsed = _open(content, name, options)
    on_listeners = {key: text for key, text in options.settings.items() if key != "path-prefix"}
    notes = [*_changes(config, options.clusters, on_listeners)]
    notes += apply_options(config, replace(options, settings={**rehearsed, **on_listeners}))
    enforcing = file.content()
    findings = check(ConfigFile(enforcing, name).configs[0], options.clusters)
    if errors := [finding for finding in findings if finding.level is Level.ERROR]:
        reasons = "".join(f"\n  {_told(error)}" for error in errors)
        raise Problem(f"The result would not be safe. Fix this first:{reasons}")
    _require_prefix(Survey(config, options.clusters), options.settings.get("path-prefix"))
    if not options.is_dry_run:
        return Patched(enforcing, [*dict.fromkeys(notes), *_still_open(findings)])
    file, unenforced, _ = _open(content, name, options)
    dry_run.add(Survey(unenforced, options.clusters), Survey(config, options.clusters))
    note = "This is a dry run, and nothing is enforced. What follows is about the config without --shadow."
    return Patched(file.content(), [note, *_still_open(findings)])


def _open(content: bytes, name: str, options: Options) -> tuple[ConfigFile, Config, settings.Texts]:
    """Reads the file and takes any dry run out. Gives the file, its config and the settings that the dry run had."""
    file = ConfigFile(content, name)
    config, *others = file.configs
    if config.dump:
        raise Problem(f"{name} is a dump. patch takes the file that Envoy starts with, or a ConfigMap that holds it.")
    if others:
        raise Problem(f"{name} holds {len(file.configs)} Envoy configs. Give patch one at a time.")
    if unseen := next(reachability.unseen_routes(Survey(config, options.clusters)), None):
        raise Problem(f"patch can't see every route of {unseen.place}. {unseen.danger} Add saltgate where they are.")
    return file, config, dry_run.take_out(config)


def apply_options(config: Config, options: Options) -> list[str]:
    """Adds saltgate to the config, and gives what the operator should know. `render` uses it too."""
    notes = apply_fixes(config, options.clusters, [processor.presence])  # the settings need a filter to stand in
    notes += settings.apply(Survey(config, options.clusters), options.settings)
    survey = Survey(config, options.clusters)
    if shipped.SIDECAR.name in survey.sidecars and not config.cluster(shipped.SIDECAR.name):
        sidecar.add_cluster(config)
    for cluster in config.clusters:
        if options.sidecars and cluster.name in survey.sidecars:
            sidecar.point(cluster, options.sidecars)
    notes += apply_fixes(config, options.clusters, FIXABLE)
    # These come last, so that it makes no difference whether an earlier run has added the rest.
    if options.logs_callers:
        usage.log_callers(Survey(config, options.clusters))
    if options.counts_usage:
        usage.count_tokens(Survey(config, options.clusters), options.usage_address)
    return notes + apply_fixes(config, options.clusters, usage.REQUIREMENTS)


def apply_fixes(config: Config, named: Sequence[str], requirements: Sequence[Requirement]) -> list[str]:
    """Fixes what each requirement finds, in their order, and gives the fixes' notes."""
    notes, survey = [], Survey(config, named)
    for requirement in requirements:
        for finding in dict.fromkeys(requirement(survey)):
            if finding.autofix:
                if note := finding.autofix():
                    notes.append(note)
                survey = Survey(config, named)
    return notes


def _changes(config: Config, named: Sequence[str], given: settings.Texts) -> Iterator[str]:
    for path in Survey(config, named).guarded:
        old = settings.read(path.saltgate.ext_proc.grpc_service.initial_metadata)
        for name, text in given.items():
            if old.get(name) != text:
                was = repr(old[name]) if name in old else "the sidecar's default"
                effect = " A new name changes every salt, so all caches start cold." if name == "deployment" else ""
                yield f"On {path.listener.place}, saltgate-{name} changes from {was} to {text!r}.{effect}"


def _require_prefix(survey: Survey, given: str | None) -> None:
    """Refuses a --path-prefix that no route serves.

    Each route's own rewrite decides its prefix, so the flag only says what the operator expects.
    """
    found = {path.settings.path_prefix for path in survey.guarded}
    if given and parse_setting("path-prefix", given) not in found:
        served = ", ".join(sorted(prefix or "/" for prefix in found))
        remedy = f"Match the prefix {given.rstrip('/')}/ in vLLM's route, and add prefix_rewrite: /."
        raise Problem(f"--path-prefix is {given!r}, but the routes serve vLLM under {served}. {remedy}")


def _still_open(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        if finding.level is Level.UNPROVEN:
            yield f"Unproven: {_told(finding)}"
    if warnings := dict.fromkeys(finding.rule for finding in findings if finding.level is Level.WARNING):
        yield f"`saltgate check` explains these warnings about the result: {', '.join(warnings)}."


def _told(finding: Finding) -> str:
    return f"{finding.rule}, at {finding.place!r}. {finding.danger} {finding.fix}"
