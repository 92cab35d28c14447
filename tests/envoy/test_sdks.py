"""The real SDKs, through a real Envoy, to the stand-in engine."""

import signal
import time

import anthropic
import openai
import pytest

from tests.common import eventually
from tests.people import KEYS, bearer
from tests.site import Site

MESSAGES = [{"role": "user", "content": "Hello"}]
ASK = {"model": "stand-in", "max_tokens": 3}
ANSWER = "This is the"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("sdks")) as site:
        yield site.open(upstream=site.start_stand_in().url)


def openai_client(site, key=KEYS["acme"]):
    http = openai.DefaultHttpxClient(verify=site.tls(), trust_env=False)
    return openai.OpenAI(base_url=f"{site.url}/v1", api_key=key, http_client=http, max_retries=0)


def anthropic_client(site, key=KEYS["acme"]):
    http = anthropic.DefaultHttpxClient(verify=site.tls(), trust_env=False)
    return anthropic.Anthropic(base_url=site.url, api_key=key, http_client=http, max_retries=0)


def test_openai_whole_replies(gateway):
    client = openai_client(gateway)
    assert [model.id for model in client.models.list()] == ["stand-in"]
    assert client.chat.completions.create(messages=MESSAGES, **ASK).choices[0].message.content == ANSWER
    assert client.completions.create(prompt="Hello", **ASK).choices[0].text == ANSWER
    assert client.responses.create(model="stand-in", input="Hello", max_output_tokens=3).output_text == ANSWER


def test_openai_streams(gateway):
    client = openai_client(gateway)
    chat = client.chat.completions.create(messages=MESSAGES, stream=True, **ASK)
    assert "".join(chunk.choices[0].delta.content for chunk in chat) == ANSWER
    completion = client.completions.create(prompt="Hello", stream=True, **ASK)
    assert "".join(chunk.choices[0].text for chunk in completion) == ANSWER
    with client.responses.stream(model="stand-in", input="Hello", max_output_tokens=3) as stream:
        assert stream.get_final_response().output_text == ANSWER


def test_anthropic_whole_and_streamed(gateway):
    client = anthropic_client(gateway)
    assert client.messages.create(messages=MESSAGES, **ASK).content[0].text == ANSWER
    with client.messages.stream(messages=MESSAGES, **ASK) as stream:
        assert stream.get_final_text() == ANSWER


def test_a_tenant_hits_its_own_prompt_and_another_does_not(gateway):
    def cached(who):
        reply = openai_client(gateway, KEYS[who]).completions.create(prompt="one long prompt " * 40, **ASK)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("acme"), cached("acme"), cached("globex")] == [0, 112, 0]


def test_openai_raises_its_usual_exceptions(gateway):
    with pytest.raises(openai.AuthenticationError, match="No valid API key") as caught:
        openai_client(gateway, "wrong").chat.completions.create(messages=MESSAGES, **ASK)
    assert caught.value.code == "no_key"
    with pytest.raises(openai.PermissionDeniedError, match="disabled"):
        openai_client(gateway, KEYS["former"]).chat.completions.create(messages=MESSAGES, **ASK)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        openai_client(gateway).responses.create(model="stand-in", input="x", previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError):
        openai_client(gateway).responses.retrieve("resp_1")


def test_anthropic_raises_its_usual_exceptions(gateway):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        anthropic_client(gateway, "wrong").messages.create(messages=MESSAGES, **ASK)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.BadRequestError, match="x-cache-scope"):
        anthropic_client(gateway).messages.create(messages=MESSAGES, extra_headers={"x-cache-scope": "all"}, **ASK)
    with pytest.raises(anthropic.NotFoundError, match="count_tokens"):
        anthropic_client(gateway).messages.count_tokens(model="stand-in", messages=MESSAGES)


def test_a_stream_starts_at_once_outlives_the_sidecar_and_lasts_over_15_seconds(own):
    own.open()
    with own.client.stream("POST", "/v1/completions", json={}, headers=bearer("acme") | {"x-hold": "1"}) as response:
        lines = response.iter_lines()
        assert next(lines) == "first"  # the engine can't finish before `release`
        active = "cluster.saltgate.upstream_rq_active"
        eventually(lambda: own.stats(active)[active] == 0)
        own.sidecar.stop(signal.SIGKILL)
        time.sleep(16)
        own.engine.release.set()
        assert list(lines) == ["last"]
