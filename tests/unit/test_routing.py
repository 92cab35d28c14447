import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.isolation.body import LazyBody
from extproc.isolation.endpoints import ENDPOINTS
from extproc.isolation.identity import Policy, Tenants
from extproc.routing import names as tables
from extproc.routing import prompt
from extproc.routing.names import MANY_BRANCHES, MOST_STARTS, Names
from extproc.sidecar.rewrite import rewrite
from tests.unit.rules import SECRET, TENANTS, admission, decide

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


class Worker:
    """Names requests as a worker does, with its tables."""

    def __init__(self):
        self.names = Names()

    def __call__(self, document, path=CHAT, who="acme", **how):
        admitted = admission(path, who, **how)
        result = rewrite(json.dumps(document).encode(), admitted, SECRET)
        if result.starts:
            return self.names.choose(admitted.identity.tenant, result.starts)
        return result.name or result.decision.set_headers.get("x-saltgate-affinity")


def affinity(document, path=CHAT, **how):
    return Worker()(document, path, **how)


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
        *(affinity(chat(said("system", start + "x" * 20_000), said("user", "Hello"))) for start in "ab"),
        *(affinity(chat(said("user", [image(data), text("What?")]))) for data in ("data:,a", "data:,b", "http://a")),
    ]
    assert len(set(names) - {None}) == len(names)


def filler(name, size):
    return (f"{name} " * size)[:size]


def dialogue(number, turn, size=300):
    return [said(("user", "assistant")[n % 2], filler((number, n), size)) for n in range(2 * turn + 1)]


