"""Each file in envoy/examples/ on a real Envoy, after its `patch`. Only addresses and file names are changed."""

import json
import subprocess
import time

import httpx
import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.common.address import Address
from extproc.local import certs
from extproc.local.child import free_port
from extproc.local.gateway import find_envoy, is_current_envoy
from tests.common import eventually, salt_of
from tests.configs import EnvoyConfig
from tests.envoy import raw
from tests.envoy.mistakes import per_route
from tests.examples import NAMES, as_shipped, patched_example
from tests.people import TENANTS, bearer
from tests.servers import serving
from tests.site import FORGED_CALLER

OWN_KEYS = ("credentials: []", "credentials: [{key: key-of-acme, client: acme}, {key: key-of-globex, client: globex}]")
FORGERIES = {"x-tenant": "globex", "x-user": "bob", "x-tenant-id": "globex"}


def example(name, *replacements):
    text = patched_example(name)
    for old, new in replacements:
        assert old in text
        text = text.replace(old, str(new))
    return EnvoyConfig(text)


def assert_complete(site, headers=None, client=None, under=""):
    """The list of models is open and needs an identity, and vLLM learns from the sidecar alone who calls."""
    headers = dict(bearer("alice") if headers is None else headers) | FORGED_CALLER
    reply = (client or site.client).get(under + "/v1/models", headers=headers)
    seen = site.engine.one()
    assert (reply.status_code, seen.path) == (200, "/v1/models")
    (caller,), (tenant,) = map(seen.headers.getall, FORGED_CALLER)
    assert caller.startswith(f"tenant={tenant}&weight=1") and tenant != "forged"


def test_every_example_has_a_test():
    assert [name for name in NAMES if f"test_{name.replace('-', '_')}" not in globals()] == []


@pytest.mark.parametrize(("name", "path"), [("usage", "/v1/completions"), ("shared-listener", "/llm/v1/completions")])
def test_an_example_that_was_not_patched_lets_nothing_through(own, name, path):
    config, engine = EnvoyConfig(as_shipped(name)), own.start_recorder()
    config.fix_replicas("vllm", [engine.address])
    config.listener["address"] = (address := Address("127.0.0.1", free_port())).for_envoy()
    del config.listener["filter_chains"][0]["transport_socket"], config.bootstrap["static_resources"]["clusters"][1:]
    del config.routes[1:]
    config.bootstrap.pop("admin", None)
    command = [find_envoy(), "--disable-hot-restart", "--config-yaml", config.dump().decode()]
    own.start("envoy", command, None).wait_until(address.accepts)
    reply = httpx.post(f"http://{address}{path}", json={}, headers=bearer("acme"), trust_env=False)
    assert (reply.status_code, engine.take()) == (500, [])


def test_jwt(own_envoy, tmp_path):
    key, stranger = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    jwks = tmp_path / "jwks.json"
    jwks.write_text(json.dumps({"keys": [jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)]}))
    site = own_envoy.open(example("jwt", ("/etc/saltgate/jwks.json", jwks)))

    def token(signer=key, **claims):
        claims |= {"iss": "https://idp.example.com", "aud": "llm", "exp": int(time.time()) + 600}
        return "authorization", "Bearer " + jwt.encode(claims, signer, "ES256")

    seen = site.passed(who=None, headers=[token(org="acme", sub="auth0|42"), *FORGERIES.items()])
    assert seen.salt == salt_of("v1|prod|user|acme/auth0%7C42")
    assert "authorization" not in seen.headers
    assert_complete(site, [token(org="acme", sub="a")])
    assert site.passed(who=None, headers=[token(org="clinic", sub="n")]).salt == salt_of("v1|prod|user@1|clinic/n")
    for headers, status in [
        ([token(stranger, org="acme", sub="a")], 401),
        (FORGERIES, 401),
        (bearer("alice"), 401),
        ([token(org="acme", sub="a"), token(org="globex", sub="a")], 401),
        ([token(sub="a")], 401),
        *(([token(org=bad, sub="a")], 401) for bad in ("", 42, ["acme", "globex"], {"id": "acme"}, None, True)),
        ([token(org="acme"), *FORGERIES.items()], 403),
        ([token(org="acme", sub="")], 403),
        ([token(org="former", sub="a")], 403),
    ]:
        assert site.refused(who=None, headers=headers).status_code == status, headers


