"""Tenants side by side on a small real vLLM with the plugin, through the gateway. `make bench-fair` has the times."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bench.real_vllm import MODEL, SMALL_ENGINE
from tests.common import eventually
from tests.site import Site
from tests.vllm.engine import ENGINE_KEY, counter, plugin_vllm

STORY = "Here is a long list of animals, with a fact about each. Number {}:"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    variables = {"SALTGATE_OPEN_PATHS": "/metrics", "SALTGATE_HUNG_SECONDS": "15"}
    with plugin_vllm(folder, [], *SMALL_ENGINE, **variables) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", ENGINE_KEY)
        with Site(folder) as site:
            site.open(upstream=url)
            site.client, site.engine_url = site.new_client(timeout=600), url
            yield site


def complete(site, who, prompt, max_tokens=1):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    response = site.post(body=body, who=who)
    assert response.status_code == 200, response.text
    return response.json()


def tokens(count):
    return random.choices(range(100, 40_000), k=count)


def test_the_log_says_that_the_engine_is_shared(site):
    assert site.log("vllm").count("saltgate shares this engine's time and cache") == 1


def test_a_quiet_tenant_takes_a_slot_and_the_preempted_answer_is_unchanged(site):
    def story(number):
        return complete(site, "globex", STORY.format(number), 40)["choices"][0]["text"]

    with ThreadPoolExecutor(8) as pool:
        undisturbed = list(pool.map(story, range(8)))
        before = counter(site.engine_url, "vllm:num_preemptions_total")
        stories = [pool.submit(story, number) for number in range(8)]
        eventually(lambda: counter(site.engine_url, "vllm:num_requests_running") == 8, 60)
        complete(site, "acme", "Hello")
        assert not any(each.done() for each in stories)
    assert [each.result() for each in stories] == undisturbed
    assert counter(site.engine_url, "vllm:num_preemptions_total") == before + 1


def test_beside_a_batch_a_quiet_tenant_is_served_keeps_its_cache_and_the_gateway_stays_healthy(site):
    complete(site, "acme", document := tokens(1536))
    with ThreadPoolExecutor(12) as pool:
        batch = [pool.submit(complete, site, "globex", tokens(1000)) for _ in range(12)]
        eventually(lambda: counter(site.engine_url, "vllm:num_requests_waiting") >= 9, 60)
        complete(site, "acme", "Hello")
        assert sum(each.done() for each in batch) <= 3
        health = set()
        eventually(lambda: health.add(site.client.get("/healthz").status_code) or batch[-1].done(), 600)
    assert health == {200}
    assert complete(site, "acme", [*document, 7])["usage"]["prompt_tokens_details"]["cached_tokens"] == 1536


def test_a_stopped_engine_turns_the_gateways_health_to_503(site):
    port = ["--port", site.engine_url.rpartition(":")[2]]
    (server,) = (child for child in psutil.Process().children() if child.cmdline()[-2:] == port)
    (core,) = (child for child in server.children() if "EngineCore" in child.name() + "".join(child.cmdline()))
    core.suspend()
    try:
        eventually(lambda: site.client.get("/healthz").status_code == 503, 120)
    finally:
        core.resume()
    eventually(lambda: site.client.get("/healthz").status_code == 200, 60)
