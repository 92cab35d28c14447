import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.isolation.refusal import Refusal
from tests.common import KEYED, salt_of
from tests.unit.bodies import DROPPED, PATHS, bodies
from tests.unit.rules import SECRET, admission, decide, rewritten

SALT = salt_of("v1|prod|tenant|acme")
DESCEND = ("content", "output", "reasoning", "reasoning_content")
NOT_STORED = {"xkv_store": False, "max_offload_tokens": 0, "lmcache.max_offload_tokens": 0, "lmcache.skip_save": True}


def without_media_uuids(value):
    if isinstance(value, list):
        return [without_media_uuids(item) for item in value]
    if isinstance(value, dict):
        return {k: without_media_uuids(v) if k in DESCEND else v for k, v in value.items() if k != "uuid"}
    return value


def has_array_for_object(value, inside_array=False):
    if isinstance(value, list):
        return any((inside_array and isinstance(item, str)) or has_array_for_object(item, True) for item in value)
    return isinstance(value, dict) and any(has_array_for_object(value.get(name)) for name in DESCEND)


def expected(document, path):
    """docs/endpoints.md, written again. None stands for a refusal."""
    if not isinstance(document, dict) or (path == "/pooling" and "data" in document):
        return None
    stored = document.get("previous_response_id") is not None or document.get("background") not in (None, False)
    if path == "/v1/responses" and stored:
        return None
    if not isinstance(document.get("model"), str | None):
        return None
    media = ["messages", "input", *(["query", "documents"] if path == "/v1/rerank" else [])]
    if isinstance(document.get("nvext"), list) or any(has_array_for_object(document.get(name)) for name in media):
        return None
    kept = {k: without_media_uuids(v) if k in media else v for k, v in document.items() if k not in DROPPED}
    if isinstance(kept.get("nvext"), dict):
        kept["nvext"] = {k: v for k, v in kept["nvext"].items() if k != "cache_salt"}
    return kept | {"cache_salt": SALT} | ({"store": False} if path == "/v1/responses" else {})


@settings(max_examples=600)
@given(bodies, st.sampled_from(PATHS))
def test_any_body_is_refused_or_has_our_salt_no_dropped_field_and_all_else_unchanged(body, path):
    try:
        got = json.loads(decide(body, admission(path), SECRET).body)
    except Refusal as refusal:
        assert refusal.status == 400
        got = None
    # repr tells 1 from 1.0 and True, keeps the order of keys, and finds NaN equal to itself.
    assert repr(got) == repr(expected(json.loads(body), path))


@pytest.mark.parametrize(
    "body", [b"", b" ", b"{", b'{"a":1}x', b'{"a":"\xff"}', b'{"a":"\n"}', b'{"a":01}', b'{"a":' + b"1" * 4301 + b"}"]
)
def test_what_vllm_could_not_parse_is_a_400(body):
    with pytest.raises(Refusal) as caught:
        decide(body, admission(), SECRET)
    assert caught.value.status == 400


@pytest.mark.parametrize("name", ["text_1", "text_2", "data_1", "data_2", "queries", "items", "query", "documents"])
def test_scoring_fields_hold_media_only_on_scoring_routes(name):
    document = {name: [{"content": [{"uuid": "u"}]}]}
    assert rewritten(document, path="/score")[name] == [{"content": [{}]}]
    assert rewritten(document, path="/v1/completions")[name] == document[name]


@pytest.mark.parametrize("value", [True, "true", "on", 1])
def test_background_is_refused_in_any_spelling_that_vllm_takes_for_true(value):
    with pytest.raises(Refusal, match="background"):
        rewritten({"background": value}, path="/v1/responses")


def test_no_setting_undoes_a_rule():
    drop = "store,cache_salt,kv_transfer_params,previous_response_id,priority"
    got = rewritten({"store": True, "priority": 1}, path="/v1/responses", drop=drop, headers={"x-cache-store": "false"})
    assert got == {"store": False, "cache_salt": SALT, "kv_transfer_params": NOT_STORED}
    with pytest.raises(Refusal, match="previous_response_id"):
        rewritten({"previous_response_id": "r"}, path="/v1/responses", drop=drop)


@pytest.mark.parametrize(
    ("path", "document", "carried"),
    [
        *((f"/v1/{name}", {}, True) for name in ("chat/completions/batch", "completions", "responses", "messages")),
        ("/v1/completions", {"kv_transfer_params": {"xkv_store": True, "a": 1}, "use_beam_search": False}, True),
        ("/v1/completions", {"use_beam_search": True}, False),
        ("/v1/embeddings", {}, False),
    ],
)
def test_a_request_stays_out_of_the_external_cache_where_vllm_carries_the_switch(path, document, carried):
    at_request_scope = rewritten(document, path=path, headers={"x-cache-scope": "request"})
    assert at_request_scope.get("kv_transfer_params") == (NOT_STORED if carried else None)
    if carried:
        got = rewritten(document, path=path, headers={"x-cache-store": "false"})
        assert (got["kv_transfer_params"], got["cache_salt"]) == (NOT_STORED, SALT)
    else:
        with pytest.raises(Refusal, match="x-cache-store"):
            rewritten(document, path=path, headers={"x-cache-store": "false"})


@pytest.mark.parametrize(
    "messages",
    [[["user", "x"]], [[["user", []]]], [{"content": [[{"url": "a"}, "u1"]]}], [{"output": [["input_image", None]]}]],
)
def test_an_array_in_place_of_an_object_is_refused(messages):
    with pytest.raises(Refusal, match="written as an array"):
        rewritten({"messages": messages})


def test_arrays_of_conversations_texts_and_token_ids_pass():
    document = {"messages": [[{"content": ["a", {"text": "b"}]}]], "input": [[1, 2], [3]]}
    assert rewritten(document) == document | {"cache_salt": SALT}


def test_lmcache_v1_gets_a_tag_for_each_scope_beside_the_switches():
    def params(**how):
        return rewritten({"kv_transfer_params": {"lmcache.tag.saltgate": "mine"}}, connector="lmcache-v1", **how).get(
            "kv_transfer_params"
        )

    assert params() == {"lmcache.tag.saltgate": KEYED["lmcache_tag"]} != params(who="globex")
    assert params(headers={"x-cache-store": "false"}) == NOT_STORED | params()
    assert params(scope="none") is None


@pytest.mark.parametrize(
    ("path", "document"),
    [("/v1/embeddings", {}), ("/score", {}), *(("/v1/completions", {"use_beam_search": on}) for on in (True, "yes"))],
)
def test_what_cant_carry_the_tag_is_refused(path, document):
    with pytest.raises(Refusal, match="untagged"):
        rewritten(document, path=path, connector="lmcache-v1")
    assert rewritten(document, path=path, connector="lmcache-v1", scope="none") == document