def test_ext_authz(own_envoy):
    replies = {
        "alice": [("x-tenant", "acme"), ("x-user", "alice")],
        "userless": [("x-tenant", "acme")],
        "missing": [],
        "empty": [("x-tenant", "")],
        "repeated": [("x-tenant", "acme"), ("x-tenant", "globex")],
    }

    async def authorize(request):
        name = request.headers.get("authorization")
        return web.Response(headers=replies[name]) if name in replies else web.Response(status=401)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", authorize)
    config = example("ext-authz")
    config.point("authz", [Address("127.0.0.1", own_envoy.enter_context(serving(app)))])
    site = own_envoy.open(config)

    def sent_as(name):
        return {"who": None, "headers": FORGERIES | {"authorization": name, "x-cache-scope": "user"}}

    assert site.passed(**sent_as("alice")).salt == salt_of("v1|prod|user|acme/alice")
    assert_complete(site, {"authorization": "alice"})
    assert site.refused(**sent_as("userless")).status_code == 403
    for name in ("stranger", "missing", "empty"):
        assert site.refused(**sent_as(name)).status_code == 401, name
    # Where the service itself repeats a header, Envoy keeps one value, and saltgate can't tell. The example says so.
    assert site.passed(who=None, headers={"authorization": "repeated"}).salt == salt_of("v1|prod|tenant|globex")


def test_client_certificates(own_envoy, tmp_path):
    authority = certs.new_authority()
    (tmp_path / "clients.pem").write_bytes(authority.certificate_pem)
    config = example("client-certificates", ("/etc/saltgate/tls/clients-ca.crt", tmp_path / "clients.pem"))
    site = own_envoy.open(config)

    def client(*names, issuer=authority):
        pair = certs.issue(issuer, names)
        (tmp_path / "client.pem").write_bytes(pair.certificate_pem + pair.key_pem)
        context = site.tls()
        context.load_cert_chain(tmp_path / "client.pem")
        return site.new_client(verify=context)

    acme = "spiffe://example.com/acme"
    assert site.passed(client=client(acme), headers=FORGERIES).salt == salt_of(f"v1|prod|tenant|{acme}")
    assert_complete(site, {}, client(acme))
    assert site.refused(client=client("no-uri.example.com")).status_code == 401
    for refused in (site.client, client(acme, issuer=certs.new_authority())):
        with pytest.raises(httpx.TransportError):
            site.post(client=refused)
    assert site.engine.take() == []


def test_api_key_auth_admits_nobody_as_shipped(own_envoy):
    site = own_envoy.open(example("api-key-auth"))
    for key in ("KEY", "key-of-acme", ""):
        assert site.refused(who=None, headers=FORGERIES | {"x-api-key": key}).status_code == 401


def test_api_key_auth(own_envoy):
    site = own_envoy.open(example("api-key-auth", OWN_KEYS))
    acme, globex = (("authorization", f"Bearer key-of-{name}") for name in ("acme", "globex"))
    assert_complete(site, [acme])
    assert site.passed(who=None, headers=[acme, *FORGERIES.items()]).salt == salt_of("v1|prod|tenant|acme")
    assert site.passed(who=None, headers={"x-api-key": globex[1][7:]}).salt == salt_of("v1|prod|tenant|globex")
    for headers in ({}, FORGERIES, bearer("acme"), [acme, globex], {"x-api-key": ""}):
        assert site.refused(who=None, headers=headers).status_code == 401


