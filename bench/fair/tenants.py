"""A quiet and a noisy tenant, who call a real vLLM through a gateway."""

import asyncio
import random
import ssl
import time
from dataclasses import dataclass
from typing import Any

import httpx

from bench.real_vllm import MODEL


@dataclass(frozen=True)
class Load:
    requests: int
    prompt_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class Outcome:
    quiet_seconds: list[float]
    """The time to each of the quiet tenant's first tokens."""
    noisy_seconds: float
    """Until the noisy tenant's last request had ended."""


def random_prompt(num_tokens: int) -> list[int]:
    return random.choices(range(100, 40_000), k=num_tokens)


class Tenant:
    def __init__(self, url: str, tls: ssl.SSLContext, key: str) -> None:
        headers = {"authorization": f"Bearer {key}"}
        self.client = httpx.AsyncClient(base_url=url, verify=tls, headers=headers, timeout=900, trust_env=False)

    async def complete(self, prompt: list[int], max_tokens: int = 1) -> Any:
        """The reply's `usage`. It tries again until a rate limit lets it in."""
        body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        while (response := await self.client.post("/v1/completions", json=body)).status_code == 429:
            await asyncio.sleep(0.2)
        return response.raise_for_status().json()["usage"]

    async def send(self, load: Load) -> float:
        """Sends it all at once, and returns the seconds until it is done."""
        started = time.perf_counter()
        prompts = [random_prompt(load.prompt_tokens) for _ in range(load.requests)]
        await asyncio.gather(*(self.complete(prompt, load.max_tokens) for prompt in prompts))
        return time.perf_counter() - started

    async def first_token_seconds(self) -> float:
        return await self.send(Load(requests=1, prompt_tokens=20, max_tokens=1))


async def beside(quiet: Tenant, noisy: Tenant, load: Load) -> Outcome:
    """While the noisy tenant's load lasts, the quiet one asks for one token, a second after each answer."""
    batch = asyncio.create_task(noisy.send(load))
    seconds = []
    while not (await asyncio.wait([batch], timeout=1))[0]:
        seconds.append(await quiet.first_token_seconds())
    return Outcome(seconds, batch.result())
