"""saltgate's ext_proc filter runs on every route to vLLM, in the one mode in which Envoy waits for it and obeys it."""

from collections.abc import Iterator
from functools import partial

from extproc.check.findings import ERROR, WARNING, Finding, rule
from extproc.common.problem import Problem
from extproc.envoy import shipped
from extproc.envoy.matching import NAMESPACE
from extproc.envoy.model.common import HttpFilter
from extproc.envoy.model.filters import ExtProc, ExtProcOverrides, ExtProcPerRoute, ProcessingMode, Router
from extproc.envoy.model.listeners import Manager
from extproc.envoy.model.routes import FilterConfig, Layer
from extproc.envoy.requirements import sidecar
from extproc.envoy.requirements.filter_order import UNKNOWN_FILTER
from extproc.envoy.route_paths import Elsewhere, Filter, RoutePath, unwrapped
from extproc.envoy.survey import Survey

NO_SIDECAR = rule(
    "no-sidecar",
    ERROR,
    "This route can reach vLLM, and saltgate does not run on it: it is missing or disabled here.",
    "Turn saltgate on for the routes to vLLM, and for no others.",
)


def presence(survey: Survey) -> Iterator[Finding]:
    for path in survey.to_vllm:
        if path.runs_saltgate:
            continue
        if obstacle := _obstacle(survey, path):
            yield NO_SIDECAR.at(path.route, obstacle[0], fix=obstacle[1])
        else:
            yield NO_SIDECAR.at(path.route, autofix=partial(_turn_on, survey, path))


def _obstacle(survey: Survey, path: RoutePath) -> tuple[str, str] | None:
    """Why saltgate can't simply be turned on here, and what to do."""
    if path.destination is Elsewhere.ANY_CLUSTER:
        return "A cluster_header or a plugin chooses its cluster.", "Give the route a fixed cluster."
    if path.is_mirror:
        return "It mirrors requests to vLLM.", "Remove the mirror."
    if others := {cluster.name for cluster in path.route.route.weighted_clusters.clusters} - survey.engines:
        fix = f"If {min(others)} is vLLM too, add --cluster {min(others)}. If not, give it a route of its own."
        return f"It splits requests between vLLM and {min(others)}, which would get the salts.", fix
    if survey.named and path.destination not in survey.declared_engines:
        servers = set().union(*map(survey.servers, survey.ends_of(path)))
        named = survey.clusters_named(survey.declared_engines)
        twin = next((cluster.name for cluster in named if survey.servers(cluster) & servers), "vLLM")
        fix = f"Add --cluster {path.destination} to `saltgate patch`, or remove the route."
        return f"{path.destination} shares an address with {twin}.", fix
    return None


def saltgate_in(manager: Manager) -> HttpFilter | None:
    return next((declared for declared in manager.http_filters if Filter(declared).is_saltgate), None)


def _turn_on(survey: Survey, path: RoutePath) -> None:
    declared = saltgate_in(path.manager) or _add_filter(survey, path)
    overrides_on(path.route, declared)
    for cluster in path.route.route.weighted_clusters.clusters:
        if declared.name in cluster.typed_per_filter_config:
            overrides_on(cluster, declared)


def _add_filter(survey: Survey, path: RoutePath) -> HttpFilter:
    """Adds saltgate's filter, off until a route turns it on. It takes another listener's settings, if one has any."""
    filters = path.manager.http_filters
    if not filters or (filters[-1].typed_config and not Router.of(filters[-1].typed_config)):
        raise Problem(f"The last HTTP filter of {path.listener.place} is not the router, so saltgate has no place.")
    config = shipped.EXT_PROC.data
    if present := [other for other in survey.guarded if not other.settings.shadow]:
        config = config | {ExtProc.grpc_service.name: present[0].service.data}
    else:
        sidecar.add_cluster(survey.config)
    names = [declared.name for declared in filters]
    name = "saltgate.ext_proc" if shipped.EXT_PROC_FILTER.name in names else shipped.EXT_PROC_FILTER.name
    picker = survey.picker_of(path)
    index = names.index(picker.declared.name) if picker else len(filters) - 1
    filters.add({"name": name, "disabled": True, "typed_config": config}, index)
    return path.manager.http_filters[index]


