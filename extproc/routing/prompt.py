"""Reads the beginning of a request's prompt, and cuts it into pieces.

A piece ends at the end of each message. In the system prompt and the first turn, one also ends after 2, 4, 8 KiB and so
on. Only the text counts, because clients respell the rest from turn to turn. A shape that we don't know gives no
pieces, and vLLM judges it.
"""

from collections.abc import Iterator

from msgspec import Struct

from extproc.isolation.admission import Admission
from extproc.isolation.body import FIRST_IDS, Body, TextMessage

FIRST_CUT = 2048
_MOST_PIECES = 32
_MOST_OPENING_BYTES = 64 * 1024
_MOST_HISTORY_BYTES = 12 * 1024  # enough for worked examples after the first turn
_OPENING_TURN_PIECES = 3
_BILLING_LINE = "x-anthropic-billing-header"  # Claude Code changes it in each request, and vLLM leaves it out

_Messages = Iterator[tuple[object, object]]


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
    prompt = Prompt(has_tools=body.is_given("tools"))
    messages = _messages(body, admission.endpoint.prompt_fields)
    _read_opening(messages, prompt)
    if prompt.is_whole:
        _read_history(messages, prompt)
    return prompt


def _clients_name(body: Body, admission: Admission) -> str | None:
    dropped = admission.settings.drop
    cache_key = None if "prompt_cache_key" in dropped else body.get("prompt_cache_key")
    session_id = None if "session_id" in dropped else body.get("session_id")
    for name in (cache_key, admission.conversation, session_id):
        if isinstance(name, str) and name:
            return name
    return None


def _read_opening(messages: _Messages, prompt: Prompt) -> None:
    """Reads up to the end of the first user turn."""
    room = _MOST_OPENING_BYTES
    for role, content in messages:
        text = _text(content, room + 1)
        _cut(text[:room], prompt.pieces)
        room -= len(text)
        prompt.opening_pieces = len(prompt.pieces)
        if role in ("system", "developer"):
            prompt.system_pieces = len(prompt.pieces)
        if room < 0 or len(prompt.pieces) > _MOST_PIECES or _may_have_more_ids(content):
            prompt.is_whole = False
        if role == "user" or not prompt.is_whole:
            return


def _read_history(messages: _Messages, prompt: Prompt) -> None:
    """Reads the turns after the first, each as one piece."""
    room = _MOST_HISTORY_BYTES
    for _, content in messages:
        if room <= 0 or len(prompt.pieces) >= _MOST_PIECES:
            prompt.is_whole = False
            return
        text = _text(content, room + 1)
        if text:
            prompt.pieces.append(text[:room])
        room -= len(text)
    prompt.is_whole = room >= 0


def _cut(text: bytes, pieces: list[bytes]) -> None:
    start, end = 0, FIRST_CUT
    while start < len(text):
        pieces.append(text[start:end])
        start, end = end, 2 * end


def _messages(body: Body, fields: tuple[str, ...]) -> _Messages:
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
