"""saltgate's settings, as they stand in its ext_proc filter and on routes."""

import re
from collections.abc import Iterator, Mapping

from extproc.check.findings import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.envoy.message import Items
from extproc.envoy.model.common import HeaderValue
from extproc.envoy.route_paths import RoutePath, settings_of
from extproc.envoy.survey import Survey
from extproc.isolation.endpoints import PRIORITY
from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope
from extproc.isolation.settings import PREFIX, SETTINGS, Settings

Texts = Mapping[str, str]
"""Settings by their names without saltgate-."""


def read(entries: Items[HeaderValue]) -> dict[str, str]:
    texts = {entry.key.lower(): entry.value for entry in entries}
    return {key.removeprefix(PREFIX): text for key, text in texts.items() if key.startswith(PREFIX)}


def write(entries: Items[HeaderValue], texts: Texts) -> None:
    """Writes these settings. A new one takes its place in the order of SETTINGS, whichever was written first."""
    keys, order = [entry.key.lower() for entry in entries], [PREFIX + name for name in SETTINGS]
    for entry in entries:
        if (text := texts.get(entry.key.lower().removeprefix(PREFIX))) is not None and entry.value != text:
            entry.value = text
    for name, text in texts.items():
        if (key := PREFIX + name) not in keys:
            later = order[order.index(key) :]
            index = next((index for index, other in enumerate(keys) if other in later), len(keys))
            entries.add({"key": key, "value": text}, index)
            keys.insert(index, key)


def apply(survey: Survey, texts: Texts) -> Iterator[str]:
    """Writes them into each listener's filter, and yields what the operator should know."""
    for path in survey.guarded:
        write(path.saltgate.ext_proc.grpc_service.initial_metadata, texts)
        in_force = {name: text for layer in path.setting_layers for name, text in read(layer).items()}
        for name, text in texts.items():
            if in_force.get(name) != text:
                yield f"The route {path.first_route.place} keeps its own saltgate-{name}, {in_force.get(name)!r}."


NOT_ENFORCED = rule(
    "not-enforced",
    ERROR,
    "This is a dry run (saltgate-shadow), so nothing is enforced: saltgate logs what it would do, and salts nothing.",
    "When the sidecar's log is quiet, run `saltgate patch` on this file again, without --shadow.",
)


def enforcement(survey: Survey) -> Iterator[Finding]:
    yield from (NOT_ENFORCED.at(path.service) for path in survey.paths if path.runs_saltgate and path.settings.shadow)


BAD_SETTING = rule(
    "bad-setting", ERROR, "saltgate refuses every request, or Envoy drops or expands the value.", "Correct the setting."
)


def validity(survey: Survey) -> Iterator[Finding]:
    for layer in (layer for path in survey.guarded for layer in path.setting_layers):
        for entry in layer:
            key = entry.key.lower()
            try:
                Settings().override((key, twin.value) for twin in layer if twin.key.lower() == key)
            except Refusal as refusal:
                yield BAD_SETTING.at(entry, refusal.message.partition(": ")[2])
            else:
                if "%" in re.sub(r"%%|%[A-Z_]+(\([^)]*\))?%", "", entry.value):
                    yield BAD_SETTING.at(entry, "A stray '%' makes Envoy 1.36 skip the sidecar.")


ROUTE_WIDER = rule(
    "route-wider",
    WARNING,
    "This route's scope is wider than its listener's, and replaces it.",
    "Make sure that is meant.",
)
SCOPE_NONE = rule(
    "scope-none",
    WARNING,
    "At scope none requests get no salt, so tenants share one cache, unless the tenants file narrows their scope.",
    "Make sure that is meant, or set saltgate-scope: tenant.",
)
UNSCOPED_MEDIA = rule(
    "unscoped-media",
    UNPROVEN,
    "Media can reach vLLM unscoped, so a fast reply can show that someone has sent that file.",
    "Remove saltgate-media, or set it to strict. If no tenant's media are private, --accept it.",
)
PRIORITY_OPEN = rule(
    "priority-open",
    WARNING,
    "Clients set their own priority, so whatever obeys it lets one tenant go before the others.",
    "Make sure that is meant, or take priority out of saltgate-open. To favour a tenant, give it a weight.",
)


def choices(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        if path.settings.scope < settings_of(path.service.initial_metadata).scope:
            yield ROUTE_WIDER.at(path.first_route)
        elif path.settings.scope is Scope.none:
            yield SCOPE_NONE.at(path.service)
        if PRIORITY in path.settings.open:
            yield PRIORITY_OPEN.at(_entry_in_force(path, "open"))
        if path.settings.media != "strict":
            yield UNSCOPED_MEDIA.at(_entry_in_force(path, "media"), f"saltgate-media is {path.settings.media}.")


def _entry_in_force(path: RoutePath, name: str) -> HeaderValue:
    return [entry for layer in path.setting_layers for entry in layer if entry.key.lower() == PREFIX + name][-1]


REQUIREMENTS = (enforcement, validity, choices)
