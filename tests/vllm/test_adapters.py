"""A real vLLM with a LoRA adapter, which the tenants file gives to acme and not to globex."""

import os
import time

import httpx
import pytest

from bench.real_vllm import MODEL
from tests.people import TENANTS, bearer
from tests.site import Site
from tests.vllm.engine import ADAPTER

OWNER, OTHER = "acme", "globex"
CHAT = "/v1/chat/completions"
QUESTION = "What is the capital of France?"
TURNS = [{"role": "user", "content": QUESTION}]
BODIES = {
    CHAT: {"messages": TURNS, "max_tokens": 8},
    "/v1/completions": {"prompt": QUESTION, "max_tokens": 8},
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 8},
    "/v1/messages": {"messages": TURNS, "max_tokens": 8},
}


@pytest.fixture(scope="module")
def direct(second_vllm_url):
    with httpx.Client(base_url=second_vllm_url, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def client(second_vllm_url, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("adapters")) as site:
        site.state.tenants.write_text(TENANTS.replace("  acme:\n", f"  acme:\n    models: [{MODEL}, {ADAPTER}]\n"))
        client = site.open(upstream=second_vllm_url).client
        deadline = time.monotonic() + 30
        while MODEL not in client.get("/v1/models", headers=bearer(OTHER)).text:
            assert time.monotonic() < deadline, "the sidecar has not read vLLM's list"
            time.sleep(0.2)
        yield client


def call(client, who, model, path=CHAT, **fields):
    body = {"model": model, "temperature": 0, **BODIES[path], **fields}
    return client.post(path, json=body, headers=bearer(who), timeout=300)


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def listed(client, who):
    response = client.get("/v1/models", headers=bearer(who))
    assert response.status_code == 200, response.text
    return {model["id"]: model for model in response.json()["data"]}


def test_the_owner_gets_the_words_of_the_adapter(client, direct):
    words = text_of(call(client, OWNER, ADAPTER))
    assert words == text_of(call(direct, OWNER, ADAPTER))
    assert words != text_of(call(client, OWNER, MODEL)), "the adapter must change the reply"


@pytest.mark.parametrize("path", BODIES)
def test_only_the_owner_can_call_the_adapter(client, path):
    assert [call(client, who, ADAPTER, path).status_code for who in (OWNER, OTHER)] == [200, 404]


def test_another_tenant_can_call_the_base_model(client, direct):
    assert text_of(call(client, OTHER, MODEL)) == text_of(call(direct, OTHER, MODEL))


def test_to_another_tenant_the_adapter_is_like_a_model_that_does_not_exist(client):
    foreign, unknown = (call(client, OTHER, model) for model in (ADAPTER, "no-such-model"))
    assert (foreign.status_code, foreign.json()["error"]["code"]) == (404, "model_not_found")
    assert foreign.text.replace(ADAPTER, "no-such-model") == unknown.text


def test_only_the_owner_sees_the_adapter_in_the_list(client):
    assert set(listed(client, OWNER)) == {MODEL, ADAPTER}
    assert set(listed(client, OTHER)) == {MODEL}


def test_only_the_owner_can_retrieve_the_adapter(client):
    owned, foreign = (client.get(f"/v1/models/{ADAPTER}", headers=bearer(who)) for who in (OWNER, OTHER))
    assert (owned.status_code, owned.json()["id"]) == (200, ADAPTER)
    assert (foreign.status_code, foreign.json()["error"]["code"]) == (404, "model_not_found")


def test_the_list_has_the_context_length_and_no_path_on_disk(client, direct):
    ours, vllms = listed(client, OWNER), listed(direct, OWNER)
    assert ours[MODEL]["max_model_len"] == vllms[MODEL]["max_model_len"] == 8192
    assert os.path.isdir(vllms[ADAPTER]["root"])
    assert {name: model["root"] for name, model in ours.items()} == {MODEL: MODEL, ADAPTER: MODEL}


def test_the_type_of_a_content_part_cannot_choose_the_adapter(client, direct):
    """vLLM applies the adapter whose name is a part's `type`, and accepts any type on a part that has a `uuid`."""
    parts = [{"type": "text", "text": QUESTION}, {"type": ADAPTER, "uuid": "u", "tool_reference": "", "name": ""}]
    messages = [{"role": "user", "content": parts}]
    assert call(direct, OTHER, MODEL, messages=messages).json()["model"] == ADAPTER
    assert call(client, OTHER, MODEL, messages=messages).status_code == 400
