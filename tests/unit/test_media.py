import base64
import io
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from extproc.isolation import media
from extproc.isolation.endpoints import ENDPOINTS
from extproc.isolation.refusal import Refusal
from tests.common import KEYED, keyed, salt_of
from tests.unit.agreement import took_fast_path
from tests.unit.bodies import spelled
from tests.unit.rules import SECRET, admission, decide, rewritten

DATA = "data:image/png;base64,AAAA"
IMAGE = {"type": "image_url", "image_url": {"url": DATA}}
SHAPES = [
    IMAGE,
    {"type": "input_image", "image_url": DATA},
    {"image_url": "DATA:image/png;base64,AAAA"},
    {"type": None, "image_url": {"url": DATA}},
    {"type": "image_pil", "image_pil": "AAAA"},
    {"type": "audio_url", "audio_url": {"url": DATA}},
    {"audio_url": DATA},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    {"type": "video_url", "video_url": {"url": DATA}},
    {"video_url": DATA},
    *(
        {"type": name, name: data}
        for name in ("image_embeds", "audio_embeds", "video_embeds")
        for data in ("AA", {"a": "AA"})
    ),
]
OPEN = "count_tokens,tokenize,detokenize"


def sent(part, **how):
    return rewritten({"messages": [{"role": "user", "content": [part]}]}, **how)["messages"][0]["content"][0]


def unscoped(*parts, **how):
    """How many parts pass unscoped under `scoped`. By default, the same request must be refused."""
    content = json.dumps({"messages": [{"content": parts}]}).encode()
    with pytest.raises(Refusal, match="unscoped_media"):
        decide(content, admission(**how), SECRET)
    return decide(content, admission(media="scoped", **how), SECRET).unscoped_media


@pytest.mark.parametrize("case", KEYED["parts"], ids=lambda case: case["part"]["type"])
def test_the_pinned_media_ids_never_change(case):
    assert sent(case["part"]) == case["part"] | {"uuid": case["uuid"]}


@pytest.mark.parametrize("part", SHAPES, ids=str)
def test_inline_media_get_one_id_within_a_scope_and_another_outside_it(part):
    first = sent(part)
    assert first == sent(part, who="alice") == part | {"uuid": first["uuid"]}
    others = [sent(part, who="globex"), sent(part, headers={"x-cache-session": "s"})]
    others += [sent(json.loads(json.dumps(part).replace("AA", "BB"))), *(sent(part, scope="request") for _ in "ab")]
    assert len({each["uuid"] for each in (first, *others)}) == 6


@pytest.mark.parametrize("endpoint", [each for each in ENDPOINTS if each.has_body], ids=lambda each: each.path)
def test_every_endpoint_scopes_media(endpoint):
    part = block("PNG") if "/messages" in endpoint.path else IMAGE
    a, again, b = (sent(part, path=endpoint.path, who=who, open=OPEN) for who in ("acme", "acme", "globex"))
    assert part != a == again != b


def test_a_clients_uuid_works_within_its_scope_and_modality_only():
    with_data, alone = (sent({"type": "text", "image_url": url, "uuid": "u"})["uuid"] for url in (DATA, None))
    assert with_data == alone != sent({"image_url": None, "uuid": "u"}, who="globex")["uuid"]
    assert alone not in (sent({"audio_url": None, "uuid": "u"})["uuid"], sent(IMAGE | {"uuid": alone})["uuid"])
    assert sent(IMAGE | {"uuid": DATA}) != sent(IMAGE) == sent(IMAGE | {"uuid": 7}) == sent(IMAGE | {"uuid": ""})


def test_a_url_gets_a_new_id_each_time():
    assert len({sent({"type": "image_url", "image_url": {"url": "https://example.com/a"}})["uuid"] for _ in "ab"}) == 2


@pytest.mark.parametrize("part", [{"type": "text", "text": "a", "image_url": None}, {"type": "thinking", "data": "a"}])
def test_what_is_no_media_gains_no_id(part):
    assert sent(part) == sent(part | {"uuid": 7}) == part


def test_an_id_never_makes_vllm_read_a_part_as_something_else():
    audio = {"type": "audio_url", "audio_url": {"url": DATA}}
    assert sent(audio | {"image_url": None}) == sent(audio)
    assert sent(both := audio | {"image_url": DATA}, media="scoped") == both
    assert unscoped(both) == 1


def test_prompt_embeds_pass_alone_and_are_refused_beside_other_media():
    embeds = {"type": "prompt_embeds", "data": "AA"}
    assert sent(embeds) == embeds
    assert unscoped(embeds, IMAGE) == unscoped(IMAGE, {"prompt_embeds": "AA"}) == 1
    with pytest.raises(Refusal, match="unscoped_media"):
        rewritten({"messages": [{"content": [embeds]}, {"content": [IMAGE]}]})


@pytest.mark.parametrize("kind", [{}, {"type": "audio_embeds"}, {"type": "video_embeds"}, {"uuid": "u"}], ids=str)
def test_two_kinds_of_embeddings_in_one_part_are_refused(kind):
    assert unscoped({"audio_embeds": "AA", "video_embeds": "BB"} | kind) == 1


