"""`saltgate verify` on what is not a prompt to a generation API."""

import json

import pytest
from aiohttp import web

from extproc.local.standin.cache import MemoryTier
from tests.envoy.audited import (
    MESSAGES,
    Clock,
    Faulty,
    app_of,
    behind_saltgate,
    modelled_time,  # noqa: F401
    plain,
    row,
)
from tests.servers import serving
from tests.site import configured
from tests.verify import named, verify


def past_a_leak(leaks):
    """The flag that makes every row run to its end."""
    return ["--timing"] if leaks else []


@pytest.mark.parametrize(("media", "verdict"), [("scoped", "isolated"), ("shared", "leak")])
def test_images(own_envoy, media, verdict):
    run = behind_saltgate(own_envoy, Faulty(), config=configured(media=media))
    result = run("--endpoint", "images", *past_a_leak(verdict == "leak"))
    assert named(result, verdict) == [f"images on {api}" for api in ("chat", "responses", "messages")]
    assert result["verdict"] == verdict


@pytest.mark.parametrize(
    ("shared", "flags", "found", "verdict"),
    [
        (False, [], "isolated", "isolated"),
        (True, ["--no-strict"], "shared", "isolated"),
        (True, [], "leak", "leak"),
    ],
)
def test_schemas(own, shared, flags, found, verdict):
    compiled = set()

    @web.middleware
    async def grammars(request, handler):
        response = await handler(request)
        if request.method == "POST" and (form := json.loads(await request.read() or "{}").get("response_format")):
            key = (json.dumps(form), shared or request.headers["authorization"])
            Clock.seconds += 0.3 * (key not in compiled)
            compiled.add(key)
        return response

    result = plain(own, Faulty(), grammars)(*MESSAGES, "--endpoint", "schemas", *flags)
    check = row(result, "schemas")
    assert (check["verdict"], result["verdict"], "plugin" in check["detail"]) == (found, verdict, shared)


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize(("name", "path"), [("batch", "batch"), ("embeddings", "embeddings"), ("scoring", "rerank")])
def test_batch_embeddings_and_scoring(own, name, path, leaks):
    result = plain(own, Faulty(lambda job: leaks and job.path.endswith(path)))("--endpoint", name, *past_a_leak(leaks))
    assert result["verdict"] == ("leak" if leaks else "isolated")
    assert {name, f"{name}, a prompt of 400 words"} <= set(named(result, result["verdict"]))


def test_a_probe_that_could_not_have_hit_is_not_tested(own):
    result = plain(own, Faulty(memory=MemoryTier(capacity=0)))("--endpoint", "embeddings")
    assert named(result, "not tested") == ["embeddings", "embeddings, a prompt of 400 words"]
    assert (result["verdict"], result["long_prompt_words"]) == ("inconclusive", 0)


def test_stored_responses_behind_saltgate(own_envoy):
    run = behind_saltgate(own_envoy, Faulty(stores_responses=True), config=configured(open="stored_responses"))
    result = run("--endpoint", "responses", "--model", "stand-in")
    assert row(result, "stored Responses")["verdict"] == result["verdict"] == "isolated", str(result)


def test_stored_responses_that_anyone_can_continue(own):
    result = plain(own, Faulty(stores_responses=True))("--endpoint", "responses")
    assert named(result, "leak") == ["stored Responses"]
    assert row(result, "stored Responses")["detail"] == "B can continue a response that A has stored."


@pytest.mark.parametrize("path", ["/v1/messages/render", "/v1/responses/render"])
@pytest.mark.parametrize(("status", "verdict"), [(404, "isolated"), (400, "leak")])
def test_the_render_routes(own, path, status, verdict):
    @web.middleware
    async def render(request, handler):
        return web.Response(status=status) if request.path == path else await handler(request)

    result = plain(own, Faulty(), render)("--endpoint", "embeddings")
    assert (result["verdict"], path in row(result, "unsafe endpoints")["detail"]) == (verdict, status == 400)


@pytest.mark.parametrize("name", ["images", "schemas"])
def test_the_ways_around_the_salt_are_tried_also_where_no_text_endpoint_is_chosen(own, name):
    url = f"http://127.0.0.1:{own.enter_context(serving(app_of(Faulty())))}"
    assert row(verify(url, "--endpoint", name), "a request without a key")["verdict"] == "leak"
