"""Whether a client can choose its own identity."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from extproc.audit.check import effects
from extproc.audit.check.effects import Effects
from extproc.audit.check.rules import ERROR, UNPROVEN, WARNING, Finding, rule
from extproc.audit.check.view import View
from extproc.audit.check.ways import Way
from extproc.isolation.identity import KEY_HEADERS, Source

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


def identity(way: Way) -> Iterator[Finding]:
    settings = way.settings()
    for source in filter(None, (settings.tenant, settings.user)):
        yield from {"header": _header, "metadata": _metadata, "attribute": _attribute}[source.kind](way, source)
        for each in way.before:
            if each.config.anywhere("extract_only_without_validation"):
                yield UNVERIFIED_IDENTITY.at(each.declared)


UNKNOWN_SOURCE = rule(
    "unknown-source",
    UNPROVEN,
    "check can't tell that a client has no say in this identity.",
    "Take it from jwt_authn, ext_authz, api_key_auth or a client certificate, and let nothing else write it.",
)


def writes(way: Way, where: View, does: Effects) -> Iterator[Finding]:
    """For something that runs before saltgate. Only an authenticator may write what saltgate takes an identity from."""
    settings = way.settings()
    trusted = [] if settings.tenant else [Source("header", (name,)) for name in KEY_HEADERS]
    for source in filter(None, (*trusted, settings.tenant, settings.user)):
        if source.names[0] in {"header": does.sets, "metadata": does.namespaces}.get(source.kind, ()):
            yield UNKNOWN_SOURCE.at(where, f"This writes {source.names[0]}, which saltgate trusts.")


HEADER_NOT_STRIPPED = rule(
    "header-not-stripped",
    ERROR,
    "A client can send this identity header itself, wherever no filter overwrites it.",
    "Remove it with early_header_mutation_extensions; request_headers_to_remove is too late. That holds for the "
    "whole listener, so use a header that no other application takes from clients. Or use metadata.",
)


def _header(way: Way, source: Source) -> Iterator[Finding]:
    (name,) = source.names
    early = [each.typed_config for each in way.manager.early_header_mutation_extensions]
    if not any(name in effects.of(each, effects.EARLY_MUTATIONS).removes for each in early):
        yield HEADER_NOT_STRIPPED.at(way.manager, f"saltgate trusts {name}.")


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


def _metadata(way: Way, source: Source) -> Iterator[Finding]:
    namespace = source.names[0]
    options = way.saltgate.effective("metadata_options").metadata_options
    if namespace not in options.forwarding_namespaces.untyped:
        yield SOURCE_NOT_SENT.at(options, f"saltgate reads {namespace}.")
    kind = namespace.removeprefix("envoy.filters.http.")
    if kind not in ("jwt_authn", "ext_authz"):
        yield UNKNOWN_SOURCE.at(way.service, f"saltgate reads {namespace}.")
    elif not (_providers(way, source) if kind == "jwt_authn" else _configs(way, kind)):
        yield SOURCE_NOT_SET.at(way.route, f"saltgate reads {namespace}.")


def _attribute(way: Way, source: Source) -> Iterator[Finding]:
    (name,) = source.names
    if name not in way.saltgate.config.request_attributes:
        yield SOURCE_NOT_SENT.at(way.saltgate.config, f"saltgate reads {name}.")
    if name.removeprefix("connection.") not in _CERTIFICATE:
        yield UNKNOWN_SOURCE.at(way.service, f"saltgate reads {name}.")
        return
    socket = way.chain.transport_socket.typed_config
    if socket.extension != "tls":
        yield UNVERIFIED_IDENTITY.at(way.chain)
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


def _configs(way: Way, kind: str) -> list[View]:
    return [each.config for each in way.before if each.config.extension == kind]


def _providers(way: Way, source: Source) -> list[View]:
    providers = [provider for config in _configs(way, "jwt_authn") for provider in config.providers.values()]
    return [
        provider
        for provider in providers
        if source.kind == "metadata" and provider.payload_in_metadata == source.names[1]
    ]


SHARED_NAMESPACE = rule(
    "shared-namespace",
    WARNING,
    "Two sources of tenants share one deployment name, so equal ids from them share a cache.",
    "Give each its own saltgate-deployment.",
)


def namespaces(ways: Iterable[Way]) -> Iterator[Finding]:
    origins: dict[str, set[object]] = defaultdict(set)
    for way in ways:
        settings = way.settings()
        issuers = [provider.issuer for provider in _providers(way, settings.tenant)] if settings.tenant else []
        known = origins[settings.deployment]
        fresh = {(settings.tenant, issuer) for issuer in issuers or [None]} - known
        known |= fresh
        if fresh and len(known) > 1:
            yield SHARED_NAMESPACE.at(way.route)
