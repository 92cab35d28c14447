"""The dry run: each route to vLLM also sends a copy of its requests to a listener inside Envoy.

    route to vLLM --mirror--> buffer --> ext_proc (saltgate) --> a reply that nobody reads

That listener has no port and no route to any cluster, and Envoy never waits for a mirror's reply.
"""

from collections.abc import Sequence

from extproc.patch import blocks, listeners, settings
from extproc.patch.survey import MIRRORS, Front, Route, managers, resources, routes_of
from extproc.patch.tree import Json, insert, inside, kind, listed, named, remove
from extproc.problem import Problem

NAME = "saltgate-shadow"
_MIRROR = {"cluster": NAME}
_INTERNAL = {
    "name": "saltgate.internal_listener",
    "typed_config": {"@type": blocks.TYPE + "bootstrap.internal_listener.v3.InternalListener"},
}
_ENDPOINT = {"endpoint": {"address": {"envoy_internal_address": {"server_listener_name": NAME}}}}
_CLUSTER = {"name": NAME, "load_assignment": {"cluster_name": NAME, "endpoints": [{"lb_endpoints": [_ENDPOINT]}]}}
# A mirror that stops reading holds the live upload back. This filter reads on, whatever the sidecar does.
_BUFFER = {
    "name": "envoy.filters.http.buffer",
    "typed_config": {"@type": blocks.TYPE + "filters.http.buffer.v3.Buffer", "max_request_bytes": blocks.LARGEST_BODY},
}


def add(bootstrap: Json, fronts: Sequence[Front], sidecar: str, texts: settings.Texts) -> None:
    for front in fronts:
        if settings.saltgate_in(front.manager):
            raise Problem(f"saltgate is already enforced on {front.place}, and --shadow does not turn it off.")
        for route in front.routes:
            _require_visible_identity(route, texts)
            for mirror in (*route.mirrors, _MIRROR):  # a route's own mirrors replace those of its virtual host
                insert(route.action, MIRRORS, mirror)
    # Envoy mirrors a request after it has rewritten the path.
    insert(bootstrap["static_resources"], "listeners", _listener(sidecar, {**texts, "path-prefix": "none"}))
    insert(bootstrap["static_resources"], "clusters", _CLUSTER)
    if not any(kind(each) == kind(_INTERNAL) for each in listed(bootstrap, "bootstrap_extensions")):
        insert(bootstrap, "bootstrap_extensions", _INTERNAL)


def take_out(bootstrap: Json) -> None:
    """Leaves the sidecar's cluster."""
    for place, _, manager in managers(bootstrap):
        for route in routes_of(place, manager):
            if _MIRROR in (own := listed(route.action, MIRRORS)):
                copied = own == [*route.inherited_mirrors, _MIRROR]
                remove(route.action, MIRRORS, own if copied else [_MIRROR])
    for field in ("listeners", "clusters"):
        remove(bootstrap["static_resources"], field, filter(None, [named(resources(bootstrap, field), NAME)]))
    if not any("internal_listener" in each for each in resources(bootstrap, "listeners")):
        remove(bootstrap, "bootstrap_extensions", [_INTERNAL])


def _require_visible_identity(route: Route, texts: settings.Texts) -> None:
    needed = {"authorization", "x-api-key"} if texts.get("tenant", "api-key") == "api-key" else set()
    for source in settings.sources(texts):
        if source.kind != "header":
            raise Problem(
                "--shadow can't show identities that come from metadata or a client certificate, because a mirrored "
                "request has only its headers and its body. Try this config on a second Envoy instead."
            )
        needed.add(source.names[0])
    for layer in (*route.layers, *route.weighted):
        added = [inside(each, "header").get("key", "") for each in listed(layer, "request_headers_to_add")]
        if changed := needed & {name.lower() for name in (*added, *listed(layer, "request_headers_to_remove"))}:
            raise Problem(
                f"--shadow can't show who calls: the {route.place} changes {min(changed)} before Envoy mirrors it."
            )


def _listener(sidecar: str, texts: settings.Texts) -> Json:
    config = listeners.new(sidecar, {**texts, "shadow": "true"})
    del config["grpc_service"]["retry_policy"]  # with the sidecar down, drop each copy at once
    route = {"match": {"prefix": "/"}, "direct_response": {"status": 204}}
    manager = {
        "@type": blocks.MANAGER["@type"],
        "stat_prefix": "saltgate_shadow",
        "route_config": {"virtual_hosts": [{"name": NAME, "domains": ["*"], "routes": [route]}]},
        "http_filters": [_BUFFER, blocks.EXT_PROC | {"typed_config": config}, blocks.ROUTER],
    }
    return {
        "name": NAME,
        "internal_listener": {},
        "filter_chains": [{"filters": [blocks.NETWORK_FILTER | {"typed_config": manager}]}],
    }
