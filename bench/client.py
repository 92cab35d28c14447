"""A client for the measurements that wrk can't make."""

import asyncio
import io
import multiprocessing
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from ssl import create_default_context

import aiohttp
import httpx
import uvloop

from bench.bodies import CHAT, chat
from bench.rig import OTHER_KEY, Rig


def headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}", "content-type": "application/json"}


def post_at_once(rig: Rig, body: bytes, keys: list[str], chunked: bool = False, pause: float = 0) -> Counter[int | str]:
    """One request for each key, `pause` seconds after the last one began. Counts the statuses."""

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), 2**16):
            yield body[start : start + 2**16]

    async def post(session: aiohttp.ClientSession, key: str, delay: float) -> int | str:
        await asyncio.sleep(delay)
        try:
            async with session.post(
                CHAT, data=pieces() if chunked else io.BytesIO(body), headers=headers(key)
            ) as response:
                return response.status
        except aiohttp.ClientError as error:
            return type(error).__name__

    async def run() -> Counter[int | str]:
        async with aiohttp.ClientSession(rig.url, connector=aiohttp.TCPConnector(limit=0, ssl=rig.tls)) as session:
            return Counter(await asyncio.gather(*(post(session, key, n * pause) for n, key in enumerate(keys))))

    return uvloop.run(run())


@contextmanager
def bystander(rig: Rig) -> Iterator[list[tuple[int, float]]]:
    """Another tenant sends small requests, from a process of its own. Afterwards the list has (status, ms) of each."""
    flag, results = rig.sockets / "bystander", list[tuple[int, float]]()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        job = pool.submit(_stand_by, rig.url, rig.state.ca, flag)
        while not flag.exists() and not job.done():
            time.sleep(0.05)
        try:
            yield results
        finally:
            flag.unlink(missing_ok=True)
        results += job.result()


def fate(others: list[tuple[int, float]]) -> str:
    failed = sum(status != 200 for status, _ in others)
    return f"bystander: {failed} of {len(others)} failed, worst {max(ms for _, ms in others):.0f} ms"


def _stand_by(url: str, ca: Path, flag: Path) -> list[tuple[int, float]]:
    results, body, deadline = [], chat(1000), time.monotonic() + 600
    with httpx.Client(
        base_url=url, verify=create_default_context(cafile=ca), headers=headers(OTHER_KEY), timeout=30
    ) as client:
        client.post(CHAT, content=body)
        flag.touch()
        while flag.exists() and time.monotonic() < deadline:
            started = time.perf_counter()
            status = client.post(CHAT, content=body).status_code
            results.append((status, (time.perf_counter() - started) * 1000))
            time.sleep(0.02)
    return results
