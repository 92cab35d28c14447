"""Reads the beginning of a request's prompt, and cuts it into pieces.

A piece ends at the end of each message. Within a long message, one also ends after 2, 4, 8 KiB and so on. Only the text
counts, because clients respell the rest from turn to turn. A shape that we don't know gives no pieces, and vLLM judges
it.
"""

from collections.abc import Iterator

from msgspec import Struct

from extproc.isolation.admission import Admission
from extproc.isolation.body import FIRST_IDS, Body, TextMessage

FIRST_CUT = 2048
_MOST_PIECES = 32
_MOST_BYTES = 64 * 1024
_MOST_HISTORY_BYTES = 12 * 1024  # enough for worked examples after the first turn
_OPENING_TURN_PIECES = 3
_BILLING_LINE = "x-anthropic-billing-header"  # Claude Code changes it in each request, and vLLM leaves it out


class Prompt(Struct):
    pieces: list[bytes] = []
    system_pieces: int = 0
    """How many of the pieces are the system prompt."""
    opening_pieces: int = 0
    """How many are the system prompt and the first user turn."""
    has_tools: bool = False
    is_whole: bool = True
    is_clients_name: bool = False
    """The client has named its conversation, and that name is the only piece."""

    @property
    def opening(self) -> bytes:
        """The part that is the same in every turn of a conversation."""
        count = min(self.opening_pieces, self.system_pieces + _OPENING_TURN_PIECES)
        return b"\xff".join(self.pieces[: count or 1])


def read(body: Body, admission: Admission) -> Prompt:
    if name := _clients_name(body, admission):
        return Prompt([name.encode(errors="replace")], is_clients_name=True)
    prompt, room, has_begun = Prompt(has_tools=body.is_given("tools")), _MOST_BYTES, False
    for role, content in _messages(body, admission.endpoint.prompt_fields):
        if len(prompt.pieces) >= _MOST_PIECES:
            prompt.is_whole = False
            break
        text = _text(content, room + 1)
        _cut(text[:room], prompt.pieces)
        room -= len(text)
        if not has_begun and role in ("system", "developer"):
            prompt.system_pieces = prompt.opening_pieces = len(prompt.pieces)
        elif not has_begun:
            prompt.opening_pieces = len(prompt.pieces)
            if role == "user":
                has_begun, room = True, min(room, _MOST_HISTORY_BYTES)
        if room < 0 or _may_have_more_ids(content):
            prompt.is_whole = False
            break
    return prompt


def _clients_name(body: Body, admission: Admission) -> str | None:
    def field(name: str) -> object:
        return None if name in admission.settings.drop else body.get(name)

    for name in (field("prompt_cache_key"), admission.conversation, field("session_id")):
        if isinstance(name, str) and name:
            return name
    return None


def _cut(text: bytes, pieces: list[bytes]) -> None:
    start, end = 0, FIRST_CUT
    while start < len(text):
        pieces.append(text[start:end])
        start, end = end, 2 * end


def _messages(body: Body, fields: tuple[str, ...]) -> Iterator[tuple[object, object]]:
    """Yields the role and the content of each message. A prompt that is no chat counts as one user turn."""
    for name in ("system", "instructions"):
        if name in body:
            yield "system", body.get(name)
    value = None
    for name in fields:
        if name in body and (value := body.start(name)) is not None:
            break
    if isinstance(value, list) and value and isinstance(value[0], list):  # a batch goes where its first member would
        value = value[0]
    if not (isinstance(value, list) and value and isinstance(value[0], dict | TextMessage)):
        yield "user", value
        return
    for message in value:
        if isinstance(message, TextMessage):
            yield message.role, message.parsed_content()
        elif isinstance(message, dict):
            yield message.get("role"), message.get("content", message.get("output"))


def _may_have_more_ids(content: object) -> bool:
    return isinstance(content, list) and len(content) >= FIRST_IDS


def _text(content: object, most: int) -> bytes:
    """A message's content as text, which ends soon after `most` bytes.

    A text part gives its text, any other part gives all its values, and token ids give their digits.
    """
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
