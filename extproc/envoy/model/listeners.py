"""Listeners, and their HTTP connection managers."""

from extproc.envoy.message import Extension, Message, choice, duration, flag, many, number, one, text, texts
from extproc.envoy.model.common import EXTENSIONS, Address, HttpFilter, MetadataMatcher, Mutation, Named
from extproc.envoy.model.routes import RouteTable


class ExactMatcher(Message):
    exact = text()


class NameMatcher(Message):
    matcher = one(ExactMatcher)


class ValidationContext(Message):
    trusted_ca = one(Message)
    match_typed_subject_alt_names = many(NameMatcher)
    verify_certificate_hash = texts()
    trust_chain_verification = choice("VERIFY_TRUST_CHAIN", "ACCEPT_UNTRUSTED")
    custom_validator_config = one(Message)


class CombinedValidationContext(Message):
    default_validation_context = one(ValidationContext)
    validation_context_sds_secret_config = one(Message)


class CommonTlsContext(Message):
    tls_certificates = many(Message)
    tls_certificate_sds_secret_configs = many(Message)
    validation_context = one(ValidationContext)
    combined_validation_context = one(CombinedValidationContext)
    validation_context_sds_secret_config = one(Message)


class DownstreamTls(Extension):
    kinds = (EXTENSIONS + "transport_sockets.tls.v3.DownstreamTlsContext",)
    common_tls_context = one(CommonTlsContext)


class UpstreamTls(Extension):
    kinds = (EXTENSIONS + "transport_sockets.tls.v3.UpstreamTlsContext",)
    common_tls_context = one(CommonTlsContext)


class FilterChain(Message):
    filters = many(Named)
    transport_socket = one(Named)


class Listener(Message):
    name = text()
    address = one(Address)
    internal_listener = one(Message)
    enable_reuse_port = flag(default=True)
    per_connection_buffer_limit_bytes = number()
    listener_filters = many(Named)
    filter_chains = many(FilterChain)
    default_filter_chain = one(FilterChain)
    fcds_config = one(Message)


class EarlyHeaderMutation(Extension):
    kinds = (EXTENSIONS + "http.early_header_mutation.header_mutation.v3.HeaderMutation",)
    mutations = many(Mutation)


class Rds(Message):
    route_config_name = text()


class Http2Options(Message):
    initial_stream_window_size = number()
    initial_connection_window_size = number()


class Upgrade(Message):
    filters = many(HttpFilter)


class MetadataFilter(Message):
    matcher = one(MetadataMatcher)


class LogFilter(Message):
    metadata_filter = one(MetadataFilter)


class ReplyMapper(Message):
    filter = one(LogFilter)


class LocalReplyConfig(Message):
    mappers = many(ReplyMapper)
    body_format = one(Message)


class LogFormat(Message):
    json_format = one(Message)


class TextLog(Extension):
    kinds = tuple(
        f"{EXTENSIONS}access_loggers.{name}"
        for name in ("stream.v3.StdoutAccessLog", "stream.v3.StderrAccessLog", "file.v3.FileAccessLog")
    )
    log_format = one(LogFormat)


class Manager(Extension):
    kinds = (EXTENSIONS + "filters.network.http_connection_manager.v3.HttpConnectionManager",)
    codec_type = choice("AUTO", "HTTP1", "HTTP2", "HTTP3")
    http2_protocol_options = one(Http2Options)
    stream_idle_timeout = duration()
    early_header_mutation_extensions = many(Named)
    route_config = one(RouteTable)
    rds = one(Rds)
    http_filters = many(HttpFilter)
    upgrade_configs = many(Upgrade)
    access_log = many(Named)
    local_reply_config = one(LocalReplyConfig)
