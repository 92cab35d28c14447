"""The dry run: each route to vLLM also sends a copy of its requests to a listener inside Envoy.

    route to vLLM --mirror--> buffer --> ext_proc (saltgate) --> a reply that nobody reads

That listener has no port and no route to any cluster, and Envoy never waits for a mirror's reply. A copy has only
headers and a body. So an identity from metadata or a certificate is written into a header of the copy alone.
"""

import json

from extproc.common.problem import Problem
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.message import TYPE_URL, Json
from extproc.envoy.model.common import EXTENSIONS
from extproc.envoy.model.filters import ExtProc, ExtProcPerRoute
from extproc.envoy.model.listeners import Manager
from extproc.envoy.requirements import path_prefix, settings
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.isolation.identity import KEY_HEADERS, Source
from extproc.isolation.settings import PREFIX, REHEARSAL_HEADERS, Settings
from extproc.isolation.tokens import Tokens
from extproc.yamltext.reading import copied

NAME = "saltgate-shadow"
_INTERNAL = {
    "name": "saltgate.internal_listener",
    "typed_config": {"@type": f"{TYPE_URL}{EXTENSIONS}bootstrap.internal_listener.v3.InternalListener"},
}
_ENDPOINT = {"endpoint": {"address": {"envoy_internal_address": {"server_listener_name": NAME}}}}
_CLUSTER = {"name": NAME, "load_assignment": {"cluster_name": NAME, "endpoints": [{"lb_endpoints": [_ENDPOINT]}]}}
# A mirror that stops reading holds the live upload back. This filter reads on, whatever the sidecar does.
_BUFFER = {
    "name": "envoy.filters.http.buffer",
    "typed_config": {
        "@type": f"{TYPE_URL}{EXTENSIONS}filters.http.buffer.v3.Buffer",
        "max_request_bytes": int(shipped.MANAGER.http2_protocol_options.initial_stream_window_size),
    },
}


def add(survey: Survey, enforced: Survey) -> None:
    """Adds the dry run. `enforced` is the same config as `patch` would leave it without --shadow."""
    if survey.guarded:
        raise Problem(
            f"saltgate is already enforced on {survey.guarded[0].listener.place}. --shadow can't turn it off."
        )
    production, bootstrap = enforced.guarded[0], survey.config.bootstrap
    mirror = _mirror(production.settings)
    for path in survey.to_vllm:
        _require_visible_identity(path, production.settings)
        for policy in (*(own.data for own in path.final.mirrors), mirror):  # a route's own replace its virtual host's
            path.route.route.request_mirror_policies.add(policy)
    for cluster in enforced.clusters_named(enforced.sidecars):
        if outdated := survey.config.cluster(cluster.name):
            bootstrap.static_resources.clusters.discard(outdated)
        bootstrap.static_resources.clusters.add(cluster.data)
    bootstrap.static_resources.listeners.add(_listener(production, enforced))
    bootstrap.static_resources.clusters.add(_CLUSTER)
    if not any(extension.typed_config.family == "internal_listener" for extension in bootstrap.bootstrap_extensions):
        bootstrap.bootstrap_extensions.add(_INTERNAL)


def take_out(config: Config) -> settings.Texts:
    """Removes a dry run, all but the sidecar's cluster, and gives the settings that it had."""
    texts: dict[str, str] = {}
    for path in Survey(config).paths:
        action = path.route.route
        if path.listener.name == NAME and path.runs_saltgate:
            texts = settings.read(path.service.initial_metadata)
        for ours in [mirror for mirror in action.request_mirror_policies if mirror.cluster == NAME]:
            action.request_mirror_policies.discard(ours)
            inherited = path.final.host.request_mirror_policies or path.final.table.request_mirror_policies
            if [mirror.data for mirror in action.request_mirror_policies] == [mirror.data for mirror in inherited]:
                del action.request_mirror_policies
    bootstrap, static = config.bootstrap, config.bootstrap.static_resources
    for listener in [listener for listener in static.listeners if listener.name == NAME]:
        static.listeners.discard(listener)
    if cluster := config.cluster(NAME):
        static.clusters.discard(cluster)
    for extension in bootstrap.bootstrap_extensions:
        if extension.name == _INTERNAL["name"] and not any(other.internal_listener for other in static.listeners):
            bootstrap.bootstrap_extensions.discard(extension)
    return {name: text for name, text in texts.items() if name not in ("shadow", "path-prefix")}


def _mirror(production: Settings) -> Json:
    mutations: list[Json] = []
    for header, source in zip(REHEARSAL_HEADERS, (production.tenant, production.user), strict=True):
        if isinstance(source, Source) and source.kind != "header":
            mutations += [{"remove": header}, {"append": {"header": {"key": header, "value": _expression(source)}}}]
    return {"cluster": NAME} | ({"request_headers_mutations": mutations} if mutations else {})


def _expression(source: Source) -> str:
    """The format string that reads an id from this source. Like the sidecar, it takes only a string."""
    keys = "".join(f"[{json.dumps(name, ensure_ascii=False)}]" for name in source.names)
    value = f"metadata.filter_metadata{keys}" if source.kind == "metadata" else source.names[0]
    return f"%CEL(type({value}) == string ? {value} : '')%"


def _require_visible_identity(path: RoutePath, production: Settings) -> None:
    if isinstance(production.tenant, Tokens):
        raise Problem("--shadow can't show who calls with --tenant token. Name the claim as a metadata: source.")
    needed = {source.names[0] for source in production.envoys_sources if source.kind == "header"}
    needed |= set() if production.tenant else set(KEY_HEADERS)
    for layer in path.final.layers:
        added = [option.header.key for option in layer.request_headers_to_add]
        if changed := needed & {name.lower() for name in (*added, *layer.request_headers_to_remove)}:
            raise Problem(f"--shadow can't show who calls: {layer.place} changes {min(changed)} before it is mirrored.")


def _listener(production: RoutePath, enforced: Survey) -> Json:
    config = ExtProc(copied(shipped.EXT_PROC.data), shipped.EXT_PROC.position)
    config.grpc_service = production.service.data
    settings.write(config.grpc_service.initial_metadata, {"path-prefix": "none", "shadow": "true"})
    del config.grpc_service.retry_policy  # with the sidecar down, drop each copy at once
    # Envoy mirrors a request after it has rewritten the path, so only a root path of vLLM's own is still there.
    roots = {path.settings.path_prefix for path in enforced.guarded if not path_prefix.is_rewritten(path.route)}
    routes = [_route(root) for root in sorted(roots | {""}, reverse=True)]
    manager = Manager.new(
        stat_prefix="saltgate_shadow",
        route_config={"virtual_hosts": [{"name": NAME, "domains": ["*"], "routes": routes}]},
        http_filters=[
            _BUFFER,
            shipped.EXT_PROC_FILTER.data | {"typed_config": config.data},
            shipped.ROUTER_FILTER.data,
        ],
    )
    chain = {"filters": [shipped.NETWORK_FILTER.data | {"typed_config": manager}]}
    return {"name": NAME, "internal_listener": {}, "filter_chains": [chain]}


def _route(root: str) -> Json:
    route: Json = {"match": {"prefix": f"{root}/"}, "direct_response": {"status": 204}}
    if root:
        overrides = {"grpc_initial_metadata": [{"key": f"{PREFIX}path-prefix", "value": root}]}
        route["typed_per_filter_config"] = {shipped.EXT_PROC_FILTER.name: ExtProcPerRoute.new(overrides=overrides)}
    return route
