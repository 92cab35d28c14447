"""What each extension that check knows can do to a request. Whatever isn't listed here can do anything."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from extproc.audit.check import cel, scripts
from extproc.audit.check.view import View


@dataclass(frozen=True)
class Effects:
    sets: tuple[str, ...] = ()
    """Request headers that it writes, perhaps from what the client sent."""
    vouches: tuple[str, ...] = ()
    """Request headers that it writes from a credential which it has verified."""
    removes: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    """The dynamic metadata that it writes, other than an authenticator's own."""
    reroutes: bool = False
    changes_body: bool = False
    unknown: bool = False
    """It may do more than this."""


Table = Mapping[str, Callable[[View], Effects]]
NOTHING, ANYTHING = Effects(), Effects(unknown=True)
_AUTHORIZATION = re.compile(r"%[A-Z_]+\(.*authorization", re.IGNORECASE | re.DOTALL)


def of(config: View, table: Table) -> Effects:
    """`config` is a filter's own, or a route's override of it."""
    config.note_unknown_fields()
    return table[config.extension](config) if config.extension in table else ANYTHING


def shows_the_key(reply_parts: Iterable[View]) -> bool:
    """After saltgate, the request's Authorization header holds vLLM's key."""
    return any(_AUTHORIZATION.search(text) for each in reply_parts for text in each.strings())


def _inert(*extensions: str) -> Table:
    return dict.fromkeys(extensions, lambda _: NOTHING)


def _lower(names: Iterable[object]) -> tuple[str, ...]:
    return tuple(str(name).lower() for name in names if name)


def _per_route(config: View) -> bool:
    return "PerRoute" in config.kind


def _mutations(mutations: list[View], unknown: bool = False) -> Effects:
    return Effects(
        sets=_lower(each.append.header.key for each in mutations),
        removes=_lower(each.remove for each in mutations),
        unknown=unknown or any(each.remove_on_match for each in mutations),
    )


def _header_mutation(config: View) -> Effects:
    changes = config.mutations
    unknown = changes.query_parameter_mutations or shows_the_key(changes.response_mutations)
    return _mutations(changes.request_mutations, bool(unknown))


def _jwt_authn(config: View) -> Effects:
    providers = [] if _per_route(config) else config.providers.values()
    headers = [claim.header_name for each in providers for claim in each.claim_to_headers]
    return Effects(
        vouches=_lower([*headers, *(each.forward_payload_header for each in providers)]),
        reroutes=any(each.clear_route_cache for each in providers),
    )


def _ext_authz(config: View) -> Effects:
    """The operator's authorization service is trusted, as the source of identities must be."""
    reply = (config.check_settings if _per_route(config) else config).http_service.authorization_response
    patterns = (*reply.allowed_upstream_headers.patterns, *reply.allowed_upstream_headers_to_append.patterns)
    return Effects(
        vouches=_lower(each.exact for each in patterns), reroutes=not _per_route(config) and config.clear_route_cache
    )


def _to_metadata(config: View, pairs: list[View]) -> Effects:
    default = f"envoy.filters.http.{config.extension}"
    return Effects(namespaces=tuple(each.metadata_namespace or default for each in pairs if each), reroutes=bool(pairs))


def _header_to_metadata(config: View) -> Effects:
    rules = config.request_rules
    writes = _to_metadata(config, [pair for rule in rules for pair in (rule.on_header_present, rule.on_header_missing)])
    removes = _lower(rule.header for rule in rules if rule.remove)
    return Effects(removes=removes, namespaces=writes.namespaces, reroutes=writes.reroutes)


def _json_to_metadata(config: View) -> Effects:
    rules = config.request_rules.rules
    return _to_metadata(config, [pair for rule in rules for pair in (rule.on_present, rule.on_missing, rule.on_error)])


def _named_namespaces(config: View) -> Effects:
    return Effects(namespaces=tuple(map(str, config.anywhere("metadata_namespace"))))


def _compression(config: View) -> Effects:
    if _per_route(config):  # it has a say in responses only
        return NOTHING
    requests = config.request_direction_config
    on = bool(requests) or config.extension == "decompressor"
    return Effects(changes_body=on and requests.common_config.enabled.default_value is not False)


def _credential_injector(config: View) -> Effects:
    credential = config.credential.typed_config
    return Effects(sets=_lower([credential.given.get("header") or "authorization"]))


def _with_matcher(config: View) -> Effects:
    """A matcher that can only skip its filter adds nothing to what that filter does."""
    actions = [each for each in config.anywhere("action") if isinstance(each, dict)]
    types = [str(cel.get(each, "typed_config", "@type")) for each in actions]
    if not all(each.endswith("/envoy.extensions.filters.common.matcher.action.v3.SkipFilter") for each in types):
        return ANYTHING
    return NOTHING if _per_route(config) else of(config.extension_config.typed_config, HTTP)


# Istio's stock filters count requests, exchange the names of peers, and choose the upstream's ALPN.
_ISTIO = (
    "stats.PluginConfig",
    "io.istio.http.peer_metadata.Config",
    "istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig",
    "envoy.tcp.metadataexchange.config.MetadataExchange",
)

HTTP: Table = {
    **_inert("router", "upstream_codec", "rbac", "health_check", "cors", "csrf", "buffer", "cdn_loop", *_ISTIO),
    **_inert("admission_control", "adaptive_concurrency", "bandwidth_limit", "grpc_stats"),
    **_inert("grpc_web"),  # it acts on its own content types, which saltgate refuses
    "fault": lambda config: Effects(unknown=config.has("filter_metadata")),
    "ratelimit": _named_namespaces,
    "local_ratelimit": lambda config: Effects(
        sets=_lower(each.header.key for each in config.request_headers_to_add_when_not_enforced)
    ),
    "jwt_authn": _jwt_authn,
    "ext_authz": _ext_authz,
    "api_key_auth": lambda config: Effects(vouches=_lower([config.forwarding.header])),
    "basic_auth": lambda config: Effects(vouches=_lower(config.anywhere("forward_username_header"))),
    "oauth2": lambda _: Effects(sets=("authorization", "cookie")),
    "credential_injector": _credential_injector,
    "header_mutation": _header_mutation,
    "set_metadata": _named_namespaces,
    "header_to_metadata": _header_to_metadata,
    "json_to_metadata": _json_to_metadata,
    "compressor": _compression,
    "decompressor": _compression,
    "lua": lambda config: Effects(unknown=not scripts.are_ours(config)),
    "matching": _with_matcher,
    "on_demand": lambda _: Effects(reroutes=True),
    **dict.fromkeys(
        ("transform", "grpc_json_transcoder", "grpc_json_reverse_transcoder"),
        lambda _: Effects(changes_body=True, unknown=True),
    ),
}

EARLY_MUTATIONS: Table = {"header_mutation": lambda config: _mutations(config.mutations)}

NETWORK: Table = _inert(
    *("http_connection_manager", "tcp_proxy", "direct_response", "echo", "redis_proxy", "mongo_proxy"),
    *("connection_limit", "local_ratelimit", "ratelimit", "tcp_bandwidth_limit", "rbac", "ext_authz", *_ISTIO),
)

LISTENER: Table = {
    **_inert("tls_inspector", "http_inspector", "original_dst", "original_src", "local_ratelimit"),
    "proxy_protocol": _named_namespaces,
}
