"""Writes a tiny random LoRA adapter for the text model into a folder. It runs under vLLM's Python, which has torch."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

LAYERS, WIDTH = 30, 576  # of SmolLM2-135M
RANK = 8
SPREAD = 0.3  # enough to change the first words of a reply


def write(folder):
    torch.manual_seed(0)
    weights = {}
    for layer in range(LAYERS):
        module = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        weights[f"{module}.lora_A.weight"] = torch.randn(RANK, WIDTH) * SPREAD
        weights[f"{module}.lora_B.weight"] = torch.randn(WIDTH, RANK) * SPREAD
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
