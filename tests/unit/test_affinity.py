import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.isolation.body import LazyBody
from extproc.isolation.endpoints import ENDPOINTS
from extproc.isolation.identity import Policy, Tenants
from extproc.isolation.rules import decide
from tests.unit.rules import SECRET, TENANTS, admission

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def affinity(document, path=CHAT, **how):
    return decide(json.dumps(document).encode(), admission(path, **how), SECRET).set_headers.get("x-saltgate-affinity")


def said(role, content):
    return {"role": role, "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def image(data):
    return {"type": "image_url", "image_url": {"url": data}}


def chat(*messages, **fields):
    return {"model": "m", "messages": list(messages), **fields}


FIRST = chat(said("system", "Be brief."), said("user", "Hello"))
LATER = [said("assistant", "Hi"), said("user", "More"), said("system", "A reminder")]


@pytest.mark.parametrize(
    ("path", "document"),
    [
        (CHAT, chat(*FIRST["messages"], *LATER, temperature=0, tools=[{}], prompt_cache_key="")),
        (CHAT, chat(said("developer", [text("Be brief.")]), said("user", [text("Hello")]), prompt_cache_key=7)),
        (CHAT + "/batch", chat(FIRST["messages"], [said("user", "Another")])),
        (MESSAGES, chat(said("user", [text("Hello", cache_control={"type": "ephemeral"})]), system="Be brief.")),
        (MESSAGES, chat(said("user", "Hello"), system=[text("x-anthropic-billing-header: cch=1"), text("Be brief.")])),
        (RESPONSES, {"model": "m", "instructions": "Be brief.", "input": "Hello"}),
        (
            RESPONSES,
            {"model": "m", "instructions": "Be brief.", "input": [said("user", "Hello"), {"type": "reasoning"}]},
        ),
    ],
)
def test_every_turn_and_spelling_of_a_conversation_has_one_name(path, document):
    assert affinity(document, path) == affinity(FIRST) is not None


def test_conversations_models_and_scopes_have_different_names():
    names = [
        affinity(FIRST),
        affinity(FIRST, who="globex"),
        affinity(FIRST, headers={"x-cache-session": "s"}),
        affinity(FIRST | {"model": "n"}),
        affinity(chat(said("user", "Be brief.Hello"))),
        affinity(chat(said("system", "Be brief.Hello"))),
        *(affinity(chat(said("system", "x" * 20_000 + end), said("user", "Hello"))) for end in "ab"),
        *(affinity(chat(said("user", [image(data), text("What?")]))) for data in ("data:,a", "data:,b", "http://a")),
    ]
    assert len(set(names) - {None}) == len(names)


@pytest.mark.parametrize(
    ("filler", "same"), [("x" * 8192, True), ("é" * 4096, True), ("x" * 8191, False)], ids=["ascii", "wide", "short"]
)
def test_only_the_first_8_kib_of_the_first_turn_count(filler, same):
    one, two = (affinity(chat(said("user", [text(filler), text(question)]))) for question in ("A?", "B?"))
    assert (one == two) == same


def test_claude_codes_tasks_in_one_repository_have_different_names():
    notes = text("<system-reminder>" + "x" * 12_000)
    assert (
        len(
            {affinity(chat(said("user", [notes, *task])), MESSAGES) for task in ([text("A")], [text("B")], [])} - {None}
        )
        == 3
    )


def test_an_images_moving_cache_mark_and_our_own_uuid_dont_count():
    parts = [image("http://a"), image("http://a") | {"cache_control": {"type": "ephemeral"}}]
    assert len({affinity(chat(said("user", [part]))) for part in parts * 2}) == 1


def test_prompt_cache_key_stands_in_for_the_opening_within_one_scope():
    keyed = [affinity(chat(said("user", words), prompt_cache_key="k")) for words in "ab"]
    assert keyed[0] == keyed[1] != affinity(chat(prompt_cache_key="k"), who="globex")


@pytest.mark.parametrize("endpoint", [each for each in ENDPOINTS if each.scoped], ids=lambda each: each.path)
def test_each_salted_endpoint_has_an_opening(endpoint):
    field = {"/v1/completions": "prompt", RESPONSES: "input"}.get(endpoint.path)
    field = field or ("query" if "scor" in endpoint.path or "rerank" in endpoint.path else None)
    bodies = [{field: words} if field else chat(said("user", words)) for words in "aab"]
    first, again, other = (affinity(body, endpoint.path) for body in bodies)
    assert first == again != other


def test_token_ids_have_an_opening_without_being_parsed_whole():
    ids = list(range(3000))
    names = [affinity({"prompt": prompt}, "/v1/completions") for prompt in (ids, ids + ids, [ids], ids[1:])]
    assert names[0] == names[1] == names[2] != names[3]
    assert affinity({"prompt": ids, "a": float("nan")}, "/v1/completions") == names[0]
    body = LazyBody(json.dumps({"prompt": ids}).encode())
    assert (body.start("prompt"), body._parsed) == (ids[:2048], {})


def test_request_scope_and_opened_endpoints_get_none():
    assert affinity(FIRST, headers={"x-cache-scope": "request"}) is None
    assert affinity(FIRST, "/tokenize", open="tokenize") is None


@pytest.mark.parametrize("messages", [None, 7, [], [None], [[]], [{"role": []}], [said("user", None)], [{}, 1]])
def test_a_shape_without_an_opening_is_left_to_vllm(messages):
    assert affinity({"messages": messages}) is None


@given(st.text(st.characters(exclude_categories=()), min_size=1))
def test_any_text_has_a_name(words):
    assert len(affinity(chat(said("system", words), said("user", words), prompt_cache_key=None))) == 16


def test_audit_tenants_meet_but_keep_their_own_salts():
    known = Tenants({"acme": Policy(audit=True), "globex": Policy(audit=True)}, TENANTS.keys)
    a, b = (decide(json.dumps(FIRST).encode(), admission(who=who, known=known), SECRET) for who in ("acme", "globex"))
    assert a.set_headers == b.set_headers != {}
    assert a.marker["audit"] is True
    assert a.body == decide(json.dumps(FIRST).encode(), admission(), SECRET).body != b.body
