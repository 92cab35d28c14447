"""Which routes one request can match before saltgate and after it, where Envoy matches twice."""

from collections.abc import Iterator, Sequence

from extproc.audit.check.view import View

NAMESPACE = "saltgate"
_PATHS = ("prefix", "path", "path_separated_prefix")


def reads_marker(route: View) -> bool:
    return any(matcher.filter == NAMESPACE for matcher in route.match.dynamic_metadata)


def needs_marker(route: View) -> bool:
    """Whether it is sure not to match before saltgate has run."""
    return any(
        matcher.filter == NAMESPACE and not matcher.invert and _needs_value(matcher.value)
        for matcher in route.match.dynamic_metadata
    )


def only_pinned(route: View) -> bool:
    return any(map(_is_pinned, route.match.dynamic_metadata))


def takes_pinned(earlier: View, route: View) -> bool:
    """Whether `earlier` is sure to take every pinned request that `route` would."""
    pins = only_pinned(earlier) and all(map(_is_pinned, earlier.match.dynamic_metadata))
    return pins and _covers(earlier.match, route.match, but="dynamic_metadata")


def _is_pinned(matcher: View) -> bool:
    named = matcher.filter == NAMESPACE and [step.key for step in matcher.path] == ["pinned"]
    return named and not matcher.invert and bool(matcher.value.bool_match or matcher.value.present_match)


def _needs_value(matcher: View) -> bool:
    if matcher.or_match:
        return all(map(_needs_value, matcher.or_match.value_matchers))
    return bool(matcher.string_match or matcher.has("bool_match") or matcher.present_match)


def takes_all_under(route: View, prefix: str) -> bool:
    """Whether it is sure to take every path that starts with `prefix` and a slash."""
    match = route.match
    if match.given.keys() == {"path_separated_prefix"}:
        return f"{prefix}/".startswith(match.path_separated_prefix + "/")
    return match.given.keys() == {"prefix"} and f"{prefix}/".startswith(match.prefix)


def may_take(route: View, path: str) -> bool:
    return path.lower().startswith(_start(route.match).lower())


def first_matches(routes: Sequence[View], final: View) -> Iterator[View | None]:
    """The other routes that a request may have matched before it ends on `final`. None stands for no route."""
    earlier = True
    for route in routes:
        if route is final:
            if not _can_change(final):
                return
            earlier = False
        elif not needs_marker(route):
            if _overlap(route.match, final.match) and (not earlier or _can_change(route)):
                yield route
            if _covers(route.match, final.match):
                return
    yield None


def _can_change(route: View) -> bool:
    """saltgate and the filters before it change headers and metadata, but not the method, the host or the path."""
    match = route.match
    headers = any(not header.name.startswith(":") for header in match.headers)
    return headers or any(map(match.has, ("dynamic_metadata", "filter_state", "cookies")))


def _start(match: View) -> str:
    """What every path that it takes starts with."""
    return next(filter(None, (getattr(match, name) for name in _PATHS)), "")


def _overlap(one: View, other: View) -> bool:
    short, long = sorted((one, other), key=lambda match: len(_start(match)))
    a, b = _start(short).lower(), _start(long).lower()
    return a == b if short.path else b.startswith(a)


def _covers(wide: View, narrow: View, but: str = "") -> bool:
    """Whether `wide` is sure to take every request that `narrow` takes, leaving the condition `but` aside."""
    given = {name: value for name, value in wide.given.items() if name != but}
    if not given.keys() <= set(_PATHS):
        return False
    if wide.has("prefix") and wide.prefix in ("", "/"):
        return True
    if narrow.case_sensitive is False:
        return False
    return given.items() <= narrow.given.items() or bool(wide.prefix and _start(narrow).startswith(wide.prefix))
