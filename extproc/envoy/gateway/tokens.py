"""Has Envoy verify JWTs. isolation/tokens.py says how the result gets to the sidecar.

jwt_authn gets one token at most, from a header of our own. Left to search the client's headers, it would verify a
placeholder too, and would mix up what it finds out about several tokens.

Envoy starts to serve even if it couldn't fetch an issuer's keys. So each `jwksUri` has a second cluster, which takes
no requests and only tells /healthz and /readyz whether the keys could be had. A host that has passed its check is never
checked again and stays when it leaves DNS, as Envoy keeps the last keys through an outage.
"""

import json
from collections.abc import Sequence
from typing import Any

import httpx
from msgspec import Struct

from extproc.common.address import Address
from extproc.common.problem import Problem
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.message import Json
from extproc.envoy.model.filters import ExtProc
from extproc.envoy.model.listeners import UpstreamTls
from extproc.envoy.model.other_filters import HeaderMutation, JwtAuthn
from extproc.envoy.requirements import settings
from extproc.isolation.tokens import FAILURE_KEY, NAMESPACE, SHAPE, TOKEN_HEADER, Grant

SYSTEM_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_NEVER = f"{100 * 365 * 86400}s"
Claim = str | tuple[str, ...]
"""A name, or the names that lead to a nested claim."""


