"""tests/cases/layouts: each is patched, checked and run on a real Envoy. vLLM's key is set on the sidecar."""

import json
import re
import signal
import ssl
from contextlib import ExitStack, contextmanager

import httpx
import jwt
import pytest
import yaml
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.common.address import Address
from extproc.local.child import Child, free_port
from extproc.local.gateway import find_envoy, is_current_envoy
from tests.check import invoke as check
from tests.common import ROOT, eventually, salt_of
from tests.envoy.picker import DESTINATION, Picker
from tests.patch import invoke, patched
from tests.people import bearer
from tests.servers import Recorder, serving
from tests.site import Site

ACME, ENGINE_KEY, CHAT = salt_of("v1|prod|tenant|acme"), "Bearer engine-key", "/v1/chat/completions"
SIGNER = ec.generate_private_key(ec.SECP256R1())
BY_JWT = ("--cluster", "llm_large", "--tenant", "metadata:envoy.filters.http.jwt_authn claims org_id")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("layouts")) as site:
        site.start_sidecar(env={"VLLM_API_KEY": "engine-key"})
        site.flags = ("--sidecar", site.sidecar_addresses[0])
        keys = [jwt.algorithms.ECAlgorithm.to_jwk(SIGNER.public_key(), as_dict=True)]
        (site.logs / "jwks.json").write_text(json.dumps({"keys": keys}))
        pair = site.state.issue_server_certificate([]).read_bytes()
        for name in ("tls.crt", "tls.key"):
            (site.logs / name).write_bytes(pair)
        yield site


def layout(name):
    return (ROOT / f"tests/cases/layouts/{name}.yaml").read_text()


def findings(text, *flags):
    return [finding["rule"] for finding in json.loads(check(text, "--json", *flags).stdout)["findings"]]


@contextmanager
def running(base, text, servers):
    """`servers` gives this test's port for each written one. Any other port is a listener's. Yields a client."""
    ports = {str(written): getattr(getattr(own, "address", None), "port", own) for written, own in servers.items()}
    text = re.sub(r"port_value: (\d+)", lambda old: f"port_value: {ports.setdefault(old[1], free_port())}", text)
    text = re.sub(r"(filename|path): (tls\.\w+|jwks\.json|access\.log)", rf"\1: {base.logs}/\2", text)
    (path := base.logs / "envoy.yaml").write_text(text)
    listener = yaml.safe_load(text)["static_resources"]["listeners"][0]
    address = Address("127.0.0.1", listener["address"]["socket_address"]["port_value"])
    flags = ("--disable-hot-restart", "--concurrency", 1, "--log-level", "error", "--file-flush-interval-msec", 100)
    envoy = Child("envoy", (find_envoy(), "-c", path, *flags), log=base.logs / "envoy.log")
    url = f"{'https' if 'tls.crt' in text else 'http'}://{address}"
    try:
        envoy.wait_until(address.accepts)
        tls = ssl.create_default_context(cafile=base.state.ca)
        with httpx.Client(base_url=url, headers=bearer("acme"), verify=tls, trust_env=False, timeout=60) as client:
            client.ports = ports
            yield client
    finally:
        envoy.stop(signal.SIGKILL)


def assert_salted(seen):
    assert (seen.salt, seen.headers["authorization"]) == (ACME, ENGINE_KEY)


def assert_untouched(seen):
    assert (seen.salt, seen.headers["authorization"]) == (None, bearer("acme")["authorization"])


async def authorize(request):
    return web.Response(headers={"x-backend": "hosted"} if "hosted" in request.query_string else {})


@pytest.mark.parametrize("name", ["reroute-away", "reroute-into", "reroute-by-authz"])
def test_saltgate_follows_a_request_that_an_earlier_filter_moves(base, own, name):
    engine, other, authorizer = own.start_recorder(), own.start_recorder(), web.Application()
    authorizer.router.add_route("*", "/{path:.*}", authorize)
    text = patched(layout(name), *base.flags, cluster="vllm")
    assert findings(text) == ([] if "authz" in name else ["route-by-body"])
    with running(base, text, {24101: engine, 24110: other, 24111: own.enter_context(serving(authorizer))}) as client:
        assert client.post(CHAT, json={"model": "m"}).status_code == 200
        assert_salted(engine.one())
        for path in (CHAT, "/its/own/path"):
            assert client.post(f"{path}?hosted", json={"model": "hosted"}).status_code == 200
            assert_untouched(other.one())


