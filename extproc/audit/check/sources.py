"""Whether a client can choose its own identity."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from extproc.audit.check.rules import Finding, found
from extproc.audit.check.view import View
from extproc.audit.check.ways import Way
from extproc.isolation.identity import Source

_AUTHENTICATORS = ("jwt_authn", "ext_authz", "api_key_auth")
_CERTIFICATE = (
    "uri_san_peer_certificate",
    "dns_san_peer_certificate",
    "subject_peer_certificate",
    "sha256_peer_certificate_digest",
)


def identity(way: Way) -> Iterator[Finding]:
    settings = way.settings()
    for source in filter(None, (settings.tenant, settings.user)):
        yield from {"header": _header, "metadata": _metadata, "attribute": _attribute}[source.kind](way, source)
        for each in way.before:
            if each.config.has_anywhere("extract_only_without_validation"):
                yield found("unverified-identity", each.declared.place)
            elif each.config.extension not in _AUTHENTICATORS and each.mentions(source.names[0]):
                yield found("unknown-source", each.declared.place)


def _header(way: Way, source: Source) -> Iterator[Finding]:
    (name,) = source.names
    stripped = False
    for extension in way.manager.early_header_mutation_extensions:
        for mutation in (
            extension.typed_config.mutations if extension.typed_config.extension == "header_mutation" else ()
        ):
            if name in (mutation.remove.lower(), mutation.append.header.key.lower()):
                stripped = bool(mutation.remove)
    if not stripped:
        yield found("header-not-stripped", way.manager.place, f"saltgate trusts {name}.")


def _metadata(way: Way, source: Source) -> Iterator[Finding]:
    namespace = source.names[0]
    options = way.saltgate.effective("metadata_options").metadata_options
    if namespace not in options.forwarding_namespaces.untyped:
        yield found("source-not-sent", options.place, f"saltgate reads {namespace}.")
    kind = namespace.removeprefix("envoy.filters.http.")
    if kind not in ("jwt_authn", "ext_authz"):
        yield found("unknown-source", way.service.place, f"saltgate reads {namespace}.")
    elif not (_providers(way, source) if kind == "jwt_authn" else _configs(way, kind)):
        yield found("source-not-set", way.route.place, f"saltgate reads {namespace}.")


def _attribute(way: Way, source: Source) -> Iterator[Finding]:
    (name,) = source.names
    if name not in way.saltgate.config.request_attributes:
        yield found("source-not-sent", way.saltgate.config.place, f"saltgate reads {name}.")
    if name.removeprefix("connection.") not in _CERTIFICATE:
        yield found("unknown-source", way.service.place, f"saltgate reads {name}.")
        return
    socket = way.chain.transport_socket.typed_config
    if socket.extension != "tls":
        yield found("unverified-identity", way.chain.place)
        return
    tls = socket.common_tls_context
    combined = tls.combined_validation_context
    validation = tls.validation_context or combined.default_validation_context
    from_elsewhere = tls.validation_context_sds_secret_config or combined.validation_context_sds_secret_config
    if validation.trust_chain_verification == "ACCEPT_UNTRUSTED":
        yield found("unverified-identity", validation.place)
    elif from_elsewhere or validation.custom_validator_config:
        yield found("unknown-source", tls.place, "The rules for client certificates come from elsewhere.")
    elif not (validation.trusted_ca or validation.verify_certificate_hash or validation.verify_certificate_spki):
        yield found("unverified-identity", tls.place)


def _configs(way: Way, kind: str) -> list[View]:
    return [each.config for each in way.before if each.config.extension == kind]


def _providers(way: Way, source: Source) -> list[View]:
    providers = [provider for config in _configs(way, "jwt_authn") for provider in config.providers.values()]
    return [
        provider
        for provider in providers
        if source.kind == "metadata" and provider.payload_in_metadata == source.names[1]
    ]


def namespaces(ways: Iterable[Way]) -> Iterator[Finding]:
    origins: dict[str, set[object]] = defaultdict(set)
    for way in ways:
        settings = way.settings()
        issuers = [provider.issuer for provider in _providers(way, settings.tenant)] if settings.tenant else []
        known = origins[settings.deployment]
        fresh = {(settings.tenant, issuer) for issuer in issuers or [None]} - known
        known |= fresh
        if fresh and len(known) > 1:
            yield found("shared-namespace", way.route.place)
