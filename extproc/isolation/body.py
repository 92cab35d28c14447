"""A request's JSON object. It means what json.loads makes of its bytes, because that is vLLM's parser.

Rules reach a member through `get`, which gives it parsed, and assign it to change it. `text_chat`, `start`, `batch`
and `is_given` are for a rule that only looks.
"""

import json
import re
from typing import Any, Literal

import msgspec

from extproc.isolation.refusal import Refusal

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NULL = msgspec.Raw(b"null")
_QUOTE = ord('"')
_OPENS_A_BATCH = re.compile(rb'\[\s*["\[{]')
_DIGIT = re.compile(rb"\d")
_DIGIT_BLOCK = 1024  # json.loads refuses an integer of over 4,300 digits, which covers a whole block of this size
FIRST_IDS = 2048
_IDS = re.compile(rb"\[(?:\s*\d+,){%d}" % FIRST_IDS)
_TOO_DEEP = (400, "too_deep", "The body is nested too deeply. Keep it within 200 levels.")


class _TextPart(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "input_text", "output_text"]
    text: msgspec.Raw
    cache_control: msgspec.Raw = msgspec.Raw()


class TextMessage(msgspec.Struct, forbid_unknown_fields=True):
    """A message of a text chat. Its content is a string, null or text parts, and vLLM looks for parts nowhere else."""

    role: str
    content: msgspec.Raw
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: msgspec.Raw = msgspec.Raw()

    def parsed_content(self) -> Any:
        return parsed(self.content)


_read_messages = msgspec.json.Decoder(list[TextMessage]).decode
_read_text_parts = msgspec.json.Decoder(list[_TextPart] | None).decode


class Body:
    """The reference: all of it is parsed, and all of it is written anew."""

    def __init__(self, content: bytes) -> None:
        try:
            self._members: dict[str, Any] = json.loads(content)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise Refusal(400, "not_json", f"The body is not valid JSON. Check it at {where}.") from None
        except UnicodeDecodeError:
            raise Refusal(400, "not_json", "The body is not valid JSON. Encode it as UTF-8.") from None
        except ValueError:
            raise Refusal(400, "not_json", "The body holds an integer of over 4,300 digits. Shorten it.") from None
        except RecursionError:
            raise Refusal(*_TOO_DEEP) from None
        if not isinstance(self._members, dict):
            raise Refusal(400, "not_object", "The body must be a JSON object.")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def get(self, name: str) -> Any:
        return self._members.get(name)

    def text_chat(self, name: str) -> list[TextMessage] | None:
        """The member's messages, if the fast path has found that they hold only text."""
        return None

    def start(self, name: str) -> Any:
        """Like `get`, but it may give a text chat, and a list of token ids may end after the first FIRST_IDS."""
        return self.get(name)

    def batch(self, name: str) -> list[Any] | None:
        """Like `start`, for a list that opens with a string, a list or an object. A list of token ids gives None."""
        value = self.get(name)
        return value if isinstance(value, list) and value and isinstance(value[0], str | list | dict) else None

    def is_given(self, name: str) -> bool:
        """Whether the member is there, and not null."""
        return self.get(name) is not None

    def __setitem__(self, name: str, value: object) -> None:
        self._members[name] = value

    def __delitem__(self, name: str) -> None:
        del self._members[name]

    def encode(self) -> bytes:
        try:
            return json.dumps(self._members, separators=(",", ":")).encode()
        except RecursionError:
            raise Refusal(*_TOO_DEEP) from None


class Unusual(Exception):
    """The two parsers could differ on this body, so it is left to the reference."""


class LazyBody(Body):
    """The fast path: a member is parsed when it is first read, and keeps its bytes unless it is assigned."""

    def __init__(self, content: bytes) -> None:
        self._parsed: dict[str, Any] = {}
        self._text_chats: dict[str, list[TextMessage] | None] = {}
        try:
            # msgspec checks neither the encoding nor the integers of what it only copies.
            if not content.isascii():
                content.decode()
            for digit in _DIGIT.finditer(content[::_DIGIT_BLOCK]):
                if content[digit.start() * _DIGIT_BLOCK : digit.end() * _DIGIT_BLOCK].isdigit():
                    raise Unusual
            self._members = _split(content)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise Unusual from None

    def get(self, name: str) -> Any:
        if not isinstance(member := self._members.get(name), msgspec.Raw):
            return member
        if name not in self._parsed:
            self._parsed[name] = parsed(member)
        return self._parsed[name]

    def text_chat(self, name: str) -> list[TextMessage] | None:
        member = self._members.get(name)
        if not isinstance(member, msgspec.Raw):
            return None
        if name not in self._text_chats:
            self._text_chats[name] = _text_chat(member)
        return self._text_chats[name]

    def start(self, name: str) -> Any:
        member = self._members.get(name)
        if isinstance(member, msgspec.Raw) and (ids := _IDS.match(memoryview(member))):
            return msgspec.json.decode(ids[0][:-1] + b"]")
        return self.text_chat(name) or self.get(name)

    def batch(self, name: str) -> list[Any] | None:
        member = self._members.get(name)
        if isinstance(member, msgspec.Raw) and not _OPENS_A_BATCH.match(memoryview(member)):
            return None
        return self.text_chat(name) or super().batch(name)

    def is_given(self, name: str) -> bool:
        member = self._members.get(name)
        return member is not None and member != _NULL

    def encode(self) -> bytes:
        try:
            return msgspec.json.encode(self._members)
        except RecursionError:
            raise Unusual from None


def parsed(value: object) -> Any:
    try:
        return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
    except (msgspec.DecodeError, RecursionError):
        raise Unusual from None


def _text_chat(member: msgspec.Raw) -> list[TextMessage] | None:
    """Finds out by types alone whether a chat is all text. That builds none of its strings."""
    if b'"image_url"' in bytes(memoryview(member)[:1024]):  # this spares a pass over an image that will be parsed
        return None
    try:
        messages = _read_messages(member)
        for message in messages:
            if memoryview(message.content)[0] != _QUOTE:
                _read_text_parts(message.content)
    except (msgspec.DecodeError, RecursionError):
        return None
    return messages