@pytest.mark.parametrize("name", ["reroute-away", "reroute-into", "reroute-by-authz"])
def test_check_finds_a_saltgate_that_the_first_route_switches(base, name):
    config = yaml.safe_load(patched(layout(name), *base.flags, cluster="vllm"))
    manager = config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    del manager["route_config"]["typed_per_filter_config"]
    manager["http_filters"][-3]["disabled"] = True
    assert "reroute-before" in findings(yaml.dump(config))
    assert "reroute-before" not in findings(patched(yaml.dump(config), cluster="vllm"))


@pytest.mark.parametrize("flags", [(), ("--path-prefix", "/llm")])
def test_vllm_under_a_root_path_is_served_there(base, own, flags):
    engine, text = own.start_recorder(), patched(layout("root-path"), *base.flags, *flags, cluster="vllm")
    assert findings(text) == []
    with running(base, text, {24101: engine}) as client:
        assert [client.post(f"/llm{path}", json={}).status_code for path in (CHAT, "/invocations")] == [200, 404]
    assert_salted(seen := engine.one())
    assert seen.path == f"/llm{CHAT}"


def test_the_operators_own_hash_policy_still_decides(base, own):
    engines = {port: own.start_recorder() for port in range(24101, 24105)}
    run = invoke(layout("own-hash-policy"), *base.flags, cluster="vllm")
    assert (findings(run.stdout), "still comes first" in run.stderr) == ([], True)
    with running(base, run.stdout, engines) as client:
        for headers, prompts in (({"x-session-id": "s"}, "abcdefgh"), ({}, "aaaa")):  # many more make a hot prompt
            for letter in prompts:
                assert client.post("/v1/completions", json={"prompt": letter * 3000}, headers=headers).is_success
            assert sorted(len(engine.take()) for engine in engines.values()) == [0, 0, 0, len(prompts)]


def test_a_config_map_is_patched_in_place(base, own):
    text, engine = patched(layout("configmap"), *base.flags, cluster="vllm"), own.start_recorder()
    assert (findings(text), text.splitlines()[:8]) == ([], layout("configmap").splitlines()[:8])
    with running(base, yaml.safe_load(text)["data"]["envoy.yaml"], {24101: engine}) as client:
        assert client.post(CHAT, json={}).status_code == 200
    assert_salted(engine.one())


def test_a_second_cluster_with_vllms_address_is_named_in_the_advice(base, own):
    refused, engine = invoke(layout("twin-cluster"), cluster="vllm"), own.start_recorder()
    assert (refused.exit_code, "slow shares an address with vllm" in refused.stderr) == (1, True)
    assert "Add --cluster slow" in refused.stderr
    with running(
        base, patched(layout("twin-cluster"), *base.flags, "--cluster", "slow", cluster="vllm"), {24101: engine}
    ) as client:
        assert client.post("/v1/embeddings", json={}).status_code == 200
    assert_salted(engine.one())


def token(**claims):
    signed = jwt.encode({"iss": "https://idp.example.com", "aud": "llm", **claims}, SIGNER, "ES256")
    return {"authorization": f"Bearer {signed}"}


def test_a_dead_replica_costs_no_request_under_the_operators_retries(base, own):
    text = patched(layout("jwt-two-models"), *base.flags, *BY_JWT, cluster="llm_small")
    assert findings(text) == ["route-by-body"]
    engines, dying = {port: own.start_recorder() for port in (21001, 21002, 21011, 21012)}, Recorder()
    with ExitStack() as brief:
        engines_and_dying = engines | {21003: brief.enter_context(serving(dying.app))}
        with running(base, text, engines_and_dying) as client:

            def ask(number):
                return client.post(
                    CHAT, json={"messages": [{"role": "user", "content": str(number)}]}, headers=token(org_id="acme")
                )

            eventually(lambda: [ask(number) for number in range(30)] and dying.take())
            brief.close()
            assert [ask(number).status_code for number in range(75)] == [200] * 75
    assert {seen.salt for engine in engines.values() for seen in engine.take()} == {ACME}


