import os
from contextlib import nullcontext

import httpx
import pytest

from tests.vllm.engine import adapter_vllm, real_vllm, vision_vllm


@pytest.fixture(scope="session")
def vllm_url(tmp_path_factory):
    given = os.environ.get("VLLM_URL")
    with nullcontext(given.rstrip("/")) if given else real_vllm(tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(scope="session")
def second_vllm_url(tmp_path_factory):
    """It also serves an adapter, which saves starting another vLLM for the tests of adapters."""
    with adapter_vllm(tmp_path_factory.mktemp("second-vllm")) as url:
        yield url


@pytest.fixture(scope="session")
def vision_url(tmp_path_factory):
    given = os.environ.get("VLLM_VISION_URL")
    with nullcontext(given.rstrip("/")) if given else vision_vllm(tmp_path_factory.mktemp("vision")) as url:
        yield url


@pytest.fixture(scope="session")
def vision(vision_url):
    """A client that goes straight to the vision model. Its `model` is the model's name."""
    with httpx.Client(base_url=vision_url, timeout=300, trust_env=False) as client:
        client.model = client.get("/v1/models").json()["data"][0]["id"]
        yield client


@pytest.fixture
def site(vllm_url, own):
    return own.open(upstream=vllm_url)
