"""The clients. Each takes the open conversation that has waited longest, and sends its next request."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from itertools import islice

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


async def play(front: Front, conversations: list[Conversation], clients: int, replies: list[Reply]) -> None:
    unopened = ((number, 0) for number in range(len(conversations)))
    waiting = deque(islice(unopened, clients * OPEN_PER_CLIENT))

    async def client(session: aiohttp.ClientSession) -> None:
        while waiting:
            number, turn = waiting.popleft()
            conversation, sent = conversations[number], time.monotonic()
            salt = {} if front.salts else {"cache_salt": conversation.tenant}
            body = msgspec.json.encode(conversation.requests[turn] | salt)
            async with session.post(
                conversation.path, data=body, headers=headers(f"sk-{conversation.tenant}")
            ) as reply:
                answer = await reply.text()
            fields = msgspec.json.decode(answer) if reply.ok else {"error": f"{reply.status} {answer}"}
            replies.append(Reply(number, sent, **fields))
            waiting.extend([(number, turn + 1)] if turn + 1 < len(conversation.requests) else islice(unopened, 1))

    connector = aiohttp.TCPConnector(limit=0, ssl=front.tls or True)
    async with aiohttp.ClientSession(front.url, connector=connector) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
