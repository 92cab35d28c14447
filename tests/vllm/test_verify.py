"""`saltgate verify` on a real vLLM. With -s, each test prints its figures; the pages go to build/."""

import json

import pytest

from bench.real_vllm import FLAGS
from tests.common import ROOT
from tests.people import TENANTS
from tests.site import configured
from tests.verify import named, verify
from tests.vllm.engine import real_vllm

BUILD = ROOT / "build"


@pytest.fixture(scope="module")
def connector_url(tmp_path_factory):
    """A vLLM whose connector ignores the salt."""
    folder = tmp_path_factory.mktemp("connector")
    extra = {"shared_storage_path": str(folder / "blocks")}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    with real_vllm(folder, "--kv-transfer-config", json.dumps(connector)) as url:
        yield url


@pytest.fixture
def shorter(monkeypatch):
    """On a CPU, the longest prompt takes minutes. The first test has it."""
    monkeypatch.setattr("extproc.verify.long_prompt.MOST_WORDS", 1200)


@pytest.fixture
def audited(own):
    """A site, not yet open, in which A's and B's tenants are audit tenants."""
    tenants = TENANTS
    for name in ("acme", "globex"):
        tenants = tenants.replace(f"\n  {name}:\n", f"\n  {name}:\n    audit: true\n")
    own.state.tenants.write_text(tenants)
    return own


def run(name, url, *flags):
    BUILD.mkdir(exist_ok=True)
    result = verify(url, "--report", BUILD / f"verify-{name}.html", *flags)
    (BUILD / f"verify-{name}.json").write_text(json.dumps(result))
    print(f"\n  {result['verdict']}: {result['requests']} requests in {result['seconds']} s")
    for check in result["cache"] + result["exposure"]:
        print(f"  {check['name']}: {check['verdict']}; {check['detail']}")
    return result


def address(url):
    return url.removeprefix("http://")


def test_on_a_default_vllm_only_the_grammar_cache_leaks(audited, vllm_url):
    site = audited.open(upstream=vllm_url)
    result = run("saltgate", site.url, "--ca", site.state.ca, "--replicas", 1)
    assert (named(result, "leak"), named(result, "inconclusive"), result["assumptions"]) == (["schemas"], [], [])
    assert (result["replicas"], result["long_prompt_words"] > 7300) == ([address(vllm_url)], True)
    isolated = [name.split(", ")[0] for name in named(result, "isolated")]
    assert [isolated.count(api) for api in ("chat", "completions", "responses", "messages")] == [5, 4, 3, 3]
    assert isolated.count("all text rows timed together") == 2


def test_a_leak_straight_against_vllm_by_counts_and_by_timing(vllm_url, shorter):
    result = run("direct", vllm_url, "--endpoint", "chat", "--timing")
    assert len(named(result, "leak")) == len(result["cache"]) == 6
    assert "chat, streamed without usage" in named(result, "leak")
    assert "unsafe endpoints are closed" in named(result, "leak", "exposure")


def test_the_plainest_leak_is_found_by_the_clock_alone_without_the_costly_probes(tmp_path, monkeypatch):
    """No salt at all, and replies without counts."""
    monkeypatch.setattr("tests.vllm.engine.FLAGS", [flag for flag in FLAGS if flag != "--enable-prompt-tokens-details"])
    with real_vllm(tmp_path) as url:
        result = run("no-counts", url, "--endpoint", "chat", "--replicas", 1)
    assert [check["counts"] for check in result["cache"]] == [None] * 5
    assert (len(named(result, "leak")), named(result, "isolated")) == (1, [])
    assert "the long prompt" in result["gaps"][-1]


def test_a_leak_through_saltgate_with_a_connector_that_ignores_the_salt(own, connector_url):
    site = own.open(upstream=connector_url)
    result = run("connector", site.url, "--ca", site.state.ca, "--endpoint", "messages")
    assert len(named(result, "leak")) == len(result["cache"]) == 4
    assert named(result, "leak", "exposure") == []


def test_of_two_replicas_the_one_with_that_connector_is_named(audited, vllm_url, connector_url, shorter):
    site = audited.open(upstream=[vllm_url, connector_url])
    result = run("fleet", site.url, "--ca", site.state.ca, "--strict", "--replicas", 2, "--endpoint", "messages")
    assert result["verdict"] == "leak"
    assert set(result["replicas"]) == {address(vllm_url), address(connector_url)}
    assert {check["replica"] for check in result["cache"] if check["verdict"] == "leak"} == {address(connector_url)}
    assert {check["replica"] for check in result["cache"] if check["verdict"] == "isolated"} == {address(vllm_url)}


@pytest.mark.parametrize(("settings", "verdict"), [({"media": "shared"}, "leak"), ({}, "isolated")])
def test_images_leak_only_where_media_are_shared(audited, vision_url, settings, verdict):
    site = audited.open(configured(**settings), upstream=vision_url)
    result = run(f"images-{verdict}", site.url, "--ca", site.state.ca, "--strict", "--endpoint", "images")
    assert result["verdict"] == verdict
    assert "images on chat" in named(result, verdict)
