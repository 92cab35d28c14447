"""Which routes one request can match, where Envoy matches it more than once."""

from collections.abc import Iterator, Sequence

from extproc.envoy.model.common import MetadataMatcher, ValueMatcher
from extproc.envoy.model.routes import Route, RouteMatch

NAMESPACE = "saltgate"
"""The marker's namespace in Envoy's dynamic metadata."""
_PATHS = (RouteMatch.prefix, RouteMatch.path, RouteMatch.path_separated_prefix)


def reads_marker(route: Route) -> bool:
    return any(matcher.filter == NAMESPACE for matcher in route.match.dynamic_metadata)


def needs_marker(route: Route) -> bool:
    """Whether it is sure not to match before saltgate has run."""
    return any(
        matcher.filter == NAMESPACE and not matcher.invert and _needs_value(matcher.value)
        for matcher in route.match.dynamic_metadata
    )


def _needs_value(matcher: ValueMatcher) -> bool:
    if matcher.or_match:
        return all(map(_needs_value, matcher.or_match.value_matchers))
    return bool(matcher.string_match or matcher.has(ValueMatcher.bool_match) or matcher.present_match)


def takes_only_pinned(route: Route) -> bool:
    return any(map(_is_pinned, route.match.dynamic_metadata))


def takes_the_pinned_of(earlier: Route, route: Route) -> bool:
    """Whether `earlier` is sure to take every pinned request that `route` would."""
    conditions = [matcher.data for matcher in route.match.dynamic_metadata]
    if not all(_is_pinned(matcher) or matcher.data in conditions for matcher in earlier.match.dynamic_metadata):
        return False
    return takes_only_pinned(earlier) and _covers(earlier.match, route.match, ignoring_metadata=True)


def _is_pinned(matcher: MetadataMatcher) -> bool:
    return matcher.is_about(NAMESPACE, "pinned") and (matcher.value.bool_match or matcher.value.present_match)


def takes_all_under(route: Route, prefix: str) -> bool:
    """Whether it is sure to take every path that starts with `prefix` and a slash."""
    match = route.match
    if match.path_separated_prefix and match.has_only(RouteMatch.path_separated_prefix):
        return f"{prefix}/".startswith(match.path_separated_prefix + "/")
    return match.has(RouteMatch.prefix) and match.has_only(RouteMatch.prefix) and f"{prefix}/".startswith(match.prefix)


def may_take(route: Route, path: str) -> bool:
    """Whether the route may take this path, which may end in {id} for anything."""
    start = route.match.start.lower()
    fixed, has_id, _ = path.lower().partition("{id}")
    return fixed.startswith(start) or bool(has_id and start.startswith(fixed))


def earlier_matches(routes: Sequence[Route], final: Route) -> Iterator[Route | None]:
    """The other routes that a request may have matched before it ends on `final`. None stands for no route."""
    is_above = True
    for route in routes:
        if route.place == final.place:
            if not _can_change(final):
                return
            is_above = False
        elif not needs_marker(route):
            if _overlap(route.match, final.match) and (not is_above or _can_change(route)):
                yield route
            if _covers(route.match, final.match):
                return
    yield None


def _can_change(route: Route) -> bool:
    """Whether a filter can change if this route matches. One that changes the host or path is unproven anyway."""
    match = route.match
    by_header = any(not header.name.startswith(":") for header in match.headers)
    return by_header or bool(match.dynamic_metadata or match.filter_state or match.cookies or match.query_parameters)


def _overlap(one: RouteMatch, other: RouteMatch) -> bool:
    short, long = sorted((one, other), key=lambda match: len(match.start))
    if short.path:
        return short.start.lower() == long.start.lower()
    return long.start.lower().startswith(short.start.lower())


def _covers(wide: RouteMatch, narrow: RouteMatch, ignoring_metadata: bool = False) -> bool:
    """Whether `wide` is sure to take every request that `narrow` takes."""
    ignored = (RouteMatch.dynamic_metadata,) if ignoring_metadata else ()
    keys = {wide.key_of(member.name) for member in ignored}
    if all(narrow.data.get(key) == value for key, value in wide.data.items() if key not in keys) and (
        narrow.case_sensitive or not wide.case_sensitive
    ):
        return ignoring_metadata or wide.has_only(*_PATHS)
    if not wide.has(RouteMatch.prefix) or not wide.has_only(RouteMatch.prefix, *ignored):
        return False
    return wide.prefix in ("", "/") or (narrow.case_sensitive and narrow.start.startswith(wide.prefix))
