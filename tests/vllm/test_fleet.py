"""Affinity on two real vLLM replicas. With -s, each test prints its figures."""

import secrets

import httpx
import pytest

from extproc.common.address import Address
from extproc.common.upstream import Upstream
from extproc.local.child import free_port
from tests.configs import EnvoyConfig
from tests.vllm.engine import counter
from tests.vllm.test_isolation import CHAT, COUNTS

BLOCK = 128  # tokens, on the CPU; vLLM caches whole blocks only
CONVERSATIONS, TURNS = 4, 3


@pytest.fixture
def replicas(vllm_url, second_vllm_url):
    return [vllm_url, second_vllm_url]


@pytest.fixture
def fleet(own, replicas):
    upstreams, config = [Upstream.parse(url) for url in replicas], EnvoyConfig()
    config.set_upstream(*upstreams)
    own.start_sidecar()
    own.start_envoy(config, Address("127.0.0.1", free_port()))
    own.client = own.new_client(timeout=300)
    return own


def prompt_tokens(url):
    return counter(url, "vllm:prompt_tokens_total")


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_every_later_turn_hits_and_both_replicas_are_used(fleet, replicas, path):
    model = httpx.get(f"{replicas[0]}/v1/models", trust_env=False, timeout=60).json()["data"][0]["id"]
    field, limit = ("input", "max_output_tokens") if path == "/v1/responses" else ("messages", "max_tokens")
    before = [prompt_tokens(url) for url in replicas]
    print()

    # The hash is keyed with a new secret, so a few conversations may all fall on one replica. Then more follow.
    for number in range(1, 25):
        messages, cached = [], []
        for turn in range(TURNS):
            words = f"{secrets.token_hex(8)} " + "The quarterly figures are private until the board has met. " * 26
            messages.append({"role": "user", "content": words})  # over two blocks
            response = fleet.post(path, {"model": model, field: messages, limit: 1}, ("acme", "globex")[number % 2])
            assert response.status_code == 200, response.text
            cached.append(COUNTS[path](response.json()["usage"]))
            messages.append({"role": "assistant", "content": f"That is note {turn}."})
        print(f"  {path} conversation {number}: {cached} cached")
        assert cached[0] < BLOCK
        assert all(cached[turn] >= turn * 2 * BLOCK for turn in range(1, TURNS)), cached
        served = [prompt_tokens(url) - start for url, start in zip(replicas, before, strict=True)]
        if number >= CONVERSATIONS and min(served) > 4 * BLOCK:
            break
    print(f"  prompt tokens on each replica: {served}")
    assert min(served) > 4 * BLOCK  # more than Envoy's checks send


def test_later_questions_on_a_document_in_the_system_prompt_hit(fleet, replicas):
    model = httpx.get(f"{replicas[0]}/v1/models", trust_env=False, timeout=60).json()["data"][0]["id"]
    for number in range(3):
        document = f"{secrets.token_hex(8)} " + "The supplier delivers within thirty days of each order. " * 60
        cached = []
        for question in ("Who delivers?", "By when?", "After what?", "How often?"):
            messages = [{"role": "system", "content": document}, {"role": "user", "content": question}]
            response = fleet.post(CHAT, {"model": model, "messages": messages, "max_tokens": 1})
            cached.append(COUNTS[CHAT](response.json()["usage"]))
        print(f"\n  document {number}: {cached} cached")
        assert cached[0] < BLOCK and min(cached[1:]) >= 4 * BLOCK
