"""What the rules write, read by the connectors' own code. No server runs, and no block is stored."""

import json
import os
import subprocess

import pytest

from bench.real_vllm import VENV
from extproc.isolation.endpoints import ENDPOINTS
from tests.common import ROOT
from tests.unit.rules import rewritten

LMCACHE = ROOT / ".venv-lmcache"
MESSAGES = [{"role": "user", "content": "Hello"}]
PROMPTS = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/chat/completions/batch": {"messages": [MESSAGES]},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 16},
}
SENDERS = {
    "acme": {},
    "globex": {"who": "globex"},
    "acme, not stored": {"headers": {"x-cache-store": "false"}},
    "acme, tagged": {"connector": "lmcache-v1"},
    "globex, tagged": {"who": "globex", "connector": "lmcache-v1"},
    "acme, tagged and not stored": {"connector": "lmcache-v1", "headers": {"x-cache-store": "false"}},
}


@pytest.fixture(scope="module")
def readings(tmp_path_factory):
    if not (LMCACHE / "installed").exists():
        pytest.fail("LMCache is not installed. Run `make test-vllm`.", pytrace=False)
    cases = [(path, sender) for path in PROMPTS for sender in SENDERS]
    requests = [(path, rewritten({"model": "m", **PROMPTS[path]}, path=path, **SENDERS[who])) for path, who in cases]
    result = tmp_path_factory.mktemp("connectors") / "readings.json"
    command = [VENV / "bin/python", ROOT / "tests/vllm/connector_readers.py", result]
    env = os.environ | {"PYTHONPATH": str(LMCACHE), "PYTHONHASHSEED": "0"}
    env |= {"VLLM_NO_USAGE_STATS": "1", "LMCACHE_TRACK_USAGE": "false"}
    subprocess.run(command, input=json.dumps(requests), text=True, env=env, check=True)
    return dict(zip(cases, json.loads(result.read_text()), strict=True))


@pytest.fixture(params=[endpoint.path for endpoint in ENDPOINTS if endpoint.carries_kv_params])
def seen(request, readings):
    return {sender: readings[request.param, sender] for sender in SENDERS}


def test_all_switches_at_once_stop_each_connector_from_storing(seen):
    def stores(sender):
        return [seen[sender][name] for name in ("offloaded_tokens", "lmcache_mp_limit", "lmcache_v1_saves")]

    assert stores("acme") == stores("acme, tagged") == [512, None, True]
    assert stores("acme, not stored") == stores("acme, tagged and not stored") == [0, 0, False]


def test_the_salt_reaches_the_block_hashes_and_the_multiprocess_connector(seen):
    assert set(seen["acme"]["block_hashes"]).isdisjoint(seen["globex"]["block_hashes"])
    assert seen["acme"]["block_hashes"] == seen["acme, not stored"]["block_hashes"] != []
    assert "" != seen["acme"]["lmcache_mp_salt"] != seen["globex"]["lmcache_mp_salt"]


def test_lmcache_v1_gives_tenants_the_same_keys_until_they_are_tagged(seen):
    keys = {sender: set(reading["lmcache_v1_keys"]) for sender, reading in seen.items()}
    assert keys["acme"] == keys["globex"]
    assert keys["acme, tagged"].isdisjoint(keys["globex, tagged"] | keys["acme"])
    assert keys["acme, tagged"] == keys["acme, tagged and not stored"] != set()
