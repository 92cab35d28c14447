"""The identity gets to saltgate, and a client can't choose its own."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from extproc.check.findings import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.envoy import effects
from extproc.envoy.model.filters import ExtProc
from extproc.envoy.model.listeners import DownstreamTls, EarlyHeaderMutation, Manager
from extproc.envoy.model.other_filters import ExtAuthz, JwtAuthn, JwtProvider
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.isolation.identity import Source
from extproc.isolation.tokens import Tokens

_CERTIFICATE = (
    "uri_san_peer_certificate",
    "dns_san_peer_certificate",
    "subject_peer_certificate",
    "sha256_peer_certificate_digest",
)

UNVERIFIED_IDENTITY = rule(
    "unverified-identity",
    ERROR,
    "The identity isn't verified, so a client can name anyone.",
    "Verify certificates against a trusted_ca, without ACCEPT_UNTRUSTED, and verify a JWT's signature.",
)
UNKNOWN_SOURCE = rule(
    "unknown-source",
    UNPROVEN,
    "check can't tell that a client has no say in this identity.",
    "Take it from jwt_authn, ext_authz, api_key_auth or a client certificate, and let nothing else write it.",
)


def sources(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        for source in path.settings.envoys_sources:
            if source.kind == "header":
                yield from _header(survey, path, source.names[0])
            elif source.kind == "metadata":
                yield from _metadata(path, source)
            else:
                yield from _attribute(path, source)
            for earlier in path.before:
                if earlier.config.anywhere("extract_only_without_validation"):
                    yield UNVERIFIED_IDENTITY.at(earlier.declared)


HEADER_NOT_STRIPPED = rule(
    "header-not-stripped",
    ERROR,
    "A client can send this identity header itself, wherever no filter overwrites it.",
    "Use metadata, or a header that no other application on the listener takes from clients. Remove that header with "
    "early_header_mutation_extensions; request_headers_to_remove is too late.",
)


def _header(survey: Survey, path: RoutePath, name: str) -> Iterator[Finding]:
    if not is_stripped(path.manager, name):
        autofix = None if survey.is_shared(path) else partial(strip, path.manager, name)
        yield HEADER_NOT_STRIPPED.at(path.manager, f"saltgate trusts {name}.", autofix=autofix)


def is_stripped(manager: Manager, header: str) -> bool:
    mutations = (extension.typed_config for extension in manager.early_header_mutation_extensions)
    return any(header in effects.of(config, effects.EARLY_MUTATIONS).removes for config in mutations)


def strip(manager: Manager, header: str) -> None:
    config = EarlyHeaderMutation.new(mutations=[{"remove": header}])
    manager.early_header_mutation_extensions.add({"name": f"strip-{header}", "typed_config": config})


SOURCE_NOT_SENT = rule(
    "source-not-sent",
    ERROR,
    "Envoy doesn't pass this identity to saltgate.",
    "List it in ext_proc's metadata_options.forwarding_namespaces or request_attributes.",
)
SOURCE_NOT_SET = rule(
    "source-not-set",
    ERROR,
    "No filter before saltgate sets this identity on this route.",
    "Put the authentication filter before saltgate's, on this route. For jwt_authn, payload_in_metadata is the "
    "source's first key.",
)


def forwarding(path: RoutePath, namespace: str) -> Iterator[Finding]:
    options = path.saltgate.holder_of(ExtProc.metadata_options).metadata_options
    if namespace not in (forwarded := options.forwarding_namespaces.untyped):
        yield SOURCE_NOT_SENT.at(options, f"saltgate reads {namespace}.", autofix=partial(forwarded.add, namespace))


def _metadata(path: RoutePath, source: Source) -> Iterator[Finding]:
    namespace = source.names[0]
    detail = f"saltgate reads {namespace}."
    yield from forwarding(path, namespace)
    family = namespace.removeprefix("envoy.filters.http.")
    if family not in ("jwt_authn", "ext_authz"):
        yield UNKNOWN_SOURCE.at(path.service, detail)
    elif not (_providers(path, source) if family == "jwt_authn" else _has_authorizer(path)):
        yield SOURCE_NOT_SET.at(path.route, detail)


def _has_authorizer(path: RoutePath) -> bool:
    return any(ExtAuthz.of(earlier.config) for earlier in path.before)


def _providers(path: RoutePath, source: Source) -> list[JwtProvider]:
    if source.kind != "metadata":
        return []
    providers = [provider for earlier in path.before for provider in JwtAuthn.of(earlier.config).providers.values()]
    return [provider for provider in providers if provider.payload_in_metadata == source.names[1]]


def _attribute(path: RoutePath, source: Source) -> Iterator[Finding]:
    (name,), config = source.names, path.saltgate.ext_proc
    if name not in config.request_attributes:
        yield SOURCE_NOT_SENT.at(
            config, f"saltgate reads {name}.", autofix=partial(config.request_attributes.add, name)
        )
    if name.removeprefix("connection.") not in _CERTIFICATE:
        yield UNKNOWN_SOURCE.at(path.service, f"saltgate reads {name}.")
        return
    if not (socket := DownstreamTls.of(path.chain.transport_socket.typed_config)):
        yield UNVERIFIED_IDENTITY.at(path.chain)
        return
    tls = socket.common_tls_context
    combined = tls.combined_validation_context
    validation = tls.validation_context or combined.default_validation_context
    from_elsewhere = tls.validation_context_sds_secret_config or combined.validation_context_sds_secret_config
    if validation.trust_chain_verification == "ACCEPT_UNTRUSTED":
        yield UNVERIFIED_IDENTITY.at(validation)
    elif from_elsewhere or validation.custom_validator_config:
        yield UNKNOWN_SOURCE.at(tls, "The rules for client certificates come from elsewhere.")
    elif not (validation.trusted_ca or validation.verify_certificate_hash):  # a pinned key can sign any name
        yield UNVERIFIED_IDENTITY.at(tls)


SHARED_NAMESPACE = rule(
    "shared-namespace",
    WARNING,
    "Two sources of tenants share one deployment name, so equal ids from them share a cache.",
    "Give each its own saltgate-deployment.",
)


def namespaces(survey: Survey) -> Iterator[Finding]:
    origins: dict[str, set[object]] = defaultdict(set)
    for path in survey.guarded:
        known = origins[path.settings.deployment]
        fresh = _origins(path) - known
        known |= fresh
        if fresh and len(known) > 1:
            yield SHARED_NAMESPACE.at(path.route)


def _origins(path: RoutePath) -> set[object]:
    """Who can name a tenant on this path. The issuers of one `token` setting count as one, by their grants."""
    source = path.settings.tenant
    if isinstance(source, Tokens):
        providers = [provider for earlier in path.before for provider in JwtAuthn.of(earlier.config).providers.values()]
        return {(source, frozenset(provider.payload_in_metadata for provider in providers))}
    issuers = [provider.issuer for provider in _providers(path, source)] if source else []
    return {(source, issuer) for issuer in issuers or [""]}


REQUIREMENTS = (sources, namespaces)
