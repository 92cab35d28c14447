"""Adapters are closed to all but their owners, by the sidecar's copy of vLLM's list."""

import asyncio

import anthropic
import openai
import pytest
from aiohttp import web

from extproc.local.standin.engine import MAX_TOKENS, Engine
from extproc.local.standin.server import make_app
from extproc.sidecar.model_reader import MAX_LIST_BYTES
from extproc.tenants import edits
from tests.common import eventually
from tests.people import KEYS, TENANTS, bearer
from tests.servers import serving
from tests.site import Site

BASE, LARGE, LORA = "org/base", "large", "acme-lora"
OWNER = TENANTS.replace("  acme:\n", f"  acme:\n    models: [{BASE}, {LORA}]\n")
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("adapters")) as site:
        site.state.tenants.write_text(OWNER)
        engines = (Engine(0, 0, model=BASE, adapters=(LORA, "nobodys")), Engine(0, 0, model=LARGE))
        urls = [f"http://127.0.0.1:{site.enter_context(serving(make_app(engine)))}" for engine in engines]
        site.start_sidecar("--upstream", urls[0], "--upstream", urls[1])
        yield site.open(upstream=urls[0])


def chat(site, model, who="globex", content="Hello"):
    return site.post(CHAT, {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}, who)


def sdk(site, who, module=openai):
    kind, url = (openai.OpenAI, f"{site.url}/v1") if module is openai else (anthropic.Anthropic, site.url)
    return kind(base_url=url, api_key=KEYS[who], http_client=module.DefaultHttpxClient(verify=site.tls()))


def test_only_its_owner_calls_an_adapter_and_everyone_calls_a_base_model(site):
    assert chat(site, LORA, "acme").json()["model"] == LORA
    assert [chat(site, model).status_code for model in (BASE, LARGE, None, "")] == [200] * 4
    refusals = [chat(site, model) for model in (LORA, "nobodys", "loaded-on-demand")]
    assert chat(site, [LORA]).status_code == 400
    assert {(reply.status_code, reply.text) for reply in refusals} == {(404, refusals[0].text)}


@pytest.mark.parametrize("kind", [LORA, f"{LORA}_url", f"input_{LORA}"])
def test_a_parts_type_is_no_way_to_an_adapter(site, kind):
    content = [{"type": kind, "image_url": {"url": "data:image/png;base64,AAAA"}}]
    assert chat(site, BASE, content=content).json()["error"]["code"] == "unknown_part"
    batch = site.post(f"{CHAT}/batch", {"messages": [[{"role": "user", "content": content}]]}, "globex")
    assert batch.json()["error"]["code"] == "unknown_part"
    assert chat(site, BASE, "acme", content).status_code == 200


def test_the_list_has_the_callers_models_of_all_clusters_with_their_length_and_no_path(site):
    for who, names in (("acme", [BASE, LORA]), ("globex", [BASE, LARGE])):
        assert [(model.id, model.max_model_len) for model in sdk(site, who).models.list()] == [
            (name, MAX_TOKENS) for name in names
        ]
        assert "/adapters" not in site.client.get("/v1/models", headers=bearer(who)).text


def test_root_is_a_name_to_load_a_tokenizer_by(site):
    """`vllm bench serve` takes it for that."""
    assert [model.root for model in sdk(site, "acme").models.list()] == [BASE, BASE]


def test_health_is_vllms_answer_for_a_caller_with_a_key(own_envoy):
    """guidellm asks with its key before it starts."""
    site = own_envoy.open()
    response = site.client.get("/health", headers=bearer("clinic"))
    assert (response.status_code, site.line_of(response)["details"]) == (200, "via_upstream")
    assert site.client.get("/health").status_code == 401


def test_anthropics_sdk_gets_its_own_shape(site):
    page = sdk(site, "globex", anthropic).models.list()
    assert (page.has_more, page.first_id, page.last_id) == (False, BASE, LARGE)
    assert [(model.type, model.display_name, model.created_at.year) for model in page] == [
        ("model", name, 1970) for name in (BASE, LARGE)
    ]


@pytest.mark.parametrize("module", [openai, anthropic], ids=["openai", "anthropic"])
def test_a_model_is_retrieved_by_a_name_with_a_slash_and_an_adapter_by_its_owner_only(site, module):
    assert [sdk(site, "acme", module).models.retrieve(name).id for name in (BASE, LORA)] == [BASE, LORA]
    with pytest.raises(module.NotFoundError) as refusal:
        sdk(site, "globex", module).models.retrieve(LORA)
    assert (refusal.value.response.json().get("type") == "error") is (module is anthropic)


