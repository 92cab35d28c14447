"""Operators' configs on a real Envoy, before `saltgate patch` and after it, with the stand-in engine."""

import http.client
import json
import os
import re
import signal
from contextlib import contextmanager

import httpx
import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.common.address import Address
from extproc.local.child import Child, free_port
from extproc.local.gateway import find_envoy
from tests.common import ROOT, eventually, salt_of
from tests.configs import EnvoyConfig
from tests.envoy.audited import MESSAGES, SMALL, Faulty, app_of, modelled_time  # noqa: F401
from tests.patch import CLAIM, NAMES, checked, original, patched
from tests.people import TENANTS, bearer
from tests.servers import Recorder, serving
from tests.site import FORGED_CALLER, PROMPT, Site, assert_called_by_acme
from tests.verify import verify

PREFIXES = {"anchors.yaml": "/llm", "generated.json": "/models/small", "jwt.yaml": "/ai"}
SIGNER = ec.generate_private_key(ec.SECP256R1())


@web.middleware
async def only_its_own_pages(request, handler):
    """verify asks for /metrics and the like, and would take any application's 200 for an open endpoint of vLLM."""
    return await handler(request) if request.host == "portal.example.com" else web.Response(status=404)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A sidecar for which acme and globex are audit tenants, a recording engine, and the other application."""
    with Site(tmp_path_factory.mktemp("patch")) as site:
        site.state.tenants.write_text(re.sub(r"(  (acme|globex):\n)", r"\1    audit: true\n", TENANTS))
        site.start_sidecar()
        site.flags = ("--sidecar", site.sidecar_addresses[0])
        site.engine, site.app = site.start_recorder(), Recorder()
        site.app.app.middlewares.append(only_its_own_pages)
        site.app.address = Address("127.0.0.1", site.enter_context(serving(site.app.app)))
        site.app.reply_headers = {"location": "/elsewhere"}
        keys = [jwt.algorithms.ECAlgorithm.to_jwk(SIGNER.public_key(), as_dict=True)]
        (site.logs / "jwks.json").write_text(json.dumps({"keys": keys}))
        yield site


@contextmanager
def running(base, text, engines=None, suffix=".yaml"):
    """Starts Envoy on that text, with this test's ports in place of the written ones. Yields the first."""
    engines = engines or [base.engine.address.port] * 2
    ports = {"10000": free_port(), "10001": free_port(), "8080": base.app.address.port}
    ports |= dict(zip(("8001", "8002"), engines, strict=False))
    text = re.sub(r'(port_value|portValue"): (\d+)', lambda found: f"{found[1]}: {ports[found[2]]}", text)
    text = text.replace("STRICT_DNS", "STATIC")  # or Envoy is ready before all replicas have joined
    (path := base.logs / f"envoy{suffix}").write_text(text.replace("/etc/envoy", str(base.logs)))
    command = (find_envoy(), "-c", path, "--disable-hot-restart", "--concurrency", 1, "--log-level", "error")
    envoy = Child("envoy", command, log=base.logs / "envoy.log")
    try:
        envoy.wait_until(Address("127.0.0.1", ports["10000"]).accepts)
        yield ports["10000"]
    finally:
        envoy.stop(signal.SIGKILL)


def send(port, method, path, headers=(), body=None):
    """http.client sends a path as it is."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response.status, {name.lower(): text for name, text in response.getheaders()}, response.read()
    finally:
        connection.close()


def complete(port, prefix="", who="acme", body=PROMPT, path="/v1/completions"):
    headers = {"content-type": "application/json", **(bearer(who) if who else {})}
    return send(port, "POST", prefix + path, headers, json.dumps(body))


def steady(headers):
    varying = ("date", "x-request-id", "x-envoy-upstream-service-time")
    return {name.lower(): name.lower() in varying or text for name, text in headers.items()}


def other_application(base, port):
    """All that its clients and its server can see of some requests, Envoy's own errors among them."""
    host = {"host": "portal.example.com", "authorization": "Basic b3du", "x-cache-scope": "its own"}
    requests = [("GET", path, host) for path in ("/", "/a%2Fb", "/a//b/../c?d=%2F", "/healthz", "/old/page")]
    requests += [("POST", "/upload", host, b"not JSON"), ("GET", "/", host | {"connection": "upgrade", "upgrade": "x"})]
    requests += [("OPTIONS", "*", host), ("GET", "/#fragment", host)]
    replies = [send(port, *request) for request in requests]
    seen = [(each.method, each.path, steady(each.headers), each.body) for each in base.app.take()]
    assert "/a%2Fb" in [path for _, path, _, _ in seen] and any(status >= 400 for status, _, _ in replies)
    return [(status, steady(headers), body) for status, headers, body in replies], seen


def token(org):
    return jwt.encode({"iss": "https://login.example.com", "aud": "models", "org": org}, SIGNER, "ES256")


@pytest.mark.parametrize("name", NAMES)
def test_patch_then_check_then_verify_and_the_other_application_notices_nothing(name, base, own, tmp_path):
    by_jwt, suffix = name == "jwt.yaml", name[name.index(".") :]
    text = patched(original(name), *base.flags, *(("--tenant", CLAIM) if by_jwt else ()))
    assert checked(text, tmp_path)["sound"]

    with running(base, original(name), suffix=suffix) as port:
        before = other_application(base, port)
    engines = [own.enter_context(serving(app_of(Faulty()))) for _ in range(2 if name == "fleet.yaml" else 1)]
    with running(base, text, engines, suffix) as port:
        assert other_application(base, port) == before
        url, keys = f"http://127.0.0.1:{port}{PREFIXES.get(name, '')}", {"a": token("acme"), "b": token("globex")}
        result = verify(url, "--strict", "--replicas", len(engines), *SMALL, *MESSAGES, **(keys if by_jwt else {}))
        assert (result["verdict"], result["assumptions"], len(result["replicas"])) == ("isolated", [], len(engines))

        status, headers, body = complete(port, PREFIXES.get(name, ""), who=None)
        assert status == 401
        if not by_jwt:  # in fleet.yaml, the operator's error page must not wrap it
            assert (headers["content-type"], json.loads(body)["error"]["code"]) == ("application/json", "no_key")


