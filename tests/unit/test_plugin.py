"""The parts of the vLLM plugin that need no vLLM. tests/plugin has the rest."""

import asyncio
import json
import random
import sys
from collections import Counter
from types import SimpleNamespace
from urllib.parse import urlencode

import httpx
import msgspec
import pytest

import saltgate_vllm
from extproc import __version__
from extproc.common import public_prompts as gateways_reader
from extproc.common.problem import Problem
from saltgate_vllm import CannotStart, Guard, health, public_prompts
from saltgate_vllm.caller import ANONYMOUS, HEADER, Caller, caller_of
from saltgate_vllm.carrying import current_caller
from saltgate_vllm.queue_shares import QueueShares
from tests.common import ROOT

KEY = ("authorization", "Bearer the-key")
ACME = "tenant=acme&weight=4&scope=user"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "the-key")


async def routes(scope, _receive, send):
    """A stand-in for vLLM's routes. It says who called, and with which key."""
    keys = [value.decode() for name, value in scope["headers"] if name == b"authorization"]
    await asyncio.sleep(0)
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": json.dumps({**vars(current_caller()), "keys": keys}).encode()})


def guarded(engine=None, root_path=""):
    guard, app = Guard(routes), SimpleNamespace(state=SimpleNamespace(engine_client=engine))
    transport = httpx.ASGITransport(lambda scope, *rest: guard(scope | {"app": app}, *rest), root_path=root_path)
    return httpx.AsyncClient(transport=transport, base_url="http://vllm")


def ask(method, path, headers=(), **options):
    return asyncio.run(guarded(**options).request(method, path, headers=list(headers)))


@pytest.mark.parametrize(
    ("method", "path", "keys", "status"),
    [
        ("GET", "/health", [], 200),
        *(("GET", "/health", [key], 200) for key in ("", "Bearer", "Bearer ", "Bearer -", "Bearer the-key")),
        *(("GET", "/health", [key], 401) for key in ("Bearer another", "the-key")),
        ("POST", "/invocations", ["Bearer the-key"], 200),
        ("GET", "/metrics", ["bearer the-key"], 200),
        *(("POST", path, [], 401) for path in ("/invocations", "/pooling", "/tokenize", "/health", "/v1/completions")),
        *(("GET", path, [], 401) for path in ("/metrics", "/health/", "/healthz", "/x/health", "/")),
        ("OPTIONS", "/v1/completions", [], 401),
        *(("POST", "/pooling", [key], 401) for key in ("Bearer ", "the-key", "Basic the-key", "Bearer the-keys")),
        ("POST", "/pooling", ["Bearer another", "Bearer the-key"], 401),
    ],
)
def test_only_health_is_open_without_the_key(method, path, keys, status):
    assert ask(method, path, [("authorization", key) for key in keys]).status_code == status


@pytest.mark.parametrize(
    ("root", "path", "status"),
    [
        *((root, "/health", 200) for root in ("/", "/llm", "/llm/", "/he")),
        ("/llm", "/llm/health", 200),
        ("/llm", "/llm/metrics", 401),
        ("/llm", "/llms/health", 401),
        ("/health", "/health", 401),
    ],
)
def test_health_is_found_under_a_root_path_as_the_router_finds_it(root, path, status):
    assert ask("GET", path, root_path=root).status_code == status


