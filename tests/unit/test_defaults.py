"""The tenants file's `defaults`, and the headers that never reach vLLM."""

from pathlib import Path

import pytest

from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope
from extproc.tenants import file as tenants
from tests import people
from tests.people import KEYS
from tests.unit.rules import admission


def file(defaults):
    text = people.TENANTS.replace("  globex:\n", "  globex:\n    scope: tenant\n")
    return tenants.parse(f"{text}defaults: {defaults}\n", Path("tenants.yaml"))[0]


def from_envoy(tenant, known):
    return admission(who=None, headers={"x-org": tenant}, known=known, tenant="header:x-org")


def test_the_default_scope_holds_where_a_tenant_names_none():
    known = file("{scope: request}")
    assert [admission(who=who, known=known).scope for who in ("acme", "globex")] == [Scope.request, Scope.tenant]
    assert from_envoy("stranger", known).scope is Scope.request


def test_a_tenant_without_an_entry_is_refused_only_if_the_file_says_so():
    assert from_envoy("stranger", file("{}")).identity.tenant == "stranger"
    assert from_envoy("acme", file("{unlisted: refuse}")).identity.tenant == "acme"
    with pytest.raises(Refusal, match="tenant_unlisted"):
        from_envoy("stranger", file("{unlisted: refuse}"))


@pytest.mark.parametrize(
    "name",
    [
        *("x-llm-d-model-name-rewrite", "x-llm-d-not-invented-yet", "x-gateway-model-name-rewrite"),
        *("x-gateway-destination-endpoint", "x-prefiller-host-port", "x-encoder-hosts-ports"),
        *("x-kv-cache-source-host-port", "target-pod", "routing-strategy", "x-data-parallel-rank"),
        *("x-api-key", "api-key", "x-goog-api-key"),
    ],
)
def test_a_header_that_steers_or_authenticates_is_removed(name):
    assert admission(headers={name: "a", "x-app": "b"}).remove_headers == ["authorization", name]


def test_any_header_with_the_callers_key_is_removed_and_a_url_with_it_is_refused():
    headers = {"x-portkey": KEYS["acme"], "cookie": ["a=b", f"key={KEYS['acme']}; c=d"], "x-app": "b"}
    assert admission(headers=headers).remove_headers == ["authorization", "x-portkey", "cookie"]
    with pytest.raises(Refusal, match="key_in_url"):
        admission(f"/v1/completions?key={KEYS['acme']}")


def test_a_key_that_is_not_the_callers_removes_no_header():
    headers = {"x-api-key": "set-by-an-earlier-filter", "x-plan": "set-by-an-earlier-filter"}
    assert admission(headers=headers).remove_headers == ["authorization", "x-api-key"]


def test_api_key_authenticates_and_must_agree_with_the_others():
    assert admission(who=None, headers={"api-key": KEYS["globex"]}).identity.tenant == "globex"
    with pytest.raises(Refusal, match="ambiguous_key"):
        admission(who="acme", headers={"api-key": KEYS["globex"]})
