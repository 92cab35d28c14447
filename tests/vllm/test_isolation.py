"""Cached-token counts of a real vLLM. With -s, each test prints its figures."""

import secrets
import time

import httpx
import pytest

from extproc.common.files import write_atomically
from tests.common import eventually
from tests.people import TENANTS, bearer

CHAT = "/v1/chat/completions"
COUNTS = {
    CHAT: lambda usage: usage["prompt_tokens_details"]["cached_tokens"],
    "/v1/completions": lambda usage: usage["prompt_tokens_details"]["cached_tokens"],
    "/v1/responses": lambda usage: usage["input_tokens_details"]["cached_tokens"],
    "/v1/messages": lambda usage: usage["cache_read_input_tokens"],
}


@pytest.fixture(scope="module")
def direct(vllm_url):
    with httpx.Client(base_url=vllm_url, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture
def hits(direct):
    """Sends this test's own prompt, and says whether it was cached."""
    model = direct.get("/v1/models").json()["data"][0]["id"]
    prompt = f"{secrets.token_hex(8)} " + "The quarterly figures are private until the board has met. " * 100
    messages = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
    bodies = {CHAT: messages, "/v1/messages": messages, "/v1/completions": {"prompt": prompt, "max_tokens": 1}}
    bodies["/v1/responses"] = {"input": prompt, "max_output_tokens": 1}
    print()

    def send(client, who, path=CHAT, headers=None, **fields):
        started = time.perf_counter()
        response = client.post(
            path, json={"model": model, **bodies[path], **fields}, headers=bearer(who) | (headers or {})
        )
        assert response.status_code == 200, response.text
        cached = COUNTS[path](response.json()["usage"])
        print(f"  {path} {who}: {cached} cached, {(time.perf_counter() - started) * 1000:.0f} ms")
        assert not 100 < cached < 900, "neither a miss, where only a chat template's opening is cached, nor a hit"
        return cached >= 900

    return send


@pytest.mark.parametrize("path", COUNTS)
def test_a_misses_a_hits_and_b_misses_with_the_same_cache_salt(site, hits, path):
    senders = ("acme", "acme", "globex")
    assert [hits(site.client, who, path, cache_salt="the-same") for who in senders] == [False, True, False]


@pytest.mark.parametrize("path", COUNTS)
def test_straight_to_vllm_b_hits(direct, hits, path):
    assert [hits(direct, who, path) for who in ("acme", "globex")] == [False, True]


def test_a_media_uuid_is_gone_before_vllm_sees_it(site, direct, hits):
    """vLLM rejects a text part that has a uuid."""
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello", "uuid": "u1"}]}]
    assert direct.post(CHAT, json={"messages": messages, "max_tokens": 1}).status_code == 400
    assert not hits(site.client, "acme", messages=messages)


def test_colleagues_share_at_scope_tenant_and_not_at_scope_user(site, hits):
    assert [hits(site.client, who) for who in ("alice", "bob")] == [False, True]
    user = {"x-cache-scope": "user"}
    assert [hits(site.client, who, headers=user) for who in ("alice", "alice", "bob")] == [False, True, False]


@pytest.mark.parametrize("path", COUNTS)
def test_request_scope_never_hits(site, hits, path):
    assert [hits(site.client, "acme", path, {"x-cache-scope": "request"}) for _ in range(2)] == [False, False]


def test_a_raised_epoch_costs_that_tenant_its_hits_and_no_other(site, hits):
    assert [hits(site.client, who) for who in ("acme", "globex", "acme", "globex")] == [False, False, True, True]
    write_atomically(site.state.tenants, TENANTS.replace("  acme:\n", "  acme:\n    epoch: 1\n").encode())
    eventually(lambda: "tenants_reloaded" in site.log("sidecar"))
    assert [hits(site.client, who) for who in ("acme", "globex", "acme")] == [False, True, True]
