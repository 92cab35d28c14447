"""The start of a request's prompt, cut into pieces at each message and every 2 KiB.

Only the text counts, because clients respell the rest from turn to turn. A shape that we don't know gives no pieces,
and vLLM judges it.
"""

from collections.abc import Iterator

from msgspec import Struct

from extproc.isolation.body import FIRST_IDS, Body, PlainMessage, parsed

PIECE_BYTES = 2048
_MOST_PIECES = 64
_HISTORY_BYTES = 16 * 1024  # enough for worked examples after the first turn
_BILLING_LINE = "x-anthropic-billing-header"  # Claude Code changes it in each request, and vLLM leaves it out


class Prompt(Struct):
    pieces: list[bytes] = []
    system_pieces: int = 0
    opening_pieces: int = 0
    """Those of the system prompt and the first user turn."""
    is_whole: bool = True


def read(body: Body, fields: tuple[str, ...]) -> Prompt:
    prompt, has_begun, history = Prompt(), False, 0
    for role, content in _messages(body, fields):
        room = (_MOST_PIECES - len(prompt.pieces)) * PIECE_BYTES
        if has_begun:
            room = min(room, _HISTORY_BYTES - history)
        text = _text(content, room + 1)
        prompt.pieces += [text[start : start + PIECE_BYTES] for start in range(0, min(len(text), room), PIECE_BYTES)]
        if has_begun:
            history += len(text)
        elif role in ("system", "developer"):
            prompt.system_pieces = prompt.opening_pieces = len(prompt.pieces)
        else:
            has_begun, prompt.opening_pieces = role == "user", len(prompt.pieces)
        if len(text) > room or _may_have_more_ids(content):
            prompt.is_whole = False
            break
    return prompt


def _messages(body: Body, fields: tuple[str, ...]) -> Iterator[tuple[object, object]]:
    """The role and the content of each."""
    for name in ("system", "instructions"):
        if name in body:
            yield "system", body.get(name)
    value = next((value for name in fields if name in body and (value := body.start(name)) is not None), None)
    if isinstance(value, list) and value and isinstance(value[0], list):  # a batch goes where its first member would
        value = value[0]
    if not (isinstance(value, list) and value and isinstance(value[0], dict | PlainMessage)):
        yield "user", value
        return
    for message in value:
        if isinstance(message, PlainMessage):
            yield message.role, parsed(message.content)
        elif isinstance(message, dict):
            yield message.get("role"), message.get("content", message.get("output"))


def _may_have_more_ids(content: object) -> bool:
    return isinstance(content, list) and len(content) >= FIRST_IDS


def _text(content: object, most: int) -> bytes:
    """Of each text part, of all the values of any other part, and of token ids. It stops soon after `most` bytes."""
    if isinstance(content, str) and not content.startswith(_BILLING_LINE):
        return content[:most].encode(errors="replace")
    text, pending = "", [content]
    while pending and len(text) < most:
        value = pending.pop()
        if isinstance(value, str):
            text += value.partition("\n")[2][:most] if value.startswith(_BILLING_LINE) else value[:most]
        elif isinstance(value, dict):
            if isinstance(value.get("text"), str):
                pending.append(value["text"])
            else:
                pending += [item for name, item in reversed(value.items()) if name != "cache_control"]
        elif isinstance(value, list) and value:
            if isinstance(value[0], int):
                text += ",".join([str(item) for item in value[:FIRST_IDS] if isinstance(item, int)])
            else:
                pending += reversed(value)
    return text.encode(errors="replace")
