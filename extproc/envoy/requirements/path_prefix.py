"""vLLM gets the endpoint that saltgate judged. saltgate sees a path before the route rewrites it.

So saltgate-path-prefix must be exactly what the route takes off, or else the root path that vLLM takes off itself.
"""

import re
from collections.abc import Iterator
from functools import partial

from extproc.check.findings import ERROR, WARNING, Finding, rule
from extproc.envoy.matching import may_take, takes_all_under
from extproc.envoy.model.routes import Route
from extproc.envoy.requirements import processor, settings
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.isolation.endpoints import ENDPOINTS, TOP_LEVEL

# What may follow ^PREFIX in a regex_rewrite, and the substitution that goes with it.
_REGEX_REWRITES = {
    "": "",
    **dict.fromkeys(("/", "/*", r"\/*"), "/"),
    **dict.fromkeys(("(/.*)", "(/.*)$"), r"\1"),
    **dict.fromkeys(("/(.*)", "/(.*)$"), r"/\1"),
}
_PLAIN_PREFIX = re.compile(r"(/[\w.~@:,=-]+)*")

PATH_REWRITE = rule(
    "path-rewrite",
    ERROR,
    "vLLM gets another path than the one that saltgate judged, which may be a closed endpoint.",
    "A rewrite may only take a prefix off, and saltgate-path-prefix must name that prefix. For /llm, match the prefix "
    "/llm/ and set prefix_rewrite: /.",
)
CLOSED_ROUTE = rule(
    "closed-route",
    WARNING,
    "saltgate or its gate refuses every request on this route.",
    "If it leads to vLLM, remove it, or correct saltgate-path-prefix. If it replies or redirects, run saltgate and "
    "its gate on the routes to vLLM only.",
)


def rewrites(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        declared, route = path.settings.path_prefix, path.route
        # saltgate admits only paths under its prefix. An earlier route may leave none of those for this one.
        if declared and any(takes_all_under(earlier, declared) for earlier in path.final.routes_above):
            continue
        actual = taken_off(route) if is_rewritten(route) else root_path(route)
        autofix = None if actual is None or path.is_rerouted else partial(_declare, path, actual)
        if declared != actual and (declared or is_rewritten(route)):
            yield PATH_REWRITE.at(route.route, autofix=autofix)
        elif is_closed(path):
            yield CLOSED_ROUTE.at(route, autofix=autofix if actual else None)


def is_closed(path: RoutePath) -> bool:
    paths = (path.settings.path_prefix + endpoint.path for endpoint in ENDPOINTS)
    return not path.is_rerouted and not any(may_take(path.route, served) for served in paths)


def is_rewritten(route: Route) -> bool:
    action = route.route
    return bool(action.prefix_rewrite or action.regex_rewrite or action.path_rewrite or action.path_rewrite_policy)


def taken_off(route: Route) -> str | None:
    """The prefix that the route's rewrite takes off, or None if it does anything else."""
    action, candidates = route.route, []
    if action.prefix_rewrite and route.match.start.endswith(action.prefix_rewrite):
        candidates = [route.match.start.removesuffix(action.prefix_rewrite)]
    elif not action.prefix_rewrite and (regex := action.regex_rewrite.pattern.regex).startswith("^"):
        endings = [ending for ending, put in _REGEX_REWRITES.items() if put == action.regex_rewrite.substitution]
        candidates = [regex[1:].removesuffix(ending) for ending in endings if regex.endswith(ending)]
    return next(filter(_PLAIN_PREFIX.fullmatch, candidates), None)


def root_path(route: Route) -> str:
    """What a route that rewrites nothing has before vLLM's own paths, as under vLLM's --root-path.

    Without that flag vLLM has nothing there, so it runs either the endpoint that saltgate judged, or none.
    """
    own = []
    for segment in route.match.start.rstrip("/").split("/")[1:]:
        if segment.lower() in TOP_LEVEL:
            break
        own.append(f"/{segment}")
    is_part_of_a_name = len(own) == 1 and any(name.startswith(route.match.start[1:]) for name in TOP_LEVEL)
    prefix = "".join(own)
    return prefix if _PLAIN_PREFIX.fullmatch(prefix) and not is_part_of_a_name and prefix != route.match.path else ""


def _declare(path: RoutePath, prefix: str) -> None:
    overrides = processor.overrides_on(path.route, path.saltgate.declared)
    settings.write(overrides.grpc_initial_metadata, {"path-prefix": prefix or "none"})


REQUIREMENTS = (rewrites,)
