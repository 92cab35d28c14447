"""Media parts. Their `uuid` keys a cache that ignores the salt."""

from collections.abc import Iterator
from typing import Any

from extproc.isolation.decision import Draft
from extproc.isolation.refusal import Refusal

# vLLM's Rust front end reads an array as an object's fields in order, so a uuid or a salt could come without its name.
# Real arrays inside arrays hold conversations or token ids, and never a string.
ARRAY_FOR_OBJECT = (400, "not_object", "A message, a content part or nvext is written as an array. Write an object.")
_HOLD_PARTS = ("content", "output", "reasoning", "reasoning_content")


def drop_uuids(draft: Draft) -> None:
    for name in draft.admission.endpoint.media_fields:
        for part in _objects(value := draft.body.get(name)):
            if "uuid" in part:  # its `type` is no guide: vLLM looks at its keys too
                del part["uuid"]
                draft.body[name] = value
                draft.dropped.add("uuid")


def _objects(value: object) -> Iterator[dict[str, Any]]:
    """Each object that vLLM could take for a part."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += [value[name] for name in _HOLD_PARTS if name in value]
        elif isinstance(value, list) and not {dict, list}.isdisjoint(kinds := set(map(type, value))):
            if list in kinds and any(isinstance(item, list) and str in map(type, item) for item in value):
                raise Refusal(*ARRAY_FOR_OBJECT)
            pending += value
