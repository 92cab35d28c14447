"""Bytes in, bytes out. A body means what json.loads makes of it, because that is vLLM's parser.

`reference` does just that. `fast` parses only the top-level members that a rule reads, and copies the rest as bytes. It
steps aside for any body on which the two could differ, and both apply the same rules from fields.py.
"""

import json
import re
from typing import Any

import msgspec

from extproc.isolation import fields
from extproc.isolation.admission import NO_BODY, Admission
from extproc.isolation.limits import MAX_BODY_BYTES, check_complexity, check_size, has_few
from extproc.isolation.refusal import Refusal
from extproc.isolation.salt import Secret
from extproc.isolation.scope import Scope

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_ESCAPED_LETTER = re.compile(rb"\\u00[67]")
_DIGIT_BLOCK = 2150  # json.loads refuses an integer of over 4,300 digits, which covers a whole block of this size


class Rewritten(msgspec.Struct, frozen=True):
    body: bytes
    scope: Scope | None
    dropped: list[str]

    def __repr__(self) -> str:
        return "Rewritten(...)"


class Heavy(Exception):
    """The body needs more parsing than the caller allowed."""


def rewrite(body: bytes, admission: Admission, secret: Secret, may_parse: int = MAX_BODY_BYTES) -> Rewritten:
    """`may_parse` is how many bytes may be turned into Python objects."""
    if not body:
        raise Refusal(*NO_BODY)
    check_size(len(body))
    check_complexity(body)
    if (rewritten := fast(body, admission, secret, may_parse)) is None:
        if len(body) > may_parse:
            raise Heavy
        rewritten = reference(body, admission, secret)
    check_size(len(rewritten.body))
    return rewritten


def reference(body: bytes, admission: Admission, secret: Secret) -> Rewritten:
    try:
        document = _parse(body)
        scope, dropped = fields.apply(document, admission, secret)
        return Rewritten(json.dumps(document, separators=(",", ":")).encode(), scope, dropped)
    except RecursionError:
        raise Refusal(400, "too_deep", "The body is nested too deeply. Keep it within 200 levels.") from None


def _parse(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise Refusal(400, "not_json", f"The body is not valid JSON. Check it at {where}.") from None
    except UnicodeDecodeError:
        raise Refusal(400, "not_json", "The body is not valid JSON. Encode it as UTF-8.") from None
    except ValueError:
        raise Refusal(400, "not_json", "The body holds an integer of over 4,300 digits. Shorten it.") from None
    if not isinstance(document, dict):
        raise Refusal(400, "not_object", "The body must be a JSON object.")
    return document


def fast(body: bytes, admission: Admission, secret: Secret, may_parse: int = MAX_BODY_BYTES) -> Rewritten | None:
    """None leaves the body to the reference."""
    try:
        # msgspec checks neither the encoding nor the integers of what it only copies.
        if not body.isascii():
            body.decode()
        if len(body) > _DIGIT_BLOCK and _has_digit_block(body, _DIGIT_BLOCK):
            return None
        members: dict[str, Any] = _split(body)
        read = [name for name in fields.READ if name in members]
        media = [name for name in admission.endpoint.media_fields if name in members]
        if media and _may_hold_uuid(body):
            read += media
        if read and sum(len(members[name]) for name in read) > may_parse and not _is_mostly_text(body, may_parse):
            raise Heavy
        for name in read:
            members[name] = msgspec.json.decode(members[name])
        scope, dropped = fields.apply(members, admission, secret)
        return Rewritten(msgspec.json.encode(members), scope, dropped)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _has_digit_block(body: bytes, size: int) -> bool:
    firsts = enumerate(body[::size])
    return any(body[n * size : (n + 1) * size].isdigit() for n, byte in firsts if 48 <= byte <= 57)


def _is_mostly_text(body: bytes, may_parse: int) -> bool:
    """Long strings, such as images, cost little to parse. Many values do, and so do long integers."""
    return has_few(body, b',[{"', may_parse // 16) and not _has_digit_block(body, 512)


def _may_hold_uuid(body: bytes) -> bool:
    """A key is spelled "uuid", or has one of those letters as an escape. In a prompt's text, quotes are escaped."""
    # Nearly every body pays for these searches. rfind is about twice as quick as find or a pattern, and a search for
    # one byte costs next to nothing.
    if body.rfind(b'"uuid"') >= 0:
        return True
    return b"\\" in body and body.rfind(b"\\u00") >= 0 and _ESCAPED_LETTER.search(body) is not None
