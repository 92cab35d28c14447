"""Makes the changes in order, and has `check` judge the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from extproc.address import Address
from extproc.audit.check import config
from extproc.audit.check.rules import Finding, Level
from extproc.audit.check.run import check
from extproc.patch import blocks, clusters, listeners, routes, settings, shadow, survey
from extproc.patch.document import Document
from extproc.patch.splice import written
from extproc.patch.tree import Json, inside, named
from extproc.problem import Problem


@dataclass(frozen=True)
class Wish:
    clusters: Sequence[str]
    sidecars: Sequence[Address]
    """Without any, the config's own stay, or else envoy.yaml's socket."""
    settings: settings.Texts
    shadow: bool


@dataclass(frozen=True)
class Patched:
    content: bytes
    notes: Sequence[str]
    """What the operator should know."""


@dataclass(frozen=True)
class _Start:
    fronts: list[survey.Front]
    sidecar: str
    """The name of its cluster."""
    settings: settings.Texts
    """For a listener that gets saltgate now: those of the saltgate that is there, or else envoy.yaml's."""


def patch(content: bytes, wish: Wish) -> Patched:
    """A dry run is refused wherever the real one would be."""
    document, dry = Document(content), Document(content)
    if not isinstance(document.data, dict) or not document.data.keys() & {"static_resources", "dynamic_resources"}:
        raise Problem("This is not an Envoy bootstrap. patch takes the file that Envoy starts with, not a dump of it.")
    try:
        if wish.shadow:
            _shadow(dry.data, wish)
        notes = list(dict.fromkeys(_enforce(document.data, wish)))
    except (AttributeError, KeyError, TypeError, ValueError):
        _check(content, wish)  # it names the place
        raise Problem("patch can't read a part of this config. See whether `envoy --mode validate` takes it.") from None
    enforcing = written(document)
    findings = _check(enforcing, wish)
    if errors := [each for each in findings if each.level is Level.ERROR]:
        reasons = "".join(f"\n  {_told(each)}" for each in errors)
        raise Problem(f"The result would not be safe. Mend this first:{reasons}")
    if wish.shadow:
        notes = ["This is a dry run, and nothing is enforced. What follows is about the config without --shadow."]
    return Patched(written(dry) if wish.shadow else enforcing, [*notes, *_open(findings)])


def _start(bootstrap: Json, wish: Wish) -> _Start:
    """Takes a dry run out, and leaves the sidecar's cluster in."""
    present = [found for _, _, manager in survey.managers(bootstrap) if (found := settings.saltgate_in(manager))]
    model = present[0] if present else blocks.EXT_PROC
    sidecar = inside(model, "typed_config", "grpc_service", "envoy_grpc").get("cluster_name")
    if not sidecar:
        raise Problem("The config's saltgate filter does not call the sidecar with envoy_grpc, as patch needs it to.")
    if not present and named(survey.resources(bootstrap, "clusters"), sidecar):
        raise Problem(f"The config already has a cluster named {sidecar!r}, which the sidecar needs. Rename it.")
    shadow.take_out(bootstrap)
    if not (fronts := survey.fronts(bootstrap, wish.clusters)):
        raise Problem(f"No HTTP route leads to {' or '.join(map(repr, wish.clusters))}, so saltgate has no place.")
    clusters.add_sidecar(bootstrap, sidecar, wish.sidecars)
    return _Start(fronts, sidecar, _for_a_listener(settings.of_filter(model)))


def _for_a_listener(texts: settings.Texts) -> dict[str, str]:
    return {name: text for name, text in texts.items() if name not in ("path-prefix", "shadow")}


def _shadow(bootstrap: Json, wish: Wish) -> None:
    start = _start(bootstrap, wish)
    shadow.add(bootstrap, start.fronts, start.sidecar, {**start.settings, **wish.settings})


def _enforce(bootstrap: Json, wish: Wish) -> Iterator[str]:
    """Yields what the operator should know."""
    start, given, pinned = _start(bootstrap, wish), _for_a_listener(wish.settings), set[str]()
    for front in start.fronts:
        if old := settings.saltgate_in(front.manager):
            yield from _changes(front, old, given)
        ext_proc = listeners.add_filters(front, start.sidecar, start.settings, given)
        listeners.strip_identity_headers(front, settings.of_filter(ext_proc))
        yield from listeners.add_limits(front)
        listeners.add_manners(front)
        for route in front.routes:
            routes.turn_on(front, route, ext_proc, wish.settings.get("path-prefix"))
            stores = routes.is_pinned(route, ext_proc)
            pinned |= route.clusters if stores else set()
            routes.add_limits_and_affinity(front, route, stores)
            routes.add_reply_headers(route)
            for name, text in settings.of_route(route, ext_proc).items():
                if given.get(name, text) != text:
                    yield f"The {route.place} keeps its own saltgate-{name}, {text!r}."
    for name in wish.clusters:
        cluster = named(survey.resources(bootstrap, "clusters"), name)
        clusters.add_gate(cluster)
        clusters.add_limits_and_affinity(cluster, name in pinned)


def _changes(front: survey.Front, ext_proc: Json, given: settings.Texts) -> Iterator[str]:
    old = settings.of_filter(ext_proc)
    for name, text in given.items():
        if old.get(name) != text:
            was = repr(old[name]) if name in old else "the sidecar's default"
            effect = " A new name changes every salt, so all caches start cold." if name == "deployment" else ""
            yield f"On {front.place}, saltgate-{name} changes from {was} to {text!r}.{effect}"


def _open(findings: Sequence[Finding]) -> Iterator[str]:
    for each in findings:
        if each.level is Level.UNPROVEN:
            yield f"Unproven: {_told(each)}"
    if warnings := dict.fromkeys(each.rule for each in findings if each.level is Level.WARNING):
        yield f"`saltgate check` explains these warnings about the result: {', '.join(warnings)}."


def _told(finding: Finding) -> str:
    return f"{finding.rule}, at {finding.place!r}. {finding.danger} {finding.fix}"


def _check(content: bytes, wish: Wish) -> list[Finding]:
    return [finding for each in config.read(content, "The config") for finding in check(each, wish.clusters)]
