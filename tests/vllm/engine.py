"""A real vLLM on the CPU, from the venv that install.sh makes."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from extproc.address import Address
from extproc.local.child import Child, free_port
from tests.common import ROOT

VENV = ROOT / ".venv-vllm"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On a CPU without bfloat16 instructions, that type is several times slower than float32.
FLAGS = ["--dtype", "float32", "--max-model-len", "8192", "--enforce-eager"]
FLAGS += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
ADAPTER, ENGINE_KEY = "acme-lora", "the-engine-key"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VISION_FLAGS = ["--dtype", "float32", "--max-model-len", "4096", "--enforce-eager", "--skip-mm-profiling"]
VISION_FLAGS += ["--max-num-batched-tokens", "1024", "--max-num-seqs", "4", "--limit-mm-per-prompt", '{"image":2}']
VISION_FLAGS += ["--mm-processor-kwargs", '{"do_image_splitting":false}']
VISION_FLAGS += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


def recommended():
    """The flags and variables that the Compose file gives vLLM by default."""
    text = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (ROOT / "deploy/compose/vllm.yml").read_text())
    service = yaml.load(text, yaml.BaseLoader)["services"]["vllm"]
    _model, _port_flag, _port, *flags = shlex.split(service["command"])
    return flags, {name: value for name, value in service["environment"].items() if name.startswith("VLLM_")}


def counter(url, name):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False, timeout=60).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def real_vllm(folder, *flags):
    return _serving(folder, [MODEL, *FLAGS, *_with_tools(folder), *flags], {})


def plugin_vllm(folder, public_prompts):
    """As deploy/compose/vllm.yml starts it. The plugin is installed beside vLLM, so that only this server has it."""
    flags, variables = recommended()
    (file := folder / "public.yaml").write_text(yaml.dump({"prompts": public_prompts}, sort_keys=False))
    install(ROOT / "vllm-plugin", "--target", folder / "plugin")
    variables |= {
        "VLLM_API_KEY": ENGINE_KEY,
        "SALTGATE_PUBLIC_PROMPTS": str(file),
        "PYTHONPATH": str(folder / "plugin"),
    }
    return _serving(folder, [MODEL, *FLAGS, *_with_tools(folder), *flags], variables)


def install(source, *flags):
    """What uv says as it installs into vLLM's environment."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", VENV / "bin/python", *flags, source]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def _with_tools(folder):
    """The model's own template leaves tools out, so it gets a tokenizer whose template begins with them."""
    script = "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], "
    script += "allow_patterns=['tokenizer*', 'config.json', 'special_tokens_map.json'])"
    _require_vllm()
    subprocess.run([VENV / "bin/python", "-c", script, MODEL, folder / "tokenizer"], check=True, capture_output=True)
    config = json.loads((file := folder / "tokenizer/tokenizer_config.json").read_text())
    config["chat_template"] = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}" + config["chat_template"]
    file.write_text(json.dumps(config))
    return ["--tokenizer", folder / "tokenizer", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


def adapter_vllm(folder):
    """The text model, and a random LoRA adapter for it under the name `ADAPTER`."""
    _require_vllm()
    adapter = folder / "adapter"
    subprocess.run([VENV / "bin/python", ROOT / "tests/vllm/random_adapter.py", adapter], check=True)
    return real_vllm(folder, "--enable-lora", "--max-lora-rank", "8", "--lora-modules", f"{ADAPTER}={adapter}")


def vision_vllm(folder):
    """A vision model with the flags for a vLLM without the plugin, and with its store on."""
    flags = ["--enable-prompt-tokens-details", "--structured-outputs-config.backend", "guidance"]
    flags += ["--allowed-media-domains", "none.invalid"]
    variables = {"VLLM_ENFORCE_STRICT_TOOL_CALLING": "0", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    return _serving(folder, [VISION_MODEL, *VISION_FLAGS, *flags], variables)


def _require_vllm():
    if not (VENV / "installed").exists():
        pytest.fail("vLLM is not installed. Run `make test-vllm`.", pytrace=False)


@contextmanager
def _serving(folder, arguments, variables):
    """Yields its URL."""
    _require_vllm()
    env = os.environ | {
        **variables,
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(min(os.cpu_count(), 8)),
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
