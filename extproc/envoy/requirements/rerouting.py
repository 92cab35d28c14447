"""A request's route can change on its way through the filters, and saltgate must follow it.

Envoy settles which filters run when it first matches a route. If an earlier filter then moves the request, saltgate
could run for another application, which would get the salt and vLLM's key, or fail to run for vLLM. What does follow
the new route is ext_proc's own `disabled` switch. So on such a listener saltgate is always in the chain, and that
switch turns it off for the other applications.
"""

from collections.abc import Iterator
from functools import partial

from extproc.check.findings import ERROR, WARNING, Finding, rule
from extproc.envoy import effects
from extproc.envoy.gate_forms import is_gate
from extproc.envoy.matching import earlier_matches, reads_marker
from extproc.envoy.model.common import HttpFilter
from extproc.envoy.model.filters import ExtProcPerRoute
from extproc.envoy.model.listeners import Manager
from extproc.envoy.model.other_filters import JsonToMetadata
from extproc.envoy.model.routes import FilterConfig, Layer
from extproc.envoy.requirements.filter_order import all_layers, can_run
from extproc.envoy.route_paths import (
    Filter,
    RoutePath,
    configured,
    is_in_chain,
    matches_of,
    running,
    with_every_override,
)
from extproc.envoy.survey import Survey

REROUTE_BEFORE = rule(
    "reroute-before",
    ERROR,
    "This filter can move a request to another route, but the first route decides whether saltgate and its gate run. "
    "So another application can get a salt and vLLM's key, or a request for vLLM is refused.",
    "Take `disabled` off saltgate's filter, and switch it off with an ExtProcPerRoute on the route table instead.",
)


def before_saltgate(survey: Survey) -> Iterator[Finding]:
    for guarded in {path.manager.place: path for path in survey.guarded}.values():
        saltgate, layers = guarded.saltgate.declared, all_layers(survey, guarded.manager)
        ours = [saltgate, *(later.declared for later in guarded.after if is_gate(later))]
        movers = [earlier for earlier in _filters_before(guarded.manager, saltgate, layers) if _reroutes(earlier)]
        paths = (path for path in survey.paths if path.manager.place == guarded.manager.place)
        if movers and any(_depends_on_the_start(path, declared) for path in paths for declared in ours):
            autofix = partial(_switch_by_route, survey, guarded.manager, saltgate)
            yield REROUTE_BEFORE.at(movers[0].declared, autofix=autofix)


def _filters_before(manager: Manager, saltgate: HttpFilter, layers: list[Layer]) -> Iterator[Filter]:
    for declared in manager.http_filters:
        if declared.place == saltgate.place:
            return
        if can_run(declared, layers):
            yield with_every_override(declared, layers)


def _reroutes(candidate: Filter) -> bool:
    return any(effects.of(config, effects.HTTP).reroutes for _, config in candidate.configs)


def _depends_on_the_start(path: RoutePath, declared: HttpFilter) -> bool:
    """Whether the filter would run on this path's route for some requests and not for others."""
    match = path.final
    if configured(declared, match.layers) is None:
        return False
    starts: list[tuple[Layer, ...]] = []
    for route in earlier_matches(match.host.routes, match.route):
        starts += [start.layers for start in matches_of(match.table, match.host, route)] if route else [()]
    return any(is_in_chain(declared, start) != is_in_chain(declared, match.layers) for start in starts)


def _switch_by_route(survey: Survey, manager: Manager, saltgate: HttpFilter) -> None:
    off = ExtProcPerRoute.new(disabled=True)
    for layer in all_layers(survey, manager):
        entry = layer.typed_per_filter_config.get(saltgate.name)
        if entry is not None and FilterConfig.of(entry).disabled:
            layer.typed_per_filter_config.put(saltgate.name, off)
    if saltgate.disabled:
        del saltgate.disabled
        for table in survey.config.tables_of(manager):
            if saltgate.name not in table.typed_per_filter_config:
                table.typed_per_filter_config.put(saltgate.name, off)


ROUTE_BY_BODY = rule(
    "route-by-body",
    WARNING,
    "A route depends on Envoy's own reading of the body. Its parser gives up on NaN, UTF-16 and half a surrogate "
    "pair, which vLLM takes, so such a request goes to the wrong cluster.",
    "To choose a cluster by the model, match on saltgate's marker, as envoy/examples/two-models.yaml does.",
)


def by_body(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        read = {matcher.filter for route in path.final.host.routes for matcher in route.match.dynamic_metadata}
        for earlier in path.before:
            parsers = [config for _, config in earlier.configs if JsonToMetadata.of(config)]
            if any(read.intersection(effects.of(config, effects.HTTP).namespaces) for config in parsers):
                yield ROUTE_BY_BODY.at(earlier.declared)


MARKER_ROUTE_UNUSED = rule(
    "marker-route-unused",
    ERROR,
    "Envoy chooses the route before the marker is set, so requests go to another cluster than this route means.",
    "Set route_cache_action: CLEAR on saltgate's ext_proc filter.",
)
ROUTE_SETTINGS_IGNORED = rule(
    "route-settings-ignored",
    ERROR,
    "This can't follow the marker. The route that matches before the marker is set decides which filters run, and "
    "gives the settings of saltgate and of the filters before it.",
    "Put it on the listener, or on a route that matches without the marker, such as by a path prefix.",
)


def by_marker(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        if reads_marker(path.route) and not path.matches_twice:
            yield MARKER_ROUTE_UNUSED.at(path.route, autofix=partial(match_twice, path))
        if path.is_rerouted:
            yield from _ignored_settings(path)


def match_twice(path: RoutePath) -> None:
    path.saltgate.ext_proc.route_cache_action = "CLEAR"


def _ignored_settings(path: RoutePath) -> Iterator[Finding]:
    is_early = True
    for declared in path.manager.http_filters:
        first, final = running(declared, path.first_layers), running(declared, path.final.layers)
        if bool(first) != bool(final) or (is_early and _overrides(first) != _overrides(final)):
            for match in filter(None, (path.first, path.final)):
                entries = [layer.typed_per_filter_config.get(declared.name) for layer in match.layers[2:]]
                if any(entries) and reads_marker(match.route):
                    yield ROUTE_SETTINGS_IGNORED.at([*filter(None, entries)][-1])
        is_early = is_early and not (first and first.is_saltgate)


def _overrides(candidate: Filter | None) -> list[object]:
    return [override.data for override in candidate.overrides] if candidate else []


REQUIREMENTS = (before_saltgate, by_body)
