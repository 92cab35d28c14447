"""The clients. A few conversations are open for each, and the one that has waited longest sends its next request."""

import asyncio
import random
import time
from dataclasses import dataclass

import aiohttp
import msgspec

from bench.client import headers
from bench.fleet.balancers import Front
from bench.fleet.workloads import Conversation

OPEN_PER_CLIENT = 3  # people think and tools run, so most conversations are waiting at any moment


@dataclass
class Reply:
    conversation: int
    sent: float
    error: str = ""
    replica: int = 0
    cached: int = 0
    size: int = 0
    first_token: float = 0
    """When its prefill was done. All processes share the monotonic clock."""


async def play(front: Front, conversations: list[Conversation], clients: int, replies: list[Reply]) -> None:
    unopened, idle_clients, chooser = enumerate(conversations), asyncio.Semaphore(clients), random.Random(0)

    async def send(session: aiohttp.ClientSession, number: int, conversation: Conversation, turn: int) -> None:
        salt = {} if front.salts else {"cache_salt": conversation.tenant}
        body, sent = msgspec.json.encode(conversation.requests[turn] | salt), time.monotonic()
        url = chooser.choice(front.urls) + conversation.path
        async with session.post(url, data=body, headers=headers(conversation.tenant)) as reply:
            answer = await reply.text()
        fields = msgspec.json.decode(answer) if reply.ok else {"error": f"{reply.status} {answer}"}
        replies.append(Reply(number, sent, **fields))

    async def converse(session: aiohttp.ClientSession) -> None:
        for number, conversation in unopened:
            for turn in range(len(conversation.requests)):
                await asyncio.sleep(conversation.think_seconds[turn] if conversation.think_seconds else 0)
                async with idle_clients:
                    await send(session, number, conversation, turn)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=front.tls or True)) as session:
        await asyncio.gather(*(converse(session) for _ in range(clients * OPEN_PER_CLIENT)))
