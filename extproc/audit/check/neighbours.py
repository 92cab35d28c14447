"""Whether all that runs before and after saltgate is known to be harmless in its place."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from extproc.audit.check import effects, sources
from extproc.audit.check.config import Config
from extproc.audit.check.effects import Effects
from extproc.audit.check.matching import NAMESPACE
from extproc.audit.check.rules import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.audit.check.view import View
from extproc.audit.check.ways import Filter, Way, anywhere, upstream_filters
from extproc.isolation.headers import STEERING

# These say where a request goes, what its body is, and what the client asked of the cache.
_READ_BY_SALTGATE = re.compile(":.*|host|content-.*|transfer-encoding|x-cache-.*")
# In some engines and routers these outrank the body's salt, or name another host.
_READ_BY_ENGINES = re.compile(_READ_BY_SALTGATE.pattern + "|" + STEERING.pattern)

UNKNOWN_FILTER = rule(
    "unknown-filter",
    UNPROVEN,
    "It may change the identity, the body or the route around saltgate.",
    "Read it. If it changes none of those, --accept it. An endpoint picker must come after saltgate.",
)
MARKER_FORGED = rule(
    "marker-forged",
    ERROR,
    "This filter can set the marker that the gates trust.",
    "Give it another metadata namespace.",
)


def _in_any_place(where: View, does: Effects, config: View) -> Iterator[Finding]:
    if NAMESPACE in does.namespaces:
        yield MARKER_FORGED.at(where)
    if does.unknown:
        yield UNKNOWN_FILTER.at(where, f"check doesn't know what this does ({config.extension or 'no typed_config'}).")


DECOMPRESSOR = rule(
    "decompressor",
    WARNING,
    "It can cut a very compressible body short without an error.",
    "Turn it off for requests on the routes to vLLM.",
)


def _before(way: Way, where: View, config: View, table: effects.Table) -> Iterator[Finding]:
    does = effects.of(config, table)
    yield from _in_any_place(where, does, config)
    yield from sources.writes(way, where, does)
    for name in filter(_READ_BY_SALTGATE.fullmatch, (*does.sets, *does.vouches, *does.removes)):
        yield UNKNOWN_FILTER.at(where, f"This changes {name}, which saltgate reads.")
    if does.changes_body and not does.unknown:
        yield DECOMPRESSOR.at(where) if config.extension == "decompressor" else UNKNOWN_FILTER.at(where)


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


def _after(where: View, config: View) -> Iterator[Finding]:
    does = effects.of(config, effects.HTTP)
    yield from _in_any_place(where, does, config)
    for name in filter(_READ_BY_ENGINES.fullmatch, (*does.sets, *does.vouches, *does.removes)):
        yield UNKNOWN_FILTER.at(where, f"This changes {name}, which can undo saltgate's decision.")
    if does.reroutes:
        yield REROUTE_AFTER.at(where)
    if does.changes_body:
        yield BODY_CHANGE_AFTER.at(where)
    if config.extension == "cors" and config.kind.endswith(".Cors"):
        yield CORS_AFTER.at(where)


UPGRADE_BYPASS = rule(
    "upgrade-bypass",
    ERROR,
    "An upgrade with filters of its own skips saltgate and the listener's gate.",
    "Remove its filters, so that it runs the listener's, or serve its application on another listener.",
)


def on_way(way: Way, clusters: Sequence[View]) -> Iterator[Finding]:
    """`clusters` are those that the way may end on."""
    yield from (UPGRADE_BYPASS.at(each) for each in way.manager.upgrade_configs if each.filters)
    for declared, table in (
        (way.listener.listener_filters, effects.LISTENER),
        (way.chain.filters, effects.NETWORK),
        (way.manager.early_header_mutation_extensions, effects.EARLY_MUTATIONS),
    ):
        for each in declared:
            yield from _before(way, each, each.typed_config, table)
    for where, config in (pair for each in way.before for pair in each.configs):
        yield from _before(way, where, config, effects.HTTP)

    upstream = [each for cluster in clusters for each in upstream_filters(cluster)]
    for router in (each.config for each in way.after if each.config.extension == "router"):
        upstream += router.upstream_http_filters
    for each in (*way.after, *(anywhere(declared, way.layers) for declared in upstream)):
        for where, config in each.configs:
            yield from _after(where, config)
    for each in (each for cluster in clusters for each in cluster.filters):
        yield from _in_any_place(each, effects.of(each.typed_config, effects.NETWORK), each.typed_config)
    yield from _route(way)


def _route(way: Way) -> Iterator[Finding]:
    """The router applies these, so they come after saltgate."""
    for layer in way.layers:
        for added in layer.request_headers_to_add:
            if _READ_BY_ENGINES.fullmatch(name := added.header.key.lower()):
                yield UNKNOWN_FILTER.at(added, f"This changes {name}, which can undo saltgate's decision.")
        for added in layer.response_headers_to_add:
            if effects.shows_the_key([added]):
                yield UNKNOWN_FILTER.at(added, "This may show vLLM's key to the client.")
    action = way.route.route
    if action.internal_redirect_policy or action.has("internal_redirect_action"):
        yield UNKNOWN_FILTER.at(action, "Envoy may send the rewritten request on to another route.")
    for each in (each for each in action.upgrade_configs if each.connect_config):
        yield UNKNOWN_FILTER.at(each, "Envoy may send the body to vLLM as raw bytes.")
    for holder in (*way.layers[:2], action):
        for each in (each for each in holder.request_mirror_policies if each.request_headers_mutations):
            yield UNKNOWN_FILTER.at(each, "This changes the mirrored request after saltgate.")
    if effects.shows_the_key([way.manager.local_reply_config]):
        yield UNKNOWN_FILTER.at(way.manager.local_reply_config, "This may show vLLM's key to the client.")


def on_reply(way: Way) -> Iterator[Finding]:
    """For a route that has saltgate and gives a reply of its own, unless a later filter moves the request to vLLM."""
    for where, config in (pair for each in way.after for pair in each.configs):
        if effects.of(config, effects.HTTP).reroutes:
            yield REROUTE_AFTER.at(where)


def on_other_routes(config: Config, guarded: Sequence[Way]) -> Iterator[Finding]:
    """Envoy picks a request's filters by its first route. If a filter then moves it to vLLM's route, those all run."""
    ours = {way.saltgate.declared.place for way in guarded}
    for way in {(way.manager.place, way.settings().tenant, way.settings().user): way for way in guarded}.values():
        layers = list(_all_layers(config.tables_of(way.manager)))
        filters = [anywhere(each, layers) for each in way.manager.http_filters]
        others = [each for each in filters if each.declared.place not in ours and _can_run(each, layers)]
        earlier = list(takewhile(way.saltgate.declared.place.__ne__, (each.declared.place for each in filters)))
        # A later filter moves only requests that saltgate has passed, on the routes that on_way and on_reply judge.
        configs = [own for each in others if each.declared.place in earlier for _, own in each.configs]
        reroutes = any(effects.of(own, effects.HTTP).reroutes for own in configs)
        for each in others:
            for where, own in each.configs:
                if not reroutes:
                    yield from _in_any_place(where, effects.of(own, effects.HTTP), own)
                elif each.declared.place in earlier:
                    yield from _before(way, where, own, effects.HTTP)
                else:
                    yield from _after(where, own)


def _all_layers(tables: Sequence[View]) -> Iterator[View]:
    for table in tables:
        yield table
        for host in table.virtual_hosts:
            yield host
            for route in host.routes:
                yield from (route, *route.route.weighted_clusters.clusters)


def _can_run(candidate: Filter, layers: Sequence[View]) -> bool:
    name = candidate.declared.name
    return not candidate.declared.disabled or any(name in layer.typed_per_filter_config for layer in layers)
