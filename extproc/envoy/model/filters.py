"""The HTTP filters that saltgate is made of: ext_proc and its gates."""

from extproc.envoy.message import (
    Extension,
    Field,
    Items,
    Message,
    by_name,
    choice,
    duration,
    flag,
    many,
    one,
    text,
    texts,
)
from extproc.envoy.model.common import (
    EXTENSIONS,
    DataSource,
    HeaderValue,
    HttpFilter,
    MetadataMatcher,
    Named,
    RetryPolicy,
)

HTTP = EXTENSIONS + "filters.http."


class EnvoyGrpc(Message):
    cluster_name = text()


class GrpcService(Message):
    envoy_grpc = one(EnvoyGrpc)
    google_grpc = one(Message)
    initial_metadata = many(HeaderValue)
    retry_policy = one(RetryPolicy)


class ProcessingMode(Message):
    request_header_mode = choice("DEFAULT", "SEND", "SKIP")
    response_header_mode = choice("DEFAULT", "SEND", "SKIP")
    request_body_mode = choice("NONE", "STREAMED", "BUFFERED", "BUFFERED_PARTIAL", "FULL_DUPLEX_STREAMED", "GRPC")


class Namespaces(Message):
    untyped = texts()


class MetadataOptions(Message):
    forwarding_namespaces = one(Namespaces)
    receiving_namespaces = one(Namespaces)


class MutationRules(Message):
    disallow_all = flag()
    disallow_expression = one(Message)


class ExtProcOptions(Extension):
    """What a route can override. Each field that it has replaces the filter's own, whole."""

    grpc_service = one(GrpcService)
    processing_mode = one(ProcessingMode)
    metadata_options = one(MetadataOptions)
    failure_mode_allow = flag()
    processing_request_modifier = one(Message)


class ExtProc(ExtProcOptions):
    kinds = (HTTP + "ext_proc.v3.ExternalProcessor",)
    message_timeout = duration()
    max_message_timeout = duration()
    observability_mode = flag()
    disable_immediate_response = flag()
    mutation_rules = one(MutationRules)
    forward_rules = one(Message)
    on_processing_response = one(Message)
    request_attributes = texts()
    route_cache_action = choice("DEFAULT", "CLEAR", "RETAIN")


class ExtProcOverrides(ExtProcOptions):
    grpc_initial_metadata = many(HeaderValue)


class ExtProcPerRoute(Extension):
    kinds = (HTTP + "ext_proc.v3.ExtProcPerRoute",)
    disabled = flag()
    overrides = one(ExtProcOverrides)


class Switch(Extension):
    """The overrides that can turn their filter off. The filter then stays in the chain, and does nothing."""

    kinds = tuple(
        HTTP + name
        for name in (
            *("ext_proc.v3.ExtProcPerRoute", "lua.v3.LuaPerRoute", "ext_authz.v3.ExtAuthzPerRoute"),
            *("jwt_authn.v3.PerRouteConfig", "buffer.v3.BufferPerRoute", "compressor.v3.CompressorPerRoute"),
        )
    )
    disabled = flag()


class SourcedMetadata(Message):
    metadata_matcher = one(MetadataMatcher)
    metadata_source = choice("DYNAMIC", "ROUTE")


class Principals(Message):
    ids: "Field[Items[Principal]]" = many(lambda: Principal)


class Principal(Message):
    and_ids = one(Principals)
    sourced_metadata = one(SourcedMetadata)
    metadata = one(MetadataMatcher)


class Policy(Message):
    principals = many(Principal)
    condition = one(Message)


class RbacRules(Message):
    action = choice("ALLOW", "DENY", "LOG")
    policies = by_name(Policy)


class RbacAction(Extension):
    kinds = ("envoy.config.rbac.v3.Action",)
    action = choice("ALLOW", "DENY", "LOG")


class SinglePredicate(Message):
    custom_match = one(Named)


class Predicates(Message):
    predicate: "Field[Items[Predicate]]" = many(lambda: Predicate)


class Predicate(Message):
    and_matcher = one(Predicates)
    single_predicate = one(SinglePredicate)


class OnMatch(Message):
    action = one(Named)


class FieldMatcher(Message):
    predicate = one(Predicate)
    on_match = one(OnMatch)


class MatcherList(Message):
    matchers = many(FieldMatcher)


class Matcher(Message):
    matcher_list = one(MatcherList)
    on_no_match = one(OnMatch)


class Rbac(Extension):
    kinds = (HTTP + "rbac.v3.RBAC",)
    rules = one(RbacRules)
    matcher = one(Matcher)


class RbacPerRoute(Extension):
    kinds = (HTTP + "rbac.v3.RBACPerRoute",)
    rbac = one(Rbac)


class Lua(Extension):
    kinds = (HTTP + "lua.v3.Lua",)
    inline_code = text()
    default_source_code = one(DataSource)
    source_codes = by_name(DataSource)


class LuaPerRoute(Extension):
    kinds = (HTTP + "lua.v3.LuaPerRoute",)
    source_code = one(DataSource)


class Router(Extension):
    kinds = (HTTP + "router.v3.Router",)
    suppress_envoy_headers = flag()
    upstream_http_filters = many(HttpFilter)


class WithMatcher(Extension):
    kinds = (EXTENSIONS + "common.matching.v3.ExtensionWithMatcher",)
    extension_config = one(Named)