class Lister:
    """An engine whose list can go wrong."""

    def __init__(self, reply):
        self.reply, self.keys = reply, []
        self.app = web.Application()
        self.app.router.add_get("/v1/models", self._handle)

    async def _handle(self, request):
        self.keys.append(request.headers.get("authorization"))
        return await self.reply()


def listing(*models):
    async def reply():
        return web.json_response({"data": models})

    return reply


good = listing({"id": BASE, "root": "/srv/secret"}, {"id": LORA, "parent": BASE, "root": "secret/acme"})


async def slow():
    await asyncio.sleep(60)


async def huge():
    return web.json_response({"data": [{"id": LORA}], "padding": "x" * MAX_LIST_BYTES})


async def malformed():
    return web.json_response({"data": [{"id": LORA, "parent": False}]})


async def away():
    return web.json_response({"data": [{"id": LORA}]}, status=503)


async def empty():
    return web.json_response({"data": []})


async def dripping():
    """Never silent for as long as the timeout of one read."""

    async def spaces():
        for _ in range(120):
            yield b" "
            await asyncio.sleep(0.5)

    return web.Response(body=spaces())


def listed_by(own, *listers, between=","):
    """They are replicas of one cluster, or with a space between them a cluster each."""
    own.state.tenants.write_text(OWNER)
    urls = [f"http://127.0.0.1:{own.enter_context(serving(lister.app))}" for lister in listers]
    own.start_sidecar("--upstream", between.join(urls), env={"VLLM_API_KEY": "engine-key"})
    return own.open()


def statuses(site):
    return [chat(site, *call).status_code for call in ((BASE,), (LORA,), (LORA, "acme"), (None,))]


@pytest.mark.parametrize("bad", [slow, huge, malformed, away, empty, dripping])
def test_a_bad_list_opens_nothing_and_leaves_the_last_good_one(own, bad):
    site = listed_by(own, lister := Lister(bad))
    assert statuses(site) == [503, 503, 200, 200]
    assert site.client.get("/v1/models", headers=bearer("globex")).json()["error"]["code"] == "models_unknown"
    lister.reply = good
    eventually(lambda: statuses(site) == [200, 404, 200, 200])
    complaints = site.log("sidecar").count("models_not_read")
    lister.reply = bad
    eventually(lambda: site.log("sidecar").count("models_not_read") > complaints)
    assert (statuses(site), set(lister.keys)) == ([200, 404, 200, 200], {"Bearer engine-key"})


def test_the_files_common_models_outrank_vllms_list(own):
    site = listed_by(own, Lister(good))
    edits.set_defaults(site.state.tenants, models=(LORA,))
    eventually(lambda: statuses(site) == [404, 200, 200, 400])
    edits.set_defaults(site.state.tenants, models="all")
    eventually(lambda: statuses(site) == [200] * 4)


def listed(site, who="globex"):
    return [model["id"] for model in site.client.get("/v1/models", headers=bearer(who)).json()["data"]]


def test_no_path_of_vllms_is_in_the_list(own):
    site = listed_by(own, Lister(good))
    eventually(lambda: statuses(site) == [200, 404, 200, 200])
    for path in ("/v1/models", f"/v1/models/{BASE}", f"/v1/models/{LORA}"):
        response = site.client.get(path, headers=bearer("acme"))
        assert (response.status_code, "secret" in response.text) == (200, False)


@pytest.mark.parametrize(("between", "status"), [(",", 404), (" ", 503)], ids=["replica", "cluster"])
def test_a_mistyped_model_is_a_404_unless_a_whole_cluster_has_never_answered(own, between, status):
    site = listed_by(own, Lister(away), Lister(good), between=between)
    eventually(lambda: chat(site, BASE).status_code == 200)
    assert [chat(site, model).status_code for model in ("mistyped", LORA)] == [status] * 2


def test_a_stopped_replicas_models_leave_the_list_and_its_adapters_stay_closed(own):
    stopping = Lister(listing({"id": BASE}, {"id": LARGE}, {"id": LORA, "parent": BASE}))
    site = listed_by(own, stopping, Lister(listing({"id": BASE}, {"id": LORA})))
    eventually(lambda: site.log("sidecar").count('"models_read"') == 2 and listed(site) == [BASE, LARGE])
    before, stopping.reply = stopping.reply, away
    eventually(lambda: LARGE not in listed(site))
    assert (listed(site), statuses(site)) == ([BASE], [200, 404, 200, 200])
    stopping.reply = before
    eventually(lambda: listed(site) == [BASE, LARGE])
