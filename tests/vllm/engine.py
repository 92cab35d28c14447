"""A real vLLM on the CPU, from the venv that install.sh makes."""

import os
import signal
from contextlib import contextmanager

import httpx
import pytest

from extproc.address import Address
from extproc.local.child import Child, free_port
from tests.common import ROOT

VENV = ROOT / ".venv-vllm"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On a CPU without bfloat16 instructions, that type is several times slower than float32.
FLAGS = ["--dtype", "float32", "--max-model-len", "8192", "--enforce-eager"]
FLAGS += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]


@contextmanager
def real_vllm(folder, *flags):
    """Yields its URL."""
    if not (VENV / "installed").exists():
        pytest.fail("vLLM is not installed. Run `make test-vllm`.", pytrace=False)
    env = os.environ | {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(min(os.cpu_count(), 8)),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "LD_PRELOAD": " ".join(map(str, VENV.glob("lib/libiomp5.so"))),
    }
    address = Address("127.0.0.1", free_port())
    command = [VENV / "bin/vllm", "serve", MODEL, "--host", address.host, "--port", address.port, *FLAGS, *flags]
    vllm = Child("vllm", command, env, folder / "vllm.log")
    try:
        url = f"http://{address}"
        vllm.wait_until(lambda: address.accepts() and httpx.get(f"{url}/health", timeout=900).is_success, seconds=900)
        yield url
    finally:
        vllm.stop(signal.SIGTERM, seconds=30)
