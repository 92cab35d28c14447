"""The real vLLMs that the tests start."""

import json
import re
import shlex
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from bench.real_vllm import FLAGS, MODEL, VENV, serving, with_plugin
from tests.common import ROOT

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


def plugin_vllm(folder, public_prompts, *more_flags, **more_variables):
    """With the plugin, as deploy/compose/vllm.yml starts it."""
    flags, variables = recommended()
    (file := folder / "public.yaml").write_text(yaml.dump({"prompts": public_prompts}, sort_keys=False))
    variables |= {"VLLM_API_KEY": ENGINE_KEY, "SALTGATE_PUBLIC_PROMPTS": str(file)} | more_variables
    return _serving(folder, [MODEL, *FLAGS, *_with_tools(folder), *flags, *more_flags], variables | with_plugin(folder))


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


def _serving(folder, arguments, variables):
    _require_vllm()
    return serving(folder, arguments, variables)
