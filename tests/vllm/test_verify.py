"""`saltgate verify` on a real vLLM. With -s, each test prints its figures; the pages go to build/."""

import json

from tests.common import ROOT
from tests.verify import named, verify
from tests.vllm.engine import real_vllm

BUILD = ROOT / "build"


def run(name, url, *flags):
    BUILD.mkdir(exist_ok=True)
    result = verify(url, "--report", BUILD / f"verify-{name}.html", *flags)
    (BUILD / f"verify-{name}.json").write_text(json.dumps(result))
    print(f"\n  {result['verdict']}: {result['requests']} requests in {result['seconds']} s")
    for check in result["cache"] + result["exposure"]:
        print(f"  {check['name']}: {check['verdict']}; {check['detail']}")
    return result


def test_isolated_through_saltgate_by_counts_and_by_timing(site):
    result = run("saltgate", site.url, "--ca", site.state.ca)
    assert result["verdict"] == "isolated"
    assert [name.endswith("timed") for name in named(result, "isolated")] == [False] * 16 + [True] * 2


def test_a_leak_straight_against_vllm_by_counts_and_by_timing(vllm_url):
    result = run("direct", vllm_url, "--endpoint", "chat")
    assert len(named(result, "leak")) == len(result["cache"]) == 5
    assert "unsafe endpoints are closed" in named(result, "leak", "exposure")


def test_a_leak_through_saltgate_with_a_connector_that_ignores_the_salt(own, tmp_path):
    extra = {"shared_storage_path": str(tmp_path / "blocks")}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    with real_vllm(tmp_path, "--kv-transfer-config", json.dumps(connector)) as url:
        site = own.open(upstream=url)
        result = run("connector", site.url, "--ca", site.state.ca, "--endpoint", "messages")
    assert len(named(result, "leak")) == len(result["cache"]) == 4
    assert named(result, "leak", "exposure") == []
