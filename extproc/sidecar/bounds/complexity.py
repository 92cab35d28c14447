"""What one body may cost. Parsed, a byte of JSON can take over twenty bytes of memory, so size alone is no bound."""

from extproc.isolation.refusal import Refusal

MAX_COMMAS = 1_100_000
"""A context of a million token ids fits."""
MAX_PARTS = 270_000
"""Objects, arrays and strings together, keys among them."""

_UNCOUNTED = bytes(set(range(256)) - set(b',[{"'))


def check_complexity(body: bytes) -> None:
    """Counts punctuation, before anything is parsed. This is only an estimate of cost: it gives the body no meaning."""
    if len(body) <= 2 * MAX_PARTS:  # a part takes two bytes at least, and so does a value with its comma
        return
    if has_few(body, b'[{"' if len(body) <= 2 * MAX_COMMAS else b',[{"') or _within_limits(_punctuation(body)):
        return
    # A prompt may hold any amount of code or JSON as text, so leave out what stands between quotes. That is sound only
    # for UTF-8: in UTF-16 and UTF-32, which always hold a zero byte, a quote's byte can be half of another character.
    if b"\0" not in body:
        marks = _punctuation(body.replace(b"\\\\", b"").replace(b'\\"', b""))
        if marks.count(b'"') <= 2 * MAX_PARTS and _within_limits(b'""'.join(marks.split(b'"')[::2])):
            return
    limits = f"{MAX_PARTS:,} objects, arrays and strings, or over {MAX_COMMAS:,} values"
    raise Refusal(400, "too_complex", f"The body has over {limits}. Split it into smaller requests.")


def has_few(body: bytes, marks: bytes, few: int = 2048) -> bool:
    """Whether each of `marks` comes fewer than `few` times. To jump from one to the next is far quicker than count."""
    for mark in marks:
        place = -1
        for _ in range(few):
            if (place := body.find(mark, place + 1)) < 0:
                break
        else:
            return False
    return True


def _punctuation(body: bytes) -> bytes:
    return body.translate(None, _UNCOUNTED)


def _within_limits(marks: bytes) -> bool:
    commas = marks.count(b",")
    return commas <= MAX_COMMAS and len(marks) - commas - marks.count(b'"') // 2 <= MAX_PARTS
