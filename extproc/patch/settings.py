"""saltgate's settings, as they stand in an ext_proc filter and on routes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from extproc.isolation.identity import Source
from extproc.isolation.settings import PREFIX, parse_setting
from extproc.patch.survey import Route
from extproc.patch.tree import Json, insert, inside, kind, listed, made
from extproc.problem import Problem

Texts = Mapping[str, str]
"""Settings by their names without saltgate-."""


def saltgate_in(manager: Json) -> Json:
    """Its saltgate filter, or an empty mapping."""
    filters: list[Json] = listed(manager, "http_filters")
    for each in filters:
        receiving = inside(each, "typed_config", "metadata_options", "receiving_namespaces")
        if kind(each) == "ExternalProcessor" and (of_filter(each) or "saltgate" in listed(receiving, "untyped")):
            return each
    return {}


def of_filter(ext_proc: Json) -> dict[str, str]:
    return _read(listed(inside(ext_proc, "typed_config", "grpc_service"), "initial_metadata"))


def of_route(route: Route, ext_proc: Json) -> dict[str, str]:
    """Those in force."""
    settings = of_filter(ext_proc)
    for layer in route.layers:
        config = inside(layer, "typed_per_filter_config", ext_proc["name"])
        settings |= _read(listed(inside(inside(config, "config") or config, "overrides"), "grpc_initial_metadata"))
    return settings


def _read(entries: list[Json]) -> dict[str, str]:
    texts = {entry["key"].lower(): str(entry.get("value", "")) for entry in entries}
    return {key.removeprefix(PREFIX): text for key, text in texts.items() if key.startswith(PREFIX)}


def write(holder: Json, field: str, settings: Texts) -> None:
    for name, text in settings.items():
        entry = next((each for each in listed(holder, field) if each["key"].lower() == PREFIX + name), None)
        if entry is None:
            insert(holder, field, {"key": PREFIX + name, "value": text})
        else:
            entry["value"] = text


def sources(settings: Texts) -> Iterator[Source]:
    for name in sorted({"tenant", "user"} & settings.keys()):
        with suppress(ValueError):  # check reports it
            yield from filter(None, [parse_setting(name, settings[name])])


def send_sources(config: Json, settings: Texts) -> None:
    """Makes ext_proc pass on the identities that the settings name."""
    for source in sources(settings):
        if source.kind == "metadata":
            insert(made(config, "metadata_options", "forwarding_namespaces"), "untyped", source.names[0])
        elif source.kind == "attribute":
            insert(config, "request_attributes", source.names[0])


def path_prefix(route: Route, declared: str) -> str:
    """What the route takes off the path. `declared` counts only for a regular expression, and check tests it."""
    match, action = inside(route.own, "match"), route.action
    if action.get("regex_rewrite") and declared != "none":
        return declared
    for rewrite in ("regex_rewrite", "path_rewrite_policy", "path_rewrite"):
        if action.get(rewrite):
            raise Problem(
                f"The {route.place} has a {rewrite}, so patch can't tell which path vLLM gets. Use prefix_rewrite."
            )
    if not (new := action.get("prefix_rewrite")):
        return "none"
    old = match.get("prefix") or match.get("path") or match.get("path_separated_prefix") or ""
    with suppress(ValueError):
        prefix = old.removesuffix(new)
        if old.endswith(new) and (not prefix or parse_setting("path-prefix", prefix) == prefix):
            return str(prefix or "none")
    raise Problem(
        f"The {route.place} rewrites {old!r} to {new!r}, so vLLM would get another path than saltgate judged. "
        "A rewrite may only take a prefix off, such as '/llm/' to '/', or '/llm/v1/' to '/v1/'."
    )
