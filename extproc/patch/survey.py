"""Finds the routes to vLLM, and refuses a config in which they can't all be found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from extproc.patch.tree import Json, inside, kind, listed, named
from extproc.problem import Problem

MIRRORS = "request_mirror_policies"
_CHOOSERS = ("cluster_header", "cluster_specifier_plugin", "inline_cluster_specifier_plugin")


@dataclass(frozen=True)
class Route:
    place: str
    table: Json
    host: Json
    own: Json

    @property
    def action(self) -> Json:
        return inside(self.own, "route")

    @property
    def layers(self) -> tuple[Json, Json, Json]:
        """The most specific last."""
        return self.table, self.host, self.own

    @property
    def weighted(self) -> list[Json]:
        return listed(inside(self.action, "weighted_clusters"), "clusters")

    @property
    def clusters(self) -> set[str]:
        return {each.get("name", "") for each in self.weighted} or {self.action.get("cluster", "")}

    @property
    def inherited_mirrors(self) -> list[Json]:
        return listed(self.host, MIRRORS) or listed(self.table, MIRRORS)

    @property
    def mirrors(self) -> list[Json]:
        return listed(self.action, MIRRORS) or self.inherited_mirrors


@dataclass(frozen=True)
class Front:
    """An HTTP connection manager with routes to vLLM."""

    place: str
    listener: Json
    manager: Json
    routes: list[Route]
    shared: bool
    """Whether it has other routes too."""


def resources(bootstrap: Json, name: str) -> list[Json]:
    return listed(inside(bootstrap, "static_resources"), name)


def fronts(bootstrap: Json, clusters: Sequence[str]) -> list[Front]:
    if inside(bootstrap, "dynamic_resources", "lds_config"):
        raise Problem("Listeners come from a control plane (lds_config), where patch can't change them.")
    for name in clusters:
        if not named(resources(bootstrap, "clusters"), name):
            known = ", ".join(repr(each.get("name")) for each in resources(bootstrap, "clusters")) or "none"
            raise Problem(f"The config has no static cluster named {name!r}. It has {known}. Check --cluster.")
    found = []
    for place, listener, manager in managers(bootstrap):
        routes = list(routes_of(place, manager))
        if ours := [route for route in routes if _leads_to(route, set(clusters))]:
            found.append(Front(place, listener, manager, ours, shared=len(ours) < len(routes)))
    return found


def managers(bootstrap: Json) -> Iterator[tuple[str, Json, Json]]:
    """(place, listener, HTTP connection manager)"""
    for number, listener in enumerate(resources(bootstrap, "listeners"), 1):
        for chain in (*listed(listener, "filter_chains"), inside(listener, "default_filter_chain")):
            for each in listed(chain, "filters"):
                if kind(each) == "HttpConnectionManager":
                    yield f"listener {listener.get('name', number)!r}", listener, each["typed_config"]


def routes_of(place: str, manager: Json) -> Iterator[Route]:
    table = inside(manager, "route_config")
    hosts = listed(table, "virtual_hosts")
    if manager.get("rds") or manager.get("scoped_routes") or table.get("vhds"):
        raise Problem(f"The routes of {place} come from elsewhere (RDS, VHDS or scopes), where patch can't see them.")
    for host in hosts:
        where = f"virtual host {host.get('name')!r} of {place}"
        if host.get("matcher"):
            raise Problem(f"The {where} has a matcher in place of a list of routes, which patch can't read.")
        for number, route in enumerate(listed(host, "routes"), 1):
            yield Route(f"route {route.get('name', number)!r} in {where}", table, host, route)


def _leads_to(route: Route, engines: set[str]) -> bool:
    for chooser in _CHOOSERS:
        if any(each.get(chooser) for each in (route.action, *route.weighted, *route.mirrors)):
            raise Problem(
                f"The {route.place} has a {chooser}, so a client might choose vLLM or the sidecar. Name its cluster."
            )
    if any(mirror.get("cluster") in engines for mirror in route.mirrors):
        raise Problem(f"The {route.place} mirrors requests to vLLM, and the gate would refuse them. Remove the mirror.")
    if route.clusters & engines and (others := route.clusters - engines):
        raise Problem(
            f"The {route.place} splits requests between vLLM and {min(others)!r}, which would get the salts. "
            "If that is vLLM too, name it with another --cluster. If not, give it a route of its own."
        )
    return route.clusters <= engines
