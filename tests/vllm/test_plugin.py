"""The plugin on a real vLLM, through the gateway, beside a vLLM without it. With -s, each test prints its figures."""

import os
import re
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import httpx
import psutil
import pytest

from bench import public_prompts as benchmark
from bench.real_vllm import MODEL, install
from extproc.common.public_prompts import Entry
from extproc.common.upstream import Upstream
from tests.common import ROOT, eventually
from tests.site import Site, configured
from tests.vllm.engine import ENGINE_KEY, plugin_vllm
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
FOR_TENANTS = {"messages": [{"role": "system", "content": "Secret. " + RULES * 118}], "tenants": ["acme"]}
KINDS = {  # each takes a way of its own through vLLM
    "plain": (CHAT, {"max_tokens": 1}),
    "stream": (CHAT, {"max_tokens": 1, "stream": True}),
    "choices": (CHAT, {"max_tokens": 1, "n": 2}),
    "beams": (CHAT, {"max_tokens": 1, "n": 2, "use_beam_search": True}),
    "background": ("/v1/responses", {"max_output_tokens": 1, "background": True}),
}
SHORT = {"messages": [{"role": "system", "content": "Staff. " + RULES * 8}], "tenants": [*KINDS, "clinic", "lab"]}
PRIVATE = "My own question is about the results of last week's test. " * 25


@pytest.fixture(scope="module")
def plugin_url(tmp_path_factory):
    prompts = [WITH_TOOLS, COMPLETION, LONG, FOR_TENANTS, SHORT, {"prompt": "Hi"}]
    with_store = patch.dict(os.environ, VLLM_ENABLE_RESPONSES_API_STORE="1")
    with with_store, plugin_vllm(tmp_path_factory.mktemp("plugin"), prompts) as url:
        yield url


@pytest.fixture
def direct(plugin_url):
    """A client that goes straight to the vLLM with the plugin, and has its key."""
    headers = {"authorization": f"Bearer {ENGINE_KEY}"}
    with httpx.Client(base_url=plugin_url, headers=headers, timeout=300, trust_env=False) as client:
        yield client


def open_site(site, url):
    """Its listener isolates nobody, so that a request chooses between no scope and its user's."""
    site.open(configured(scope="none"), url)
    site.client = site.new_client(timeout=300)
    return site


@pytest.fixture(scope="module")
def plugged(tmp_path_factory, plugin_url):
    with Site(tmp_path_factory.mktemp("plugged")) as site:
        site.start_sidecar(upstreams=[Upstream.parse(plugin_url)], env={"VLLM_API_KEY": ENGINE_KEY})
        yield open_site(site, plugin_url)


@pytest.fixture(scope="module")
def sites(tmp_path_factory, vllm_url, plugged):
    with Site(tmp_path_factory.mktemp("stock")) as stock:
        yield {"stock": open_site(stock, vllm_url), "plugin": plugged}


def ask(site, user, path, body, tokens=1, who="app"):
    headers = {"x-cache-scope": "user", "x-openwebui-user-id": user} if user else {}
    limit = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": tokens}
    response = site.post(path, {"model": MODEL, "temperature": 0, **limit, **body}, who, headers)
    assert response.status_code == 200, response.text
    return response.json()


def test_only_the_guard_closes_every_route(vllm_url, plugin_url):
    def statuses(url, key=None):
        with httpx.Client(base_url=url, trust_env=False, headers={"authorization": f"Bearer {key}"}) as client:
            posts = [client.post(path, json={"prompt": "x", "max_tokens": 1}) for path in ("/invocations", "/tokenize")]
            return [reply.status_code for reply in (*posts, client.get("/metrics"), client.get("/health"))]

    assert statuses(vllm_url) == statuses(plugin_url, ENGINE_KEY) == [200] * 4
    assert statuses(plugin_url) == [401] * 4


@pytest.mark.parametrize(
    ("key", "status"), [(None, 200), ("Bearer", 200), (f"Bearer {ENGINE_KEY}", 200), ("Bearer x", 401)]
)
def test_health_refuses_only_a_wrong_key(plugin_url, key, status):
    headers = {"authorization": key} if key else {}
    assert httpx.get(f"{plugin_url}/health", headers=headers, trust_env=False).status_code == status


