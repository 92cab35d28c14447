"""Stored Responses with real clients, on one stand-in and on a fleet where the response's replica is over its bound."""

import asyncio
import secrets
import ssl
import threading
from contextlib import ExitStack, contextmanager

import agents
import httpx
import openai
import pytest
from aiohttp import web
from langchain_openai import ChatOpenAI

from extproc.common.upstream import Upstream
from extproc.local.child import free_port
from extproc.local.standin.engine import Engine
from extproc.local.standin.server import make_app
from tests.common import eventually
from tests.configs import EnvoyConfig, fit_to_envoy, pin_responses
from tests.envoy.test_up import add_key, running
from tests.envoy.test_usage import OLDEST
from tests.people import KEYS, bearer
from tests.servers import is_health_check, serving
from tests.site import Site

ASK = {"model": "stand-in", "max_output_tokens": 3}
ANSWER = "This is the"
KEY = {"prompt_cache_key": "one conversation"}  # so that the load and the tests aim at one replica


class Replica(Engine):
    """A reply stops after its first word, for as long as a word of its prompt is in `held`."""

    def __init__(self):
        super().__init__(0, 0, stores_responses=True)
        self.held, self.jobs = set(), 0

    async def generate(self, job):
        self.jobs += "load" in job.tokens
        async for word in super().generate(job):
            yield word
            while not self.held.isdisjoint(job.tokens):
                await asyncio.sleep(0.02)


class Stores(Site):
    def start_all(self, replicas, pin=True):
        self.engines = [Replica() for _ in range(replicas)]
        urls = [f"http://127.0.0.1:{self.enter_context(serving(make_app(each)))}" for each in self.engines]
        config = EnvoyConfig()
        fit_to_envoy(config)
        config.set_upstream(*map(Upstream.parse, urls))
        config.set_settings({"open": "stored_responses"})
        if pin:
            pin_responses(config)
        return self.open(config, urls)

    @contextmanager
    def holding(self, word):
        for engine in self.engines:
            engine.held.add(word)
        try:
            yield
        finally:
            for engine in self.engines:
                engine.held.discard(word)

    @contextmanager
    def loaded(self):
        """Streams that stay open, pinned and not, fill the replica of acme's KEY. Yields how many each replica got."""
        before = [engine.jobs for engine in self.engines]
        with ExitStack() as streams, self.holding("load"):
            for store in (False, True):
                for _ in range(8):
                    body = {"input": "load", "stream": True, "store": store, **ASK, **KEY}
                    stream = self.client.stream("POST", "/v1/responses", json=body, headers=bearer("acme"))
                    assert streams.enter_context(stream).status_code == 200
            eventually(lambda: sum(engine.jobs for engine in self.engines) == sum(before) + 16)
            shares = [engine.jobs - old for engine, old in zip(self.engines, before, strict=True)]
            for engine, share in zip(self.engines, shares, strict=True):
                if share < max(shares):  # with the others idle, the full one is far over the bound
                    engine.held.remove("load")
            eventually(lambda: sum(self.stats(r"^cluster\.vllm.*\.upstream_rq_active$").values()) == max(shares))
            yield shares

    def sdk(self, who, http2=False):
        http = self.enter_context(openai.DefaultHttpxClient(verify=self.tls(), trust_env=False, http2=http2))
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEYS[who], http_client=http, max_retries=0)


@pytest.fixture(scope="module", params=[1, 4], ids=["one replica", "loaded fleet"])
def stores(request, tmp_path_factory, shared_site):
    with Stores(tmp_path_factory.mktemp("stores")) as site:
        site.sidecar_addresses = shared_site.sidecar_addresses
        yield site.start_all(request.param)


@contextmanager
def not_found():
    with pytest.raises(openai.NotFoundError) as caught:
        yield
    assert caught.value.code == "response_not_found"  # the sidecar's word, not the engine's


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_only_the_owner_continues_retrieves_and_cancels(stores, version):
    owner, other = (stores.sdk(who, version == "HTTP/2").responses for who in ("acme", "globex"))
    with stores.holding("slow"):
        first = owner.create(input="Hello", **ASK, **KEY)
        slow = owner.create(input="slow", background=True, **ASK, **KEY)
        eventually(lambda: any(each.responses[slow.id].events for each in stores.engines if slow.id in each.responses))
        with stores.loaded():
            with not_found():
                other.create(input="Hello", previous_response_id=first.id, **ASK)
            with not_found():
                other.retrieve(first.id)
            with not_found():
                other.cancel(slow.id)
            second = owner.create(input="Hello", previous_response_id=first.id, **ASK)
            assert second.usage.input_tokens == first.usage.total_tokens + first.usage.input_tokens
            raw = owner.with_raw_response.retrieve(second.id)
            assert (raw.http_version, raw.parse().output_text) == (version, ANSWER)
            statuses = [call(slow.id).status for call in (owner.retrieve, owner.cancel, owner.retrieve)]
            assert statuses == ["queued", "cancelled", "cancelled"]


def test_only_the_owner_resumes_a_background_stream(stores):
    owner, other = (stores.sdk(who).responses for who in ("acme", "globex"))
    with stores.holding("slow"), owner.create(input="slow", background=True, stream=True, **ASK, **KEY) as stream:
        events = [next(stream) for _ in range(4)]
    resume = {"response_id": events[0].response.id, "stream": True, "starting_after": events[-1].sequence_number}
    with stores.loaded():
        with not_found():
            other.retrieve(**resume)
        events += owner.retrieve(**resume)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(getattr(event, "delta", "") for event in events) == events[-1].response.output_text == ANSWER


