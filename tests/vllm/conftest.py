import os
from contextlib import nullcontext

import pytest

from tests.vllm.engine import real_vllm


@pytest.fixture(scope="session")
def vllm_url(tmp_path_factory):
    given = os.environ.get("VLLM_URL")
    with nullcontext(given.rstrip("/")) if given else real_vllm(tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(scope="session")
def second_vllm_url(tmp_path_factory):
    with real_vllm(tmp_path_factory.mktemp("second-vllm")) as url:
        yield url


@pytest.fixture
def site(vllm_url, own):
    return own.open(upstream=vllm_url)