@pytest.mark.parametrize("stripped", [True, False])
def test_only_the_strip_stops_a_forged_header_where_a_route_turns_api_key_auth_off(own_envoy, stripped):
    config = example("api-key-auth", OWN_KEYS)
    off = {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "disabled": True}
    config.routes[0]["typed_per_filter_config"] = {"envoy.filters.http.api_key_auth": off}
    if not stripped:
        del config.manager["early_header_mutation_extensions"]
    site = own_envoy.open(config)
    assert site.post(who=None, headers=FORGERIES).status_code == (401 if stripped else 200)
    site.engine.take()
    for headers in ({"x-tenant": ""}, [("x-tenant", "acme"), ("x-tenant", "globex")]):
        assert site.refused(who=None, headers=headers).status_code == 401


def test_public_and_private(own_envoy):
    site = own_envoy.open(example("public-and-private"))
    assert_complete(site)
    assert site.passed(who="alice").salt == salt_of("v1|prod|user|acme/alice")
    seen = site.passed("/public/v1/completions", {"cache_salt": "mine"}, "alice")
    assert (seen.path, seen.json) == ("/v1/completions", {"cache_salt": salt_of("v1|prod|tenant|acme")})
    assert site.passed("/public/v1/completions", who="nurse").salt == salt_of("v1|prod|user@1|clinic/nurse")
    assert site.refused("/public/v1/completions", who=None).status_code == 401
    assert site.refused("/public/metrics").status_code == 404


def test_shared_listener(own_envoy):
    website = own_envoy.start_recorder()
    config = example("shared-listener")
    config.point("website", [website.address])
    site = own_envoy.open(config)
    seen = site.passed("/llm/v1/completions")
    assert (seen.path, seen.salt) == ("/v1/completions", salt_of("v1|prod|tenant|acme"))
    assert site.refused("/llm/v1/completions", who=None).status_code == 401

    assert site.post("/shop", b"not json").status_code == 200
    seen = website.one()
    assert (seen.body, seen.headers["authorization"]) == (b"not json", bearer("acme")["authorization"])
    assert site.engine.take() == []

    assert_complete(site, under="/llm")
    website.reply_headers = {"location": "/elsewhere", "x-cache-scope": "its own"}
    for path in ("/healthz", "/readyz", "/v1/models", "/files/a%2Fb", "/a//b/../c"):
        response = raw.http1(site, "GET", path, {})
        assert (response.status, website.one().path) == (200, path)
        assert {name: response.getheader(name) for name in website.reply_headers} == website.reply_headers
    for path in ("/llm/../metrics", "/llm/v1/completions/../../metrics", "/llm//metrics", "/llm/v1/%63ompletions"):
        assert raw.http1(site, "POST", path, raw.HEADERS | {"content-length": 2}, b"{}").status == 404
    assert (site.engine.take(), website.take()) == ([], [])


def test_two_models(own):
    tenants = (
        TENANTS.replace("  globex:\n", "  globex:\n    models: [small]\n") + "defaults: {models: [small, large]}\n"
    )
    own.state.tenants.write_text(tenants.replace("  clinic:\n", "  clinic:\n    audit: true\n"))
    replicas = [own.start_recorder() for _ in range(2)]
    config = example("two-models")
    config.fix_replicas("vllm-large", [replica.address for replica in replicas])
    # As the example says, this can't take effect. `check` relies on that.
    per_route(config, 0, overrides={"grpc_initial_metadata": [{"key": "saltgate-scope", "value": "user"}]})
    site = own.open(config)
    for body in (
        b'{"model": "NAME", "prompt": "x"}',
        b'{"a": NaN, "model": "NAME", "prompt": "x"}',
        rb'{"a": "\ud83d", "model": "NAME", "prompt": "x"}',
        b'{"model": "large", "model": "small", "model": "NAME", "prompt": "x"}',
    ):
        for encoding in ("utf-8", "utf-16"):
            small, large = (body.decode().replace("NAME", name).encode(encoding) for name in ("small", "large"))
            assert site.passed(body=small, who="alice").json["model"] == "small"
            assert site.post(body=large, who="alice", headers={"x-session-id": "one"}).status_code == 200
    nothing, seen = sorted((replica.take() for replica in replicas), key=len)
    assert nothing == []
    assert [(each.json["model"], each.salt) for each in seen] == [("large", salt_of("v1|prod|tenant|acme"))] * 8
    assert site.refused(body={"model": "large"}, who=None).status_code == 401
    assert site.refused(body={"model": "large"}, who="globex").status_code == 404

    for who, names in (("acme", ["small", "large"]), ("globex", ["small"]), ("nurse", ["small", "large"])):
        response = site.client.get("/v1/models?limit=9", headers=bearer(who))
        assert [model["id"] for model in response.json()["data"]] == names
        assert (response.headers["content-type"], response.headers.get("x-cache-replica")) == ("application/json", None)
    assert site.client.get("/v1/models").status_code == 401
    assert [engine.take() for engine in (site.engine, *replicas)] == [[], [], []]
    small = {"model": "small", "prompt": "x"}
    named = [site.post(body=small, who=who).headers.get("x-cache-replica") for who in ("nurse", "acme")]
    assert named == [str(site.engine.address), None]