@pytest.mark.parametrize("wrap", [str, lambda url: {"url": url}], ids=["text", "object"])
def test_on_responses_an_image_gets_the_trailer_as_well_as_its_uuid(wrap):
    part = {"type": "input_image", "image_url": wrap(DATA)}
    trailed = "data:image/png;base64," + base64.b64encode(bytes(3) + bytes.fromhex(KEYED["trailer"])).decode()
    assert sent(part, path="/v1/responses") == part | {"image_url": wrap(trailed), "uuid": KEYED["parts"][0]["uuid"]}
    assert unscoped(part | {"image_url": wrap("https://example.com/a.png")}, path="/v1/responses") == 1
    assert sent({"type": "input_image", "image_url": None, "uuid": "u"}, path="/v1/responses")["image_url"] is None


@pytest.mark.parametrize("how", [{"media": "shared"}, {"scope": "none", "media": "strict"}])
def test_without_scoping_a_uuid_is_dropped_and_no_more(how):
    assert sent(IMAGE | {"uuid": "u"}, **how) == IMAGE
    assert sent(block("BMP"), path="/v1/messages", **how) == block("BMP")


def test_an_opened_endpoint_uses_the_scope_that_the_caller_has_without_headers():
    how = {"path": "/tokenize", "open": OPEN, "headers": {"x-cache-session": "s"}}
    assert sent(IMAGE, **how) == sent(IMAGE)
    assert sent(IMAGE, who="nurse", **how) == sent(IMAGE, who="nurse")
    assert sent(IMAGE, who="clinic", **how) != sent(IMAGE, who="clinic", **how)  # scope user, and no user


def block(kind, width=8):
    Image.radial_gradient("L").resize((width, 8)).convert("RGB").save(file := io.BytesIO(), kind)
    return {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file.getvalue()).decode()}}


@pytest.mark.parametrize("width", [8, 9, 10, 11])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"])
def test_a_trailer_changes_the_bytes_and_no_pixel(kind, width):
    part = block(kind, width)
    before, after = (
        base64.b64decode(each["source"]["data"], validate=True) for each in (part, sent(part, path="/v1/messages"))
    )
    assert after == before + bytes.fromhex(KEYED["trailer"])
    assert Image.open(io.BytesIO(after)).tobytes() == Image.open(io.BytesIO(before)).tobytes()


def test_a_data_url_in_a_tools_result_gets_the_trailer_too():
    def result(data):
        return {
            "type": "tool_result",
            "content": [{"type": "image", "source": {"type": "url", "url": "data:;base64," + data}}],
        }

    trailed = sent(block("PNG"), path="/v1/messages")["source"]["data"]
    assert sent(result(block("PNG")["source"]["data"]), path="/v1/messages") == result(trailed)


@pytest.mark.parametrize(
    "source",
    [{"type": "url", "url": "https://a/,/9j/"}, {"data": ""}, {"data": "/9j/A"}, {"data": "/9j/AAé="}, {}],
    ids=["URL", "no data", "cut short", "not base64", "empty"],
)
def test_on_messages_what_cant_take_a_trailer_is_counted_or_refused(source):
    part = {"type": "image", "source": source}
    assert (sent(part, path="/v1/messages", media="scoped"), unscoped(part, path="/v1/messages")) == (part, 1)


PLACES = [
    ("/v1/chat/completions", lambda part: {"messages": [{"content": ["a", part]}]}),
    ("/v1/chat/completions/batch", lambda part: {"messages": [[{}], [{"content": [part]}]]}),
    ("/v1/responses", lambda part: {"input": [{"output": [part]}]}),
    ("/v1/responses", lambda part: {"previous_input_messages": [{"content": [part]}]}),
    ("/v1/embeddings", lambda part: {"input": [{"content": [part]}]}),
    ("/v1/rerank", lambda part: {"query": "q", "documents": [{"content": [part]}]}),
    ("/score", lambda part: {"data_1": {"content": [part]}}),
]


@settings(max_examples=500)
@given(
    st.data(), st.sampled_from(PLACES), st.sampled_from(SHAPES), st.sampled_from([{}, {"uuid": "u"}, {"uuid": None}])
)
def test_both_paths_find_every_shape_in_every_place_however_it_is_spelled(data, place, shape, uuid):
    path, around = place
    content = data.draw(spelled(around(shape | uuid))).encode()
    assert took_fast_path(content, admission(path))
    ours = sent(shape | uuid, path=path)
    assert ours["uuid"] == sent(shape | uuid)["uuid"]
    assert json.loads(decide(content, admission(path), SECRET).body).items() >= around(ours).items()


odd = st.sampled_from(
    [None, DATA, {"url": DATA}, {"url": 1}, "https://a", [], 1.5, "image", "text", "input_image", {"data": "/9j/"}]
)


@settings(max_examples=500)
@given(
    st.dictionaries(st.sampled_from([*media.MODALITIES, "type", "type", "uuid", "source"]), odd, max_size=4),
    st.sampled_from(["/v1/chat/completions", "/v1/messages"]),
)
def test_no_mix_of_keys_parts_the_two_paths_or_keeps_a_clients_uuid(part, path):
    with mock.patch("secrets.token_hex", return_value="0" * 64):
        assert took_fast_path(json.dumps({"messages": [{"content": [part]}]}).encode(), admission(path))
    assert len(sent(part, path=path, media="scoped").get("uuid", "0" * 64)) == 64


def test_the_id_is_keyed_on_the_salt():
    assert (
        sent(IMAGE, who="nurse")["uuid"]
        == keyed("media", salt_of("v1|prod|user@1|clinic/nurse"), "image", "data", DATA).hex()
    )