def overrides_on(layer: Layer, saltgate: HttpFilter) -> ExtProcOverrides:
    """A route's own options for saltgate, to change. Having them turns the filter on there."""
    entry = layer.typed_per_filter_config.get(saltgate.name)
    if entry is None or FilterConfig.of(entry).disabled or not ExtProcPerRoute.of(unwrapped(entry)).overrides:
        layer.typed_per_filter_config.put(saltgate.name, ExtProcPerRoute.new(overrides={}))
    return ExtProcPerRoute.of(unwrapped(layer.typed_per_filter_config[saltgate.name])).overrides


FAILURE_MODE_ALLOW = rule(
    "failure-mode-allow", ERROR, "When the sidecar fails, the original body goes on.", "Set failure_mode_allow: false."
)
OBSERVABILITY_MODE = rule(
    "observability-mode", ERROR, "Envoy ignores the sidecar's replies, so the original body goes on.", "Remove it."
)
REPLIES_IGNORED = rule(
    "replies-ignored",
    ERROR,
    "Envoy ignores saltgate's refusals or its header changes.",
    "Remove disable_immediate_response and mutation_rules.",
)
HEADERS_HIDDEN = rule(
    "headers-hidden",
    ERROR,
    "saltgate can't obey or remove a header that it doesn't see, such as x-cache-scope.",
    "Remove forward_rules.",
)


def obedience(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        saltgate, config = path.saltgate, path.saltgate.ext_proc
        if (holder := saltgate.holder_of(ExtProc.failure_mode_allow)).failure_mode_allow:
            autofix = partial(ExtProc.failure_mode_allow.set, holder, False)
            yield FAILURE_MODE_ALLOW.at(holder, member=ExtProc.failure_mode_allow.name, autofix=autofix)
        if config.observability_mode:
            yield OBSERVABILITY_MODE.at(config, member=ExtProc.observability_mode.name)
        if config.disable_immediate_response:
            yield REPLIES_IGNORED.at(config, member=ExtProc.disable_immediate_response.name)
        if config.mutation_rules.disallow_all or config.mutation_rules.disallow_expression:
            yield REPLIES_IGNORED.at(config, member=ExtProc.mutation_rules.name)
        if config.forward_rules:
            yield HEADERS_HIDDEN.at(config.forward_rules)
        modifier = saltgate.holder_of(ExtProc.processing_request_modifier).processing_request_modifier
        for extension in filter(None, (modifier, config.on_processing_response)):
            yield UNKNOWN_FILTER.at(extension, "This extension stands between Envoy and the sidecar.")
        cluster = path.service.envoy_grpc.cluster_name
        if cluster != config.grpc_service.envoy_grpc.cluster_name and not cluster.startswith(NAMESPACE):
            yield UNKNOWN_FILTER.at(path.service, "This route calls another service in place of the listener's.")


BODY_MODE = rule(
    "body-mode",
    ERROR,
    "In any mode but BUFFERED, bytes can go on unrewritten. A route's mode replaces all of the listener's.",
    "Set request_body_mode: BUFFERED here.",
)
HEADER_MODE = rule(
    "header-mode", ERROR, "The headers go upstream before the decision.", "Set request_header_mode: SEND."
)
RESPONSE_HEADERS_SENT = rule(
    "response-headers-sent", WARNING, "Envoy may consult the sidecar on responses.", "Set response_header_mode: SKIP."
)


def modes(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        mode = path.saltgate.holder_of(ExtProc.processing_mode).processing_mode
        for is_wrong, broken, member, right in (
            (mode.request_body_mode != "BUFFERED", BODY_MODE, ProcessingMode.request_body_mode, "BUFFERED"),
            (mode.request_header_mode == "SKIP", HEADER_MODE, ProcessingMode.request_header_mode, "SEND"),
            (mode.response_header_mode != "SKIP", RESPONSE_HEADERS_SENT, ProcessingMode.response_header_mode, "SKIP"),
        ):
            if is_wrong:
                yield broken.at(mode, member=member.name, autofix=partial(member.set, mode, right))


REQUIREMENTS = (obedience, modes)
