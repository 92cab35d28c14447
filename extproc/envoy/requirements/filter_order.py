"""All that runs before and after saltgate is known to be harmless in its place. effects.py says what each does."""

import re
from collections.abc import Iterator, Sequence

from extproc.check.findings import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.envoy import effects
from extproc.envoy.effects import Effects
from extproc.envoy.matching import NAMESPACE
from extproc.envoy.message import Extension, Message
from extproc.envoy.model.common import HttpFilter
from extproc.envoy.model.filters import Router
from extproc.envoy.model.listeners import Manager
from extproc.envoy.model.routes import Layer
from extproc.envoy.requirements.identity import UNKNOWN_SOURCE
from extproc.envoy.route_paths import Elsewhere, RoutePath, with_every_override
from extproc.envoy.survey import Survey
from extproc.isolation import tokens
from extproc.isolation.headers import STEERING
from extproc.isolation.identity import KEY_HEADERS, Source

# These say where a request goes, what its body is, and what the client asked of the cache.
_READ_BY_SALTGATE = re.compile(":.*|host|content-.*|transfer-encoding|x-cache-.*")
_READ_BY_ENGINES = re.compile(f"{_READ_BY_SALTGATE.pattern}|{STEERING.pattern}|x-saltgate-caller")

UNKNOWN_FILTER = rule(
    "unknown-filter",
    UNPROVEN,
    "It may change the identity, the body or the route around saltgate.",
    "Read it. If it changes none of those, --accept it.",
)
MARKER_FORGED = rule(
    "marker-forged",
    ERROR,
    "This filter can set the marker that the gates trust.",
    "Give it another metadata namespace.",
)


def _in_any_place(where: Message, does: Effects, config: Extension) -> Iterator[Finding]:
    if NAMESPACE in does.namespaces:
        yield MARKER_FORGED.at(where)
    if does.is_unknown:
        yield UNKNOWN_FILTER.at(where, f"check doesn't know what this does ({config.family or 'no typed_config'}).")


DECOMPRESSOR = rule(
    "decompressor",
    WARNING,
    "It can cut a very compressible body short without an error.",
    "Turn it off for requests on the routes to vLLM.",
)


def _before(path: RoutePath, where: Message, config: Extension, table: effects.Table) -> Iterator[Finding]:
    does = effects.of(config, table)
    yield from _in_any_place(where, does, config)
    # Only an authenticator may write what saltgate takes an identity from.
    trusted = path.settings.envoys_sources
    if path.settings.reads_credentials:
        trusted += [Source("header", (name,)) for name in KEY_HEADERS]
    if isinstance(path.settings.tenant, tokens.Tokens):
        trusted.append(Source("metadata", (tokens.NAMESPACE,)))
    for source in trusted:
        if source.names[0] in {"header": does.sets, "metadata": does.namespaces}.get(source.kind, ()):
            yield UNKNOWN_SOURCE.at(where, f"This writes {source.names[0]}, which saltgate trusts.")
    for name in filter(_READ_BY_SALTGATE.fullmatch, does.headers):
        yield UNKNOWN_FILTER.at(where, f"This changes {name}, which saltgate reads.")
    if does.changes_body and not does.is_unknown:
        broken = DECOMPRESSOR if config.family == "decompressor" else UNKNOWN_FILTER
        yield broken.at(where)


REROUTE_AFTER = rule(
    "reroute-after",
    ERROR,
    "This filter can change the route, and saltgate has already applied the first route's settings.",
    "Move saltgate's ext_proc filter and its gate below it.",
)
BODY_CHANGE_AFTER = rule(
    "body-change-after",
    ERROR,
    "This filter changes the body after saltgate, which the gates can't see.",
    "Turn it off on the routes to vLLM, with typed_per_filter_config.",
)
CORS_AFTER = rule(
    "cors-after",
    WARNING,
    "saltgate answers a browser's preflight with 404.",
    "Move saltgate's ext_proc filter and its gate below the cors filter.",
)


def _after(where: Message, config: Extension) -> Iterator[Finding]:
    does = effects.of(config, effects.HTTP)
    yield from _in_any_place(where, does, config)
    for name in filter(_READ_BY_ENGINES.fullmatch, does.headers):
        yield UNKNOWN_FILTER.at(where, f"This changes {name}, which can undo saltgate's decision.")
    if does.reroutes:
        yield REROUTE_AFTER.at(where)
    if does.changes_body:
        yield BODY_CHANGE_AFTER.at(where)
    if config.kind.endswith(".cors.v3.Cors"):
        yield CORS_AFTER.at(where)


UPGRADE_BYPASS = rule(
    "upgrade-bypass",
    ERROR,
    "An upgrade with filters of its own skips saltgate and the listener's gate.",
    "Remove its filters, so that it runs the listener's, or serve its application on another listener.",
)


