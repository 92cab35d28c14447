"""The configs that add_tokens makes, on a real Envoy with mock identity providers."""

import base64
import json
import time

import anthropic
import jwt
import openai
import pytest
from aiohttp import web

from tests.common import eventually, salt_of
from tests.people import KEYS, bearer
from tests.provider import NameServer, Provider, with_tokens
from tests.site import Site

KEYCLOAK, ENTRA, NESTED, STRANGER = map(Provider, ("keycloak", "entra", "nested", "stranger"))
DEEP = ("https://example.com/claims", "org.name: 100% 'é\"")
PLACES = [("authorization", "Bearer "), ("authorization", "bEaReR  "), ("x-api-key", ""), ("api-key", "")]
ALICE = KEYCLOAK.token(organization="acme")
EXPIRED = KEYCLOAK.token(organization="acme", exp=int(time.time()) - 600)
PER_USER = {"x-cache-scope": "user"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, shared_site):
    folder = tmp_path_factory.mktemp("tokens")
    issuers = (
        ENTRA.remote(folder, host="127.0.0.1", tenant="globex"),
        KEYCLOAK.remote(folder, tenant_claim="organization"),
        NESTED.inline(tenant_claim=DEEP, user_claim=("user", "id")),
    )
    with KEYCLOAK.serving(), ENTRA.serving(), Site(folder) as site:
        site.sidecar_addresses = shared_site.sidecar_addresses
        yield site.open(with_tokens(*issuers))


def sent(token):
    return {"authorization": f"Bearer {token}"}


def salt(site, token, headers=None):
    return site.passed(who=None, headers=sent(token) | (headers or {})).salt


def refusal(site, headers, **options):
    response = site.refused(who=None, headers=headers, **options)
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(("header", "scheme"), PLACES)
def test_a_token_comes_wherever_a_key_may_and_is_the_same_tenant(gateway, header, scheme):
    for credential in (ALICE, KEYS["alice"]):
        headers = {header: scheme + credential}
        assert gateway.passed(who=None, headers=headers).salt == salt_of("v1|prod|tenant|acme")
        assert gateway.passed(who=None, headers=headers | PER_USER).salt == salt_of("v1|prod|user|acme/alice")


def test_the_sdks_send_a_token_in_place_of_a_key(gateway):
    messages = [{"role": "user", "content": "x"}]

    def options(sdk, path=""):
        client = sdk.DefaultHttpxClient(verify=gateway.tls(), trust_env=False)
        return {"base_url": gateway.url + path, "http_client": client, "max_retries": 0}

    def by_openai(token, kind=openai.OpenAI, **more):
        with kind(api_key=token, **options(openai, "/v1"), **more) as client:
            client.completions.with_raw_response.create(model="m", prompt="x")

    def by_anthropic(**credentials):
        with anthropic.Anthropic(**credentials, **options(anthropic)) as client:
            client.messages.with_raw_response.create(model="m", max_tokens=1, messages=messages)

    by_openai(ALICE)
    by_openai("EMPTY", default_headers={"api-key": ALICE})
    by_anthropic(api_key=ALICE)
    by_anthropic(auth_token=ALICE, default_headers={"x-api-key": "not.a.key"})
    by_anthropic(api_key=ALICE, default_headers=sent(ALICE))
    assert [seen.salt for seen in gateway.engine.take()] == [salt_of("v1|prod|tenant|acme")] * 5
    with pytest.raises(openai.AuthenticationError, match="expired"):
        by_openai(EXPIRED)
    with pytest.raises(anthropic.AuthenticationError, match="expired"):
        by_anthropic(api_key=EXPIRED)


def _with_claims(token, **claims):
    head, _, signature = token.split(".")
    payload = json.dumps(jwt.decode(token, options={"verify_signature": False}) | claims).encode()
    return ".".join((head, base64.urlsafe_b64encode(payload).decode().rstrip("="), signature))


