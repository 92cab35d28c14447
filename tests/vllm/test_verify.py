"""`saltgate verify` on a real vLLM. With -s, each test prints its figures; the pages go to build/."""

import json

import pytest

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


def test_isolated_through_saltgate_by_counts_and_by_timing(audited, vllm_url):
    site = audited.open(upstream=vllm_url)
    result = run("saltgate", site.url, "--ca", site.state.ca, "--replicas", 1)
    assert (result["verdict"], result["assumptions"], result["replicas"]) == ("isolated", [], [address(vllm_url)])
    isolated = named(result, "isolated")
    assert {"all cases, B on A's, timed", "all cases, A on B's, timed"} <= set(isolated)
    for api in ("chat", "completions", "responses", "messages"):
        rows = [name for name in isolated if name.startswith(f"{api}, ")]
        assert len(rows) == (6 if api in ("chat", "completions") else 5)
        assert any(", long" in name for name in rows)


def test_a_leak_straight_against_vllm_by_counts_and_by_timing(vllm_url):
    result = run("direct", vllm_url, "--endpoint", "chat")
    assert len(named(result, "leak")) == len(result["cache"]) == 6
    assert "chat, stream without usage, timed" in named(result, "leak")
    assert "unsafe endpoints are closed" in named(result, "leak", "exposure")


def test_a_leak_through_saltgate_with_a_connector_that_ignores_the_salt(own, connector_url):
    site = own.open(upstream=connector_url)
    result = run("connector", site.url, "--ca", site.state.ca, "--endpoint", "messages")
    assert len(named(result, "leak")) == len(result["cache"]) == 5
    assert named(result, "leak", "exposure") == []


def test_of_two_replicas_the_one_with_that_connector_is_named(audited, vllm_url, connector_url):
    site = audited.open(upstream=[vllm_url, connector_url])
    result = run("fleet", site.url, "--ca", site.state.ca, "--strict", "--replicas", 2, "--endpoint", "messages")
    assert result["verdict"] == "leak"
    assert set(result["replicas"]) == {address(vllm_url), address(connector_url)}
    assert {check["replica"] for check in result["cache"] if check["verdict"] == "leak"} == {address(connector_url)}
    assert f"messages, whole, on {address(vllm_url)}" in named(result, "isolated")


@pytest.mark.parametrize(("settings", "verdict"), [({"media": "shared"}, "leak"), ({}, "isolated")])
def test_images_leak_only_where_media_are_shared(audited, vision_url, settings, verdict):
    site = audited.open(configured(**settings), upstream=vision_url)
    result = run(f"images-{verdict}", site.url, "--ca", site.state.ca, "--strict", "--endpoint", "images")
    assert result["verdict"] == verdict
    assert "images on chat, timed" in named(result, verdict)
