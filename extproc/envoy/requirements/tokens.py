"""Under `saltgate-tenant: token`, only an issuer's own good tokens get claims under its grant.

The sidecar believes whatever stands in jwt_authn's metadata under a grant: see isolation/tokens.py. It refuses a token
without such claims, so a filter that is lenient, or is skipped, does no harm. filter_order.py looks for other writers.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from extproc.check.findings import Finding
from extproc.envoy import effects
from extproc.envoy.message import Extension
from extproc.envoy.model.clusters import Cluster
from extproc.envoy.model.filters import WithMatcher
from extproc.envoy.model.listeners import UpstreamTls
from extproc.envoy.model.other_filters import JwtAuthn, JwtProvider
from extproc.envoy.requirements import identity
from extproc.envoy.requirements.identity import SHARED_NAMESPACE, SOURCE_NOT_SET, UNKNOWN_SOURCE, UNVERIFIED_IDENTITY
from extproc.envoy.requirements.settings import BAD_SETTING
from extproc.envoy.route_paths import RoutePath
from extproc.envoy.survey import Survey
from extproc.isolation.refusal import Refusal
from extproc.isolation.tokens import GRANT_PREFIX, NAMESPACE, TOKEN_HEADER, Grant, Tokens, parse_grant

_AS_RENDERED = "Write the filters saltgate.token and jwt_authn as `saltgate render` does for a gateway.yaml with jwt."


def verification(survey: Survey) -> Iterator[Finding]:
    for path in survey.guarded:
        if not isinstance(path.settings.tenant, Tokens):
            continue
        yield from identity.forwarding(path, NAMESPACE)
        yield from _presence(path)
        # Also those that are off here: a request keeps the filters of the route that it matched first.
        verifiers = [_verifier(declared.typed_config) for declared in path.manager.http_filters]
        grants: list[tuple[JwtProvider, Grant]] = []
        for verifier in verifiers:
            yield from _filter(verifier)
            for provider in filter(_has_grant, verifier.providers.values()):
                try:
                    grants.append((provider, parse_grant(provider.payload_in_metadata)))
                except Refusal as refusal:
                    yield BAD_SETTING.at(provider, refusal.message.partition(": ")[2], fix=_AS_RENDERED)
        for provider, grant in grants:
            yield from _provider(survey, provider, grant)
        yield from _overlaps(grants)


def _verifier(config: Extension) -> JwtAuthn:
    """The filter as jwt_authn, also inside a matcher. The view is absent if it is another filter."""
    wrapper = WithMatcher.of(config)
    return _verifier(wrapper.extension_config.typed_config) if wrapper else JwtAuthn.of(config)


def _has_grant(provider: JwtProvider) -> bool:
    return provider.payload_in_metadata.startswith(GRANT_PREFIX)


def _presence(path: RoutePath) -> Iterator[Finding]:
    """Finds a path on which tokens aren't verified as they must be.

    One filter copies the token, a later one verifies the copy, and the sidecar compares it with the original.
    """
    is_copied = is_verified = False
    for earlier in path.before:
        for where, config in earlier.configs:
            does = effects.of(config, effects.HTTP)
            if is_copied and TOKEN_HEADER in does.headers:
                detail = f"This changes {TOKEN_HEADER} again, so Envoy may verify another token than the client's."
                yield UNKNOWN_SOURCE.at(where, detail, fix=_AS_RENDERED)
            is_copied |= TOKEN_HEADER in does.sets
        verifier = JwtAuthn.of(earlier.config)
        has_provider = any(_has_grant(provider) and provider.forward for provider in verifier.providers.values())
        is_verified |= is_copied and has_provider and bool(verifier.rules or earlier.overrides)
    if not is_verified:
        yield SOURCE_NOT_SET.at(path.route, "saltgate takes tokens.", fix=_AS_RENDERED)


def _filter(verifier: JwtAuthn) -> Iterator[Finding]:
    providers = verifier.providers.values()
    for provider in providers:
        if any(
            key.startswith(GRANT_PREFIX) for key in (provider.header_in_metadata, provider.failed_status_in_metadata)
        ):
            yield UNVERIFIED_IDENTITY.at(provider, "This puts more than claims under a grant.", fix=_AS_RENDERED)
    if not any(map(_has_grant, providers)):
        return
    if verifier.anywhere("extract_only_without_validation"):
        yield UNVERIFIED_IDENTITY.at(verifier)
    for provider in providers:
        headers = [header.name.lower() for header in provider.from_headers]
        if headers != [TOKEN_HEADER] or provider.from_params or provider.from_cookies:
            detail = f"This takes tokens from elsewhere than {TOKEN_HEADER}, so one's result may pass for another's."
            yield UNKNOWN_SOURCE.at(provider, detail, fix=_AS_RENDERED)


def _provider(survey: Survey, provider: JwtProvider, grant: Grant) -> Iterator[Finding]:
    if provider.issuer != grant.issuer:
        detail = f"This provider has the grant of another issuer, {grant.issuer!r}."
        yield UNVERIFIED_IDENTITY.at(provider, detail, fix=_AS_RENDERED)
    if not provider.audiences:
        detail = "A token for any other service will do."
        yield UNVERIFIED_IDENTITY.at(provider, detail, fix="Name this service in the provider's audiences.")
    if provider.remote_jwks and not _verifies_its_host(survey.config.cluster(provider.remote_jwks.http_uri.cluster)):
        detail = "Whoever can answer in the issuer's place can supply keys of their own."
        fix = (
            "Give the keys' cluster TLS, with a trusted_ca and the host's exact name in match_typed_subject_alt_names."
        )
        yield UNKNOWN_SOURCE.at(provider.remote_jwks, detail, fix=fix)


def _verifies_its_host(cluster: Cluster | None) -> bool:
    if cluster is None or cluster.transport_socket_matches:
        return False
    validation = UpstreamTls.of(cluster.transport_socket.typed_config).common_tls_context.validation_context
    names = validation.match_typed_subject_alt_names
    is_named = bool(names) and all(name.matcher.exact for name in names)
    is_strict = validation.trust_chain_verification == "VERIFY_TRUST_CHAIN" and not validation.custom_validator_config
    return bool(validation.trusted_ca) and is_named and is_strict


def _overlaps(grants: Sequence[tuple[JwtProvider, Grant]]) -> Iterator[Finding]:
    issuers = Counter(grant.issuer for _, grant in grants)
    for provider, grant in grants:
        if issuers[grant.issuer] > 1:
            detail = "This issuer has two providers, so its tokens may get either one's grant."
            yield UNKNOWN_SOURCE.at(provider, detail, fix="Give each issuer one provider.")
    for provider in [provider for provider, grant in grants if grant.plain_users][1:]:
        detail = "Two issuers have plain_users, so this goes for users too."
        yield SHARED_NAMESPACE.at(provider, detail, fix="Leave plain_users in one grant only.")


REQUIREMENTS = (verification,)
