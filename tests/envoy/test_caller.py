"""What the gateway tells the engine about who is calling, and what a client may say about its own turn."""

from urllib.parse import parse_qsl, unquote

import pytest

from extproc.isolation.endpoints import ENDPOINTS
from extproc.isolation.identity import Key
from extproc.tenants import edits, keys
from tests.envoy import raw
from tests.site import configured

CALLER, FAIRNESS = "x-saltgate-caller", "x-llm-d-inference-fairness-id"
SALTED = [endpoint.path for endpoint in ENDPOINTS if endpoint.scoped]


def named(seen):
    return seen.headers.getall(CALLER), seen.headers.getall(FAIRNESS)


@pytest.mark.parametrize("path", SALTED)
def test_the_engine_is_told_the_tenant_whatever_the_client_says(site, path):
    forged = [(CALLER, "tenant=globex&weight=99"), (CALLER.upper(), "weight=99"), (FAIRNESS, "a"), (FAIRNESS, "b")]
    others = ["x-gateway-inference-fairness-id", "x-gateway-inference-objective", "x-llm-d-inference-objective"]
    seen = site.passed(path, headers=forged + [(name, "critical") for name in others])
    assert named(seen) == (["tenant=acme&weight=1&scope=tenant"], ["acme"])
    assert [name for name in others if name in seen.headers] == []


def test_a_client_cannot_have_the_headers_taken_off_as_hop_by_hop(site):
    headers = raw.HEADERS | {"content-length": 2, "connection": f"{CALLER}, {FAIRNESS}"}
    assert raw.http1(site, "POST", "/v1/completions", headers, b"{}").status == 200
    assert named(site.engine.one()) == (["tenant=acme&weight=1&scope=tenant"], ["acme"])


@pytest.mark.parametrize(
    ("who", "headers", "caller"),
    [
        ("nurse", {}, "tenant=clinic&weight=1&scope=user"),
        ("acme", {"x-cache-session": "s"}, "tenant=acme&weight=1&scope=session"),
        ("acme", {"x-cache-scope": "session"}, "tenant=acme&weight=1&scope=request"),
    ],
)
def test_the_scope_is_the_one_in_force_for_the_request(site, who, headers, caller):
    assert site.passed(who=who, headers=headers).headers[CALLER] == caller


def test_the_weight_is_the_tenants_or_the_default_and_a_name_stays_text(own):
    odd = "Müller & Söhne=1, weight=9 +%41"
    keys.add(own.state.tenants, "odd-key", Key(odd))
    edits.set_policy(own.state.tenants, "acme", weight=4)
    edits.set_defaults(own.state.tenants, weight=0.5)
    own.open(configured(scope="none"))
    assert named(own.passed()) == (["tenant=acme&weight=4&scope=none"], ["acme"])
    (caller,), (fairness,) = named(own.passed(who=None, headers={"x-api-key": "odd-key"}))
    assert parse_qsl(caller) == [("tenant", odd), ("weight", "0.5"), ("scope", "none")]
    assert (unquote(fairness), fairness.isascii()) == (odd, True)


@pytest.mark.parametrize("path", SALTED)
def test_a_clients_priority_is_dropped(site, path):
    seen = site.passed(path, {"priority": -9, "vllm_xargs": {"priority": -9}}, headers={"X-Vllm-Priority": "-9"})
    assert b"priority" not in seen.body
    assert "x-vllm-priority" not in seen.headers


def test_an_operator_can_open_priority_but_that_opens_no_routers_header(own_envoy):
    site = own_envoy.open(configured(open="priority"))
    seen = site.passed(body={"priority": -9}, headers={"x-vllm-priority": "-8", "x-llm-d-inference-objective": "a"})
    assert (seen.json["priority"], seen.headers["x-vllm-priority"]) == (-9, "-8")
    assert "x-llm-d-inference-objective" not in seen.headers
