"""The plugin on a real vLLM, through the gateway, beside a vLLM without it. With -s, each test prints its figures."""

import re
import secrets
import subprocess
import sys
import time
from statistics import median

import httpx
import pytest

from bench import public_prompts as benchmark
from extproc.public_prompts import Entry
from extproc.upstream import Upstream
from tests.common import ROOT
from tests.site import Site, configured
from tests.vllm.engine import ENGINE_KEY, MODEL, install, plugin_vllm
from tests.vllm.test_isolation import CHAT, COUNTS
from tests.vllm.test_vision_flags import USES, closed_object, costly_schema

BLOCK = 128
RULES = "You are the clinic's assistant. Answer briefly, and never guess at a dose. "
BOOK = {"name": "book", "description": "Books a visit. " * 40, "parameters": closed_object({"day": {"type": "string"}})}
WITH_TOOLS = {
    "messages": [{"role": "system", "content": RULES * 12}],
    "tools": [{"type": "function", "function": BOOK}],
}
COMPLETION = {"prompt": "A notice to all patients. " * 70}
LONG = {"messages": [{"role": "system", "content": "Policy. " + RULES * 118}]}
PRIVATE = "My own question is about the results of last week's test. " * 25


@pytest.fixture(scope="module")
def plugin_url(tmp_path_factory):
    with plugin_vllm(tmp_path_factory.mktemp("plugin"), [WITH_TOOLS, COMPLETION, LONG, {"prompt": "Hi"}]) as url:
        yield url


@pytest.fixture(scope="module")
def sites(tmp_path_factory, vllm_url, plugin_url):
    """Their listeners isolate nobody, so that a request chooses between no scope and its user's."""
    with Site(tmp_path_factory.mktemp("stock")) as stock, Site(tmp_path_factory.mktemp("plugged")) as plugged:
        plugged.start_sidecar(upstreams=[Upstream.parse(plugin_url)], env={"VLLM_API_KEY": ENGINE_KEY})
        for site, url in ((stock, vllm_url), (plugged, plugin_url)):
            site.open(configured(scope="none"), url)
            site.client = site.new_client(timeout=300)
        yield {"stock": stock, "plugin": plugged}


def ask(site, user, path, body, tokens=1):
    headers = {"x-cache-scope": "user", "x-openwebui-user-id": user} if user else {}
    limit = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": tokens}
    response = site.post(path, {"model": MODEL, "temperature": 0, **limit, **body}, "app", headers)
    assert response.status_code == 200, response.text
    return response.json()


def test_only_the_guard_closes_every_route(vllm_url, plugin_url):
    def statuses(url, key=None):
        with httpx.Client(base_url=url, trust_env=False, headers={"authorization": f"Bearer {key}"}) as client:
            posts = [client.post(path, json={"prompt": "x", "max_tokens": 1}) for path in ("/invocations", "/tokenize")]
            return [reply.status_code for reply in (*posts, client.get("/metrics"), client.get("/health"))]

    assert statuses(vllm_url) == statuses(plugin_url, ENGINE_KEY) == [200] * 4
    assert statuses(plugin_url) == [401, 401, 401, 200]


@pytest.mark.parametrize("use", ["schema", "named-tool"])
def test_only_without_the_plugin_is_b_faster_on_a_schema_that_a_has_sent(sites, use):
    def ms(site, user, schema):
        body, started = {"messages": [{"role": "user", "content": "Fill it in."}]}, time.perf_counter()
        ask(site, user, CHAT, body | USES[use](schema))
        return (time.perf_counter() - started) * 1000

    def saving(site):
        """Of B on A's schema, as a share of what A itself saves."""
        rounds = []
        for _ in range(2):
            first, again, other = (ms(site, user, schema) for schema in [costly_schema()] for user in "aab")
            rounds.append((first, again, other))
        first, again, other = map(min, zip(*rounds, strict=True))
        print(f"\n  {use}: A {first:.0f} ms, A again {again:.0f} ms, B {other:.0f} ms")
        assert again < first / 2
        return (first - other) / (first - again)

    stock, plugin = saving(sites["stock"]), saving(sites["plugin"])
    assert plugin < 0.3 < stock


def said(path, reply):
    match path:
        case "/v1/completions":
            return reply["choices"][0]["text"]
        case "/v1/messages":
            return reply["content"][0]["text"]
        case "/v1/responses":
            return reply["output"][0]["content"][0]["text"]
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("path", COUNTS)
def test_a_new_user_hits_the_public_prompt_and_nothing_after_it_and_gets_the_same_text(sites, path):
    body = Entry(**(COMPLETION if path == "/v1/completions" else WITH_TOOLS)).followed_by(PRIVATE, path)
    one, two = secrets.token_hex(4), secrets.token_hex(4)
    replies = {name: [ask(site, user, path, body, 8) for user in (one, two, two)] for name, site in sites.items()}
    cached = {name: [COUNTS[path](reply["usage"]) for reply in three] for name, three in replies.items()}
    print(f"\n  {path}: {cached} cached")
    assert cached["stock"][1] == 0
    assert cached["plugin"][1] == 3 * BLOCK  # each of the two prompts has three blocks and part of a fourth
    assert cached["plugin"][2] == cached["stock"][2] >= 5 * BLOCK
    assert len({said(path, reply) for three in replies.values() for reply in three}) == 1


def test_a_new_users_first_token(sites):
    """It prints the three times, and draws them in build/."""

    def way(name, is_scoped):
        def send(user):
            body = Entry(**LONG).followed_by(f"Question {user}: may I come tomorrow?", CHAT)
            usages[name, is_scoped] = ask(sites[name], user if is_scoped else None, CHAT, body)["usage"]

        return send

    usages, names = {}, ("No isolation", "A salt for each user", "The same, with the plugin")
    times = benchmark.measure(
        dict(zip(names, (way("stock", False), way("stock", True), way("plugin", True)), strict=True))
    )
    tokens = usages["plugin", True]["prompt_tokens"]
    benchmark.draw(times, round(tokens, -2), ROOT / "build/public.svg")
    print(f"\n  {tokens} tokens:", {name: round(median(values)) for name, values in times.items()})
    shared, salted, plugged = (COUNTS[CHAT](usage) for usage in usages.values())
    assert (salted, plugged) == (0, shared) and shared > 1900


def test_it_installs_from_a_wheel_and_from_git_and_changes_no_other_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "uv", "build", "-q", "--wheel", ROOT / "vllm-plugin", "-o", tmp_path], check=True
    )
    for source in (*tmp_path.glob("*.whl"), f"saltgate-vllm @ git+file://{ROOT}#subdirectory=vllm-plugin"):
        assert re.findall(r"^ [-+~] ([\w-]+)", install(source, "--dry-run"), re.MULTILINE) == ["saltgate-vllm"]
