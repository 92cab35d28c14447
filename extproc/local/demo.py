"""One prompt as tenant A, A again and B."""

import json
import secrets
import shlex
import ssl
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from extproc.common.problem import Problem


def run(url: str, ca: Path | None, key_files: Mapping[str, Path]) -> str:
    """Sends the three requests, and returns what to print."""
    a, b = key_files
    # The random opening makes the prompt new to the engine, even one that has been running.
    prompt = f"Case {secrets.token_hex(8)}. " + "The patient was seen today and the findings are private. " * 70
    lines = ["", "One prompt, three times:", f"  {'sender':10} {'cached tokens':>16} {'time':>10}"]
    with httpx.Client(
        base_url=url, verify=ssl.create_default_context(cafile=ca), timeout=300, trust_env=False
    ) as client:
        model = _call(client, key_files[a], "/v1/models")["data"][0]["id"]
        for tenant in (a, a, b):
            started = time.perf_counter()
            usage = _call(client, key_files[tenant], "/v1/chat/completions", _chat(model, prompt, 1))["usage"]
            milliseconds = (time.perf_counter() - started) * 1000
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", "unknown")
            lines.append(f"  {tenant:10} {f'{cached} of ' + str(usage['prompt_tokens']):>16} {milliseconds:7.0f} ms")
    if cached == "unknown":
        lines.append("  vLLM reports cached tokens only with --enable-prompt-tokens-details.")
    curl = [
        f"curl {url}/v1/chat/completions",
        *([f"--cacert {shlex.quote(str(ca))}"] if ca else []),
        f'-H "Authorization: Bearer $(cat {shlex.quote(str(key_files[a]))})"',
        "-H 'Content-Type: application/json'",
        f"-d {shlex.quote(json.dumps(_chat(model, 'Hello', 16)))}",
    ]
    return "\n".join(
        [*lines, "", "Try it from another terminal (Ctrl-C stops the gateway):", "  " + " ".join(curl), ""]
    )


def _chat(model: str, prompt: str, max_tokens: int) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}


def _call(client: httpx.Client, key_file: Path, path: str, body: object = None) -> Any:
    headers = {"authorization": f"Bearer {key_file.read_text().strip()}"}
    try:
        response = client.request("POST" if body else "GET", path, json=body, headers=headers)
    except httpx.TransportError as error:
        raise Problem(f"The demo could not call {path}: {error}") from None
    if not response.is_success:
        hint = " If vLLM has a key, set VLLM_API_KEY." if response.status_code == 401 else ""
        raise Problem(f"The demo got {response.status_code} from {path}: {response.text[:300]!r}.{hint}")
    return response.json()