def test_open_paths_take_a_get_without_the_key_and_name_no_caller(monkeypatch):
    monkeypatch.setenv("SALTGATE_OPEN_PATHS", "/metrics, /v1/models,/health,")
    for path, headers in (("/metrics", []), ("/llm/v1/models?x=1", [("authorization", "Bearer EMPTY")])):
        seen = ask("GET", path, [*headers, (HEADER, ACME)], root_path="/llm").json()
        assert seen == {**vars(ANONYMOUS), "keys": ["Bearer the-key"]}
    for method, path in (("POST", "/metrics"), ("GET", "/v1/models/x"), ("GET", "/v1/responses/x")):
        assert ask(method, path).status_code == 401
    assert ask("GET", "/health", [("authorization", "Bearer another")]).status_code == 401


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("SALTGATE_OPEN_PATHS", value) for value in ("metrics", "/v1/*")),
        *(("SALTGATE_HUNG_SECONDS", value) for value in ("0", "30s", "nan")),
    ],
)
def test_a_setting_that_cannot_take_effect_stops_the_start(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(CannotStart, match=name):
        Guard(routes)


@pytest.mark.parametrize("headers", [[], [(b"authorization", b"Bearer the-key"), (HEADER.encode(), b"x")]])
def test_a_websocket_without_the_key_or_with_a_malformed_caller_is_closed(headers):
    sent = asyncio.Queue()
    asyncio.run(Guard(routes)({"type": "websocket", "path": "/health", "headers": headers}, None, sent.put))
    assert sent.get_nowait()["type"] == "websocket.close"


def test_requests_at_the_same_time_each_keep_their_caller():
    names = ["acme", "a&weight=9 é", None, "globex"]

    async def tenant_seen(client, name):
        header = [(HEADER, urlencode({"tenant": name, "weight": 0.5, "scope": "user", "later": 1}))] if name else []
        return (await client.post("/v1/completions", headers=[KEY, *header])).json()["tenant"] or None

    async def run(client):
        return await asyncio.gather(*(tenant_seen(client, name) for name in names))

    assert asyncio.run(run(guarded())) == names


@pytest.mark.parametrize(
    "values",
    [
        [ACME, ACME],
        *([value] for value in ("", "acme", "tenant=acme&weight=4", f"{ACME}&tenant=b", b"tenant=\xe9&" + b"weight=1")),
        *([ACME.replace("acme", name)] for name in ("", "%ff")),
        *([ACME.replace("4", weight)] for weight in ("0", "-1", "nan", "inf", "four")),
    ],
)
def test_a_malformed_caller_is_refused(values):
    reply = ask("POST", "/v1/completions", [KEY, *((HEADER, value) for value in values)])
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "malformed_caller")


def test_the_engine_reads_the_caller_from_a_requests_trace_headers():
    assert caller_of(SimpleNamespace(trace_headers={HEADER: ACME})) == Caller("acme", 4.0, "user")
    for headers in (None, {"traceparent": "00"}):
        assert caller_of(SimpleNamespace(trace_headers=headers)) == ANONYMOUS


class StandInLoop:
    """It answers each question with the next of its `answers`, once there is one."""

    def __init__(self):
        self.answers, self.questions = asyncio.Queue(), 0

    async def is_sleeping(self):
        self.questions += 1
        if isinstance(answer := await self.answers.get(), Exception):
            raise answer
        return answer


def test_a_busy_engine_is_healthy_and_a_hung_dead_or_sleeping_one_is_not(monkeypatch):
    clock, engine = SimpleNamespace(now=0), StandInLoop()
    monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(health, "PROBE_SECONDS", 0.01)
    client = guarded(engine)

    async def statuses(seconds_later=0, answer=None):
        clock.now += seconds_later
        if answer is not None:
            engine.answers.put_nowait(answer)
        return {reply.status_code for reply in await asyncio.gather(*(client.get("/health") for _ in range(20)))}

    async def run():
        assert await statuses() == await statuses(29) == {200}  # a long step
        assert await statuses(2) == await statuses(600) == {503}
        assert engine.questions == 1
        assert await statuses(answer=False) == {200}
        assert await statuses(answer=True) == {503}
        assert await statuses(1) == {503}  # it is waking up
        assert await statuses(answer=False) == {200}
        assert await statuses(answer=RuntimeError("dead")) == {503}

    asyncio.run(run())


def room_for(caller, limit, held):
    """How many requests the caller gets into a queue in which others hold `held`, one at a time."""
    shares, taken = QueueShares(limit), 0
    for other, amount in held.items():
        shares.add(other, amount)
    while shares.is_within_share(caller, 1):
        shares.add(caller, 1)
        taken += 1
    return taken


A, B, C, D = (Caller(name, 1, "tenant") for name in "abcd")


@pytest.mark.parametrize(
    ("caller", "held", "room"),
    [
        (A, {A: 60}, 0),
        (B, {A: 60}, 30),
        (Caller("b", 3, "user"), {A: 60}, 45),
        (Caller("b", 0.001, "user"), {A: 60}, 1),
        (C, {A: 60, B: 30}, 10),
        (D, {A: 60, B: 30, C: 10}, 5),
        (B, {A: 100_000}, 30),  # one long prompt, under a limit on tokens
        (C, {A: 60, B: 60}, 0),
    ],
)
def test_a_full_queue_has_room_for_those_within_their_share(caller, held, room):
    assert room_for(caller, 60, held) == room


def test_a_queue_never_outgrows_twice_its_limit():
    chance, held = random.Random(1), Counter()
    for _ in range(300):
        caller = Caller(str(number := chance.randrange(200)), 1 + number % 9, "tenant")
        held[caller] += room_for(caller, 60, held)
    assert held.total() == 120