BAD = {
    "expired": EXPIRED,
    "early": KEYCLOAK.token(organization="acme", nbf=int(time.time()) + 86400),
    "for another service": KEYCLOAK.token(organization="acme", aud="mail"),
    "for no service": KEYCLOAK.token(organization="acme", aud=None),
    "of an unknown issuer": STRANGER.token(organization="acme"),
    "of no issuer": KEYCLOAK.token(organization="acme", iss=None),
    "signed by a stranger": STRANGER.token(organization="acme", iss=KEYCLOAK.name),
    "signed by another issuer": ENTRA.token(organization="acme", iss=KEYCLOAK.name),
    "unsigned": jwt.encode({"iss": KEYCLOAK.name, "aud": "llm", "organization": "acme"}, None, "none"),
    "altered": _with_claims(KEYCLOAK.token(organization="globex"), organization="acme"),
    "garbled": "eyJ.b.c",
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_token_is_refused_even_beside_a_good_credential(gateway, kind):
    for header, scheme in PLACES:
        assert refusal(gateway, {header: scheme + BAD[kind]}) == (401, "bad_token")
    assert refusal(gateway, {"x-api-key": BAD[kind], **bearer("acme")}) == (401, "bad_token")
    assert refusal(gateway, {"x-api-key": BAD[kind], **sent(ALICE)}) == (401, "ambiguous_key")
    assert refusal(gateway, {"x-api-key": ALICE, **sent(BAD[kind])}) == (401, "ambiguous_key")


def test_two_credentials_must_agree(gateway):
    for other in (KEYS["globex"], KEYS["bob"], ENTRA.token(), KEYCLOAK.token(organization="globex")):
        assert refusal(gateway, {"x-api-key": other, **sent(ALICE)}) == (401, "ambiguous_key")
        assert refusal(gateway, {"api-key": ALICE, **sent(other)}) == (401, "ambiguous_key")
    app = {"x-api-key": KEYS["app"], "x-openwebui-user-id": "bob"}
    assert refusal(gateway, app | sent(ALICE)) == (401, "ambiguous_key")
    assert refusal(gateway, [("x-api-key", ALICE), ("x-api-key", ENTRA.token())]) == (401, "ambiguous_key")
    assert refusal(gateway, [*sent(ALICE).items(), *sent(ENTRA.token()).items()]) == (401, "no_key")
    for who in ("acme", "alice", "app"):
        assert salt(gateway, ALICE, {"x-api-key": KEYS[who]} | PER_USER) == salt_of("v1|prod|user|acme/alice")


def test_only_the_headers_of_a_key_can_bring_a_token(gateway):
    for headers in ({"x-saltgate-token": ALICE}, {"authorization": ALICE}, {"cookie": f"token={ALICE}"}):
        assert refusal(gateway, headers) == (401, "no_key")
    assert refusal(gateway, {}, path=f"/v1/completions?access_token={ALICE}") == (401, "no_key")
    assert refusal(gateway, {"x-saltgate-token": ALICE, **sent(EXPIRED)}) == (401, "bad_token")
    assert salt(gateway, ALICE, {"x-saltgate-token": ENTRA.token()}) == salt_of("v1|prod|tenant|acme")


def test_no_token_reaches_the_engine_or_a_log(gateway, shared_site):
    seen = gateway.passed(who=None, headers={"x-api-key": ALICE, "cookie": f"token={ALICE}", "x-copy": ALICE})
    assert ALICE not in str(list(seen.headers.items()))
    assert refusal(gateway, sent(ALICE), path=f"/v1/completions?access_token={ALICE}") == (400, "key_in_url")
    last = gateway.refused(who=None, headers=sent(EXPIRED))
    assert gateway.line_of(last)["details"] == "saltgate_bad_token"
    assert "expired" in shared_site.line_of(last, "sidecar")["message"]
    for text in (gateway.log("envoy"), shared_site.log("sidecar"), last.text):
        assert [part for part in (*ALICE.split("."), *EXPIRED.split(".")) if part in text] == []


@pytest.mark.parametrize("claim", ["acme", ["acme"], {"acme": {}}, {"acme": {"id": "42", "groups": ["a", "b"]}}])
def test_a_claim_is_a_string_a_list_of_one_or_an_object_with_one_key(gateway, claim):
    assert salt(gateway, KEYCLOAK.token(organization=claim)) == salt_of("v1|prod|tenant|acme")
    assert salt(gateway, NESTED.token(**{DEEP[0]: {DEEP[1]: claim}})) == salt_of("v1|prod|tenant|acme")


@pytest.mark.parametrize("claim", [["acme", "globex"], {"acme": {}, "globex": {}}])
def test_several_tenants_are_a_401_that_says_so(gateway, claim):
    response = gateway.refused(who=None, headers=sent(KEYCLOAK.token(organization=claim)))
    assert response.status_code == 401
    assert "several tenants" in response.json()["error"]["message"]


@pytest.mark.parametrize("claim", [None, "", 42, True, [], {}, [""], [42], [["acme"]], ["acme", 7], {"id": "acme"}])
def test_any_other_claim_names_no_tenant(gateway, claim):
    assert refusal(gateway, sent(KEYCLOAK.token(organization=claim))) == (401, "no_identity")
    assert refusal(gateway, sent(NESTED.token(**{DEEP[0]: claim}))) == (401, "no_identity")


def test_an_issuer_with_a_fixed_tenant_can_name_no_other(gateway):
    token = ENTRA.token(organization="acme", tenant="acme", **{DEEP[0]: {DEEP[1]: "acme"}})
    assert salt(gateway, token) == salt_of("v1|prod|tenant|globex")


def test_equal_users_of_two_issuers_are_two_users(gateway):
    tokens = [
        KEYCLOAK.token(organization="globex", sub="42"),
        ENTRA.token(sub="42"),
        NESTED.token(user={"id": "42"}, **{DEEP[0]: {DEEP[1]: "globex"}}),
        KEYCLOAK.token(organization="globex", sub=f"iss={ENTRA.name} 42"),
    ]
    salts = [salt(gateway, token, PER_USER) for token in tokens]
    assert len(set(salts)) == len(tokens)
    assert salts[0] == salt_of("v1|prod|user|globex/42")  # as with a metadata: source
    assert salts[1] == salt_of("v1|prod|user|globex/iss%3Dhttps%3A%2F%2Fentra.example.com%2Frealms%2Fllm%2042")


def test_a_tenants_entry_holds_for_its_tokens(gateway):
    assert refusal(gateway, sent(KEYCLOAK.token(organization="former"))) == (403, "tenant_disabled")
    assert refusal(gateway, sent(KEYCLOAK.token(organization="clinic", sub=None))) == (403, "no_user")
    assert salt(gateway, KEYCLOAK.token(organization="clinic")) == salt_of("v1|prod|user@1|clinic/alice")


def test_keys_are_off_unless_asked_for(own_envoy):
    site = own_envoy.open(with_tokens(KEYCLOAK.inline(tenant_claim="organization"), api_keys=False))
    assert refusal(site, bearer("acme")) == (401, "no_key")
    assert salt(site, ALICE) == salt_of("v1|prod|tenant|acme")


def test_the_shield_counts_each_token_in_whichever_header(own_envoy):
    config = with_tokens(KEYCLOAK.inline(tenant_claim="organization"))
    shield = next(entry for entry in config.manager["http_filters"] if entry["name"] == "saltgate.rate_limit")
    for holder in (shield["typed_config"], shield["typed_config"]["descriptors"][0]):
        holder["token_bucket"] = {"max_tokens": len(PLACES), "tokens_per_fill": 1, "fill_interval": "3600s"}
    site = own_envoy.open(config)
    large = KEYCLOAK.token(organization="acme", groups=["g" * 36] * 200)
    for token in (ALICE, large):
        for status in (200, 429):
            for header, scheme in PLACES:
                assert site.post(who=None, headers={header: scheme + token}).status_code == status
    assert site.post(who=None, headers={"x-api-key": "j" * 20, **sent(ALICE)}).status_code == 429
    assert site.post().status_code == 200


def probes(site):
    return {site.client.get(path).status_code for path in ("/healthz", "/readyz")}


def count(site, pattern):
    return sum(site.stats(pattern).values())


def await_failures(site):
    """Envoy's fetch and the readiness check have each failed twice more."""
    patterns = ("jwks_fetch_failed$", r"-probe\.health_check\.failure$")
    before = {pattern: count(site, pattern) for pattern in patterns}
    eventually(lambda: all(count(site, pattern) >= number + 2 for pattern, number in before.items()))


def test_a_gateway_is_ready_only_once_it_has_every_issuers_keys(own_envoy, tmp_path):
    late, inline = Provider("late"), KEYCLOAK.inline(tenant_claim="organization")
    site = own_envoy.open(with_tokens(inline, late.remote(tmp_path, tenant="acme")))
    assert probes(site) == {503}
    assert refusal(site, sent(late.token())) == (503, "no_issuer_keys")
    late.reply = lambda: web.Response(status=404)
    with late.serving():
        for body in (None, {"issuer": late.name, "jwks_uri": "/keys"}, {"keys": []}):
            if body:
                late.reply = lambda body=body: web.json_response(body)
            await_failures(site)
            assert probes(site) == {503}
        late.reply = None
        eventually(lambda: probes(site) == {200})
        assert salt(site, late.token()) == salt_of("v1|prod|tenant|acme")


@pytest.mark.parametrize("fault", ["another name", "another address", "another authority"])
def test_keys_come_only_from_a_verified_host(own_envoy, tmp_path, fault):
    provider = Provider("impostor")
    how = {
        "another name": {"certified": "idp.example.com"},
        "another address": {"host": "127.0.0.1", "certified": "127.0.0.2"},
        "another authority": {"ca": str(own_envoy.state.ca)},
    }
    issuer = provider.remote(tmp_path, tenant="acme", **how[fault])
    with provider.serving():
        site = own_envoy.open(with_tokens(issuer))
        await_failures(site)
        assert probes(site) == {503}
        assert refusal(site, sent(provider.token())) == (503, "no_issuer_keys")
    assert provider.asked_by == []


def test_a_provider_that_moves_or_leaves_dns_takes_no_gateway_out_of_service(own_envoy, tmp_path):
    provider, names = Provider("moving"), own_envoy.enter_context(NameServer())
    config = with_tokens(provider.remote(tmp_path, host="idp.test", tenant="acme"))
    for cluster in ("issuer-0", "issuer-0-probe"):
        names.resolve_for(config.cluster(cluster))
    with provider.serving():
        site = own_envoy.open(config)
        assert probes(site) == {503}
        names.address = "127.0.0.1"
        eventually(lambda: probes(site) == {200} and count(site, "jwks_fetch_success$"))
    lookups = r"issuer-0-probe\.update_attempt$"
    for names.address in ("127.0.0.2", None, "127.0.0.1"):
        enough = count(site, lookups) + 5
        eventually(lambda enough=enough: count(site, lookups) >= enough)
        assert probes(site) == {200}
        assert salt(site, provider.token()) == salt_of("v1|prod|tenant|acme")


def test_a_providers_outage_changes_nothing_and_its_new_key_arrives(own_envoy, tmp_path):
    provider = Provider("flaky")
    config = with_tokens(provider.remote(tmp_path, tenant="acme"))
    (verifier,) = (entry for entry in config.manager["http_filters"] if entry["name"].endswith("jwt_authn"))
    verifier["typed_config"]["providers"]["issuer-0"]["remote_jwks"]["cache_duration"] = "1s"
    old = provider.token()
    with provider.serving():
        site = own_envoy.open(config)
        eventually(lambda: probes(site) == {200} and count(site, "jwks_fetch_success$"))
    failed = count(site, "jwks_fetch_failed$")
    eventually(lambda: count(site, "jwks_fetch_failed$") >= failed + 3)  # well past the keys' time in the cache
    assert probes(site) == {200}
    assert salt(site, old) == site.passed().salt

    provider.key = STRANGER.key
    with provider.serving():
        eventually(lambda: site.post(who=None, headers=sent(provider.token())).status_code == 200)
    site.engine.take()
    assert refusal(site, sent(old)) == (401, "bad_token")
