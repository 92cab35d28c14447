"""Hashes the starts of a prompt. A start is the prompt up to the end of one of its pieces."""

import hashlib

from msgspec import Struct

from extproc.routing.prompt import FIRST_CUT, Prompt

_NAME_BYTES = 8


class Starts(Struct, frozen=True):
    """A request's starts, shortest first. Each hash can serve as a conversation's name."""

    hashes: list[bytes]
    size: int | None
    """The size of the prompt, or None if it goes on past the last start."""


def starts_of(prompt: Prompt, seed: bytes, body_size: int) -> Starts:
    hashes, running = [], hashlib.sha256(seed)
    for piece in prompt.pieces:
        running.update(piece)
        running.update(b"\xff")  # no text has this byte
        hashes.append(running.digest()[:_NAME_BYTES])
    size = sum(map(len, prompt.pieces)) if prompt.is_whole else None
    first = min(_first_useful_start(prompt, size or body_size), len(hashes) - 1)
    return Starts(hashes[first:], size)


def _first_useful_start(prompt: Prompt, size: int) -> int:
    """The shortest start for which conversations are worth keeping on one replica.

    That is the first piece of a long system prompt, which may be a document. If the system prompt is short, or under a
    quarter of the prompt, it is the first piece of the first turn. An agent will soon outgrow whatever it shares with
    others, so for a request with tools it is the whole first turn.
    """
    if prompt.has_tools:
        return max(prompt.opening_pieces - 1, 0)
    system_size = sum(map(len, prompt.pieces[: prompt.system_pieces]))
    if system_size >= max(FIRST_CUT, size / 4):
        return 0
    return prompt.system_pieces


def fixed_name(prompt: Prompt, seed: bytes) -> str:
    """A name on which all workers agree, whatever they have seen."""
    return hashlib.sha256(seed + prompt.opening).digest()[:_NAME_BYTES].hex()
