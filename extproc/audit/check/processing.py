"""saltgate's own filter, its settings, and what happens to a request around it."""

import re
from collections.abc import Iterable, Iterator

from extproc.audit.check.gates import is_gate
from extproc.audit.check.rules import Finding, found
from extproc.audit.check.ways import Filter, Way
from extproc.isolation.refusal import Refusal
from extproc.isolation.settings import Settings

_HARMLESS = {
    *("router", "upstream_codec", "rbac", "health_check", "cors", "csrf", "buffer", "compressor", "fault"),
    *("local_ratelimit", "ratelimit", "admission_control", "adaptive_concurrency", "bandwidth_limit", "grpc_stats"),
    *("jwt_authn", "api_key_auth", "basic_auth"),
}
_REROUTING = {"json_to_metadata", "header_to_metadata", "on_demand"}
_BODY_CHANGING = {"decompressor", "transform", "grpc_json_transcoder", "grpc_json_reverse_transcoder", "grpc_web"}
_SALT_HEADERS = ("x-tenant-id", "x-cache-salt")


def ext_proc(way: Way) -> Iterator[Finding]:
    ours = way.saltgate
    if (holder := ours.effective("failure_mode_allow")).failure_mode_allow:
        yield found("failure-mode-allow", holder.place)
    if ours.config.observability_mode:
        yield found("observability-mode", ours.config.place)
    mode = ours.effective("processing_mode").processing_mode
    if mode.request_body_mode != "BUFFERED":
        yield found("body-mode", mode.place)
    if mode.request_header_mode == "SKIP":
        yield found("header-mode", mode.place)
    if mode.response_header_mode != "SKIP":
        yield found("response-headers-sent", mode.place)
    rules = ours.config.mutation_rules
    if ours.config.disable_immediate_response or rules.disallow_all or rules.disallow_expression:
        yield found("replies-ignored", ours.config.place)
    if ours.config.forward_rules:
        yield found("headers-hidden", ours.config.forward_rules.place)
    if modifier := ours.effective("processing_request_modifier").processing_request_modifier:
        yield found("unknown-filter", modifier.place)


def settings(way: Way) -> Iterator[Finding]:
    for layer in way.setting_layers:
        for entry in layer:
            key = entry.key.lower()
            try:
                Settings().override((key, each.value) for each in layer if each.key.lower() == key)
            except Refusal as refusal:
                yield found("bad-setting", entry.place, refusal.message.partition(": ")[2])
            else:
                if re.search("%", re.sub(r"%%|%[A-Z_]+(\([^)]*\))?%", "", entry.value)):
                    yield found("bad-setting", entry.place, "A stray '%' makes Envoy 1.36 skip the sidecar.")
    if way.settings().scope < way.settings(layers=1).scope:
        yield found("route-wider", way.first_route.place)


def path(way: Way) -> Iterator[Finding]:
    prefix, match, action = way.settings().path_prefix, way.route.match, way.route.route
    if action.prefix_rewrite:
        sound = (match.prefix or match.path or match.path_separated_prefix) == prefix + action.prefix_rewrite
    elif action.regex_rewrite:
        rest = action.regex_rewrite.pattern.regex.removesuffix("$").removeprefix(f"^{prefix}")
        forms = {"": "", "/": "/", "(/.*)": r"\1", "/(.*)": r"/\1"}
        sound = forms.get(rest) == action.regex_rewrite.substitution and action.regex_rewrite.pattern.regex[:1] == "^"
    else:
        sound = not (prefix or action.path_rewrite_policy or action.path_rewrite)
    if not sound:
        yield found("path-rewrite", action.place)


def neighbours(way: Way) -> Iterator[Finding]:
    for upgrade in way.manager.upgrade_configs:
        if upgrade.filters:
            yield found("upgrade-bypass", upgrade.place)
    for each in way.before:
        if each.config.extension == "decompressor":
            yield found("decompressor", each.declared.place)
        elif each.config.extension == "ext_proc":  # an endpoint picker here would hash the client's salt
            yield found("unknown-filter", each.declared.place)
    yield from later_filters(way.after)
    for router in (each.config for each in way.after if each.config.extension == "router"):
        yield from later_filters(Filter(each, []) for each in router.upstream_http_filters)
    for layer in way.layers:
        for added in layer.request_headers_to_add:
            if added.header.key.lower() in _SALT_HEADERS:
                yield found("unknown-filter", added.place, "Some engines take the salt from this header.")


def later_filters(filters: Iterable[Filter]) -> Iterator[Finding]:
    for each in filters:
        kind, place = each.config.extension, each.declared.place
        if kind in _REROUTING or each.config.has_anywhere("clear_route_cache"):
            yield found("reroute-after", place)
        elif kind in _BODY_CHANGING:
            yield found("body-change-after", place)
        elif kind == "cors":
            yield found("cors-after", place)
        elif kind not in _HARMLESS and (each.overrides or not is_gate(each)):
            yield found("unknown-filter", place)