def test_only_the_owner_continues_with_the_agents_sdk(stores):
    agents.set_tracing_disabled(True)

    async def run(who, **options):
        http = openai.DefaultAsyncHttpxClient(verify=stores.tls(), trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{stores.url}/v1", api_key=KEYS[who], http_client=http) as client:
            model = agents.OpenAIResponsesModel("stand-in", client)
            agent = agents.Agent("helper", model=model, model_settings=agents.ModelSettings(extra_body=KEY))
            return await agents.Runner.run(agent, "Hello", **options)

    first = asyncio.run(run("acme"))
    with stores.loaded():
        second = asyncio.run(run("acme", previous_response_id=first.last_response_id))
        with not_found():
            asyncio.run(run("globex", previous_response_id=first.last_response_id))
    assert second.context_wrapper.usage.input_tokens > first.context_wrapper.usage.total_tokens


def test_only_the_owner_continues_with_langchain(stores, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")

    def chat(who):
        http = stores.enter_context(openai.DefaultHttpxClient(verify=stores.tls(), trust_env=False))
        where = {"base_url": f"{stores.url}/v1", "api_key": KEYS[who], "http_client": http}
        return ChatOpenAI(model="stand-in", use_previous_response_id=True, extra_body=KEY, **where)

    first = chat("acme").invoke("Hello")
    with stores.loaded():
        second = chat("acme").invoke(["Hello", first, "Hello"])
        with not_found():
            chat("globex").invoke(["Hello", first, "Hello"])
    assert second.usage_metadata["input_tokens"] > first.usage_metadata["total_tokens"]


def test_other_requests_still_leave_a_busy_replica(stores):
    first = stores.sdk("acme").responses.create(input="Hello", **ASK, **KEY)
    with stores.loaded() as shares:
        assert first.id in stores.engines[shares.index(max(shares))].responses
        assert max(shares) > 8
        assert (max(shares) < 16) == (len(shares) > 1)


def test_without_the_pinning_the_same_load_loses_a_response(tmp_path, shared_site):
    with Stores(tmp_path) as site:
        site.sidecar_addresses = shared_site.sidecar_addresses
        owner = site.start_all(4, pin=False).sdk("acme").responses
        first = owner.create(input="Hello", **ASK, **KEY)
        assert owner.retrieve(first.id).id == first.id
        with site.loaded(), pytest.raises(openai.NotFoundError, match="stand-in"):
            owner.retrieve(first.id)


def test_up_turns_the_store_on_under_a_prefix_and_with_usage(tmp_path):
    state, scrape = tmp_path / "state", f"127.0.0.1:{free_port()}"
    usage = () if OLDEST else ("--usage", "--usage-address", scrape)
    with running(state, "--open", "stored_responses", "--path-prefix", "/llm", *usage) as up, ExitStack() as stack:
        http = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=state / "ca.pem"), trust_env=False)
        client = openai.OpenAI(base_url=f"{up.url}/llm/v1", api_key=add_key(state), http_client=http, max_retries=0)
        owner, key = stack.enter_context(client).responses, {"authorization": f"Bearer {client.api_key}"}
        eventually(lambda: http.get(f"{up.url}/llm/v1/responses/none", headers=key).status_code == 404)
        assert owner.retrieve(owner.create(input="Hello", **ASK).id).output_text == ANSWER
        if usage:
            page = f"http://{scrape}/stats/prometheus"
            eventually(lambda: 'completion_tokens_total{tenant="acme"' in httpx.get(page, trust_env=False).text)
            counted = 'completion_tokens_total{tenant="acme",model="stand-in"} 3\n'
            assert counted in httpx.get(page, trust_env=False).text


def test_a_response_is_found_whatever_the_checks_say_and_is_a_503_while_its_replica_is_away(own_envoy):
    engines, ports, blip = [Replica() for _ in range(3)], [free_port() for _ in range(3)], threading.Event()

    @web.middleware
    async def fail_checks(request, handler):
        return web.Response(status=503) if blip.is_set() and is_health_check(request) else await handler(request)

    def first_replica():
        app = make_app(engines[0])
        app.middlewares.append(fail_checks)
        return serving(app, port=ports[0])

    def create():
        bodies = ({"input": secrets.token_hex(8), **ASK} for _ in range(24))
        return [site.post("/v1/responses", body).json()["id"] for body in bodies]

    def statuses(ids):
        return [site.client.get(f"/v1/responses/{name}", headers=bearer("acme")).status_code for name in ids]

    for engine, port in zip(engines[1:], ports[1:], strict=True):
        own_envoy.enter_context(serving(make_app(engine), port=port))
    urls, config = [f"http://127.0.0.1:{port}" for port in ports], EnvoyConfig()
    config.cluster("vllm")["health_checks"][0].update(interval="0.1s", no_traffic_interval="0.1s")
    config.set_upstream(*map(Upstream.parse, urls))
    config.set_settings({"open": "stored_responses"})
    pin_responses(config)
    with first_replica():
        site = own_envoy.open(config, urls)
        ids = create()
        blip.set()
        eventually(lambda: not site.healthy())
        ids += create()
        assert set(statuses(ids)) == {200}
    blip.clear()

    ids += create()
    assert engines[0].responses
    assert statuses(ids) == [503 if name in engines[0].responses else 200 for name in ids]
    with first_replica():
        assert set(statuses(ids)) == {200}
        engines[0].responses.pop(lost := next(iter(engines[0].responses)))
        assert statuses([lost]) == [404]
