"""What each extension that we know can do to a request. Whatever isn't listed here can do anything."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from extproc.envoy import cel, scripts
from extproc.envoy.message import Extension, Message
from extproc.envoy.model import other_filters as known
from extproc.envoy.model.common import Mutation
from extproc.envoy.model.filters import WithMatcher
from extproc.envoy.model.listeners import EarlyHeaderMutation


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
    is_unknown: bool = False
    """It may do more than this."""

    @property
    def headers(self) -> tuple[str, ...]:
        return (*self.sets, *self.vouches, *self.removes)


Table = Mapping[str, Callable[[Extension], Effects]]
NOTHING, ANYTHING = Effects(), Effects(is_unknown=True)
_AUTHORIZATION = re.compile(r"%[A-Z_]+\(.*authorization", re.IGNORECASE | re.DOTALL)
_SKIP = "/envoy.extensions.filters.common.matcher.action.v3.SkipFilter"


def of(config: Extension, table: Table) -> Effects:
    """What an extension can do. `config` is a filter's own, or a route's override of it."""
    return table[config.family](config) if config.family in table else ANYTHING


def names_cluster(config: Extension, table: Table, clusters: set[str]) -> bool:
    """Whether the extension may call one of these clusters. In one that we don't know, any text may name it."""
    if not of(config, table).is_unknown:
        return not clusters.isdisjoint(config.strings_under("cluster"))
    quoted = [f"{quote}{name}{quote}" for name in clusters for quote in "'\""]
    return any(text in clusters or any(name in text for name in quoted) for text in config.strings())


def shows_the_key(reply_parts: Iterable[Message]) -> bool:
    """Whether a reply may quote the request's Authorization header, which after saltgate holds vLLM's key."""
    return any(_AUTHORIZATION.search(text) for part in reply_parts for text in part.strings())


def _inert(*families: str) -> Table:
    return dict.fromkeys(families, lambda _: NOTHING)


def _lower(names: Iterable[object]) -> tuple[str, ...]:
    return tuple(str(name).lower() for name in names if name)


def _mutations(mutations: Sequence[Mutation]) -> Effects:
    return Effects(
        sets=_lower(mutation.append.header.key for mutation in mutations),
        removes=_lower(mutation.remove for mutation in mutations),
        is_unknown=any(mutation.remove_on_match for mutation in mutations),
    )


def _header_mutation(config: Extension) -> Effects:
    changes = known.HeaderMutation.of(config).mutations
    effects = _mutations(changes.request_mutations)
    does_more = bool(changes.query_parameter_mutations) or shows_the_key(changes.response_mutations)
    return replace(effects, is_unknown=effects.is_unknown or does_more)


def _jwt_authn(config: Extension) -> Effects:
    providers = known.JwtAuthn.of(config).providers.values()
    headers = [claim.header_name for provider in providers for claim in provider.claim_to_headers]
    return Effects(
        vouches=_lower([*headers, *(provider.forward_payload_header for provider in providers)]),
        reroutes=any(provider.clear_route_cache for provider in providers),
    )


def _ext_authz(config: Extension) -> Effects:
    """The operator's authorization service is trusted, as the source of identities must be."""
    own = known.ExtAuthz.of(config)
    reply = (own.http_service or known.ExtAuthzPerRoute.of(config).check_settings.http_service).authorization_response
    patterns = (*reply.allowed_upstream_headers.patterns, *reply.allowed_upstream_headers_to_append.patterns)
    return Effects(vouches=_lower(pattern.exact for pattern in patterns), reroutes=own.clear_route_cache)


def _to_metadata(config: Extension, targets: Sequence[known.MetadataTarget]) -> Effects:
    default = f"envoy.filters.http.{config.family}"
    namespaces = tuple(target.metadata_namespace or default for target in targets if target)
    return Effects(namespaces=namespaces, reroutes=bool(targets))


def _header_to_metadata(config: Extension) -> Effects:
    rules = known.HeaderToMetadata.of(config).request_rules
    targets = [target for rule in rules for target in (rule.on_header_present, rule.on_header_missing)]
    return replace(_to_metadata(config, targets), removes=_lower(rule.header for rule in rules if rule.remove))


def _json_to_metadata(config: Extension) -> Effects:
    rules = known.JsonToMetadata.of(config).request_rules.rules
    return _to_metadata(config, [end for rule in rules for end in (rule.on_present, rule.on_missing, rule.on_error)])


def _named_namespaces(config: Extension) -> Effects:
    return Effects(namespaces=tuple(map(str, config.anywhere("metadata_namespace"))))


def _compression(config: Extension) -> Effects:
    own = known.Compression.of(config)  # a route's override has a say in responses only
    requests = own.request_direction_config
    is_on = bool(requests) or own.family == "decompressor"
    return Effects(changes_body=is_on and requests.common_config.enabled.default_value)


def _local_ratelimit(config: Extension) -> Effects:
    added = known.LocalRateLimit.of(config).request_headers_to_add_when_not_enforced
    return Effects(sets=_lower(option.header.key for option in added))


def _credential_injector(config: Extension) -> Effects:
    credential = known.GenericCredential.of(known.CredentialInjector.of(config).credential.typed_config)
    return Effects(sets=_lower([credential.header or "authorization"]))


def _with_matcher(config: Extension) -> Effects:
    """The effects of a filter behind a matcher. A matcher that can only skip its filter adds none of its own."""
    actions = [action for action in config.anywhere("action") if isinstance(action, dict)]
    if not all(str(cel.get(action, "typed_config", "@type")).endswith(_SKIP) for action in actions):
        return ANYTHING
    wrapper = WithMatcher.of(config)
    return of(wrapper.extension_config.typed_config, HTTP) if wrapper else NOTHING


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
    "fault": lambda config: Effects(is_unknown=bool(known.Fault.of(config).filter_metadata)),
    "ratelimit": _named_namespaces,
    "local_ratelimit": _local_ratelimit,
    "jwt_authn": _jwt_authn,
    "ext_authz": _ext_authz,
    "api_key_auth": lambda config: Effects(vouches=_lower([known.ApiKeyAuth.of(config).forwarding.header])),
    "basic_auth": lambda config: Effects(vouches=_lower(config.anywhere("forward_username_header"))),
    "oauth2": lambda _: Effects(sets=("authorization", "cookie")),
    "credential_injector": _credential_injector,
    "header_mutation": _header_mutation,
    "set_metadata": _named_namespaces,
    "header_to_metadata": _header_to_metadata,
    "json_to_metadata": _json_to_metadata,
    "compressor": _compression,
    "decompressor": _compression,
    "lua": lambda config: Effects(is_unknown=not scripts.are_ours(config)),
    "matching": _with_matcher,
    "on_demand": lambda _: Effects(reroutes=True),
    **dict.fromkeys(
        ("transform", "grpc_json_transcoder", "grpc_json_reverse_transcoder"),
        lambda _: Effects(changes_body=True, is_unknown=True),
    ),
}

EARLY_MUTATIONS: Table = {"header_mutation": lambda config: _mutations(EarlyHeaderMutation.of(config).mutations)}

NETWORK: Table = _inert(
    *("http_connection_manager", "tcp_proxy", "direct_response", "echo", "redis_proxy", "mongo_proxy"),
    *("connection_limit", "local_ratelimit", "ratelimit", "tcp_bandwidth_limit", "rbac", "ext_authz", *_ISTIO),
)

LISTENER: Table = {
    **_inert("tls_inspector", "http_inspector", "original_dst", "original_src", "local_ratelimit"),
    "proxy_protocol": _named_namespaces,
}
