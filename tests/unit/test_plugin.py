"""The parts of the vLLM plugin that need no vLLM. tests/plugin has the rest."""

import asyncio
import sys
from types import SimpleNamespace

import httpx
import pytest

import saltgate_vllm
from extproc import __version__
from saltgate_vllm import CannotStart, Guard, public_prompts


async def engine(_scope, _receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


@pytest.mark.parametrize(
    ("method", "path", "keys", "status"),
    [
        ("GET", "/health", [], 200),
        ("POST", "/invocations", ["Bearer the-key"], 200),
        ("GET", "/metrics", ["bearer the-key"], 200),
        *(("POST", path, [], 401) for path in ("/invocations", "/pooling", "/tokenize", "/health", "/v1/completions")),
        *(("GET", path, [], 401) for path in ("/metrics", "/health/", "/healthz", "/x/health", "/")),
        ("OPTIONS", "/v1/completions", [], 401),
        *(("POST", "/pooling", [key], 401) for key in ("Bearer ", "the-key", "Basic the-key", "Bearer the-keys")),
        ("POST", "/pooling", ["Bearer another", "Bearer the-key"], 401),
    ],
)
def test_only_health_is_open_without_the_key(monkeypatch, method, path, keys, status):
    monkeypatch.setenv("VLLM_API_KEY", "the-key")

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(Guard(engine)), base_url="http://vllm") as client:
            return await client.request(method, path, headers=[("authorization", key) for key in keys])

    assert asyncio.run(ask()).status_code == status


def test_a_websocket_without_the_key_is_closed(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "the-key")
    sent = asyncio.Queue()
    asyncio.run(Guard(engine)({"type": "websocket", "path": "/health", "headers": []}, None, sent.put))
    assert sent.get_nowait()["type"] == "websocket.close"


@pytest.mark.parametrize(("is_registered", "cause"), [(False, "VLLM_PLUGINS"), (True, "VLLM_API_KEY")])
def test_vllm_cannot_look_the_guard_up_without_the_plugin_or_a_key(monkeypatch, is_registered, cause):
    monkeypatch.setitem(sys.modules, "vllm.plugins", SimpleNamespace(plugins_loaded=True))
    monkeypatch.setattr(saltgate_vllm, "_is_registered", is_registered)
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
    ],
)
def test_a_file_that_cannot_be_used_stops_the_start(read, content, cause):
    with pytest.raises(CannotStart, match=cause):
        read(content)


def test_the_plugin_has_this_releases_number():
    assert saltgate_vllm.__version__ == __version__
