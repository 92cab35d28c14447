import asyncio

import pytest
from aiohttp.test_utils import TestClient, TestServer

from extproc.local.standin.cache import ExternalTier
from extproc.local.standin.engine import Engine, Job
from extproc.local.standin.server import make_app
from extproc.problem import Problem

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


def test_messages_ignores_uuids():
    class Counting(Engine):
        spent = 0

        async def spend(self, seconds):
            self.spent += seconds

    async def talk(post):
        for data, uuid, spent in (("a", "u", 1), ("a", "v", 1), ("b", "u", 2)):
            part = {"type": "image", "source": {"type": "base64", "data": data}, "uuid": uuid}
            await post("/v1/messages", messages=[{"content": [part]}], cache_salt=uuid)
            assert engine.spent == spent

    converse(engine := Counting(0, 0, media_seconds=1), talk)