EXAMPLE = [said(role, filler(role, 3000)) for role in ("system", "user", "assistant")]
NOTES = text("<system-reminder>" + "x" * 12_000)
SHAPES = {
    "a document as the system prompt": lambda n, turn: chat(said("system", filler(n, 20_000)), said("user", str(turn))),
    "a document in the turn": lambda n, turn: chat(said("user", filler(n, 20_000) + str(turn))),
    "a document after common instructions": lambda n, turn: chat(
        said("system", filler("rules", 5000) + filler(n, 20_000)), said("user", str(turn))
    ),
    "notes that change": lambda n, turn: chat(said("system", filler(n, 4000) + str(turn)), *dialogue(n, turn)),
    "a worked example": lambda n, turn: chat(*EXAMPLE, *dialogue(n, turn)),
    "a history that slides": lambda n, turn: chat(said("system", filler(n, 8000)), *dialogue(n, turn)[-3:]),
    "chats that share a system prompt": lambda n, turn: chat(said("system", filler("rules", 6000)), *dialogue(n, turn)),
    "long sessions": lambda n, turn: chat(said("system", filler("rules", 5000)), *dialogue(n, turn + 3, 1000)),
    "tasks in one repository": lambda n, turn: chat(said("user", [NOTES, text(str(n))]), *dialogue(n, turn)[1:]),
    "a growing prompt": lambda n, turn: {"prompt": filler(n, 2100 + 100 * turn)},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_once_a_worker_is_warm_each_conversation_has_one_name_of_its_own(shape):
    worker, path = Worker(), "/v1/completions" if shape == "a growing prompt" else CHAT
    for number in range(20):
        worker(SHAPES[shape](f"earlier {number:02}", 0), path)
    names = [{worker(SHAPES[shape](number, turn), path) for turn in range(5)} for number in range(5)]
    assert [len(own) for own in names] == [1] * 5
    assert len(set.union(*names) - {None}) == 5


def test_a_prompt_that_grows_in_small_steps_is_not_taken_for_a_crowd():
    worker = Worker()
    assert len({worker({"prompt": filler("a", size)}, "/v1/completions") for size in range(2100, 9000, 50)}) == 1


def test_a_hot_prompt_goes_anywhere():
    worker = Worker()
    assert [worker(FIRST) for _ in range(MANY_BRANCHES + 3)] == [affinity(FIRST)] * (MANY_BRANCHES + 1) + [None] * 2


@pytest.mark.parametrize("by_turns", [False, True], ids=["one chat after another", "all at once"])
@pytest.mark.parametrize("size", [100, 600, 3000])
def test_from_a_cold_start_each_chat_that_shares_a_system_prompt_keeps_one_name(by_turns, size):
    worker, system, names = Worker(), said("system", filler("rules", 6000)), [set() for _ in range(30)]
    requests = [(number, turn) for number in range(30) for turn in range(25)]
    for number, turn in sorted(requests, key=lambda request: request[by_turns]):
        names[number].add(worker(chat(system, *dialogue(number, turn, size))))
    assert [len(own) for own in names] == [1] * 30
    assert len(set.union(*names) - {None}) == 30 - MANY_BRANCHES


def test_each_agent_has_a_name_of_its_own_on_which_workers_agree():
    def task(number, turn):
        opening = [said("system", filler("rules", 12_000)), said("user", [NOTES, text(str(number))])]
        return chat(*opening, *dialogue(number, turn, 3000)[1:], tools=[{}])

    worker = Worker()
    names = [{name(task(number, turn)) for turn in range(5) for name in (worker, affinity)} for number in range(5)]
    assert [len(own) for own in names] == [1] * 5
    assert len(set.union(*names) - {None}) == 5


@pytest.mark.parametrize(
    "others",
    [
        lambda number: [("globex", SHAPES["a worked example"](number, 0))],
        lambda number: [(who, chat(said("user", f"{number} {n}"))) for who in ("globex", "nurse") for n in range(20)],
    ],
    ids=["the same text", "bursts of tiny requests"],
)
def test_what_other_tenants_send_changes_no_name(others):
    def names(others):
        worker, ours = Worker(), []
        for number in range(120):
            for who, document in others(number):
                worker(document, who=who)
            ours.append(worker(SHAPES["a worked example"](number % 30, number // 30)))
        return ours

    assert names(others) == names(lambda _: [])


def test_a_colleague_in_another_scope_does_not_crowd_a_start():
    worker, shape = Worker(), SHAPES["a worked example"]
    for number in range(30):
        worker(shape(number, 0), who="bob", scope="user")
    assert len({worker(shape(number, 0), who="alice", scope="user") for number in range(5)}) == 1


def test_the_tables_are_bounded_and_a_busy_start_stays_in_them(monkeypatch):
    monkeypatch.setattr(tables, "MOST_TENANTS", 2)
    worker, shape = Worker(), SHAPES["a worked example"]
    before = [worker(shape(number, 0)) for number in range(2 * MOST_STARTS)]
    assert worker(shape(39, 1)) == before[39] != affinity(shape(39, 1))
    assert [len(table) for table in worker.names._tables.values()] == [MOST_STARTS]
    for who in ("globex", "acme", "nurse"):
        worker(FIRST, who=who)
    assert list(worker.names._tables) == ["acme", "clinic"]


def test_audit_tenants_and_stored_responses_get_the_same_name_from_every_worker():
    known = Tenants({"acme": Policy(audit=True)}, TENANTS.keys)
    for how in ({"known": known}, {"path": RESPONSES, "open": "stored_responses"}):
        busy, bodies = Worker(), [{"input": [*EXAMPLE, *dialogue(number, 0)]} for number in range(20)]
        assert [busy(body, **how) for body in bodies] == [Worker()(body, **how) for body in bodies]


@pytest.mark.parametrize("header", ["x-cache-session", "x-session-id", "x-claude-code-session-id", None])
def test_a_session_id_names_the_conversation(header):
    def named(session, words):
        body = chat(said("user", words), **({} if header else {"session_id": session}))
        return affinity(body, headers={header: session} if header else {})

    assert named("one", "a") == named("one", "b") != named("two", "a")


def test_a_long_chat_is_not_parsed_whole_and_is_named_as_if_it_were():
    document = chat(*dialogue(0, 30, 4000))
    body = LazyBody(json.dumps(document).encode())
    assert prompt.read(body, admission()).pieces
    assert affinity(document) == affinity(document | {"a": math.nan})
    assert "messages" not in body._parsed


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
    assert affinity(FIRST, known=known) == affinity(FIRST, who="globex", known=known) is not None
    assert a.marker["audit"] is True
    assert a.body == decide(json.dumps(FIRST).encode(), admission(), SECRET).body != b.body
