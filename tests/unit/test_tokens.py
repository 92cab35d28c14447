"""An issuer's fields, what the sidecar believes of Envoy's metadata, and what `check` says of configs with tokens."""

import json
from copy import deepcopy
from dataclasses import replace

import msgspec
import pytest

from extproc.common.problem import Problem
from extproc.envoy.gateway.tokens import Issuer
from extproc.envoy.patch import Options, apply_options, patch
from extproc.isolation.identity import Key, Tenants, identify, key_hash
from extproc.isolation.refusal import Refusal
from extproc.isolation.request import Request
from extproc.isolation.tokens import NAMESPACE, TOKEN_HEADER, Grant, Tokens
from tests.check import before, named, put, rules, start
from tests.envoy.mistakes import setting
from tests.envoy.truth import changes
from tests.provider import Provider, with_tokens

KEYS = Provider("idp").jwks
FIELDS = {
    "issuer": "https://a.example",
    "audiences": ["llm"],
    "jwksUri": "https://a.example/keys",
    "tenantClaim": "org",
}
INLINE = {"issuer": "https://b.example", "jwksUri": "", "jwks": json.dumps(KEYS), "tenantClaim": "", "tenant": "globex"}


def issuer(**fields):
    return msgspec.convert(FIELDS | fields, Issuer)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"issuer": ""}, "jwt.issuer"),
        ({"audiences": []}, "jwt.audiences"),
        ({"audiences": [""]}, "jwt.audiences"),
        ({"jwksUri": ""}, "one of jwt.jwksUri and jwt.jwks"),
        ({"jwks": KEYS}, "one of jwt.jwksUri and jwt.jwks"),
        *(({"jwksUri": uri}, "https://HOST") for uri in ("http://a/keys", "a/keys", "https://u:p@a/", "https://a:x")),
        *((INLINE | {"jwks": keys}, "Key Set") for keys in ("keys.json", "[]", '{"keys": []}', KEYS["keys"][0])),
        (INLINE | {"ca": "ca.pem"}, "jwt.ca has no effect"),
        ({"tenantClaim": []}, "one of jwt.tenantClaim and jwt.tenant"),
        ({"tenant": "acme"}, "one of jwt.tenantClaim and jwt.tenant"),
        ({"userClaim": ["user", ""]}, "empty name"),
        ({"tenant_claim": "org"}, "unknown field"),
    ],
)
def test_an_issuer_that_cannot_work_is_refused(fields, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        issuer(**fields)


def test_an_issuer_may_not_come_twice():
    with pytest.raises(Problem, match="twice"):
        with_tokens(issuer(), issuer(audiences=["other"]))


@pytest.mark.parametrize("name", ["tenant", "user"])
def test_a_source_is_never_overwritten(name):
    with pytest.raises(Problem, match=f"settings.{name} can't be used with jwt"):
        with_tokens(issuer(), **{name: "header:x-who"})


def test_a_dry_run_says_that_it_cannot_see_tokens():
    config = with_tokens(issuer())
    del config.manager["http_filters"][-3:-1]
    with pytest.raises(Problem, match="--shadow can't show who calls with --tenant token"):
        patch(config.dump(), "envoy.yaml", Options(["vllm"], settings={"tenant": "token"}, is_dry_run=True))


TOKEN = b"eyJh.eyJi.c"
ACME, GLOBEX = Grant("a", tenant="acme"), Grant("b", tenant="globex")
NOBODY = Tenants()


def identified(results, verified=(TOKEN,), tenants=NOBODY):
    request = Request({"x-api-key": [TOKEN], TOKEN_HEADER: verified}, True, {NAMESPACE: results})
    return identify(request, tenants, Tokens(or_api_keys=True), None)


def test_claims_count_only_for_the_clients_token_and_under_its_issuers_grant():
    good = {ACME.as_key(): {"iss": "a", "sub": "alice"}}
    assert (identified(good).tenant, identified(good).user) == ("acme", None)
    for results, verified in [
        (good, []),
        (good, [b"eyJh.eyJi.d"]),
        (good, [TOKEN, TOKEN]),
        ({"jwt": {"iss": "a"}}, [TOKEN]),
        ({ACME.as_key(): {"iss": "b"}}, [TOKEN]),
        ({ACME.as_key(): {"code": 3, "message": "Jwt is expired"}}, [TOKEN]),
        (good | {GLOBEX.as_key(): {"iss": "b"}}, [TOKEN]),
    ]:
        with pytest.raises(Refusal, match="bad_token"):
            identified(results, verified)


def test_a_known_key_that_looks_like_a_token_is_a_key():
    assert identified({}, tenants=Tenants(keys={key_hash(TOKEN): Key("clinic")})).tenant == "clinic"


def test_a_token_does_not_revive_an_expired_key():
    key = msgspec.convert({"tenant": "acme", "expires": "2020-01-01"}, Key)
    headers = {"api-key": [b"old"], "x-api-key": [TOKEN], TOKEN_HEADER: [TOKEN]}
    request = Request(headers, True, {NAMESPACE: {ACME.as_key(): {"iss": "a"}}})
    assert identify(request, replace(NOBODY, keys={key_hash(b"old"): key}), Tokens(or_api_keys=True), None).is_expired


@pytest.mark.parametrize("api_keys", [True, False])
@pytest.mark.parametrize(
    "issuers",
    [
        [{}],
        [INLINE],
        [INLINE | {"jwks": KEYS}, {"tenantClaim": ["a.b", "c:/d %s"], "userClaim": ""}],
        [{"ca": "/ca.pem"}, {"issuer": "c", "jwksUri": "https://[::1]:8443/k"}, INLINE],
    ],
)
def test_what_add_tokens_makes_is_sound_and_needs_no_mend(issuers, api_keys):
    config = with_tokens(*(issuer(**fields) for fields in issuers), api_keys=api_keys)
    made = deepcopy(config.bootstrap)
    assert rules(config) == set()
    assert apply_options(config.model, Options(["vllm"])) == []
    assert config.bootstrap == made


def verifier(c):
    return named(c, NAMESPACE)["typed_config"]


def provider(c, number=0):
    return verifier(c)["providers"][f"issuer-{number}"]


def changed(number=0, **fields):
    return lambda c: provider(c, number).update(fields)


def validation(c):
    return c.cluster("issuer-0")["transport_socket"]["typed_config"]["common_tls_context"]["validation_context"]


def moved(name, place):
    return lambda c: c.manager["http_filters"].insert(place, c.manager["http_filters"].pop(changes.position(c, name)))


def second_verifier_in_a_matcher(c):
    twin = deepcopy(named(c, NAMESPACE)) | {"name": "twin"}
    twin["typed_config"]["rules"][0]["requires"] = {"extract_only_without_validation": {}}
    changes.skippable(twin)
    c.manager["http_filters"].insert(-3, twin)


def second_listener(c):
    other = with_tokens(issuer(**INLINE | {"issuer": "https://c.example"})).listener
    c.bootstrap["static_resources"]["listeners"].append(other | {"name": "other"})


FORGED = {GLOBEX.as_key(): {"iss": "b"}}
MIXTURES = [
    ("unverified-identity", lambda c: provider(c).pop("issuer")),
    ("unverified-identity", changed(1, issuer="https://a.example")),
    ("unverified-identity", lambda c: provider(c).pop("audiences")),
    ("unverified-identity", changed(failed_status_in_metadata=GLOBEX.as_key())),
    ("unverified-identity", changed(header_in_metadata=GLOBEX.as_key())),
    ("unverified-identity", lambda c: verifier(c)["rules"][0].update(requires={"extractOnlyWithoutValidation": {}})),
    ("unverified-identity unknown-source shared-namespace", second_verifier_in_a_matcher),
    ("unknown-source", put(-3, "forger", typed_config=changes.metadata(NAMESPACE, FORGED))),
    ("unknown-source", put(0, "forger", typed_config=changes.from_header("x-team", NAMESPACE, "org"))),
    ("unknown-source", put(0, "injector", typed_config=changes.mutation("x-api-key", "a key"))),
    ("unknown-source", put(-4, "swapper", typed_config=changes.mutation(TOKEN_HEADER, "%REQ(x-other)%"))),
    ("unknown-source", changed(from_params=["access_token"])),
    ("unknown-source", changed(from_cookies=["token"])),
    ("unknown-source", lambda c: provider(c).pop("from_headers")),
    ("unknown-source", lambda c: verifier(c)["providers"].update(website={"issuer": "https://c.example"})),
    ("unknown-source", lambda c: verifier(c)["providers"].update(again=deepcopy(provider(c, 1)))),
    ("unknown-source", lambda c: c.cluster("issuer-0").pop("transport_socket")),
    ("unknown-source", lambda c: validation(c).pop("trusted_ca")),
    ("unknown-source", lambda c: validation(c).pop("match_typed_subject_alt_names")),
    ("unknown-source", lambda c: validation(c)["match_typed_subject_alt_names"][0].update(matcher={"contains": "."})),
    ("unknown-source", lambda c: validation(c).update(trust_chain_verification="ACCEPT_UNTRUSTED")),
    ("unknown-filter", before("lua", "Lua", default_source_code=changes.script(""))),
    ("bad-setting", changed(payload_in_metadata="saltgate:acme")),
    ("bad-setting", changed(payload_in_metadata='saltgate:{"issuer":"https://a.example"}')),
    ("bad-setting", setting("saltgate-tenant", "token,header:x-team")),
    ("source-not-sent", lambda c: c.ext_proc["metadata_options"].pop("forwarding_namespaces")),
    ("source-not-set", lambda c: named(c, NAMESPACE).update(disabled=True)),
    ("source-not-set", lambda c: named(c, "saltgate.token").update(disabled=True)),
    ("source-not-set", lambda c: verifier(c).pop("rules")),
    ("source-not-set", moved(NAMESPACE, 0)),
    ("source-not-set", moved(NAMESPACE, -1)),
    ("header-not-stripped", setting("saltgate-user", "header:x-user")),
    ("shared-namespace", changed(1, payload_in_metadata=Grant(INLINE["issuer"], "x", plain_users=True).as_key())),
    ("shared-namespace", second_listener),
]


@pytest.mark.parametrize(("expected", "edit"), MIXTURES)
def test_an_unsound_mixture_gets_exactly_its_findings(expected, edit):
    config = with_tokens(issuer(), issuer(**INLINE))
    edit(config)
    assert rules(config) == set(expected.split())


@pytest.mark.parametrize("example", [None, "jwt"])
def test_the_setting_alone_is_not_enough(example):
    config = start(example)
    config.set_settings({"tenant": "api-key,token"})
    assert "source-not-set" in rules(config)