def on_the_way_to_vllm(survey: Survey) -> Iterator[Finding]:
    pickers = _pickers(survey)
    for path in survey.guarded:
        yield from (UPGRADE_BYPASS.at(upgrade) for upgrade in path.manager.upgrade_configs if upgrade.filters)
        for extensions, table in (
            (path.listener.listener_filters, effects.LISTENER),
            (path.chain.filters, effects.NETWORK),
            (path.manager.early_header_mutation_extensions, effects.EARLY_MUTATIONS),
        ):
            for extension in extensions:
                yield from _before(path, extension, extension.typed_config, table)
        for earlier in path.before:
            if earlier.declared.place not in pickers:
                for where, config in earlier.configs:
                    yield from _before(path, where, config, effects.HTTP)

        clusters = survey.ends_of(path)
        upstream = [declared for cluster in clusters for declared in cluster.http_options.http_filters]
        upstream += [declared for later in path.after for declared in Router.of(later.config).upstream_http_filters]
        for later in (*path.after, *(with_every_override(declared, path.final.layers) for declared in upstream)):
            if later.declared.place not in pickers:
                for where, config in later.configs:
                    yield from _after(where, config)
        for cluster in clusters:
            for extension in cluster.filters:
                config = extension.typed_config
                yield from _in_any_place(extension, effects.of(config, effects.NETWORK), config)


def _pickers(survey: Survey) -> set[str]:
    """The places of the endpoint pickers, which picker.py judges."""
    return {picker.declared.place for picker in map(survey.picker_of, survey.guarded) if picker}


def in_the_router(survey: Survey) -> Iterator[Finding]:
    """Judges what stands on the route itself. The router applies it, and so it comes after saltgate."""
    for path in survey.guarded:
        action = path.route.route
        for layer in path.final.layers:
            for added in layer.request_headers_to_add:
                if _READ_BY_ENGINES.fullmatch(name := added.header.key.lower()):
                    yield UNKNOWN_FILTER.at(added, f"This changes {name}, which can undo saltgate's decision.")
        replies = [added for layer in path.final.layers for added in layer.response_headers_to_add]
        for part in (*replies, path.manager.local_reply_config):
            if effects.shows_the_key([part]):
                yield UNKNOWN_FILTER.at(part, "This may show vLLM's key to the client.")
        if action.internal_redirect_policy or action.internal_redirect_action:
            yield UNKNOWN_FILTER.at(action, "Envoy may send the rewritten request on to another route.")
        for upgrade in action.upgrade_configs:
            if upgrade.connect_config:
                yield UNKNOWN_FILTER.at(upgrade, "Envoy may send the body to vLLM as raw bytes.")
        for mirror in path.final.mirrors:
            if mirror.request_headers_mutations:
                yield UNKNOWN_FILTER.at(mirror, "This changes the mirrored request after saltgate.")


def on_replying_routes(survey: Survey) -> Iterator[Finding]:
    """Finds filters that could move a request to vLLM from a route that has saltgate and replies by itself."""
    for path in survey.paths:
        if path.runs_saltgate and path.destination is Elsewhere.REPLY:
            for where, config in (pair for later in path.after for pair in later.configs):
                if effects.of(config, effects.HTTP).reroutes:
                    yield REROUTE_AFTER.at(where)


def on_other_routes(survey: Survey) -> Iterator[Finding]:
    """Judges the filters that are on for any other route of a listener that serves vLLM.

    Envoy picks a request's filters by its first route. If a filter then moves it to vLLM's route, those all run.
    """
    judged_elsewhere = {path.saltgate.declared.place for path in survey.guarded} | _pickers(survey)
    by_identity = {(path.manager.place, path.settings.tenant, path.settings.user): path for path in survey.guarded}
    for path in by_identity.values():
        layers, filters = all_layers(survey, path.manager), path.manager.http_filters
        position = [declared.place for declared in filters].index(path.saltgate.declared.place)
        configs = [
            (index < position, where, config)
            for index, declared in enumerate(filters)
            if declared.place not in judged_elsewhere and can_run(declared, layers)
            for where, config in with_every_override(declared, layers).configs
        ]
        # A later filter moves only requests that saltgate has passed, on the routes that are judged above.
        reroutes = any(is_earlier and effects.of(config, effects.HTTP).reroutes for is_earlier, _, config in configs)
        for is_earlier, where, config in configs:
            if not reroutes:
                yield from _in_any_place(where, effects.of(config, effects.HTTP), config)
            elif is_earlier:
                yield from _before(path, where, config, effects.HTTP)
            else:
                yield from _after(where, config)


def all_layers(survey: Survey, manager: Manager) -> list[Layer]:
    layers: list[Layer] = []
    for table in survey.config.tables_of(manager):
        layers.append(table)
        for host in table.virtual_hosts:
            layers.append(host)
            for route in host.routes:
                layers += [route, *route.route.weighted_clusters.clusters]
    return layers


def can_run(declared: HttpFilter, layers: Sequence[Layer]) -> bool:
    return not declared.disabled or any(declared.name in layer.typed_per_filter_config for layer in layers)


REQUIREMENTS = (on_the_way_to_vllm, in_the_router, on_replying_routes, on_other_routes)
