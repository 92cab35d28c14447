"""The requests that are measured, as (path, body)."""

import base64
import json
import random

CHAT = "/v1/chat/completions"
_PROSE = "The board met on Tuesday, and agreed to review the figures for the third quarter before the audit.\n"
_CODE = (
    'def load(row):\n    return {"uuid": row["uuid"], "name": row.get("name", ""), "tags": [t for t in row["tags"]]}\n'
)


def encode(fields: dict[str, object]) -> bytes:
    return json.dumps({"model": "m", **fields, "max_tokens": 16}).encode()


def chat(size: int, text: str = _PROSE) -> bytes:
    turn = (text * 40)[: min(size - 100, 4000)]
    turns = size // (len(json.dumps(turn)) + 35)
    return encode({"messages": [{"role": ("user", "assistant")[n % 2], "content": turn} for n in range(turns)]})


def chat_of_parts(size: int) -> bytes:
    messages = json.loads(chat(size))["messages"]
    return encode({"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]})


def images(count: int, size: int, uuids: bool = False) -> bytes:
    data = base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    content = [part | ({"uuid": f"image-{n}"} if uuids else {}) for n in range(count)]
    return encode({"messages": [{"role": "user", "content": [{"type": "text", "text": "Describe."}, *content]}]})


BODIES = {
    "1 KB chat": (CHAT, chat(1000)),
    "16 KB chat": (CHAT, chat(16_500)),
    "500 KB chat with code": (CHAT, chat(500_000, _CODE)),
    "500 KB chat of text parts": (CHAT, chat_of_parts(500_000)),
    "500 KB first message": (CHAT, encode({"messages": [{"role": "user", "content": (_PROSE * 6000)[:500_000]}]})),
    "128,000 token ids": ("/v1/completions", encode({"prompt": random.Random(0).choices(range(150_000), k=128_000)})),
    "8 MB image": (CHAT, images(1, 8_000_000)),
    "500 KB with media uuids": (CHAT, images(20, 25_000, uuids=True)),
}
