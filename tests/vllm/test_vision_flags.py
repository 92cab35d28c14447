"""A real vLLM with the flags that close its grammar cache without the plugin. With -s, each test prints its figures."""

import secrets
import time

import pytest

from tests.vllm.test_vision_media import CHAT

ROUNDS = 4
NAMED = {"type": "function", "function": {"name": "file"}}
USES = {
    "schema": lambda schema: {
        "response_format": {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}
    },
    "named-tool": lambda schema: {"tools": [strict_tool(schema)], "tool_choice": NAMED},
    "required-tool": lambda schema: {"tools": [strict_tool(schema)], "tool_choice": "required"},
    "auto-tool": lambda schema: {"tools": [strict_tool(schema)], "tool_choice": "auto"},
}


def strict_tool(schema):
    return {"type": "function", "function": {"name": "file", "parameters": schema, "strict": True}}


def closed_object(properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def costly_schema():
    """vLLM's default backend takes seconds to compile it."""
    patterns = [f"^{secrets.token_hex(2)}[a-z ]{{1,{20 + number}}}$" for number in range(40)]
    return closed_object({f"f{secrets.token_hex(4)}": {"type": "string", "pattern": pattern} for pattern in patterns})


@pytest.fixture
def site(own, vision_url):
    return own.open(upstream=vision_url)


@pytest.fixture
def chat(site, vision):
    def chat(who, content="Fill in the form.", **fields):
        body = {"model": vision.model, "messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}
        return site.post(CHAT, body, who)

    return chat


@pytest.mark.parametrize("use", USES)
def test_b_is_no_faster_on_a_schema_that_a_has_sent(chat, use):
    def ms(who, schema):
        started = time.perf_counter()
        response = chat(who, **USES[use](schema))
        assert response.status_code == 200, response.text
        return (time.perf_counter() - started) * 1000

    sent, never_sent = [], []
    for _ in range(ROUNDS):
        ms("acme", schema := costly_schema())
        sent.append(ms("globex", schema))
        never_sent.append(ms("globex", costly_schema()))
    print(f"\n  {use}: sent by A {min(sent):.0f} ms, never sent {min(never_sent):.0f} ms")
    assert min(sent) > min(never_sent) / 2


@pytest.mark.parametrize("use", ["schema", "named-tool", "required-tool"])
def test_the_reply_still_follows_the_schema(chat, vision, use):
    word = secrets.token_hex(3)
    # So small a model needs a push to end its JSON within the limit.
    marks = [vision.post("/tokenize", json={"prompt": mark}).json()["tokens"][-1] for mark in '[]{}":']
    sampling = {"max_tokens": 64, "temperature": 0, "logit_bias": dict.fromkeys(marks, 100)}
    response = chat("acme", **USES[use](closed_object({"word": {"enum": [word]}})), **sampling)
    assert response.status_code == 200, response.text
    message = response.json()["choices"][0]["message"]
    assert word in (message["content"] if use == "schema" else message["tool_calls"][0]["function"]["arguments"])


def test_vllm_fetches_no_media_url(site, chat):
    host = site.start_recorder()
    response = chat("acme", [{"type": "image_url", "image_url": {"url": f"http://{host.address}/scan.png"}}])
    assert (response.status_code, host.take()) == (400, [])
    assert "allowed domains" in response.text
