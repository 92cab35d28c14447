"""saltgate's own filter, its settings, and the path that it judges."""

import re
from collections.abc import Iterator
from itertools import takewhile

from extproc.audit.check.matching import NAMESPACE, takes_all_under
from extproc.audit.check.neighbours import UNKNOWN_FILTER
from extproc.audit.check.rules import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.audit.check.ways import Way
from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope
from extproc.isolation.settings import Settings

FAILURE_MODE_ALLOW = rule(
    "failure-mode-allow", ERROR, "When the sidecar fails, the original body goes on.", "Set failure_mode_allow: false."
)
OBSERVABILITY_MODE = rule(
    "observability-mode", ERROR, "Envoy ignores the sidecar's replies, so the original body goes on.", "Remove it."
)
REPLIES_IGNORED = rule(
    "replies-ignored",
    ERROR,
    "Envoy ignores saltgate's refusals or its header changes.",
    "Remove disable_immediate_response and mutation_rules.",
)
HEADERS_HIDDEN = rule(
    "headers-hidden",
    ERROR,
    "saltgate can't obey or remove a header that it doesn't see, such as x-cache-scope.",
    "Remove forward_rules.",
)


def ext_proc(way: Way) -> Iterator[Finding]:
    ours, config = way.saltgate, way.saltgate.config
    if (holder := ours.effective("failure_mode_allow")).failure_mode_allow:
        yield FAILURE_MODE_ALLOW.at(holder, field="failure_mode_allow")
    if config.observability_mode:
        yield OBSERVABILITY_MODE.at(config, field="observability_mode")
    if config.disable_immediate_response:
        yield REPLIES_IGNORED.at(config, field="disable_immediate_response")
    if config.mutation_rules.disallow_all or config.mutation_rules.disallow_expression:
        yield REPLIES_IGNORED.at(config, field="mutation_rules")
    if config.forward_rules:
        yield HEADERS_HIDDEN.at(config.forward_rules)
    for part in (
        ours.effective("processing_request_modifier").processing_request_modifier,
        config.on_processing_response,
    ):
        if part:
            yield UNKNOWN_FILTER.at(part, "This extension stands between Envoy and the sidecar.")
    cluster = way.service.envoy_grpc.cluster_name
    if cluster != config.grpc_service.envoy_grpc.cluster_name and not cluster.startswith(NAMESPACE):
        yield UNKNOWN_FILTER.at(way.service, "This route calls another service in place of the listener's.")


BODY_MODE = rule(
    "body-mode",
    ERROR,
    "In any mode but BUFFERED, bytes can go on unrewritten. A route's mode replaces all of the listener's.",
    "Set request_body_mode: BUFFERED here.",
)
HEADER_MODE = rule(
    "header-mode", ERROR, "The headers go upstream before the decision.", "Set request_header_mode: SEND."
)
RESPONSE_HEADERS_SENT = rule(
    "response-headers-sent", WARNING, "Envoy may consult the sidecar on responses.", "Set response_header_mode: SKIP."
)


def modes(way: Way) -> Iterator[Finding]:
    mode = way.saltgate.effective("processing_mode").processing_mode
    if mode.request_body_mode != "BUFFERED":
        yield BODY_MODE.at(mode, field="request_body_mode")
    if mode.request_header_mode == "SKIP":
        yield HEADER_MODE.at(mode, field="request_header_mode")
    if mode.response_header_mode != "SKIP":
        yield RESPONSE_HEADERS_SENT.at(mode, field="response_header_mode")


BAD_SETTING = rule(
    "bad-setting", ERROR, "saltgate refuses every request, or Envoy drops or expands the value.", "Correct the setting."
)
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


def settings(way: Way) -> Iterator[Finding]:
    for layer in way.setting_layers:
        for entry in layer:
            key = entry.key.lower()
            try:
                Settings().override((key, each.value) for each in layer if each.key.lower() == key)
            except Refusal as refusal:
                yield BAD_SETTING.at(entry, refusal.message.partition(": ")[2])
            else:
                if re.search("%", re.sub(r"%%|%[A-Z_]+(\([^)]*\))?%", "", entry.value)):
                    yield BAD_SETTING.at(entry, "A stray '%' makes Envoy 1.36 skip the sidecar.")
    if way.settings().scope < way.settings(layers=1).scope:
        yield ROUTE_WIDER.at(way.first_route)
    elif way.settings().scope is Scope.none:
        yield SCOPE_NONE.at(way.service)
    if way.settings().media != "strict":
        yield UNSCOPED_MEDIA.at(way.first_route, f"saltgate-media is {way.settings().media}.")


NOT_ENFORCED = rule(
    "not-enforced",
    ERROR,
    "This is a dry run (saltgate-shadow), so nothing is enforced: saltgate logs what it would do, and salts nothing.",
    "When the sidecar's log is quiet, run `saltgate patch` on this file again, without --shadow.",
)


def dry_run(way: Way) -> Iterator[Finding]:
    if way.settings().shadow:
        yield NOT_ENFORCED.at(way.service)


PATH_REWRITE = rule(
    "path-rewrite",
    ERROR,
    "vLLM gets another path than the one that saltgate judged, which may be a closed endpoint.",
    "Rewrite away exactly saltgate-path-prefix: for /llm, match the prefix /llm/ and set prefix_rewrite: /.",
)
# What may follow ^PREFIX in a regex_rewrite, and the substitution that goes with it.
_REGEX_REWRITES = {
    "": "",
    **dict.fromkeys(("/", "/*", r"\/*"), "/"),
    **dict.fromkeys(("(/.*)", "(/.*)$"), r"\1"),
    **dict.fromkeys(("/(.*)", "/(.*)$"), r"/\1"),
}


def path(way: Way) -> Iterator[Finding]:
    prefix, match, action = way.settings().path_prefix, way.route.match, way.route.route
    # saltgate admits only paths under its prefix. If an earlier route takes all of those, none is left for this one.
    earlier = takewhile(lambda route: route.place != way.route.place, way.layers[1].routes)
    if prefix and any(takes_all_under(route, prefix) for route in earlier):
        return
    if action.prefix_rewrite:
        sound = (match.prefix or match.path or match.path_separated_prefix) == prefix + action.prefix_rewrite
    elif action.regex_rewrite:
        regex = action.regex_rewrite.pattern.regex
        rest = regex.removeprefix(f"^{prefix}")
        sound = rest != regex and _REGEX_REWRITES.get(rest) == action.regex_rewrite.substitution
    else:
        sound = not (prefix or action.path_rewrite_policy or action.path_rewrite)
    if not sound:
        yield PATH_REWRITE.at(action)
