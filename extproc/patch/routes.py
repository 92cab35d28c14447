"""What a route to vLLM gets. All of it is on the route itself, so that its neighbours don't change."""

from extproc.isolation.endpoints import STORED_RESPONSES
from extproc.patch import blocks, settings
from extproc.patch.survey import Front, Route
from extproc.patch.tree import Json, fill, insert, inside, listed, made, named
from extproc.problem import Problem


def turn_on(front: Front, route: Route, ext_proc: Json, given_prefix: str | None) -> None:
    declared = settings.of_route(route, ext_proc).get("path-prefix", "none").rstrip("/") or "none"
    prefix = prefix_of(route, given_prefix, declared)
    if prefix != declared or (ext_proc.get("disabled") and not _configures(route, ext_proc)):
        config = made(route.own, "typed_per_filter_config", ext_proc["name"])
        fill(config, {"@type": blocks.TYPE + "filters.http.ext_proc.v3.ExtProcPerRoute"})
        settings.write(
            made(inside(config, "config") or config, "overrides"), "grpc_initial_metadata", {"path-prefix": prefix}
        )
    gate = named(listed(front.manager, "http_filters"), blocks.GATE["name"])
    if not gate["typed_config"].keys() & {"rules", "matcher"} and not _configures(route, gate):
        rules = {"rules": blocks.GATE["typed_config"]["rules"]}
        config = {"@type": blocks.TYPE + "filters.http.rbac.v3.RBACPerRoute", "rbac": rules}
        fill(made(route.own, "typed_per_filter_config"), {gate["name"]: config})


def prefix_of(route: Route, given: str | None, declared: str = "none") -> str:
    given = given and (given.rstrip("/") or "none")
    prefix = settings.path_prefix(route, given or declared)
    if given and given != prefix:
        raise Problem(f"--path-prefix is {given!r}, but the {route.place} takes off {prefix!r}. Leave the flag out.")
    return prefix


def _configures(route: Route, http_filter: Json) -> bool:
    return any(http_filter["name"] in inside(layer, "typed_per_filter_config") for layer in route.layers)


def is_pinned(route: Route, ext_proc: Json) -> bool:
    """Whether a request may be for a stored response, which only one replica has."""
    return STORED_RESPONSES in settings.of_route(route, ext_proc).get("open", "")


def add_limits_and_affinity(front: Front, route: Route, pinned: bool) -> None:
    action = route.action
    fill(action, blocks.ACTION, "timeout")
    own, needed = front.manager.get("stream_idle_timeout"), blocks.MANAGER["stream_idle_timeout"]
    if not isinstance(own, str) or 0 < float(own.removesuffix("s")) < float(needed.removesuffix("s")):
        fill(action, {"idle_timeout": needed})
    (affinity,) = blocks.ACTION["hash_policy"]
    policies = listed(action, "hash_policy")
    if not any(policy.get("header") == affinity["header"] for policy in policies):
        insert(action, "hash_policy", affinity | {"terminal": True} if policies else affinity, 0)
    if not pinned and not route.host.get("retry_policy"):
        fill(action, blocks.ACTION, "retry_policy")


def add_reply_headers(route: Route) -> None:
    for field in ("response_headers_to_remove", "response_headers_to_add"):
        present = {_header(each) for layer in route.layers for each in listed(layer, field)}
        for each in blocks.HOST[field]:
            if _header(each) not in present:
                insert(route.own, field, each)


def _header(entry: Json | str) -> str:
    return str(entry if isinstance(entry, str) else inside(entry, "header").get("key")).lower()