@pytest.mark.parametrize(("is_registered", "cause"), [(False, "VLLM_PLUGINS"), (True, "VLLM_API_KEY")])
def test_vllm_cannot_look_the_guard_up_without_the_plugin_or_a_key(monkeypatch, is_registered, cause):
    monkeypatch.setitem(sys.modules, "vllm.plugins", SimpleNamespace(plugins_loaded=True))
    monkeypatch.setattr(saltgate_vllm, "_is_registered", is_registered)
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(CannotStart, match=cause):
        saltgate_vllm.Guard  # noqa: B018


def test_a_vllm_without_the_hooks_does_not_start():
    with pytest.raises(CannotStart, match="can't work with this vLLM's modules"):
        saltgate_vllm.register()


FILE = "prompts:\n  - messages: [{role: system, content: Café}]\n    tools: []\n  - prompt: Hi\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(content):
        monkeypatch.setenv(public_prompts.VARIABLE, str(tmp_path / "public.yaml"))
        if content is not None:
            (tmp_path / "public.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return public_prompts.read_file()

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_be_saved_on_windows(read, encoding):
    entries = read(FILE.replace("\n", "\r\n").encode(encoding))
    assert entries == [{"messages": [{"role": "system", "content": "Café"}], "tools": []}, {"prompt": "Hi"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "one key"),
        ("prompts: [", "line 1"),
        (FILE.encode("latin-1"), "invalid"),
        ("prompt: []", "one key"),
        *((f"prompts: [{{prompt: a}}, {entry}]", "Entry 2") for entry in ("a", "{}", "{prompt: 1}", "{messages: []}")),
        ("prompts: [{prompt: a, tools: []}]", "Entry 1"),
        ("prompts: [{messages: [{}], tool: []}]", "Entry 1"),
        ("prompts: [{prompt: a, tenant: clinic}]", "Entry 1"),
    ],
)
def test_a_file_that_cannot_be_used_stops_the_start(read, content, cause):
    with pytest.raises(CannotStart, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        *((f"{{prompt: a, tenants: {names}}}", "tenants") for names in ("", "[]", "a", "[7]", "['']")),
        ("{messages: [{role: system, content: a, tenants: [clinic]}]}", "beside its messages"),
        ("{messages: [{[a]: b}]}", "scalar"),
        ('{prompt: "\\ud83d"}', "utf-16"),
    ],
)
def test_the_plugin_and_the_gateway_both_refuse_a_doubtful_entry(read, tmp_path, entry, cause):
    with pytest.raises(CannotStart, match=cause):
        read(f"prompts: [{entry}]")
    with pytest.raises(Problem, match=cause):
        gateways_reader.load(tmp_path / "public.yaml")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("[yes, no, on, Off, y]", '["yes", "no", "on", "Off", "y"]'),
        (
            "[10:30, 1:30.5, 2024-01-31, 2024-01-31T10:30:00Z]",
            '["10:30", "1:30.5", "2024-01-31", "2024-01-31T10:30:00Z"]',
        ),
        ("[010, 0o7, 0x1F, 1_000, +49, .inf, .nan, =]", '["010", "0o7", "0x1F", "1_000", "+49", ".inf", ".nan", "="]'),
        ("[0, -7, 1.50, .5, 1e3, 1.0e-3, '1']", '[0, -7, 1.5, 0.5, 1e3, 0.001, "1"]'),
        ("[true, False, null, ~, {a: }]", '[true, false, null, null, {"a": null}]'),
        (
            "{200: a, 1.10: b, true: c, null: d, on: e}",
            '{"200": "a", "1.10": "b", "true": "c", "null": "d", "on": "e"}',
        ),
        ('"\\ud83d\\ude00"', '"\\ud83d\\ude00"'),
        ("[&a {b: 1}, {<<: *a, c: 2}]", '[{"b": 1}, {"b": 1, "c": 2}]'),
    ],
)
def test_values_mean_what_they_would_in_the_request(read, tmp_path, written, meant):
    (ours,) = read(f"prompts:\n- tenants: [no, 007]\n  messages:\n  - value: {written}\n")
    (gateways,) = msgspec.to_builtins(gateways_reader.load(tmp_path / "public.yaml"))
    for entry in (ours, gateways):
        assert json.dumps(entry["messages"][0]["value"]) == json.dumps(json.loads(meant))
        assert entry["tenants"] == ["no", "007"]


def test_the_gateway_and_the_plugin_read_yaml_with_the_same_code():
    ours, gateways = (ROOT / folder / "json_yaml.py" for folder in ("vllm-plugin/saltgate_vllm", "extproc/yamltext"))
    assert ours.read_text() == gateways.read_text()


def test_the_plugin_has_this_releases_number():
    assert saltgate_vllm.__version__ == __version__
