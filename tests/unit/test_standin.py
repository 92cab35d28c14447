import asyncio
import base64
import math
import struct

import httpx
import openai
import pytest
from aiohttp.test_utils import TestClient, TestServer

from extproc.common.problem import Problem
from extproc.local.standin.cache import ExternalTier
from extproc.local.standin.engine import Engine, Job
from extproc.local.standin.server import make_app
from tests.servers import serving

TOKENS = [str(number) for number in range(50)]


def cached(engine, salt="a", tokens=TOKENS, **fields):
    return asyncio.run(engine.prefill(Job("/v1/completions", tokens, salt, 1, False, **fields)))


def test_a_hit_is_the_whole_blocks_of_a_shared_prefix_under_one_salt():
    engine = Engine(0)
    assert [cached(engine), cached(engine), cached(engine, "b"), cached(engine, None)] == [0, 48, 0, 0]
    assert cached(engine, tokens=[*TOKENS[:20], "other", *TOKENS[21:]]) == 16
    assert cached(engine, tokens=["other", *TOKENS[1:]]) == 0


@pytest.fixture
def restarted(tmp_path):
    return lambda **switches: Engine(0, external=ExternalTier(tmp_path, **switches))


def test_the_external_tier_outlives_a_restart_and_keeps_the_salt(restarted):
    assert [cached(restarted()), cached(restarted()), cached(restarted(), "b")] == [0, 48, 0]


def test_require_cache_salt_keeps_unsalted_requests_from_writing_and_reading(restarted):
    assert [cached(restarted(require_cache_salt=on), None) for on in (True, False, True, False)] == [0, 0, 0, 48]


def test_xkv_store_false_neither_writes_nor_reads(restarted):
    assert [cached(restarted(), xkv_store=store) for store in (False, True, False, True)] == [0, 0, 0, 48]


def test_a_key_namespace_keeps_deployments_apart(restarted):
    assert [cached(restarted(key_namespace=name)) for name in ("x", "y", "x")] == [0, 0, 48]
    with pytest.raises(Problem, match="64 bytes"):
        restarted(key_namespace="é" * 33)


def converse(engine, talk):
    async def run():
        async with TestClient(TestServer(make_app(engine))) as client:

            async def post(path="/v1/responses", **body):
                reply = await client.post(path, json=body)
                return await reply.json() if reply.ok else reply.status

            await talk(post)

    asyncio.run(run())


@pytest.mark.parametrize(("on", "store"), [(True, True), (True, False), (False, True)])
def test_a_response_is_kept_only_with_the_store_on_and_for_anyone(on, store):
    async def talk(post):
        assert (await post(input="x", request_id="resp_1", store=store, cache_salt="a"))["id"] == "resp_1"
        assert (await post(input="x", previous_response_id="resp_1", cache_salt="b") != 404) == (on and store)
        assert (await post(input="x", background=True, store=store) != 400) == (on and store)

    converse(Engine(0, 0, stores_responses=on), talk)


def test_an_images_key_is_in_the_prefix_and_its_bytes_are_no_tokens():
    async def talk(post):
        async def usage(url, **more):
            content = [{"type": "input_image", "image_url": url, **more}, {"type": "input_text", "text": "a " * 50}]
            found = (await post(input=[{"content": content}]))["usage"]
            return found["input_tokens"], found["input_tokens_details"]["cached_tokens"] > 0

        seen = [await usage("data:,a"), await usage("data:," + "b" * 9999), await usage("data:,a")]
        seen += [await usage("data:,a", uuid="u"), await usage("data:,c", uuid="u")]
        assert seen == [(seen[0][0], hit) for hit in (False, False, True, False, True)]

    converse(Engine(0, 0, media_seconds=0), talk)


class Counting(Engine):
    spent = 0

    async def spend(self, seconds):
        self.spent += seconds


def test_messages_ignores_uuids():
    async def talk(post):
        for data, uuid, spent in (("a", "u", 1), ("a", "v", 1), ("b", "u", 2)):
            part = {"type": "image", "source": {"type": "base64", "data": data}, "uuid": uuid}
            await post("/v1/messages", messages=[{"content": [part]}], cache_salt=uuid)
            assert engine.spent == spent

    converse(engine := Counting(0, 0, media_seconds=1), talk)


def test_the_sdk_gets_one_unit_vector_for_each_input_in_either_encoding():
    with serving(make_app(Engine(0))) as port, httpx.Client(trust_env=False) as http:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http)

        def embed(given, **more):
            return client.embeddings.create(model="stand-in", input=given, **more)

        reply = embed(["one two", "three", "one two"])  # the SDK asks for base64, and decodes it
        first, second, third = (item.embedding for item in reply.data)
        assert ([item.index for item in reply.data], reply.usage.prompt_tokens) == ([0, 1, 2], 5)
        assert first == third != second
        assert (len(first), math.hypot(*first)) == (64, pytest.approx(1))
        assert embed("three", encoding_format="float").data[0].embedding == pytest.approx(second)
        packed = base64.b64decode(embed("three", encoding_format="base64").data[0].embedding)
        assert list(struct.unpack("<64f", packed)) == second
        assert len(embed("three", dimensions=8).data[0].embedding) == 8
        assert [len(embed(ids).data) for ids in ([1, 2, 3], [[1, 2], [3]])] == [1, 2]


def test_each_input_of_an_embedding_is_cached_under_the_salt():
    async def talk(post):
        async def computed(given, **more):
            engine.spent = 0
            await post("/v1/embeddings", input=given, **more)
            return engine.spent

        one, two = "one " * 50, "two " * 50
        assert await computed([one, two], cache_salt="a") == 100
        assert [await computed(two, cache_salt=salt) for salt in ("a", "b", None, None)] == [2, 50, 50, 2]

    converse(engine := Counting(prefill_seconds=1), talk)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"input": ""},
        {"input": []},
        {"input": ["x", 1]},
        {"input": "x", "dimensions": 0},
        {"input": "x", "encoding_format": "hex"},
    ],
    ids=str,
)
def test_a_malformed_embedding_request_gets_a_400(body):
    async def talk(post):
        assert await post("/v1/embeddings", **body) == 400

    converse(Engine(0), talk)