def send_short(direct, tenant, scope="user", kind="plain"):
    """Sends `SHORT` under a new salt, as the gateway would for a new user."""
    path, fields = KINDS[kind]
    headers = {"x-saltgate-caller": f"tenant={tenant}&weight=1&scope={scope}"} if tenant else {}
    body = Entry(**SHORT).followed_by("Hello", path) | {"cache_salt": secrets.token_hex(8), **fields}
    response = direct.post(path, json=body, headers=headers)
    assert response.status_code == 200, response.text
    if kind == "background":
        eventually(lambda: direct.get(f"{path}/{response.json()['id']}").json()["usage"], 120)
    return response


def cached_of_short(direct, *caller):
    return COUNTS[CHAT](send_short(direct, *caller).json()["usage"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_caller_reaches_the_engine(direct, kind):
    """Only the engine's block hashes know of a prompt's tenants, so a hit shows that the header has got there."""
    send_short(direct, kind, kind=kind)
    assert cached_of_short(direct, kind) == BLOCK


def test_a_prompt_that_lists_tenants_is_shared_within_each_of_them_alone(direct):
    assert [cached_of_short(direct, tenant) for tenant in ("clinic", "clinic", "lab", "lab")] == [0, BLOCK, 0, BLOCK]
    assert [cached_of_short(direct, tenant) for tenant in ("globex", "globex", None, None)] == [0] * 4
    assert cached_of_short(direct, "clinic", "request") == 0


def test_through_the_gateway_a_new_user_hits_their_tenants_prompt_and_another_tenant_does_not(plugged):
    def cached(who):
        body = Entry(**FOR_TENANTS).followed_by("May I come tomorrow?", CHAT)
        return COUNTS[CHAT](ask(plugged, secrets.token_hex(4), CHAT, body, who=who)["usage"])

    cached("app")
    assert cached("app") > 1900
    assert cached("globex-alice") == 0


@pytest.mark.load
def test_a_busy_engine_is_healthy(direct):
    body = {"prompt": [f"{number} {secrets.token_hex(100)}" for number in range(4)], "max_tokens": 4}
    statuses = []
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(direct.post, "/v1/completions", json=body)
        eventually(lambda: statuses.append(direct.get("/health").status_code) or work.done(), 300)
    assert (work.result().status_code, set(statuses)) == (200, {200}) and len(statuses) > 1


def test_a_stopped_engine_is_unhealthy_until_it_goes_on(direct):
    port = ["--port", str(direct.base_url.port)]
    (server,) = (child for child in psutil.Process().children() if child.cmdline()[-2:] == port)
    (core,) = (child for child in server.children() if "EngineCore" in child.name() + "".join(child.cmdline()))
    core.suspend()
    try:
        eventually(lambda: direct.get("/health").status_code == 503, 120)
    finally:
        core.resume()
    eventually(lambda: direct.get("/health").status_code == 200)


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


@pytest.mark.load
def test_a_new_users_first_token(sites):
    """It prints the four times, and draws them in build/."""

    def way(name, is_scoped, entry):
        def send(user):
            body = Entry(**entry).followed_by(f"Question {user}: may I come tomorrow?", CHAT)
            usages[name, is_scoped, "tenants" in entry] = ask(sites[name], user if is_scoped else None, CHAT, body)[
                "usage"
            ]

        return send

    usages = {}
    ways = {
        "No isolation": way("stock", False, LONG),
        "A salt for each user": way("stock", True, LONG),
        "The same, public to all": way("plugin", True, LONG),
        "The same, listed for the tenant": way("plugin", True, FOR_TENANTS),
    }
    times = benchmark.measure(ways)
    tokens = usages["plugin", True, False]["prompt_tokens"]
    benchmark.draw(times, round(tokens, -2), ROOT / "build/public.svg")
    print(f"\n  {tokens} tokens\n{benchmark.summary(times)}")
    shared, salted, public, listed = (COUNTS[CHAT](usage) for usage in usages.values())
    assert (salted, public, listed) == (0, shared, shared) and shared > 1900


def test_it_installs_from_a_wheel_and_from_git_and_changes_no_other_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "uv", "build", "-q", "--wheel", ROOT / "vllm-plugin", "-o", tmp_path], check=True
    )
    for source in (*tmp_path.glob("*.whl"), f"saltgate-vllm @ git+file://{ROOT}#subdirectory=vllm-plugin"):
        assert re.findall(r"^ [-+~] ([\w-]+)", install(source, "--dry-run"), re.MULTILINE) == ["saltgate-vllm"]
