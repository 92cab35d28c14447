"""Writes the operator's wishes into a config, applies the mend of each finding, and has `check` judge the result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from extproc.address import Address
from extproc.envoy import dry_run
from extproc.envoy.check import check
from extproc.envoy.config import Config, ConfigFile
from extproc.envoy.requirements import MENDABLE, Requirement, processor, reachability, settings, sidecar, usage
from extproc.envoy.survey import Survey
from extproc.findings import Finding, Level
from extproc.isolation.settings import parse_setting
from extproc.problem import Problem
from extproc.yamltext.reading import copied

_MOST_ROUNDS = 5


@dataclass(frozen=True)
class Wish:
    clusters: Sequence[str]
    sidecars: Sequence[Address] = ()
    """Without any, the config's own stay, or else envoy.yaml's socket."""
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


def patch(content: bytes, name: str, wish: Wish) -> Patched:
    """A dry run is refused wherever the real one would be, and rehearses exactly its settings."""
    file, config, rehearsed = _open(content, name, wish)
    on_listeners = {key: text for key, text in wish.settings.items() if key != "path-prefix"}
    notes = [*_changes(config, wish.clusters, on_listeners)]
    notes += fulfil(config, replace(wish, settings={**rehearsed, **on_listeners}))
    enforcing = file.content()
    findings = check(ConfigFile(enforcing, name).configs[0], wish.clusters)
    if errors := [finding for finding in findings if finding.level is Level.ERROR]:
        reasons = "".join(f"\n  {_told(error)}" for error in errors)
        raise Problem(f"The result would not be safe. Mend this first:{reasons}")
    _require_prefix(Survey(config, wish.clusters), wish.settings.get("path-prefix"))
    if not wish.is_dry_run:
        return Patched(enforcing, [*dict.fromkeys(notes), *_still_open(findings)])
    file, unenforced, _ = _open(content, name, wish)
    dry_run.add(Survey(unenforced, wish.clusters), Survey(config, wish.clusters))
    note = "This is a dry run, and nothing is enforced. What follows is about the config without --shadow."
    return Patched(file.content(), [note, *_still_open(findings)])


def _open(content: bytes, name: str, wish: Wish) -> tuple[ConfigFile, Config, settings.Texts]:
    """Takes a dry run out, and gives the settings that it had."""
    file = ConfigFile(content, name)
    config, *others = file.configs
    if config.dump:
        raise Problem(f"{name} is a dump. patch takes the file that Envoy starts with, or a ConfigMap that holds it.")
    if others:
        raise Problem(f"{name} holds {len(file.configs)} Envoy configs. Give patch one at a time.")
    if unseen := next(reachability.unseen_routes(Survey(config, wish.clusters)), None):
        raise Problem(f"patch can't see every route of {unseen.place}. {unseen.danger} Add saltgate where they are.")
    return file, config, dry_run.take_out(config)


def fulfil(config: Config, wish: Wish) -> list[str]:
    """Changes the config, and gives what the operator should know. `up` uses it too."""
    notes = mend(config, wish.clusters, [processor.presence])
    notes += settings.apply(Survey(config, wish.clusters), wish.settings)
    survey = Survey(config, wish.clusters)
    for cluster in survey.clusters_named(survey.sidecars) if wish.sidecars else ():
        sidecar.point(cluster, wish.sidecars)
    notes += mend(config, wish.clusters, MENDABLE)
    # These come last, so that it makes no difference whether an earlier run has added the rest.
    if wish.logs_callers:
        usage.log_callers(Survey(config, wish.clusters))
    if wish.counts_usage:
        usage.count_tokens(Survey(config, wish.clusters), wish.usage_address)
    return notes + mend(config, wish.clusters, usage.REQUIREMENTS)


def mend(config: Config, named: Sequence[str], requirements: Sequence[Requirement]) -> list[str]:
    """One mend can bring another finding to light, so it goes on until nothing changes."""
    notes: list[str] = []
    for _ in range(_MOST_ROUNDS):
        before, survey = copied(config.bootstrap.data), Survey(config, named)
        for requirement in requirements:
            if mends := [finding.mend for finding in dict.fromkeys(requirement(survey)) if finding.mend]:
                notes += filter(None, [apply() for apply in mends])
                survey = Survey(config, named)
        if config.bootstrap.data == before:
            break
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
    """Each route's own rewrite decides its prefix, so the flag only says what the operator expects."""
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
