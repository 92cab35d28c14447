"""The media caches of a real vision model. With -s, each test prints its figures."""

import base64
import io
import secrets
import time
from typing import NamedTuple

import pytest
from PIL import Image, ImageDraw

from tests.people import bearer
from tests.site import configured
from tests.vllm.engine import counter

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUESTION = "What is in this picture?"
ROUNDS = 3
# Each place where vLLM takes an image: its path, and the turns that hold a list of parts.
PLACES = {
    "chat": (CHAT, lambda parts: [{"role": "user", "content": parts}]),
    "chat-tool": (CHAT, lambda parts: [{"role": "tool", "tool_call_id": "c", "content": parts}]),
    "responses": (RESPONSES, lambda parts: [{"role": "user", "content": parts}]),
    "responses-message": (RESPONSES, lambda parts: [{"type": "message", "role": "user", "content": parts}]),
    "responses-function": (RESPONSES, lambda parts: [output("function_call_output", parts)]),
    "responses-function-with-id": (RESPONSES, lambda parts: [output("function_call_output", parts) | ECHOED]),
    "responses-custom": (RESPONSES, lambda parts: [output("custom_tool_call_output", parts)]),
    "responses-custom-with-id": (RESPONSES, lambda parts: [output("custom_tool_call_output", parts) | ECHOED]),
    "messages": (MESSAGES, lambda parts: [{"role": "user", "content": parts}]),
    "messages-tool": (MESSAGES, lambda parts: [{"role": "user", "content": [RESULT | {"content": parts}]}]),
}
ECHOED = {"id": "item", "status": "completed"}  # with these, an item also fits vLLM's models of output items
RESULT = {"type": "tool_result", "tool_use_id": "c"}
APIS = ["chat", "responses", "messages"]
TEXTS = {
    CHAT: lambda reply: reply["choices"][0]["message"]["content"],
    RESPONSES: lambda reply: reply["output"][0]["content"][0]["text"],
    MESSAGES: lambda reply: reply["content"][0]["text"],
}


class Reply(NamedTuple):
    text: str
    ms: float
    hit: bool  # by vLLM's own count


def output(kind, parts):
    return {"type": kind, "call_id": "c", "output": parts}


def new_image(colour="red", file_format="PNG"):
    """A disc, with a few random pixels in a corner. It is a file in base64."""
    image, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), colour)
    image.paste(Image.frombytes("RGB", (2, 2), secrets.token_bytes(12)))
    image.save(file, file_format)
    return base64.b64encode(file.getvalue()).decode()


def parts_of(path, image, media_type="image/png", **fields):
    url = image and f"data:{media_type};base64,{image}"
    part = {
        CHAT: {"type": "image_url", "image_url": url and {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": image}},
    }[path]
    return [part | fields, {"type": "input_text" if path == RESPONSES else "text", "text": QUESTION}]


@pytest.fixture
def post(vision):
    def post(client, who, place, image, tokens=1, **fields):
        path, turns = PLACES[place]
        field, limit = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
        body = {"model": vision.model, field: turns(parts_of(path, image, **fields)), limit: tokens, "temperature": 0}
        return client.post(path, json=body, headers=bearer(who), timeout=300)

    return post


@pytest.fixture
def ask(post, vision_url):
    """The prompt is shorter than a block, so the prefix cache plays no part."""

    def ask(client, who, place, *args, **fields):
        hits = counter(vision_url, "vllm:mm_cache_hits_total")
        started = time.perf_counter()
        response = post(client, who, place, *args, **fields)
        ms = (time.perf_counter() - started) * 1000
        assert response.status_code == 200, response.text
        return Reply(
            TEXTS[PLACES[place][0]](response.json()), ms, counter(vision_url, "vllm:mm_cache_hits_total") > hits
        )

    return ask


@pytest.mark.parametrize("media", ["strict", "shared"])
@pytest.mark.parametrize("place", APIS)
def test_b_is_fast_on_the_image_of_a_only_if_media_are_shared(own, vision_url, ask, place, media):
    client = own.open(configured(media=media), upstream=vision_url).client
    images = [new_image() for _ in range(ROUNDS)]
    rounds = [[ask(client, who, place, image) for who in ("acme", "acme", "globex")] for image in images]
    # Noise only adds time, so the fastest of each kind is the best estimate.
    new, repeat, other = (min(reply.ms for reply in kind) for kind in zip(*rounds, strict=True))
    print(f"\n  {place}, {media}: new {new:.0f} ms, A again {repeat:.0f} ms, B {other:.0f} ms")
    leak = media == "shared"
    assert [[reply.hit for reply in replies] for replies in rounds] == [[False, True, leak]] * ROUNDS
    assert repeat < new / 2
    assert (other < (new * repeat) ** 0.5) == leak, "B's time is nearer to a repeat's, as a ratio, only in a leak"


@pytest.fixture
def client(own, vision_url):
    return own.open(upstream=vision_url).client


@pytest.mark.parametrize("place", APIS)
def test_the_text_is_the_same_as_without_saltgate(client, vision, ask, place):
    images = [new_image(colour) for colour in ("red", "blue")]
    through, straight = ([ask(way, "acme", place, image, 12).text for image in images] for way in (client, vision))
    print(f"\n  {place}: {through}")
    assert through == straight
    assert through[0] != through[1], "the text must depend on the image"


@pytest.mark.parametrize("place", ["messages", "messages-tool"])
def test_a_bmp_is_cached_for_its_owner_only(client, ask, place):
    image = new_image(file_format="BMP")
    replies = [ask(client, who, place, image, media_type="image/bmp") for who in ("acme", "acme", "globex")]
    assert [reply.hit for reply in replies] == [False, True, False]


def test_a_bmp_is_described_as_without_saltgate(client, vision, ask):
    images = [new_image(colour, "BMP") for colour in ("red", "blue")]
    through, straight = (
        [ask(way, "acme", "messages", image, 12, media_type="image/bmp").text for image in images]
        for way in (client, vision)
    )
    print(f"\n  BMP: {through}")
    assert through == straight
    assert through[0] != through[1], "the text must depend on the image"


@pytest.mark.parametrize("place", [place for place in PLACES if place not in APIS])
def test_the_scope_survives_wherever_vllm_takes_an_image(client, ask, place):
    image = new_image()
    assert [ask(client, who, place, image).hit for who in ("acme", "acme", "globex")] == [False, True, False]


@pytest.mark.parametrize("place", [place for place, (path, _) in PLACES.items() if path != MESSAGES])
def test_a_uuid_alone_names_an_image_for_its_owner_only(client, ask, post, place):
    uuid = secrets.token_hex(8)
    ask(client, "acme", place, new_image(), uuid=uuid)
    assert ask(client, "acme", place, None, uuid=uuid).hit
    foreign, unknown = (post(client, "globex", place, None, uuid=name) for name in (uuid, secrets.token_hex(8)))
    assert foreign.status_code == unknown.status_code == 400
    assert foreign.json() == unknown.json()


def test_straight_to_vllm_a_uuid_alone_works_for_anyone(vision, ask):
    uuid = secrets.token_hex(8)
    ask(vision, "acme", "chat", new_image(), uuid=uuid)
    assert ask(vision, "globex", "chat", None, uuid=uuid).hit
