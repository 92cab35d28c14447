"""A real vLLM on the CPU, from the venv that tests/vllm/install.sh makes."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx

from extproc.common.address import Address
from extproc.local.child import Child, free_port

ROOT = Path(__file__).parent.parent
VENV = ROOT / ".venv-vllm"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On a CPU without bfloat16 instructions, that type is several times slower than float32.
FLAGS = ["--dtype", "float32", "--max-model-len", "8192", "--enforce-eager"]
FLAGS += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
SMALL_ENGINE = ["--max-num-seqs", "8", "--max-num-batched-tokens", "256", "--num-gpu-blocks-override", "81"]
"""Eight slots, steps of 256 tokens and 10,240 tokens of cache, which one tenant can fill in half a minute."""


def install(source: Path | str, *flags: Path | str) -> str:
    """What uv says as it installs into vLLM's environment."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", VENV / "bin/python", *flags, source]
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stderr


def with_plugin(folder: Path) -> dict[str, str]:
    """Installs the plugin beside vLLM. Only a server that is given these variables has it."""
    install(ROOT / "vllm-plugin", "--target", folder / "plugin")
    return {"PYTHONPATH": str(folder / "plugin")}


@contextmanager
def serving(folder: Path, arguments: Sequence[object], variables: Mapping[str, str]) -> Iterator[str]:
    """Yields its URL. Its log is vllm.log in the folder."""
    env = os.environ | {
        **variables,
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(min(os.cpu_count() or 1, 8)),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "LD_PRELOAD": " ".join(map(str, VENV.glob("lib/libiomp5.so"))),
    }
    address = Address("127.0.0.1", free_port())
    command = [VENV / "bin/vllm", "serve", *arguments, "--host", address.host, "--port", address.port]
    vllm = Child("vllm", command, env, folder / "vllm.log")
    try:
        url = f"http://{address}"
        vllm.wait_until(lambda: address.accepts() and httpx.get(f"{url}/health", timeout=900).is_success, seconds=900)
        yield url
    finally:
        vllm.stop(signal.SIGTERM, seconds=30)
