"""The operator's own HTTP filters, as far as effects.py needs them."""

from extproc.envoy.message import Extension, Message, by_name, duration, flag, many, number, one, text, texts
from extproc.envoy.model.common import EXTENSIONS, HeaderValueOption, Mutation, Named
from extproc.envoy.model.filters import HTTP


class Mutations(Message):
    request_mutations = many(Mutation)
    response_mutations = many(Mutation)
    query_parameter_mutations = many(Message)


class HeaderMutation(Extension):
    kinds = (HTTP + "header_mutation.v3.HeaderMutation", HTTP + "header_mutation.v3.HeaderMutationPerRoute")
    mutations = one(Mutations)


class ClaimToHeader(Message):
    header_name = text()


class JwtHeader(Message):
    name = text()


class HttpUri(Message):
    cluster = text()


class RemoteJwks(Message):
    http_uri = one(HttpUri)


class JwtProvider(Message):
    issuer = text()
    audiences = texts()
    remote_jwks = one(RemoteJwks)
    from_headers = many(JwtHeader)
    from_params = texts()
    from_cookies = texts()
    forward = flag()
    payload_in_metadata = text()
    header_in_metadata = text()
    failed_status_in_metadata = text()
    forward_payload_header = text()
    claim_to_headers = many(ClaimToHeader)
    clear_route_cache = flag()


class JwtAuthn(Extension):
    kinds = (HTTP + "jwt_authn.v3.JwtAuthentication",)
    providers = by_name(JwtProvider)
    rules = many(Message)


class Pattern(Message):
    exact = text()


class Patterns(Message):
    patterns = many(Pattern)


class AuthorizationResponse(Message):
    allowed_upstream_headers = one(Patterns)
    allowed_upstream_headers_to_append = one(Patterns)


class HttpService(Message):
    authorization_response = one(AuthorizationResponse)


class ExtAuthz(Extension):
    kinds = (HTTP + "ext_authz.v3.ExtAuthz",)
    http_service = one(HttpService)
    clear_route_cache = flag()


class CheckSettings(Message):
    http_service = one(HttpService)


class ExtAuthzPerRoute(Extension):
    kinds = (HTTP + "ext_authz.v3.ExtAuthzPerRoute",)
    check_settings = one(CheckSettings)


class Forwarding(Message):
    header = text()


class ApiKeyAuth(Extension):
    kinds = (HTTP + "api_key_auth.v3.ApiKeyAuth", HTTP + "api_key_auth.v3.ApiKeyAuthPerRoute")
    forwarding = one(Forwarding)


class MetadataTarget(Message):
    metadata_namespace = text()


class HeaderRule(Message):
    header = text()
    on_header_present = one(MetadataTarget)
    on_header_missing = one(MetadataTarget)
    remove = flag()


class HeaderToMetadata(Extension):
    kinds = (HTTP + "header_to_metadata.v3.Config",)
    request_rules = many(HeaderRule)


class JsonRule(Message):
    on_present = one(MetadataTarget)
    on_missing = one(MetadataTarget)
    on_error = one(MetadataTarget)


class JsonRules(Message):
    rules = many(JsonRule)


class JsonToMetadata(Extension):
    kinds = (HTTP + "json_to_metadata.v3.JsonToMetadata",)
    request_rules = one(JsonRules)


class FeatureFlag(Message):
    default_value = flag(default=True)


class CommonDirection(Message):
    enabled = one(FeatureFlag)


class RequestDirection(Message):
    common_config = one(CommonDirection)


class Compression(Extension):
    kinds = (HTTP + "compressor.v3.Compressor", HTTP + "decompressor.v3.Decompressor")
    request_direction_config = one(RequestDirection)


class GenericCredential(Extension):
    kinds = (EXTENSIONS + "http.injected_credentials.generic.v3.Generic",)
    header = text()


class CredentialInjector(Extension):
    kinds = (HTTP + "credential_injector.v3.CredentialInjector",)
    credential = one(Named)


class Fault(Extension):
    kinds = (HTTP + "fault.v3.HTTPFault",)
    filter_metadata = one(Message)


class TokenBucket(Message):
    max_tokens = number()
    tokens_per_fill = number()
    fill_interval = duration()


class LimitDescriptor(Message):
    entries = many(Message)
    token_bucket = one(TokenBucket)


class LocalRateLimit(Extension):
    kinds = (HTTP + "local_ratelimit.v3.LocalRateLimit",)
    descriptors = many(LimitDescriptor)
    rate_limits = many(Message)
    token_bucket = one(TokenBucket)
    request_headers_to_add_when_not_enforced = many(HeaderValueOption)