class Issuer(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    """An identity provider whose tokens the gateway takes. An empty field counts as left out."""

    issuer: str = ""
    audiences: tuple[str, ...] = ()
    jwks_uri: str = ""
    jwks: str | dict[str, Any] = ""
    """The keys themselves, as JSON text or as data."""
    ca: str | None = None
    """The file with the authorities that `jwks_uri` is verified against, in place of the system's."""
    tenant: str = ""
    tenant_claim: Claim = ""
    user_claim: Claim = "sub"
    """Empty for tokens that name no user."""

    def __post_init__(self) -> None:
        if not self.issuer:
            raise ValueError("jwt.issuer must name the issuer, as its tokens do in `iss`")
        if not self.audiences or not all(self.audiences):
            raise ValueError("jwt.audiences must name this service, or a token for any other would do")
        if bool(self.jwks) == bool(self.jwks_uri):
            raise ValueError("Give one of jwt.jwksUri and jwt.jwks")
        if bool(self.tenant) == bool(self.tenant_claim):
            raise ValueError("Give one of jwt.tenantClaim and jwt.tenant")
        if not all((*_path(self.tenant_claim), *_path(self.user_claim))):
            raise ValueError("jwt.tenantClaim and jwt.userClaim may hold no empty name")
        if self.ca and not self.jwks_uri:
            raise ValueError("jwt.ca has no effect without jwt.jwksUri")
        if self.jwks_uri:
            _url(self.jwks_uri)
        else:
            _key_set(self.jwks)


def _path(claim: Claim) -> tuple[str, ...]:
    if isinstance(claim, str):
        return (claim,) if claim else ()
    return tuple(claim)


def _url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme != "https" or not url.host or url.userinfo or url.fragment or (url.port or 0) > 65535:
        raise ValueError("jwt.jwksUri must look like https://HOST/PATH, without a password")
    return url


def _key_set(jwks: str | Json) -> str:
    try:
        data = json.loads(jwks.removeprefix("\ufeff")) if isinstance(jwks, str) else jwks
        if all(key["kty"] for key in data["keys"]) and data["keys"]:
            return json.dumps(data)
    except (ValueError, LookupError, TypeError):
        pass
    raise ValueError('jwt.jwks must be a JSON Web Key Set, such as {"keys": [{"kty": "RSA", ...}]}')


def add_tokens(config: Config, issuers: Sequence[Issuer], api_keys: bool) -> None:
    """Makes a copy of envoy/envoy.yaml take these issuers' tokens, and API keys too if `api_keys`."""
    names = [issuer.issuer for issuer in issuers]
    if twice := [name for name in names if names.count(name) > 1]:
        raise Problem(f"jwt has the issuer {twice[0]!r} twice. Give it once, with all its audiences.")
    _, _, manager = next(config.managers())
    filters = manager.http_filters
    place = [declared.name for declared in filters].index(shipped.EXT_PROC_FILTER.name)
    _tell_the_sidecar(ExtProc.of(filters[place].typed_config), api_keys)

    # Its users keep their ids, and with them their caches, when further issuers join it.
    first_with_claim = next((issuer for issuer in issuers if issuer.tenant_claim), None)
    providers: dict[str, Json] = {}
    for number, issuer in enumerate(issuers):
        name = f"issuer-{number}"
        providers[name] = _provider(issuer, name, plain_users=issuer is first_with_claim)
        if issuer.jwks_uri:
            probe = f"{name}-probe"
            config.bootstrap.static_resources.clusters.add(_cluster(issuer, name, "LOGICAL_DNS"))
            config.bootstrap.static_resources.clusters.add(_cluster(issuer, probe, "STRICT_DNS") | _check(issuer))
            for declared in filters:
                if declared.typed_config.family == "health_check":
                    declared.typed_config.to_change()["cluster_min_healthy_percentages"][probe] = {"value": 1}

    # Both come after the shield, so that it also bounds the work on signatures.
    filters.add(_copying_filter(), place)
    filters.add(_verifying_filter(providers), place + 1)


def _tell_the_sidecar(processor: ExtProc, api_keys: bool) -> None:
    entries = processor.grpc_service.initial_metadata
    for name, default in (("tenant", "api-key"), ("user", "none")):
        if settings.read(entries).get(name, default) != default:
            raise Problem(f"settings.{name} can't be used with jwt, which names the {name}. Remove one of them.")
    settings.write(entries, {"tenant": "api-key,token" if api_keys else "token"})
    processor.metadata_options.forwarding_namespaces.untyped.add(NAMESPACE)


def _copying_filter() -> Json:
    """The filter that copies the client's token to the header that Envoy verifies.

    It reads the headers as the sidecar does. A generated key has no dot, and so costs no regular expression.
    """
    cases = []
    for name, scheme in (("authorization", r"(?i:bearer) \s*"), ("x-api-key", ""), ("api-key", "")):
        value, pattern = f"request.headers['{name}']", f"r'^{scheme}({SHAPE})$'"
        has_token = f"'{name}' in request.headers && {value}.contains('.') && {value}.matches({pattern})"
        cases.append(rf"{has_token} ? re.extract({value}, {pattern}, r'\1') : ")
    copy = {"header": {"key": TOKEN_HEADER, "value": f"%CEL({''.join(cases)}'')%"}}  # an empty value is left out
    mutations = {"request_mutations": [{"remove": TOKEN_HEADER}, {"append": copy}]}
    return {"name": "saltgate.token", "typed_config": HeaderMutation.new(mutations=mutations)}


def _verifying_filter(providers: Json) -> Json:
    with_a_token = {"prefix": "/", "headers": [{"name": TOKEN_HEADER, "present_match": True}]}
    rules = [{"match": with_a_token, "requires": {"allow_missing_or_failed": {}}}]
    return {"name": NAMESPACE, "typed_config": JwtAuthn.new(providers=providers, rules=rules)}


def _provider(issuer: Issuer, cluster: str, plain_users: bool) -> Json:
    grant = Grant(issuer.issuer, issuer.tenant, _path(issuer.tenant_claim), _path(issuer.user_claim), plain_users)
    provider: Json = {
        "issuer": issuer.issuer,
        "audiences": list(issuer.audiences),
        "from_headers": [{"name": TOKEN_HEADER}],
        "forward": True,  # to the sidecar, which removes it
        "payload_in_metadata": grant.as_key(),
        "failed_status_in_metadata": FAILURE_KEY,
    }
    if not issuer.jwks_uri:
        return provider | {"local_jwks": {"inline_string": _key_set(issuer.jwks)}}
    source = {"uri": str(_url(issuer.jwks_uri)), "cluster": cluster, "timeout": "5s"}
    # Envoy doesn't fetch when it meets a new key, so this is how long a provider's new key is refused.
    return provider | {"remote_jwks": {"http_uri": source, "cache_duration": "60s", "async_fetch": {}}}


def _cluster(issuer: Issuer, name: str, discovery: str) -> Json:
    url = _url(issuer.jwks_uri)
    address = Address(url.raw_host.decode(), url.port or 443)
    own_name = {"san_type": "DNS" if address.is_named else "IP_ADDRESS", "matcher": {"exact": address.host}}
    validation = {
        "trusted_ca": {"filename": issuer.ca or SYSTEM_AUTHORITIES},
        "match_typed_subject_alt_names": [own_name],
    }
    versions = {"tls_maximum_protocol_version": "TLSv1_3"}
    tls = UpstreamTls.new(common_tls_context={"tls_params": versions, "validation_context": validation})
    if address.is_named:
        tls["sni"] = address.host
    hosts = [{"endpoint": {"address": address.for_envoy()}}]
    return {
        "name": name,
        "type": discovery,
        "dns_lookup_family": "V4_PREFERRED",
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": hosts}]},
        "transport_socket": {"name": "envoy.transport_sockets.tls", "typed_config": tls},
    }


def _check(issuer: Issuer) -> Json:
    """The health check of an issuer's keys.

    It passes on a reply with a key in it, and not on a login page or on the provider's discovery document.
    """
    url = _url(issuer.jwks_uri)
    request = {
        "host": url.netloc.decode(),
        "path": url.raw_path.decode(),
        "receive": [{"text": word.hex()} for word in (b'"keys"', b'"kty"')],
        "response_buffer_size": 0,  # all of it
    }
    until_it_passes = {"unhealthy_interval": "1s", "no_traffic_interval": "1s"}
    after_that = {"interval": _NEVER, "no_traffic_healthy_interval": _NEVER}
    limits = {"timeout": "5s", "healthy_threshold": 1, "unhealthy_threshold": 1, "reuse_connection": False}
    return {"health_checks": [{"http_health_check": request, **until_it_passes, **after_that, **limits}]}