def test_vllm_sees_only_the_path_that_saltgate_judged_and_takes_a_long_prompt(base):
    with running(base, patched(original("anchors.yaml"), *base.flags)) as port:
        for path in ("//v1/completions", "/v1/completions/../../invocations", "/v1/%63ompletions"):
            assert complete(port, "/llm", path=path)[0] == 404
        assert complete(port, "/llm", path="/v1%2Fcompletions")[0] == 400
        assert base.engine.take() == []
        assert complete(port, "/llm", body={"prompt": "x" * 3_000_000})[0] == 200
        seen = base.engine.one()
        assert seen.path == "/v1/completions" and seen.salt and "x-saltgate-affinity" in seen.headers


def test_vllm_learns_who_calls(base):
    with running(base, patched(original("plain.yaml"), *base.flags)) as port:
        headers = {"content-type": "application/json"} | bearer("acme") | FORGED_CALLER
        assert send(port, "POST", "/v1/completions", headers, "{}")[0] == 200
        assert_called_by_acme(base.engine.one())


def test_with_the_sidecar_down_nothing_reaches_vllm_and_each_gate_holds_alone(base):
    text = patched(original("plain.yaml"), "--sidecar", f"unix:{base.sockets}/nobody.sock")
    failing_open = text.replace("failure_mode_allow: false", "failure_mode_allow: true")
    failing_open = failing_open.replace("num_retries: 30", "num_retries: 1")
    for removed in (("action: ALLOW", "action: LOG"), ("marker == nil or marker.admitted ~= true", "false")):
        assert removed[0] in failing_open
        with running(base, failing_open.replace(*removed)) as port:
            assert (complete(port)[0], base.engine.take()) == (403, [])


def test_the_last_releases_config_keeps_its_salts(base, own):
    own.sidecar_addresses = base.sidecar_addresses
    old = (ROOT / "tests/cases/last-release/envoy.yaml").read_text().replace("value: prod", "value: eu")
    site = own.open(EnvoyConfig(patched(old, cluster="vllm")))
    assert site.post().headers["x-cache-replica"] == str(site.engine.address)
    assert site.engine.one().salt == salt_of("v1|eu|tenant|acme")


def test_a_dry_run_shows_who_would_be_refused_and_changes_no_request(base, own):
    own.start_sidecar("--admin", metrics := f"127.0.0.1:{free_port()}")  # other dry runs count on the shared one

    def counted(outcome):
        text = httpx.get(f"http://{metrics}/metrics", trust_env=False).text
        return sum(map(float, re.findall(rf'outcome="{outcome}".* (\S+)', text)))

    def refusals():
        return {(each["tenant"], each["reason"]) for each in own.events() if each["event"] == "would_refuse"}

    bodies = [PROMPT, {"prompt": "x" * 3_000_000}, PROMPT, PROMPT]
    with running(base, patched(original("anchors.yaml"), "--shadow", "--sidecar", *own.sidecar_addresses)) as port:
        for who, body in zip(("acme", "acme", "former", None), bodies, strict=True):
            assert complete(port, "/llm", who, body)[0] == 200
        assert send(port, "GET", "/", {"host": "portal.example.com"})[0] == 200
        eventually(lambda: (counted("shadow_admitted"), counted("shadow_refused")) == (2, 2))
        eventually(lambda: refusals() == {("former", "tenant_disabled"), (None, "no_key")})
    assert [each.json for each in base.engine.take()] == bodies
    assert len(base.app.take()) == 1


@pytest.mark.parametrize("state", ["down", "hung"])
def test_in_a_dry_run_live_traffic_never_waits_for_the_sidecar(state, base):
    flags = base.flags if state == "hung" else ("--sidecar", f"unix:{base.sockets}/nobody.sock")
    text = patched(original("plain.yaml"), "--shadow", *flags)
    # A request that did wait would now outlast the client's patience.
    text = text.replace("message_timeout: 60s", "message_timeout: 600s").replace("timeout: 10s", "timeout: 600s")
    text = text.replace("{ cluster: llm,", "{ cluster: llm, timeout: 0s,")
    with running(base, text) as port:
        assert complete(port)[0] == 200
        os.killpg(base.sidecar.process.pid, signal.SIGSTOP)
        try:
            sizes = [10, 5_000_000, 50_000_000]
            assert [complete(port, body={"prompt": "x" * size})[0] for size in sizes] == [200] * 3
        finally:
            os.killpg(base.sidecar.process.pid, signal.SIGCONT)
    assert [len(each.json["prompt"]) for each in base.engine.take()] == [1, *sizes]


def test_the_shadow_setting_on_a_live_route_lets_nothing_through(base):
    text = patched(original("plain.yaml"), *base.flags)
    with running(base, text.replace("saltgate-scope, value: tenant", 'saltgate-shadow, value: "true"')) as port:
        assert complete(port)[2] == b"{}"
    assert base.engine.take() == []