def test_a_dry_run_rehearses_the_identity_from_a_jwt(base, own):
    flags = (
        *base.flags,
        *BY_JWT,
        "--user",
        "metadata:envoy.filters.http.jwt_authn claims https://x.test/u",
        "--scope",
        "user",
    )
    text = patched(layout("jwt-two-models"), *flags, "--shadow", cluster="llm_small")
    assert patched(text, "--cluster", "llm_large", cluster="llm_small") == patched(
        layout("jwt-two-models"), *flags, cluster="llm_small"
    )
    engines, user = (
        {port: own.start_recorder() for port in (21001, 21002, 21003, 21011, 21012)},
        {"https://x.test/u": "a"},
    )
    forged = {"x-saltgate-tenant": "globex", "x-saltgate-user": "bob"}
    callers = [
        token(org_id="acme", **user),
        token(org_id="acme"),
        token(org_id="former", **user),
        token(org_id=7),
        token(),
    ]
    with running(base, text, engines) as client:
        eventually(lambda: client.get("/v1/models", headers=callers[0]).is_success)
        assert [client.post(CHAT, json={}, headers=headers | forged).status_code for headers in callers] == [200] * 5

        def refusals():
            return sorted((line["reason"], line["tenant"]) for line in base.events() if line["event"] == "would_refuse")

        eventually(lambda: len(refusals()) >= 4)
    assert refusals() == [
        ("no_identity", None),
        ("no_identity", None),
        ("no_user", "acme"),
        ("tenant_disabled", "former"),
    ]
    live = [seen for engine in engines.values() for seen in engine.take() if seen.body]
    assert {(seen.body, seen.headers["x-saltgate-tenant"]) for seen in live} == {(b"{}", "globex")}


def test_usage_and_log_fields_come_from_patch(base, own):
    flags = ("--log-fields", *(("--usage", "--usage-address", "127.0.0.1:29902") if is_current_envoy() else ()))
    text = patched(layout("jwt-two-models"), *base.flags, *BY_JWT, *flags, cluster="llm_small")
    assert (findings(text), patched(text, *flags, cluster="llm_small")) == (["route-by-body"], text)
    port = own.start_stand_in().port
    with running(base, text, dict.fromkeys((21001, 21002, 21003), port)) as client:
        body = {"model": "stand-in", "prompt": "x", "max_tokens": 3}
        eventually(lambda: client.post("/v1/completions", json=body, headers=token(org_id="logged")).is_success)
        line = '"tenant":"logged"'
        assert '"model":"stand-in"' in eventually(
            lambda: line in (log := (base.logs / "access.log").read_text()) and log
        )
        if is_current_envoy():
            page = f"http://127.0.0.1:{client.ports['29902']}/stats/prometheus"
            count = 'envoy_saltgate_completion_tokens_total{tenant="logged",model="stand-in"} 3'
            eventually(lambda: count in httpx.get(page, trust_env=False).text)


@pytest.mark.parametrize("fails_open", [False, True])
def test_an_endpoint_picker_sees_the_salt_and_a_client_names_no_destination(base, own, fails_open):
    original = layout("picker").replace(
        "grpc_service:", f"failure_mode_allow: {fails_open}\n              grpc_service:"
    )
    text, engine, elsewhere = patched(original, *base.flags, cluster="pool"), own.start_recorder(), own.start_recorder()
    assert (findings(text), check(text, "--accept", "endpoint-picker").exit_code) == (["endpoint-picker"], 0)
    named, picker = {DESTINATION: str(elsewhere.address)}, Picker(engine.address)
    with running(base, text, {21502: picker.port}) as client:
        with picker.serving():
            for prompt in ("x", "x" * 3_000_000):
                assert client.post("/v1/completions", json={"prompt": prompt}, headers=named).json() == {"ok": True}
                assert_salted(engine.one())
            assert client.post("/v1/completions", json={}, headers={"authorization": "none"}).status_code == 401
            assert [json.loads(body)["cache_salt"] for body in picker.bodies] == [ACME] * 2
        replies = (client.get("/v1/models", headers=named), client.post("/v1/completions", json={}, headers=named))
        assert min(reply.status_code for reply in replies) >= 500
    assert (engine.take(), elsewhere.take()) == ([], [])