def test_rate_limits(own_envoy):
    slow = [("fill_interval: 1s", "fill_interval: 3600s"), ("tokens_per_fill: 100", "tokens_per_fill: 1")]
    site = own_envoy.open(example("rate-limits", *slow, ("max_tokens: 100", "max_tokens: 8")))
    assert [site.refused(who=None).status_code for _ in range(8)] == [401] * 8
    reply = site.refused(who=None, headers={"x-forwarded-for": "127.0.0.9"})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")

    elsewhere = site.new_client(transport=httpx.HTTPTransport(verify=site.tls(), local_address="127.0.0.2"))
    assert site.passed(who="globex", client=elsewhere).salt == salt_of("v1|prod|tenant|globex")
    assert_complete(site, bearer("globex"), elsewhere)


def test_browser(own_envoy):
    site = own_envoy.open(example("browser"))
    assert_complete(site)
    origin = {"origin": "https://app.example.com"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-cache-scope"}
    preflight = site.client.options("/v1/completions", headers=origin | asking)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, origin["origin"])
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    assert site.refused(who=None, headers=origin).headers["access-control-allow-origin"] == origin["origin"]

    response = site.post(who="alice", headers=origin)
    assert "x-cache-scope" in response.headers["access-control-expose-headers"]
    assert site.engine.one().salt == salt_of("v1|prod|user|acme/alice")


def test_usage(own_envoy):
    if not is_current_envoy():
        command = [find_envoy(), "--mode", "validate", "--config-yaml", patched_example("usage")]
        assert "envoy.extensions.access_loggers.stats" in subprocess.run(command, capture_output=True, text=True).stderr
        return
    port = free_port()
    config = example("usage", ("port_value: 9902", f"port_value: {port}"))
    config.point("envoy_admin", [own_envoy.admin_address])
    site = own_envoy.open(config, own_envoy.start_stand_in().url)
    assert site.client.get("/v1/models", headers=bearer("acme")).json()["data"][0]["id"] == "stand-in"
    tokens = site.post().json()["usage"]["completion_tokens"]
    line = f'envoy_saltgate_completion_tokens_total{{tenant="acme",model="stand-in"}} {tokens}\n'
    eventually(lambda: line in httpx.get(f"http://127.0.0.1:{port}/stats/prometheus", trust_env=False).text)


def test_stored_responses(own_envoy):
    config, engine = example("stored-responses"), own_envoy.start_recorder()
    config.point("vllm-pinned", [engine.address])
    site = own_envoy.open(config)
    assert_complete(site)
    assert site.passed("/v1/responses", {"input": "x", "store": False}).salt == salt_of("v1|prod|tenant|acme")
    assert site.post("/v1/responses", {"input": "x"}).status_code == 200
    assert (engine.one().salt, site.engine.take()) == (salt_of("v1|prod|tenant|acme"), [])
